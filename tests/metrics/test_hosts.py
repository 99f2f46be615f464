import re
import socket
from pathlib import Path

import evaluate
import pytest
import torch
from huggingface_hub import SpaceCard

from fgr_accel import metrics
from tests.helpers import synthetic

LOGITS, LABELS = synthetic(200)
PROBS = LOGITS.softmax(1)
NAMES = ["ece", "ace", "tpcr"]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))


@pytest.mark.parametrize("name", NAMES)
def test_batches_rows_and_one_call_equal_the_function(name):
    other = LOGITS.flip(0) if name == "tpcr" else LABELS.masked_fill(torch.arange(200) < 64, -100)
    expected = pytest.approx({name: getattr(metrics, name)(LOGITS, other, from_logits=True)})
    module = evaluate.load(metrics.module_path(name), from_logits=True)
    for rows in torch.arange(199).split(64):
        buffer = LOGITS[rows]
        module.add_batch(predictions=buffer, references=other[rows].tolist())
        buffer.zero_()
    module.add(prediction=LOGITS[199], reference=other[199])
    assert module.compute() == expected
    assert module.compute(predictions=LOGITS.numpy(), references=other) == expected
    assert len(module) == 0


def test_combine():
    combined = evaluate.combine([metrics.module_path(name) for name in NAMES])
    inputs = {"predictions": PROBS, "references": LABELS, "before": PROBS.flip(0), "after": PROBS}
    expected = {"ece": metrics.ece(PROBS, LABELS, 5), "ace": metrics.ace(PROBS, LABELS, 5)}
    expected["tpcr"] = metrics.tpcr(PROBS.flip(0), PROBS)
    assert combined.compute(**inputs, bins=5) == pytest.approx(expected)
    combined.add_batch(**{name: values[1:] for name, values in inputs.items()})
    combined.add(PROBS[0], LABELS[0], before=PROBS[-1], after=PROBS[0])
    assert combined.compute(bins=5) == pytest.approx(expected)


def test_bad_input_is_refused_and_earlier_batches_are_kept():
    module = evaluate.load(metrics.module_path("ece"))
    with pytest.raises(ValueError, match="n_bins"):
        evaluate.load(metrics.module_path("ece"), n_bins=10)
    with pytest.raises(ValueError, match="no sample"):
        module.compute()
    module.add_batch(predictions=PROBS, references=LABELS)
    for inputs, message in (((PROBS, LABELS + 0.9), "whole"), ((LOGITS, LABELS), "logits"), ((PROBS, None), "takes")):
        with pytest.raises(ValueError, match=message):
            module.add_batch(predictions=inputs[0], references=inputs[1])
    assert module.compute(norm="max") == {"ece": metrics.ece(PROBS, LABELS, norm="max")}


@pytest.mark.parametrize("name", NAMES)
def test_the_card_is_a_space_and_its_example_is_true(name):
    folder = Path(metrics.module_path(name)).parent
    card, printed = SpaceCard.load(folder / "README.md"), []
    assert {card.data.app_file, "requirements.txt"} <= {file.name for file in folder.iterdir()}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {"print": printed.append})
    assert printed[0][name] == pytest.approx(float(re.search(rf'"{name}": ([\d.]+)', card.text)[1]))


def test_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = ViTForImageClassification(
        ViTConfig(image_size=8, patch_size=4, num_labels=3, output_hidden_states=True, **sizes)
    )
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": index % 3} for index in range(16)]
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    figures = Trainer(model, arguments, compute_metrics=metrics.compute_metrics).evaluate(rows)
    assert figures["eval_nll"] == pytest.approx(figures["eval_loss"], abs=1e-5)
    assert 0 < figures["eval_ece"] < 1
