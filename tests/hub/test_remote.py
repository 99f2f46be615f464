"""Pushes and pulls through the real client, in a new process, against a Hub on the loopback address."""

import json
from types import SimpleNamespace

import pytest
import torch

from fgr_accel import Calibrated, save_calibrated
from fgr_accel.cli import main
from fgr_accel.hub import ImageDigests
from fgr_accel.predictions import Predictions
from tests.cli.helpers import checkpoint_and_photos
from tests.helpers import ROOT, python, synthetic
from tests.hub.models import NAMES, SMALL_RESNET, fitted, make

LEFTOVERS = {"pytorch_model.bin": b"older weights", "adapter_model.safetensors": b"", "processor_config.json": b"{}"}
JOURNEY = """
import json, pytest, runpy, sys, timm, torch
from fgr_accel import Calibrated, load_calibrated
from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.cli import main
from fgr_accel.decisions import PredictionSets
from fgr_accel.deployment import Reference
from fgr_accel.hub import push_to_hub
from fgr_accel.hub._remote import check_push
from tests.hub.test_tasks import NAMES, TEXTS, fitted, text_model

images = torch.ones(1, 3, 16, 16)
assert main(["push", "timm", "me/timm"]) == 0
load_calibrated("transformers").push_to_hub("me/transformers", private=False)
outputs = {host: load_calibrated(f"me/{host}")(images).tolist() for host in ("timm", "transformers")}
assert load_calibrated("me/transformers").transform and load_calibrated("me/timm").labels == ["cat", "dog", "owl"]
assert timm.create_model("hf-hub:me/timm", pretrained=True).num_classes == 3

changed = load_calibrated("me/timm")
changed.calibrator = TemperatureScaling().fit([[2, 0, 0], [0, 1, 0], [1, 0, 0]], [0, 1, 2])
changed.push_to_hub("me/timm", private=False)
assert load_calibrated("me/timm").calibrator.kind == "temperature"
assert load_calibrated("me/timm", revision=f"{1:040x}")(images).tolist() == outputs["timm"]

decided = load_calibrated("me/timm")
batch, labels = torch.randn(40, 3, 16, 16), torch.arange(40) % 3
decided.reference = Reference().fit(decided, [(batch, labels)])
decided.sets = PredictionSets().fit(decided(batch), labels)
decided.push_to_hub("me/decided")
pulled = load_calibrated("me/decided")
assert pulled.reference.images == 40 and torch.equal(pulled.sets(pulled(batch)), decided.sets(decided(batch)))
changed.push_to_hub("me/decided")
assert (load_calibrated("me/decided").reference, load_calibrated("me/decided").sets) == (None, None)

for source, message in (("me/bare", "has no calibrator.safetensors"), ("me/absent", "Check the name")):
    with pytest.raises(OSError, match=message):
        load_calibrated(source)

for repo_id, token in (("me/new", None), ("lab/new", None), ("new", None), ("others/new", "scoped")):
    check_push(repo_id, token)
refusals = ("me/new", "reader", "only read"), ("me/new", "old", "not accept"), ("others/new", None, "me or Lab")
for repo_id, token, message in refusals:
    with pytest.raises(ValueError, match=message):
        check_push(repo_id, token)
with pytest.warns(UserWarning, match="could not be checked"):
    check_push("me/new", "hasty")
with pytest.raises(ConnectionError, match="Try again"):
    push_to_hub("timm", "me/dropped")

assert main("calibrate me/transformers-source --data photos --method none --out derived".split()) == 0
for push in (lambda: push_to_hub("derived", "me/transformers-source"), lambda: check_push("transformers-source", None)):
    with pytest.raises(ValueError, match="exists and is public"):
        push()
push_to_hub("derived", "me/transformers-source", private=False)
push_to_hub("derived", "me/derived")

model, tokenizer = text_model()
sent = Calibrated(model, fitted(), labels=NAMES, tokenizer=tokenizer)
sent.push_to_hub("me/text", fold=True)
sides = (sent, load_calibrated("me/text"))
texts = [side(**side.tokenizer(TEXTS, padding=True, return_tensors="pt")).tolist() for side in sides]

del sys.argv[0]  # the recipe and its flags follow
runpy.run_path(sys.argv[0], run_name="__main__")
print(json.dumps([outputs, texts]))
"""


