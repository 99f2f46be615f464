import json

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

from fgr_accel import metrics
from fgr_accel.experiments import Config, parse_config, run_experiment
from fgr_accel.experiments._loop import parameter_groups
from fgr_accel.hub import load_checkpoint
from fgr_accel.predictions import Predictions
from tests.experiments.common import run_and_kill
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"channels": [8, 8, 16, 16], "stem_width": 8, "output_stride": 8}
# With under 40 held-out images, a run may end at chance.
QUICK = {"model_args": SMALL, "epochs": 2, "max_images": 18, "batch_size": 4, "severities": [5], "gamma": [1]}


def flags(**settings):
    for key, value in settings.items():
        yield f"--{key.replace('_', '-')}"
        yield from map(str, value) if isinstance(value, list) else [json.dumps(value).strip('"')]


def run(folder, **settings):
    run_experiment(Config(**{**QUICK, "output": str(folder), **settings}))
    return json.loads((folder / "results.json").read_text())["runs"]


def weights(folder, name="fgr-seed0"):
    """As they were trained, before the calibrator was folded in."""
    return load_checkpoint(folder / name).model.state_dict()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, run(folder, method=["ce", "fgr"], max_images=None, batch_size=48, lr=0.02, gamma=[0, 8, 9])


def test_learns_and_its_results_come_from_its_predictions(finished):
    folder, runs = finished
    for result in runs:
        test = Predictions.load(folder / f"{result['method']}-seed0" / "test.safetensors")
        assert set(test.domains) == {"clean", "gaussian_noise/5", "gaussian_blur/5", "contrast/5"}
        clean = test[test.domains == "clean"]
        assert result["test"]["clean"]["ece"] == metrics.ece(clean.logits, clean.labels, from_logits=True)
        assert result["test"]["clean"]["accuracy"] > 0.4
    assert runs[1]["gamma"] == min(runs[1]["validation"], key=lambda entry: entry["ece"])["gamma"] == 0
    assert runs[1]["validation"][0]["filtered_rows"] > 0
    assert Image.open(folder / "reliability.png").width > 500
    low, high = runs[0]["intervals"]["Clean"]["accuracy"]
    assert low < runs[0]["test"]["clean"]["accuracy"] < high
    assert parse_config(["--config", str(folder / "config.yaml")]).fgr_start == 1


def test_gamma_rises_while_the_model_is_over_confident_and_improving(tmp_path, monkeypatch):
    gaps = iter([0.09, 0.03, 0.05])
    monkeypatch.setattr(
        "fgr_accel.experiments._tasks._classification.summarise",
        lambda *_, **__: {"accuracy": 0.5, **dict.fromkeys(["ece", "overconfidence"], next(gaps))},
    )
    (result,) = run(tmp_path, epochs=1, gamma=[3, 1, 2, 4])
    assert (result["gamma"], [entry["gamma"] for entry in result["validation"]]) == (2, [1, 2, 3])
    chosen = load_file(tmp_path / "fgr-seed0" / "fgr-seed0-gamma2" / "state-1" / "model.safetensors")
    assert all(torch.equal(value, chosen[key]) for key, value in weights(tmp_path).items())


def test_a_large_gap_names_the_cure(tmp_path, monkeypatch, capsys):
    summary = {"accuracy": 0.5, "ece": 0.26, "overconfidence": -0.26}
    monkeypatch.setattr("fgr_accel.experiments._tasks._classification.summarise", lambda *_, **__: summary)
    run(tmp_path, gamma=9, epochs=1, save_checkpoint=False)
    assert "under-confident by 26% on validation images. Lower --gamma from 9" in capsys.readouterr().out


def test_second_stage_trains_the_head_alone(finished, tmp_path):
    (result,) = run(tmp_path, checkpoint=str(finished[0] / "ce-seed0" / "checkpoint"), model_args={})
    before, after = weights(finished[0], "ce-seed0"), weights(tmp_path)
    assert {key for key in before if not torch.equal(before[key], after[key])} == {"fc.weight", "fc.bias"}
    assert result["validation"][0]["steps"] == 4


def test_fine_tuning_on_an_image_folder_gets_a_new_head(finished, tmp_path):
    for index in range(24):
        (tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (90, 70 + index), index).save(tmp_path / "photos" / "ab"[index % 2] / f"{index}.jpg")
    source, data = finished[0] / "ce-seed0" / "checkpoint", str(tmp_path / "photos")
    with pytest.raises(ValueError, match=r"no class 'a'.*new head"):
        run(tmp_path, data=data, checkpoint=str(source))
    run(tmp_path, data=data, model=str(source), image_size=72, workers=1, head_first=False)
    model = timm.create_model(f"local-dir:{tmp_path}/fgr-seed0/checkpoint", pretrained=True)
    assert (model.pretrained_cfg["label_names"], tuple(model.pretrained_cfg["input_size"])) == (["a", "b"], (3, 72, 72))
    assert torch.allclose(model.conv1[0].weight, weights(finished[0], "ce-seed0")["conv1.0.weight"], atol=3e-3)


