"""`fgr-accel export`."""

from argparse import Namespace
from pathlib import Path

from fgr_accel.hub import load_calibrated
from fgr_accel.hub._onnx import export_onnx


def run(arguments: Namespace) -> None:
    path = Path(arguments.onnx)
    if path.suffix.lower() != ".onnx":
        raise ValueError(f"--onnx must end in .onnx, so that no other file is replaced; got {path}.")
    model = load_calibrated(arguments.checkpoint, revision=arguments.revision)
    print("Tracing the model and its calibrator, and checking the graph in onnxruntime.", flush=True)
    outputs, difference = export_onnx(model, path)
    print(f"Wrote {path}. On random images its probabilities are within {difference:.0e} of the checkpoint's.")
    size = ", ".join(map(str, model.transform.input_size))
    print(f"Input: pixel_values [batch, {size}]. Outputs: {', '.join(outputs)}.")
    print("Its metadata has the class names, and the preprocessing that the input needs.")
