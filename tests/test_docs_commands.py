"""The shell blocks of the README and the manual, run on a small model and made-up photographs.

Every `fgr-accel` command runs as it is written, in the order of its page. So does the README's training, on a smaller
model. The other scripts would take minutes or hours, so only their files and flags are checked.
"""

import argparse
import contextlib
import itertools
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

from fgr_accel import calibrate
from fgr_accel.cli import main
from tests.experiments.common import NAMES, OWN, perfect_model, picture, write_photos
from tests.helpers import ROOT, synthetic

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMALLER = "--no-pretrained --model test_resnet --image-size 16 --epochs 6 --lr 0.01 --batch-size 32 --shifts none"
OTHER_TOOLS = {"cp", "hf", "pip", "sbatch", "sed", "source"}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line.partition(" > ")[0], comments=True))]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """All that the pages take the reader to have."""
    with contextlib.chdir(root := tmp_path_factory.mktemp("manual")):
        torch.manual_seed(0)
        model, extra = perfect_model(), {"label_names": NAMES}
        for name in ("timm/resnet18.a1_in1k", "me/my-model"):  # a folder of that name stands in for the Hub's
            timm.models.save_for_hf(model, name, extra, safe_serialization=True, data_config=OWN)
        settings = argparse.Namespace(
            model="test_resnet", num_classes=4, img_size=16, mean=[0.2], std=[0.1], crop_pct=1.0
        )
        torch.save({"state_dict": model.state_dict(), "args": settings}, "model_best.pth.tar")
        for number, (name, each) in enumerate({"held-out": 25, "labelled": 40, "test": 10, "photos": 100}.items()):
            write_photos(name, each, first=200 * number)
        for name in NAMES[:2]:
            shutil.copytree(f"held-out/{name}", f"my-classes/{name}")
        for number, name in enumerate(["traffic", "week1", "week2", "week3"]):
            Path(name).mkdir()
            for index in range(60):
                tinted = np.asarray(picture(index % 4, 5000 + 100 * number + index)) + np.array([0, 0, 60], "u1")
                Image.fromarray(tinted).save(f"{name}/{index}.png")
        logits, labels = synthetic(2000, 3, temperature=1)
        pd.DataFrame(logits.numpy()).add_prefix("logit_").assign(label=labels).to_csv("scores.csv", index=False)
        np.savez("risks.npz", logits=logits[:, 1] - logits[:, 0], labels=labels == 1)
        calibrate("me/my-model", "held-out").save("calibrated")
    return root


@pytest.fixture
def _as_a_reader(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "token")
    monkeypatch.setattr("fgr_accel.hub._remote._commit", lambda *_: "pushed")  # tests/hub has the real client


def sort_as_the_reader_would(words):
    """What the reader does between the commands: sort the images of --to-label, or label some."""
    for flag, name in itertools.pairwise(words):
        if flag != "--labelled":
            continue
        for number, path in enumerate(list(Path(name).glob("*/*.png")) or Path("traffic").iterdir()):
            index = int(path.stem.split("-")[-1])
            Path("sorted", NAMES[index % 4]).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, f"sorted/{NAMES[index % 4]}/{number}-{index}.png")
        shutil.rmtree(name, ignore_errors=True)
        Path("sorted").rename(name)


def check_script(words):
    """Its files exist, and it has each of its flags."""
    script = next(word for word in words if word.endswith(".py"))
    for word in words:
        if word.startswith(("recipes/", "benchmarks/", "tools/")):
            assert (ROOT / word).exists(), word
    return script, {word for word in words[words.index(script) :] if word.startswith("--")}


@pytest.mark.usefixtures("_as_a_reader")
@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_commands_of_a_page(page, capsys, monkeypatch):
    for words in commands_of(page):
        if "fgr_accel.cli" in words:  # under a launcher, which tests/cli covers
            words = ["fgr-accel", *words[words.index("fgr_accel.cli") + 1 :]]
        if words[0] == "fgr-accel":
            sort_as_the_reader_would(words)
            status = main(words[1:])
            assert status == 0 or (words[1] == "check" and status > 2), (words, capsys.readouterr().err)
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(encoding="utf-8")
        elif words[0] not in OTHER_TOOLS:
            script, flags = check_script(words)
            trains = page.name == "README.md"
            monkeypatch.setattr("sys.argv", [script, *words[2:], *SMALLER.split()] if trains else [script, "--help"])
            if script.startswith("recipes/"):
                with contextlib.nullcontext() if trains else pytest.raises(SystemExit, match="0"):
                    runpy.run_path(str(ROOT / script), run_name="__main__")
            known = capsys.readouterr().out if script.startswith("recipes/") else (ROOT / script).read_text("utf-8")
            assert trains or all(flag in known for flag in flags), words


@pytest.mark.usefixtures("_as_a_reader")
def test_the_five_lines_of_the_readme():
    code = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    names = {"image": picture(0, 9000)}
    exec(code, names)
    assert (len(code.splitlines()), names["answers"]) == (5, ["accept"])
    assert json.loads(Path("calibrated/calibration.json").read_text())["decisions"]
