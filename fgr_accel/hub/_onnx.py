"""A calibrated model as one ONNX graph."""

import contextlib
import copy
import importlib.util
import json
import logging
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fgr_accel._core.files import StrPath, atomic, stamp
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._calibrated import Calibrated
from fgr_accel.hub._model_libraries import takes_text

INPUT = "pixel_values"
_OPSET = 18
_OUTPUT_NAMES = {"sets": "prediction_set"}  # the others are named as in `Decided`
_TOLERANCE = 1e-3
_MOST_BYTES = 2**31 - 2**26  # one protobuf file holds under 2 GiB


class _Graph(nn.Module):
    def __init__(self, calibrated: Calibrated) -> None:
        super().__init__()
        self.calibrated, self._record = calibrated, calibrated._recorder()
        self.familiarity = calibrated.reference and calibrated.reference.familiarity  # its tensors join the graph

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        served = self.calibrated
        with self._record() as recorded:
            output = served.calibrator.run(served.model, images)
        if output.unfamiliarity is not None:
            recorded["unfamiliarity"] = output.unfamiliarity
        decided = served._decisions(output.log_probs, recorded)._asdict() | {"strangeness": recorded.get("strangeness")}
        # Programs may take the outputs by position, so newer ones come last.
        order = ("probabilities", "unfamiliarity", "accepted", "sets", "familiar", "strangeness")
        return {_OUTPUT_NAMES.get(name, name): values for name in order if (values := decided[name]) is not None}

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(pixel_values).values())


def export_onnx(model: Calibrated, path: StrPath) -> tuple[list[str], float]:
    """Write a calibrated image model as one ONNX graph, in float32 and opset 18, for any batch size.

    The graph takes `pixel_values`, and gives what `Calibrated.decide` gives, and the `strangeness` of each image. Its
    metadata has the class names and the preprocessing. It is written only once onnxruntime is seen to agree with the
    model on random images.

    Args:
        model: The model, which is not changed. Its weights must be under 2 GiB.
        path: The .onnx file to write.

    Returns:
        The names of the outputs, and the largest difference in a probability.
    """
    if Path(path).suffix.lower() != ".onnx":
        raise ValueError(f"The file's name must end in .onnx, so that no other file is replaced; got {path}.")
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ValueError("An export needs three more packages. Run: pip install onnx onnxruntime onnxscript")
    if takes_text(model.model):
        raise ValueError("Only image models are exported. Save a text model folded, and export it with Optimum.")
    graph, preprocessing = _Graph(copy.deepcopy(model).float().cpu()).eval(), model.transform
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
                opset_version=_OPSET,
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
    difference = _compare(content, images, expected)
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
    stored = model.transform.stored
    metadata = {key: str(value) for key, value in stamp("onnx").items()}
    metadata |= {"classes": json.dumps(model.labels), "preprocessing": json.dumps(_true_steps(model.transform))}
    if hasattr(stored, "to_json_string"):
        metadata["image_processor"] = stored.to_json_string()
    return metadata | {"task": model.calibrator.task, "calibrator": model.calibrator.kind}


def _true_steps(preprocessing: Preprocessing) -> dict[str, Any]:
    """timm's data config. For an image processor that does something else, it is the size of the input alone."""
    try:
        config = preprocessing.data_config
    except ValueError:  # the processor does more than resize and scale
        return {"input_size": preprocessing.input_size}
    if hasattr(preprocessing.stored, "to_json_string"):
        coarse = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8))
        for size in ((450, 300), (300, 400)):
            image = coarse.resize(size, Image.Resampling.BICUBIC)
            difference = (Preprocessing(config)(image) - preprocessing(image)).abs().mean()
            if difference * min(config["std"]) > 1 / 255:  # two libraries' filters differ by less than a grey level
                return {"input_size": preprocessing.input_size}
    # Rounding this the other way moves a probability by far more than the export does.
    return config | {"resize_to": [math.floor(side / config["crop_pct"]) for side in config["input_size"][1:]]}


def _compare(content: bytes, images: Tensor, expected: dict[str, Tensor]) -> float:
    """Compare the scores from which all else follows, on two batch sizes that the graph was not traced with."""
    import onnxruntime

    names = [name for name, values in expected.items() if values.is_floating_point()]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        found = [session.run(names, {INPUT: part.numpy()}) for part in images.split([1, 4])]
    except Exception as error:  # onnxruntime's errors share no other base
        raise ValueError(f"onnxruntime cannot run the graph, so it was not written ({str(error)[:300]}).") from None
    differences = {}
    for name, parts in zip(names, zip(*found, strict=True), strict=True):
        # Random images are far from any reference, so the other scores are large, and are compared by their ratio.
        scale = 1 if name == "probabilities" else 10 * (1 + expected[name].abs())
        differences[name] = float(((torch.from_numpy(np.concatenate(parts)) - expected[name]) / scale).abs().max())
        if not differences[name] <= _TOLERANCE:
            raise ValueError(f"The graph's {name} and the model's differ, so it was not written.")
    return differences["probabilities"]
