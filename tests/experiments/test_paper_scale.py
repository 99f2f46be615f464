"""Each config's paper-scale settings, with its real network at its real input size, for two steps on made-up data.

The weights are random, since nothing is downloaded. Of a config's methods, the last one runs.
"""

import json
import math
import shutil

import pytest
import transformers

from fgr_accel.data._catalogue import write_miniature
from fgr_accel.experiments import Config, run_experiment
from fgr_accel.experiments._experiment import SweepExperiment
from fgr_accel.experiments._flags import read_settings
from fgr_accel.experiments._sweeps import _colored_mnist as colored_mnist
from fgr_accel.experiments._sweeps._plan import Plan, Study
from tests.helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
CONFIGS = {path.stem: read_settings(path) for path in sorted((ROOT / "recipes" / "configs").glob("*.yaml"))}
del CONFIGS["cifar10_small"]  # it is for a laptop, and has no paper scale
GRIDS = [name for name, stored in CONFIGS.items() if "study" not in stored.get("reproduce", {})]


def without_download(model, root):
    """A folder with the architecture of a transformers model on the Hub."""
    folder = root / "model"
    if model == "transformers:facebook/dinov2-small":
        shape = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14, image_size=518)
        shape.save_pretrained(folder)
        transformers.BitImageProcessor(size={"shortest_edge": 256}).save_pretrained(folder)
    elif model == "transformers:distilbert/distilbert-base-uncased":
        shutil.copytree(root / "civilcomments_v1.0" / "model", folder)  # for its tokenizer
        transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()).save_pretrained(folder)
    else:
        return model
    return f"transformers:{folder}"


def two_steps(name, root):
    stored = CONFIGS[name] | {"reproduce": CONFIGS[name].get("reproduce", {"title": name})}
    paper = Plan.of(stored, "paper", {}).variants[-1]
    write_miniature(paper.data, root)
    short = {"method": paper.method[-1:], "seed": 0, "gamma": paper.gamma[0], "epochs": 1, "fgr_start": 0}
    short |= {"data_root": str(root), "workers": 0, "severities": 5, "save_checkpoint": False, "compare": []}
    batch = 4 if Config(method=short["method"]).penalties() else 2
    short |= {"batch_size": batch, "max_images": 2 * batch, "domains_per_batch": 2 if batch == 4 else None}
    if paper.checkpoint is None:
        short |= {"model": without_download(paper.model, root), "pretrained": False}
    if paper.shifts and "shifts" in stored and not paper.train_domain:
        short["shifts"] = "fog"
    elif paper.train_domain:
        short["shifts"] = "none"
    return paper.model_dump(exclude_unset=True) | short


@pytest.mark.parametrize("name", GRIDS)
def test_two_steps(name, tmp_path):
    settings = two_steps(name, tmp_path)
    if settings.get("checkpoint"):
        first = two_steps(settings["data"], tmp_path) | {"method": "ce", "save_checkpoint": True}
        settings["checkpoint"] = str(run_experiment(Config(**first, output=str(tmp_path / "first"))) / "ce-seed0")
    experiment = SweepExperiment(Config(**settings), tmp_path / "sweep")
    experiment.complete([(settings["method"][0], 0)])
    (log,) = tmp_path.glob("sweep/trained/*/log.json")
    (epoch,) = json.loads(log.read_text())["epochs"]
    assert math.isfinite(epoch["loss"])
    assert len(experiment.results(settings["method"][0], 0)["test"]) > 1
    shutil.rmtree(tmp_path)  # a state is up to a gigabyte


def test_two_steps_on_colored_mnist(tmp_path):
    colored_mnist.write_miniature(tmp_path)
    settings = Study(CONFIGS["colored_mnist"], "paper", {"data_root": str(tmp_path), "steps": 2}).settings
    for job in colored_mnist.jobs(settings)[:3]:
        assert math.isfinite(colored_mnist.run(settings, job)["mean_ece"])