@pytest.fixture(scope="module")
def journey(hub, tmp_path_factory):
    """One process serves all the tests, since starting it takes most of the time."""
    tmp_path = tmp_path_factory.mktemp("journey")
    expected, (logits, labels) = {}, synthetic(classes=3)
    for host in ("timm", "transformers"):
        (model, preprocessing), calibrator = make(host), fitted()
        held_out = Predictions(logits=logits, labels=labels, classes=NAMES)
        options = {"evaluation": held_out, "evaluated_on": "données, 12/03/2026", "digests": ImageDigests([1, 2])}
        save_calibrated(model, calibrator, tmp_path / host, preprocessing=preprocessing, **options)
        (tmp_path / host / "secret.txt").write_text("stays here")
        expected[host] = Calibrated(model, calibrator)(torch.ones(1, 3, 16, 16)).tolist()
    hub.commits = {"me/bare": [{}], "me/transformers": [{"README.md": b"---\nlicense: mit\n---\nWritten on the Hub\n"}]}
    source = {path.name: path.read_bytes() for path in (tmp_path / "transformers").iterdir()}
    hub.commits["me/transformers-source"] = [source | LEFTOVERS | {"notes.txt": b"mine"}]
    checkpoint_and_photos(tmp_path, 15)

    recipe = [ROOT / "recipes" / "train_fgr.py", "--epochs", 3, "--lr", 0.01, "--severities", 1, "--gamma", 1]
    recipe += ["--model-args", json.dumps(SMALL_RESNET), "--push-to-hub", "me/digits"]
    outputs, texts = json.loads(python("-c", JOURNEY, *recipe, env=hub.environment, cwd=tmp_path).splitlines()[-1])
    return SimpleNamespace(folder=tmp_path, expected=expected, outputs=outputs, texts=texts)


def test_there_and_back(hub, journey):
    assert journey.outputs == journey.expected
    assert hub.private["me/timm"]
    assert (len(hub.commits["me/timm"]), len(hub.commits["me/transformers"])) == (3, 2)
    unsent = {path.name for path in (journey.folder / "timm").iterdir()} ^ set(hub.commits["me/timm"][1])
    assert unsent == {"secret.txt", "image_digests.safetensors"}
    card = hub.commits["me/transformers"][1]["README.md"].decode()
    for text in ("license: mit", "Written on the Hub", 'load_calibrated("me/transformers")', "model-index", "folded"):
        assert text in card
    assert b"model-index" not in hub.commits["me/timm"][2]["README.md"]
    before, after = hub.commits["me/transformers-source"]
    assert before.keys() - after.keys() == {*LEFTOVERS, "unfolded_head.safetensors", "image_digests.safetensors"}
    assert b"base_model" not in after["README.md"]
    assert b"base_model: me/transformers-source\n" in hub.commits["me/derived"][1]["README.md"]


def test_a_text_model_goes_to_the_hub_and_back(journey):
    assert torch.allclose(*torch.tensor(journey.texts), atol=1e-4)


@pytest.mark.usefixtures("journey")
def test_the_recipe_pushes(hub):
    (_, files) = hub.commits["me/digits"]
    assert hub.private["me/digits"]
    assert b"mean of shifts" in files["README.md"]
    assert {"model.safetensors", "calibrator.safetensors", "reliability.png"} < files.keys()
    assert files["reliability.png"].startswith(b"\x89PNG")


def test_a_missing_token_is_named_before_anything_is_sent(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    monkeypatch.setattr("huggingface_hub.HfApi", lambda **_: pytest.fail("the Hub was called"))
    assert main(["push", str(tmp_path), "me/model"]) == 1
    assert "no calibrator" in capsys.readouterr().err
    save_calibrated(make("timm")[0], fitted(), tmp_path)
    assert main(["push", str(tmp_path), "me/model"]) == 1
    assert "hf auth login" in capsys.readouterr().err
