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


@pytest.mark.skipif("TIMM_TRAIN_PY" not in os.environ, reason="set TIMM_TRAIN_PY to a copy of timm's train.py")
def test_trains_and_resumes(tmp_path):
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images[:640], digits.target, strict=False)):
        folder = tmp_path / "data" / ("validation" if index < 128 else "train") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).resize((32, 32)).save(folder / f"{index}.png")
    script, patch = tmp_path / "train.py", ROOT / "docs" / "timm-train.patch"
    subprocess.run(["patch", "-o", script, Path(os.environ["TIMM_TRAIN_PY"]), patch], check=True)
    assert len(re.findall(r"^\+[^+]", patch.read_text(), re.MULTILINE)) == 2

    flags = (
        f"--data-dir {tmp_path}/data --output {tmp_path} --experiment run --model resnet10t --num-classes 10 "
        "--img-size 32 --device cpu -b 16 -j 1 --opt adamw --lr 3e-3 --warmup-epochs 0 --scale 0.8 1 --hflip 0 "
        "--mixup 0.2 --cutmix 1 --reprob 0.25 --model-ema --clip-grad 1 --grad-accum-steps 2 --channels-last"
    ).split()
    last = tmp_path / "run" / "last.pth.tar"
    for more, epochs in ((["--epochs", 3], 3), (["--epochs", 5, "--resume", last], 2)):
        stats = json.loads(python("-c", OBSERVER, script, *flags, *more).split("STATS")[1])
        print(stats)
        assert stats["steps"] == epochs * 512 // 32
        assert 0.55 < stats["filtered_rows"] / (epochs * 512) < 0.65
        assert stats["conflict_rate"] > 0
    for use_ema in (False, True):
        timm.models.load_checkpoint(timm.create_model("resnet10t", num_classes=10), str(last), use_ema=use_ema)
