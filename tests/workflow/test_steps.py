"""`calibrate` and `threshold`, in Python and as commands."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from fgr_accel import calibrate, load_calibrated, open_images, threshold
from fgr_accel._core.models import last_layers
from fgr_accel.calibrators import TemperatureScaling, VectorScaling
from fgr_accel.cli import main
from fgr_accel.decisions import AcceptThreshold
from fgr_accel.deployment import check
from fgr_accel.hub import Checkpoint, Preprocessing, load_checkpoint
from fgr_accel.predictions import Predictions, collect
from tests.cli.helpers import json_lines
from tests.experiments.common import NAMES, picture, write_photos
from tests.helpers import synthetic
from tests.hub.models import make
from tests.hub.test_tasks import text_model

pytestmark = pytest.mark.usefixtures("folders")


def run(command):
    return main(command.split())


def test_the_steps_raise_no_warning_and_the_commands_print_the_summary(capsys):
    with warnings.catch_warnings(action="error", category=UserWarning):
        first = calibrate("plain", "held-out")
        second = threshold(first, "fresh", precision=0.9)
    assert (first.accept, second.accept.reachable, second.model) == (None, True, first.model)
    assert run("calibrate plain --data held-out --out out") == 0
    assert first.summary() in capsys.readouterr().out
    assert run("threshold out --data fresh --precision 0.9") == 0
    assert second.summary() in capsys.readouterr().out
    assert load_calibrated("out").summary() == second.summary()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_auto_keeps_to_what_plain_timm_can_serve_and_the_card_vouches_for_no_guesser():
    logits, labels = synthetic(600, 3)
    summaries = [
        calibrate(nn.Identity(), [(logits, labels)], foldable=foldable).summary() for foldable in (None, False)
    ]
    assert ["structured_vector" in summary for summary in summaries] == [False, True]
    calibrate(nn.Identity(), [(logits, labels.flip(0))]).save("out")
    assert "cannot be shown to beat chance" in Path("out/README.md").read_text(encoding="utf-8")


def test_a_plain_module_with_a_list_of_batches_is_calibrated_checked_and_folded():
    def network():
        return nn.Sequential(
            nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
        )

    module, images = network().eval(), torch.randn(400, 3, 1, 1) + 0.1 * torch.randn(400, 3, 4, 4)
    module[-1].weight.data *= 10
    labels = torch.multinomial((module(images) / 2).softmax(1), 1)[:, 0]
    model = calibrate(module, [(images[:200], labels[:200])], method=TemperatureScaling(), labels=["a", "b", "c"])
    expected = TemperatureScaling().fit(module(images[:200]), labels[:200])
    assert model.calibrator.temperature == pytest.approx(expected.temperature)
    assert [check(model, model.reference, [images[200:] + shift]).changed for shift in (0, 5)] == [False, True]
    model.save("own")
    assert json.loads(Path("own/calibration.json").read_text())["folded"]
    assert torch.equal(load_calibrated("own", model=network())(images), model(images))


def test_one_labelled_folder_is_split_for_the_calibrator_and_the_threshold():
    write_photos("held-out", 25, first=200)
    Path("held-out/_none").mkdir()
    for index in range(6):
        Image.new("RGB", (16, 16), (9 * index, 120, 250)).save(f"held-out/_none/{index}.png")
    model = calibrate("plain", "held-out", precision=0.8)
    assert model.accept.measured["rows"] == 103
    assert 97 <= model.reference.images == len(model.digests.calibrated) <= 103
    batches = list(open_images("held-out", "plain", no_class=True, batch_size=1))
    pairs = sorted(((image[0], label[0]) for image, label in batches if label >= 0), key=lambda pair: int(pair[1]))
    model = calibrate("plain", torch.utils.data.DataLoader(pairs, 32, shuffle=True), precision=0.8)
    assert (model.reference.images, model.accept.measured["rows"]) == (100, 100)
    assert model.reference.statistics.class_counts.min() > 15


def two_of_the_classes():
    for name in NAMES[1::2]:
        for file in Path("fresh", name).iterdir():
            file.unlink()


@pytest.mark.parametrize("library", ["timm", "transformers", "distilled"])
def test_only_the_classes_of_the_data_are_kept(library, capsys):
    (model, preprocessing), images = make(library, 4), torch.randn(5, 3, 16, 16)
    logits = collect(model, open_images("held-out", Checkpoint(model, Preprocessing(preprocessing), NAMES))).logits
    for layer in last_layers(model):  # a model that always gives one answer cannot seem to have its classes mixed up
        layer.bias.data[0] += 2 * logits.abs().max()
    calibrate(model, "held-out", method="none", labels=NAMES, preprocessing=preprocessing).save("wide")
    two_of_the_classes()
    assert run("measure wide --data fresh") == 0
    assert "--only-classes removes them" in capsys.readouterr().out
    assert run("calibrate wide --data fresh --only-classes --method none --out narrow") == 0
    assert "Kept only the model's outputs for these 2 classes" in capsys.readouterr().out
    narrow = load_calibrated("narrow")
    assert (narrow.labels, narrow.reference.images) == (NAMES[::2], 50)
    torch.testing.assert_close(narrow(images), load_calibrated("wide")(images)[:, ::2].log_softmax(1))


def test_several_outputs_stand_for_one_folder():
    for label in range(4):
        Path("halves", name := "red" if label % 2 else "other").mkdir(parents=True, exist_ok=True)
        for seed in range(20):
            picture(label, 300 + seed).save(f"halves/{name}/{label}-{seed}.png")
    Path("map.csv").write_text("folder,output\nred,class1\nred,class10\nother,class0\nother,class2\n")
    assert run("calibrate plain --data halves --class-map map.csv --method none --out merged") == 0
    wide, merged = load_checkpoint("plain").model, timm.create_model("local-dir:merged", pretrained=True).eval()
    images = torch.cat([inputs for inputs, _ in open_images("fresh", "plain")])
    exact = wide(images).softmax(1).view(-1, 2, 2).sum(1)
    assert load_calibrated("merged").labels == ["other", "red"]
    assert (merged(images).softmax(1) - exact).abs().mean() < 0.01
    with pytest.raises(ValueError, match="several outputs"):
        collect(wide, open_images("halves", "plain", class_map="map.csv"))


def test_a_model_without_a_calibrator_predicts_and_names_match_as_everywhere(capsys):
    Path("fresh/class0").rename("fresh/CLASS0")
    assert run("predict plain fresh --out p.csv") == 0
    table = pd.read_csv("p.csv")
    assert table.label.equals(table.prediction)
    assert Predictions.load("p.csv").classes == NAMES


def test_a_threshold_for_a_predictions_file(capsys):
    logits, labels = synthetic(2000, 3, temperature=1)
    table = pd.DataFrame(logits.numpy(), columns=["logit_cat", "logit_dog", "logit_owl"])
    table.assign(label=np.array(["cat", "dog", "owl"])[labels]).to_csv("p.csv", index=False)
    table.iloc[:, ::-1].to_csv("new.csv", index=False)
    assert run("threshold p.csv --precision 0.8 --coverage 0.9 --per-class --out rules") == 0
    expected = AcceptThreshold(0.8).fit(logits, labels)
    assert AcceptThreshold.load("rules/accept.safetensors").margin == pytest.approx(expected.margin)
    capsys.readouterr()
    assert run("predict rules/accept.safetensors new.csv --json") == 0
    assert [row["accept"] for row in json_lines(capsys.readouterr().out)] == expected(logits).tolist()
    assert run("threshold p.csv --precision 0.8 --out model") == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_text_model_gets_a_threshold_from_its_predictions(capsys):
    (network, tokenizer), words = text_model(), np.array(["good", "bad", "film", "a"])
    texts = [" ".join(words[row]) for row in torch.randint(4, (600, 6))]
    inputs = dict(tokenizer(texts, return_tensors="pt"))
    batch = inputs | {"labels": torch.multinomial((3 * network(**inputs).logits).softmax(1), 1)[:, 0]}
    model = calibrate(network, [batch], method=VectorScaling(), tokenizer=tokenizer)
    model.save("text")
    collect(network, [batch]).save("own.safetensors")
    assert run("threshold text --data own.safetensors --coverage 0.9") == 1
    assert "--no-calibrated" in capsys.readouterr().err
    assert run("threshold text --data own.safetensors --coverage 0.9 --no-calibrated") == 0
    assert torch.equal(
        load_calibrated("text").decide(inputs).sets, threshold(model, [batch], coverage=0.9).decide(inputs).sets
    )
