"""docs/timm-train.patch, applied to a script with the shape of timm's train.py, and to any copies in TIMM_TRAIN_PY."""

import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import timm
from PIL import Image
from sklearn.datasets import load_digits

from fgr_accel import GradientRectifier
from tests.helpers import ROOT

SCRIPTS = [Path(path) for path in os.environ.get("TIMM_TRAIN_PY", "").split(os.pathsep) if path]
STAND_IN = Path(__file__).with_name("timm_shaped_train.py")


def patched_command(original, folder):
    """The patched script with its flags, for 256 training images of digits."""
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images[:288], digits.target, strict=False)):
        parent = folder / "data" / ("validation" if index < 32 else "train") / str(label)
        parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).resize((32, 32)).save(parent / f"{index}.png")
    script, patch = folder / "train.py", ROOT / "docs" / "timm-train.patch"
    subprocess.run(["patch", "--fuzz", "0", "-o", script, original, patch], check=True)
    assert len(re.findall(r"^\+[^+]", patch.read_text(), re.MULTILINE)) == 2
    flags = (
        f"--data-dir {folder}/data --output {folder} --experiment run --model test_resnet --num-classes 10 "
        "--img-size 32 --device cpu --batch-size 16 -j 1 --opt adamw --lr 3e-3 --warmup-epochs 0 "
        "--mixup 0.2 --cutmix 1 --reprob 0.25 --model-ema --clip-grad 1 --grad-accum-steps 2 --channels-last"
    )
    return [script, *flags.split()]


@pytest.fixture
def check_run(monkeypatch):
    made = []
    monkeypatch.setattr("fgr_accel.GradientRectifier", lambda *args: made.append(GradientRectifier(*args)))

    def check(command, epochs):
        monkeypatch.setattr("sys.argv", list(map(str, command)))
        runpy.run_path(str(command[0]), run_name="__main__")
        stats = made[-1].stats()
        made.pop().remove()
        assert stats["steps"] == epochs * 256 // 32
        assert 0.5 < stats["filtered_rows"] / (epochs * 256) < 0.7
        assert stats["cosine"] != 0

    return check


@pytest.mark.parametrize("script", [STAND_IN, *SCRIPTS], ids=lambda path: path.name)
def test_trains_and_resumes(script, check_run, tmp_path):
    command, last = patched_command(script, tmp_path), tmp_path / "run" / "last.pth.tar"
    check_run([*command, "--epochs", 2], epochs=2)
    check_run([*command, "--epochs", 3, "--resume", last], epochs=1)
    for use_ema in (False, True):
        timm.models.load_checkpoint(timm.create_model("test_resnet", num_classes=10), str(last), use_ema=use_ema)


@pytest.mark.slow
@pytest.mark.parametrize("script", [STAND_IN, *SCRIPTS], ids=lambda path: path.name)
def test_trains_in_bf16_when_compiled(script, check_run, tmp_path):
    options = ["--amp", "--amp-dtype", "bfloat16", "--torchcompile", "aot_eager", "--epochs", 1]
    check_run([*patched_command(script, tmp_path), *options], epochs=1)
