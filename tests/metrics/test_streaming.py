import pickle

import pytest
import torch

from fgr_accel.metrics import Accumulator, measure
from fgr_accel.predictions import Predictions
from tests.helpers import in_two_processes, synthetic
from tests.metrics import two_processes

LOGITS, LABELS = synthetic()
LABELS[:70] = -100
WHOLE = measure(Predictions(logits=LOGITS, labels=LABELS))


@pytest.mark.parametrize("keep_scores", [False, True])
@pytest.mark.parametrize("full", [False, True])
def test_merged_batches_equal_the_whole(keep_scores, full):
    halves = [Accumulator(from_logits=full, keep_scores=keep_scores) for _ in range(2)]
    for index, (logits, labels) in enumerate(zip(LOGITS.split(64), LABELS.split(64), strict=True)):
        buffer = logits.clone()
        if full:
            halves[index % 2].update(buffer, labels)
        else:
            correct = torch.where(labels < 0, labels, logits.argmax(1) == labels)
            halves[index % 2].update(confidence=logits.softmax(1).amax(1), correct=correct)
        buffer.zero_()
    figures = halves[0].merge(halves[1]).compute()
    assert figures == pytest.approx({name: WHOLE[name] for name in figures}, abs=1e-8)
    assert ("nll" in figures, "adaptive_ece" in figures) == (full, keep_scores)


def test_memory_does_not_grow():
    accumulator, sizes = Accumulator(from_logits=True), []
    for _ in range(20):
        accumulator.update(LOGITS, LABELS)
        sizes.append(len(pickle.dumps(accumulator)))
    assert sizes[0] == sizes[-1]


def test_refusals():
    accumulator = Accumulator(from_logits=True)
    with pytest.raises(ValueError, match="no sample"):
        accumulator.compute()
    accumulator.update(LOGITS, LABELS)
    with pytest.raises(ValueError, match="class count"):
        accumulator.update(LOGITS[:, :3], LABELS * 0)
    with pytest.raises(ValueError, match="Unequal"):
        accumulator.update(LOGITS, LABELS[:5])
    with pytest.raises(ValueError, match="same bins"):
        accumulator.merge(Accumulator(10))
    assert accumulator.compute()["rows"] == WHOLE["rows"]


def test_two_processes_count_each_row_once(tmp_path):
    in_two_processes(two_processes.check, tmp_path)
