"""A calibrated model as one ONNX graph."""

import contextlib
import importlib.util
import json
import logging
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.files import atomic, stamp
from fgr_accel.hub._calibrated import Calibrated
from fgr_accel.hub._text import takes_text

INPUT = "pixel_values"
_TOLERANCE = 1e-3
_MOST_BYTES = 2**31 - 2**26  # one protobuf file holds under 2 GiB


class _Graph(nn.Module):
    def __init__(self, calibrated: Calibrated) -> None:
        super().__init__()
        self.calibrated = calibrated

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        served = self.calibrated
        output = served.calibrator.run(served.model, images)
        outputs = {"probabilities": output.log_probs.exp()}
        if output.unfamiliarity is not None:
            outputs["unfamiliarity"] = output.unfamiliarity
        for name, rule in (("accepted", served.accept), ("prediction_set", served.sets)):
            if rule is not None:
                outputs[name] = rule(output.log_probs)
        return outputs

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(pixel_values).values())


def export_onnx(model: Calibrated, path: Path) -> tuple[list[str], float]:
    """Write the graph, for any batch size, once onnxruntime is seen to agree with `model`, which becomes float32.

    Returns the names of the outputs, and the largest difference in a probability.
    """
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ValueError("An export needs three more packages. Run: pip install onnx onnxruntime onnxscript")
    if takes_text(model.model):
        raise ValueError("Only image models are exported. Save a text model folded, and export it with Optimum.")
    graph, preprocessing = _Graph(model.float()).eval(), model.transform
    if sum(tensor.nbytes for tensor in graph.state_dict().values()) > _MOST_BYTES:
        raise ValueError("The weights pass the 2 GiB that one ONNX file holds. Fold the calibrator, and use Optimum.")
    pixels = torch.randint(256, (5, *preprocessing.input_size), generator=torch.Generator().manual_seed(0))
    images = preprocessing.normalise(pixels)
    with torch.no_grad():
        expected = graph.outputs(images)
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                graph,
                (images[:2],),
                input_names=[INPUT],
                output_names=list(expected),
                dynamic_shapes=[{0: torch.export.Dim("batch")}],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise ValueError(
            f"PyTorch cannot export this model with its {model.calibrator.kind} calibrator ({cause}). Try --method "
            "temperature when you calibrate."
        ) from None
    proto = program.model_proto
    for node in proto.graph.node:  # PyTorch notes each node's source, with the paths of this machine
        node.ClearField("metadata_props")
    for key, value in _metadata(model).items():
        proto.metadata_props.add(key=key, value=value)
    content = proto.SerializeToString()
    difference = _compare(content, images, expected["probabilities"])
    with atomic(path) as scratch:
        scratch.write_bytes(content)
    return list(expected), difference


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _metadata(model: Calibrated) -> dict[str, str]:
    preprocessing = model.transform
    config = preprocessing.data_config
    # Rounding this the other way moves a probability by far more than the export does.
    if not hasattr(preprocessing.stored, "to_json_string"):
        config["resize_to"] = [math.floor(side / config["crop_pct"]) for side in config["input_size"][1:]]
    metadata = {key: str(value) for key, value in stamp("onnx").items()}
    metadata |= {"classes": json.dumps(model.labels), "preprocessing": json.dumps(config)}
    if hasattr(preprocessing.stored, "to_json_string"):  # the data config is only the nearest to a processor
        metadata["image_processor"] = preprocessing.stored.to_json_string()
    return metadata | {"task": model.calibrator.task, "calibrator": model.calibrator.kind}


def _compare(content: bytes, images: Tensor, expected: Tensor) -> float:
    """On two batch sizes, neither of which the graph was traced with."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        found = [session.run(["probabilities"], {INPUT: part.numpy()})[0] for part in images.split([1, 4])]
    except Exception as error:  # onnxruntime's errors share no other base
        raise ValueError(f"onnxruntime cannot run the graph, so it was not written ({str(error)[:300]}).") from None
    difference = float((torch.cat([torch.from_numpy(part) for part in found]) - expected).abs().max())
    if not difference <= _TOLERANCE:
        raise ValueError(
            f"The graph's probabilities differ from the model's by {difference:.2g}, so it was not written."
        )
    return difference
