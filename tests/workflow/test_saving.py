"""What a save keeps, and what it refuses."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors import safe_open
from safetensors.torch import load_file

from fgr_accel import Calibrated, calibrate, load_calibrated, save_calibrated, threshold
from fgr_accel.calibrators import PlattScaling, list_calibrators
from fgr_accel.cli import main
from fgr_accel.hub import _checkpoint, _layout, load_checkpoint
from tests.experiments.common import NAMES
from tests.helpers import ROOT, risks
from tests.hub.models import DATA_CONFIG, PHOTO, fitted, make
from tests.hub.test_loader import Tied
from tests.hub.test_tasks import text_model

pytestmark = [pytest.mark.usefixtures("folders"), pytest.mark.filterwarnings("ignore::UserWarning")]


def contents(folder):
    """Each file's bytes. A safetensors header lists its keys in no fixed order, so those files are read."""
    found = {}
    for path in filter(Path.is_file, Path(folder).iterdir()):
        found[path.name] = path.read_bytes()
        if path.name.endswith("config.json"):  # a tokenizer notes how it was loaded
            config = json.loads(found[path.name])
            found[path.name] = {key: config[key] for key in config.keys() - {"is_local", "local_files_only"}}
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                tensors = {name: tensor.numpy().tobytes() for name, tensor in load_file(path).items()}
                found[path.name] = file.metadata(), tensors
    return found


def assert_copies_whole(folder, **options):
    load_calibrated(folder, **options).save("copy")
    copy, first = contents("copy"), contents(folder)
    for name in copy.keys() | first.keys():
        assert copy[name] == first[name], name


@pytest.mark.parametrize("method", [name for name in list_calibrators() if not name.startswith(("robust", "platt"))])
def test_a_loaded_checkpoint_is_saved_whole_with_every_calibrator(method):
    options = {"prevalence": [0.4, 0.2, 0.2, 0.2]} if method == "prior_shift" else {}
    threshold(calibrate("model", "held-out", method=method, folds=2, **options), "fresh", coverage=0.8).save("first")
    assert_copies_whole("first")


@pytest.mark.parametrize("kind", ["transformers", "distilled", "module", "text", "multi-label", "one logit"])
def test_a_loaded_checkpoint_is_saved_whole_with_every_kind_of_model(kind):
    if kind == "text":
        network, tokenizer = text_model()
        model = Calibrated(network, fitted(), tokenizer=tokenizer)
    elif kind == "multi-label":
        model = Calibrated(make("timm")[0], PlattScaling("multilabel").fit(*risks(500, 3)))
    elif kind == "one logit":
        model = Calibrated(make("timm", 1)[0], fitted(classes=2), labels=["well", "ill"])
    else:
        shutil.rmtree(f"held-out/{NAMES[3]}")
        network, preprocessing = (Tied(), DATA_CONFIG) if kind == "module" else make(kind)
        model = calibrate(network, "held-out", method="vector", labels=NAMES[:3], preprocessing=preprocessing)
        model = threshold(model, [(torch.randn(50, 3, 16, 16), torch.arange(50) % 3)], coverage=0.8)
    model.save("first", metadata={"license": "mit"})
    assert json.loads(Path("first/calibration.json").read_text())["folded"]
    assert_copies_whole("first", model=Tied() if kind == "module" else None)


def test_the_parts_of_a_loaded_checkpoint_bring_the_rest_along():
    threshold("model", "fresh", precision=0.9).save("model")
    with Path("model/README.md").open("a") as card:
        card.write("\nMy own words.\n")
    loaded = load_calibrated("model")
    save_calibrated(loaded.model, loaded.calibrator, "copy")
    assert contents("copy") == contents("model")
    assert json.loads(Path("copy/config.json").read_text())["owner"] == "us"