def test_changed_data_or_weights_are_not_taken_for_a_finished_run(finished, tmp_path):
    for index in range(20):
        (tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), index).save(tmp_path / "photos" / "ab"[index % 2] / f"{index}.png")
    run(tmp_path / "a", data=str(tmp_path / "photos"), pretrained=False)
    Image.new("L", (16, 16)).save(tmp_path / "photos" / "a" / "new.png")
    with pytest.raises(ValueError, match="the data changed"):
        run(tmp_path / "a", data=str(tmp_path / "photos"), pretrained=False)
    torch.save({"state_dict": weights(finished[0], "ce-seed0")}, tmp_path / "best.pth.tar")
    run(tmp_path / "b", checkpoint=str(tmp_path / "best.pth.tar"), image_size=16, save_checkpoint=False)
    torch.save({"state_dict": weights(finished[0])}, tmp_path / "best.pth.tar")
    with pytest.raises(ValueError, match="the weights changed"):
        run(tmp_path / "b", checkpoint=str(tmp_path / "best.pth.tar"), image_size=16, save_checkpoint=False)


def test_a_tracker_gets_every_epoch(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(tmp_path, trackers="tensorboard", fgr_start=0)
    events = accumulator.EventAccumulator(str(tmp_path / "fgr-accel")).Reload()
    assert [event.step for event in events.Scalars("fgr-seed0-gamma1/conflict_rate")] == [1, 2]


def test_a_transformer_in_all_scope_with_accumulation_and_bf16(tmp_path):
    arguments = {"patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
    options = {"scope": "all", "accumulation": 3, "mixed_precision": "bf16"}
    (result,) = run(tmp_path, model="deit_tiny_distilled_patch16_224", model_args=arguments, **options)
    assert result["validation"][0]["steps"] == 2


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    settings = {**QUICK, "epochs": 4, "fgr_start": 1, "rho": 0.3, "model_args": {**SMALL, "drop_rate": 0.2}}
    run_and_kill("train_fgr.py", flags(**settings, output=str(tmp_path / "killed")), saves=2)
    assert [path.name for path in tmp_path.glob("killed/*/*/state-*")] == ["state-2"]
    resumed, whole = (run(tmp_path / name, **settings)[0] for name in ("killed", "whole"))
    assert resumed["test"] == whole["test"]
    assert all(map(torch.equal, weights(tmp_path / "killed").values(), weights(tmp_path / "whole").values()))
    with pytest.raises(ValueError, match=r"rho was 0\.3"):
        run(tmp_path / "killed", **{**settings, "rho": 0.1})


def test_norms_biases_and_tokens_do_not_decay_and_a_new_head_learns_faster():
    model = timm.create_model("vit_tiny_patch16_224", depth=1)
    groups = parameter_groups(model, Config(pretrained=True, weight_decay=0.1))
    settings = {p: (group["weight_decay"], group["lr_scale"]) for group in groups for p in group["params"]}
    asked = [model.pos_embed, model.norm.weight, model.patch_embed.proj.weight, model.head.weight, model.head.bias]
    assert [settings[parameter] for parameter in asked] == [(0, 1), (0, 1), (0.1, 1), (0.1, 10), (0, 10)]


def test_flags_override_the_file(tmp_path):
    (tmp_path / "c.yaml").write_bytes("lr: 1e-2\nbatch-size: 8\nmixed_precision: no\ngamma: 3".encode("utf-8-sig"))
    config = parse_config(["--config", str(tmp_path / "c.yaml"), "--batch-size", "4", "--method", "ce", "fgr"])
    assert (config.lr, config.batch_size, config.mixed_precision) == (0.01, 4, "no")
    assert (config.gamma, config.method) == ([3], ["ce", "fgr"])
    assert len(parse_config(["--shifts", "all", "spatter"]).shifts) == 16
    for path in (ROOT / "recipes" / "configs").glob("*.yaml"):
        assert "study:" in path.read_text() or parse_config(["--config", str(path)]).data != "digits"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "unknown config key 'epoch' (did you mean 'epochs'?)"),
        ("quality: 0", "quality: input should be greater"),
        ("rho: 1.5", "rho: input should be less"),
        ("shifts: rain", "choose all, or from"),
        ("fgr_start: 10", "FGR never runs"),
        ("{format: fgr-accel/run, format_version: 99}", "Upgrade"),
        ("- a", "key: value"),
        ("a: [", "cannot read"),
    ],
)
def test_bad_config(tmp_path, capsys, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(SystemExit):
        parse_config(["--config", str(tmp_path / "c.yaml")])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet81"}, "Similar names"),
        ({"optimizer": "eve"}, "no optimizer"),
        ({"trackers": "paper"}, "tracker"),
        ({"checkpoint": "absent.pth"}, "neither a file"),
        ({"model": "./absent/model"}, "no timm model, Hub id"),
        ({"cache_features": True}, "backbone that is random"),
        ({"model": "convnext_atto", "model_args": {}}, "--image-size"),
    ],
)
def test_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        run(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
