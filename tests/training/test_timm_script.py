"""timm's own train.py with the two lines of docs/timm-train.patch. Only timm's repository has the script."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import timm
from PIL import Image
from sklearn.datasets import load_digits

from tests.helpers import ROOT, python

OBSERVER = """
import json, runpy, sys
import fgr_accel

made, original = [], fgr_accel.GradientRectifier
fgr_accel.GradientRectifier = lambda *args, **kwargs: made.append(original(*args, **kwargs))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
print("STATS", json.dumps(made[0].stats()))
"""
SCRIPTS = [Path(path) for path in os.environ.get("TIMM_TRAIN_PY", "").split(os.pathsep) if path]

pytestmark = pytest.mark.skipif(not SCRIPTS, reason="set TIMM_TRAIN_PY to one or more copies of timm's train.py")


def patched_command(original, folder):
    """The patched script with its flags, for 512 training images of digits."""
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images[:640], digits.target, strict=False)):
        parent = folder / "data" / ("validation" if index < 128 else "train") / str(label)
        parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).resize((32, 32)).save(parent / f"{index}.png")
    script, patch = folder / "train.py", ROOT / "docs" / "timm-train.patch"
    subprocess.run(["patch", "--fuzz", "0", "-o", script, original, patch], check=True)
    assert len(re.findall(r"^\+[^+]", patch.read_text(), re.MULTILINE)) == 2
    flags = (
        f"--data-dir {folder}/data --output {folder} --experiment run --model test_resnet --num-classes 10 "
        "--img-size 32 --device cpu -b 16 -j 1 --opt adamw --lr 3e-3 --warmup-epochs 0 --scale 0.8 1 --hflip 0 "
        "--mixup 0.2 --cutmix 1 --reprob 0.25 --model-ema --clip-grad 1 --grad-accum-steps 2 --channels-last"
    )
    return [script, *flags.split()]


def check_run(command, epochs):
    stats = json.loads(python("-c", OBSERVER, *command).split("STATS")[1])
    assert stats["steps"] == epochs * 512 // 32
    assert 0.53 < stats["filtered_rows"] / (epochs * 512) < 0.67
    assert stats["conflict_rate"] > 0


def test_trains_and_resumes(tmp_path):
    command, last = patched_command(SCRIPTS[0], tmp_path), tmp_path / "run" / "last.pth.tar"
    check_run([*command, "--epochs", 2], epochs=2)
    check_run([*command, "--epochs", 3, "--resume", last], epochs=1)
    for use_ema in (False, True):
        timm.models.load_checkpoint(timm.create_model("test_resnet", num_classes=10), str(last), use_ema=use_ema)


@pytest.mark.parametrize("script", SCRIPTS, ids=str)
def test_trains_in_bf16_when_compiled(script, tmp_path):
    options = ["--amp", "--amp-dtype", "bfloat16", "--torchcompile", "aot_eager", "--epochs", 1]
    check_run([*patched_command(script, tmp_path), *options], epochs=1)