@pytest.mark.parametrize("name", ["checkpoint-1", "shift-aware-1", "folded-1", "module-1"])
def test_a_checkpoint_of_the_first_release_is_saved_whole(name):
    source, module = ROOT / "tests" / "formats" / name, lambda: Tied() if name == "module-1" else None
    old, images = load_calibrated(source, model=module()), torch.rand(2, 3, 16, 16)
    old.save("copy")
    new = load_calibrated("copy", model=module())
    assert set(_layout.files_in(source)) - set(_layout.files_in(Path("copy"))) <= {"unfolded.safetensors"}
    assert (new.labels, new.summary(), torch.equal(new(images), old(images))) == (old.labels, old.summary(), True)


def test_a_save_in_place_keeps_the_keys_that_the_user_added():
    assert main(["calibrate", "plain", "--data", "held-out", "--out", "plain"]) == 0
    config = json.loads(Path("plain/config.json").read_text())
    assert (config["owner"], list(config["label_descriptions"])) == ("us", NAMES)
    assert not list(Path("plain").glob("replaced*"))


def test_a_save_does_not_undo_one_that_came_after_its_load():
    loaded = load_calibrated("model")
    for coverage in (0.8, 0.9):  # its own saves are no obstacle
        threshold(loaded, "fresh", coverage=coverage).save("model")
    calibrate("plain", "held-out", method="vector").save("model")
    with pytest.raises(ValueError, match="would undo that"):
        threshold(loaded, "fresh", precision=0.9).save("model")
    assert load_calibrated("model").calibrator.kind == "vector"
    assert load_calibrated("model/replaced-1").sets.settings["coverage"] == 0.9


def test_another_model_is_kept_or_refused_in_python_too():
    before, other = contents("model"), make("timm")[0]
    assert contents(save_calibrated(other, fitted(), "model")) == before
    with pytest.raises(ValueError, match="holds another model"):
        save_calibrated(other, fitted(), "plain")


def test_a_run_folder_stands_for_its_checkpoint():
    shutil.copytree("model", "run/ce-seed0/checkpoint")
    threshold("run", "fresh", coverage=0.8).save("run")
    assert (os.listdir("run"), load_calibrated("run").sets is None) == (["ce-seed0"], False)


def test_the_next_save_clears_what_a_killed_first_one_left(monkeypatch):
    model, replace = load_calibrated("model"), os.replace

    def killed_at_the_last_step(source, target):
        if Path(target).name == "out":
            shutil.copytree("first", "second")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", killed_at_the_last_step)
        model.save("first/out")
    assert len(list(Path("second").rglob("model.safetensors"))) == 1
    model.save("second/out")
    assert os.listdir("second") == ["out"]


def test_no_file_of_an_adapter_or_a_processor_outlasts_a_save():
    peft = pytest.importorskip("peft")
    for part in (parts := make("transformers", 4)):
        part.save_pretrained("base")
    base = type(parts[0]).from_pretrained(os.path.abspath("base"))
    peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).save_pretrained(
        "lora"
    )
    model = calibrate("lora", "held-out", method=fitted(classes=4), labels=NAMES)
    Path("lora/processor_config.json").write_text('{"image_processor": {"image_mean": [0.9, 0.9, 0.9]}}')
    kept = model.save("lora")
    assert {"adapter_model.safetensors", "processor_config.json"} <= set(os.listdir(kept)) - set(os.listdir("lora"))
    served = transformers.pipeline("image-classification", "lora")(PHOTO)[0]["score"]
    assert served == pytest.approx(float(model.decide(model.transform(PHOTO)[None]).probabilities.max()), abs=1e-5)
    card = ModelCard.load("lora/README.md")
    assert (os.getcwd() in card.content, card.data.library_name) == (False, "transformers")


def test_a_checkpoint_opens_after_its_library_has_renamed_the_layers(monkeypatch):
    """Other names put the tensors in another order, which changes the hash of the weights."""
    threshold("model", "fresh", precision=0.9).save("model")
    monkeypatch.setattr(_checkpoint, "weights_digest", lambda _: "another")
    loaded = load_calibrated("model")
    assert None not in (loaded.accept, loaded.reference, load_checkpoint("model").calibrator)


def test_a_transformers_model_is_not_saved_without_its_processor():
    with pytest.raises(ValueError, match="image processor is not known"):
        save_calibrated(make("transformers")[0], fitted(), "out")
    assert not Path("out").exists()
