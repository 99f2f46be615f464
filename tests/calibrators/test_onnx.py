"""Every calibrator that `auto` may choose runs in onnxruntime."""

import onnxruntime
import pytest
import torch

from fgr_accel.calibrators import create_calibrator, list_calibrators
from fgr_accel.calibrators._registry import calibrator_info
from tests.helpers import synthetic

NAMES = [name for name in list_calibrators() if calibrator_info(name).auto is not None]
NAMES += ["histogram", "prior_shift", "cord_vector"]


class Together(torch.nn.Module):
    """Most of an export's time does not depend on the graph, so all calibrators share one."""

    def __init__(self, calibrators):
        super().__init__()
        self.calibrators = torch.nn.ModuleList(calibrators)

    def forward(self, logits):
        return [calibrator(logits[:, : calibrator.num_classes]).exp() for calibrator in self.calibrators]


@pytest.mark.filterwarnings("ignore")
def test_the_probabilities_are_the_same_at_any_batch_size():
    calibrators = [create_calibrator(name).fit(*synthetic(600, 2 if name == "platt" else 4)) for name in NAMES]
    graph = Together(calibrators).eval()
    # From ties to probabilities that round to 0 and 1.
    logits = torch.cat([synthetic(100, 4, 1, temperature)[0] for temperature in (0, 2, 12, 100)]).float()
    program = torch.onnx.export(
        graph, (logits[:2],), input_names=["logits"], dynamic_shapes=[{0: "batch"}], opset_version=18, optimize=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for batch in (logits, logits[-1:]):
        found = session.run(None, {"logits": batch.numpy()})
        for name, theirs, ours in zip(NAMES, found, graph(batch), strict=True):
            assert theirs == pytest.approx(ours.numpy(), abs=1e-5), name
            assert not calibrator_info(name).preserves_prediction or (theirs.argmax(1) == ours.argmax(1).numpy()).all()
