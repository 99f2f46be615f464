"""`fgr-accel push` and `fgr-accel export`."""

from argparse import Namespace
from pathlib import Path

from fgr_accel.cli._inputs import open_model
from fgr_accel.hub import export_onnx, push_to_hub
from fgr_accel.hub._save import what_serves
from fgr_accel.workflow._models import as_calibrated


def run_push(arguments: Namespace) -> None:
    print(push_to_hub(arguments.checkpoint, arguments.repo_id, private=not arguments.public))
    print(what_serves(Path(arguments.checkpoint).expanduser()))


def run_export(arguments: Namespace) -> None:
    model = as_calibrated(open_model(arguments.checkpoint, arguments))
    print("Tracing the model and its calibrator, and checking the graph in onnxruntime.", flush=True)
    outputs, difference = export_onnx(model, arguments.onnx)
    print(
        f"Wrote {arguments.onnx}. On random images its probabilities are within {difference:.0e} of the checkpoint's."
    )
    size = ", ".join(map(str, model.transform.input_size))
    print(f"Input: pixel_values [batch, {size}]. Outputs: {', '.join(outputs)}.")
    print("Its metadata has the class names, and the preprocessing that the input needs.")
