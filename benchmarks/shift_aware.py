"""What ShiftAwareTemperature adds to inference at 224 px, and the size of its file.

python benchmarks/shift_aware.py [MODEL ...]
"""

import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import timm
import torch

from fgr_accel import Calibrated
from fgr_accel._core.text import markdown_table
from fgr_accel.calibrators import ShiftAwareTemperature
from fgr_accel.calibrators._shift._layers import find_layers, observe


def fitted(model):
    """Time and size depend on shapes alone, so random activations of the model's widths stand in for 11 passes."""
    layers = find_layers(model)
    widths = [part.shape[1] for part in observe(model, layers, torch.rand(1, 3, 224, 224))[1]]

    class StandIn(torch.nn.Module):
        def observe_layers(self, layers, images):
            return torch.randn(len(images), 1000), [torch.randn(len(images), width) for width in widths]

    calibrator = ShiftAwareTemperature(layers=layers)
    with warnings.catch_warnings(action="ignore"):
        calibrator.fit(StandIn(), [(torch.rand(300, 3, 16, 16), torch.arange(300))], progress=False)
    calibrator.weights_digest = None
    return calibrator


def timed(function):
    began = time.process_time()
    function()
    return time.process_time() - began


def row(name, batch, rounds):
    model = timm.create_model(name).eval().to(memory_format=torch.channels_last)
    images = torch.rand(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    calibrated = Calibrated(model, fitted(model))
    calibrated(images)
    times = [
        [timed(lambda side=side: side(images)) for side in (model, calibrated)[:: (-1) ** turn]][:: (-1) ** turn]
        for turn in range(rounds)
    ]
    low, middle, high = statistics.quantiles([ours / bare for bare, ours in times])
    with tempfile.TemporaryDirectory() as folder:
        calibrated.calibrator.save(Path(folder, "c.safetensors"))
        size = Path(folder, "c.safetensors").stat().st_size / 1e6
    bare = 1e3 * statistics.median(bare for bare, _ in times) / batch
    return [name, str(batch), f"{bare:.0f} ms", f"{middle:.3f}× ({low:.2f}–{high:.2f})", f"{size:.1f} MB"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        names = sys.argv[1:] or ["resnet18", "resnet50", "vit_base_patch16_224"]
        rows = [row(name, batch, rounds) for name in names for batch, rounds in ((1, 20), (8, 8))]
    print(markdown_table(["Model", "Batch", "Bare, an image", "Calibrated (quartiles)", "File"], rows))
