"""The metrics on 50,000 × 1,000 float32 probabilities, input checks included, beside their peers.

    python benchmarks/metric_speed.py [--top-label]

--top-label times ECE alone, and so leaves out the class-wise peers, which take minutes.
"""

import re
import sys
from pathlib import Path

import calibration
import evaluate
from common import clock, over_confident
from netcal.metrics import ECE
from torchmetrics.functional.classification import multiclass_calibration_error

from fgr_accel import metrics
from fgr_accel._core.text import markdown_table

logits, labels = over_confident()
probs = logits.softmax(1)
array, label_array = probs.numpy(), labels.numpy()


def peak(function):
    """The input plus the rise in resident memory, over the input. Linux only."""

    def status(key):
        return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return 1 + (status("VmHWM") - before) / probs.nbytes


ours = {
    "ece": lambda rows: metrics.ece(probs[:rows], labels[:rows]),
    "ece from logits": lambda rows: metrics.ece(logits[:rows], labels[:rows], from_logits=True),
    "classwise_ece": lambda rows: metrics.classwise_ece(probs[:rows], labels[:rows]),
    "ace": lambda rows: metrics.ace(probs[:rows], labels[:rows]),
    "ace from logits": lambda rows: metrics.ace(logits[:rows], labels[:rows], from_logits=True),
    "tpcr": lambda rows: metrics.tpcr(probs[:rows], probs[-rows:]),
}
if "--top-label" in sys.argv:
    ours = {name: function for name, function in ours.items() if name.startswith("ece")}
seconds, table = {}, []
for name, function in ours.items():
    memory = peak(lambda f=function: f(50_000))
    seconds[name], value = clock(lambda f=function: f(50_000))
    # A pass over everything comes first, so that the small input is not served from the cache.
    tenth, _ = clock(lambda f=function: (probs.sum(), f(5_000)))
    tenth -= clock(probs.sum)[0]
    table.append([name, f"{value:.6f}", f"{seconds[name]:.3f} s", f"{memory:.2f}×", f"{seconds[name] / tenth:.1f}×"])
print(markdown_table(["Ours", "Value", "Time", "Peak memory / input", "Time / that of 5,000 rows"], table), flush=True)


def uncertainty_classwise():
    from torch_uncertainty.metrics.classification import ClasswiseCalibrationError

    metric = ClasswiseCalibrationError(1000)
    metric.update(probs, labels)
    return metric.compute()


peers = [
    ("torchmetrics", ["ece"], lambda: multiclass_calibration_error(probs, labels, 1000)),
    ("torchmetrics", ["ece from logits"], lambda: multiclass_calibration_error(logits, labels, 1000)),
    ("netcal", ["ece"], lambda: ECE(15).measure(array, label_array)),
    ("uncertainty-calibration", ["ece"], lambda: calibration.get_ece(array, label_array)),
    (
        "uncertainty-calibration, class-wise",
        ["classwise_ece", "ace"],
        lambda: calibration.get_ece(array, label_array, mode="marginal"),
    ),
    ("torch-uncertainty, class-wise", ["classwise_ece", "ace"], uncertainty_classwise),
]
for name in ("ece", "ace", "tpcr"):
    module = evaluate.load(metrics.module_path(name))
    other = probs if name == "tpcr" else labels

    def batches(module=module, other=other, name=name):
        for scores, targets in zip(probs.split(1000), other.split(1000), strict=True):
            module.add_batch(predictions=scores, references=targets)
        return module.compute()[name]

    peers.append(
        ("our module, compute", [name], lambda m=module, o=other: m.compute(predictions=probs, references=o)[m.name])
    )
    peers.append(("our module, 50 × add_batch", [name], batches))

table = []
for peer, names, function in peers:
    if names[0] not in ours:
        continue
    elapsed, value = clock(function)
    for name in names:
        own, _ = clock(lambda name=name: ours[name](50_000))  # again, under the same load
        table.append([peer, name, f"{float(value):.6f}", f"{elapsed:.3f} s", f"{elapsed / own:.1f}×"])
print("", markdown_table(["Other", "Against", "Its value", "Its time", "Its time / ours"], table, 2), sep="\n")
