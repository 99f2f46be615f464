import json
import sys

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

from fgr_accel import load_calibrated
from fgr_accel._core.files import read_json
from fgr_accel.data._catalogue import write_miniature
from fgr_accel.experiments import Config, evaluate_checkpoint, reproduce, run_experiment
from fgr_accel.experiments._flags import read_settings
from fgr_accel.experiments._sweeps._plan import Plan, Study, slurm_shard
from fgr_accel.experiments._sweeps._report import describe, draw
from tests.experiments.common import run_and_kill
from tests.helpers import ENVIRONMENT, ROOT

CONFIGS = ROOT / "recipes" / "configs"
SWEEPS = sorted(
    file.stem for file in CONFIGS.glob("*.yaml") if "data" in (s := read_settings(file)) and "reproduce" in s
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def smoke(name, output, *flags):
    folder = reproduce(CONFIGS, [name, "--scale", "smoke", "--output", str(output), *flags])
    return json.loads((folder / "results.json").read_text())


def figures(record):
    return {(run["method"], run["seed"], str(run["variant"])): run["test"] for run in record["runs"]}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("sweeps")


@pytest.mark.parametrize("name", SWEEPS)
def test_every_config_runs_at_smoke_scale_and_is_valid_at_the_others(name, output):
    stored, flags = read_settings(CONFIGS / f"{name}.yaml"), []
    if name != "cifar10" and stored.get("method") == read_settings(CONFIGS / "cifar10.yaml")["method"]:
        flags = ["--method", "fgr"]  # the paper's twelve methods need run only once
    if name in ("shift_aware", "shift_aware_pacs", "cifar10_fast"):  # their calibrators are slow
        flags = ["--method", stored["method"][-1], *(["--test-domain", "photo"] if "pacs" in name else [])]
    folder = reproduce(CONFIGS, [name, "--scale", "smoke", "--output", str(output), *flags])
    record = json.loads((folder / "results.json").read_text())
    assert len(record["runs"]) == record["planned"]
    assert (folder / "results.png").is_file()
    assert str(output) not in json.dumps(record)
    if "study" in record:
        assert "| Choice" in describe(record) or "| Vector" in describe(record)
        assert all(Study(read_settings(CONFIGS / f"{name}.yaml"), scale, {}) for scale in ("paper", "small"))
        return
    assert all(set(record["config"]["compare"]) - {"temperature"} == set(run["post_hoc"]) for run in record["runs"])
    assert {run["corruptions"] for run in record["runs"]} <= {None, "official"}
    table = (folder / "results.md").read_text()
    assert ("Macro F1" in table) == (name == "iwildcam")
    assert all(
        f"[{paper['ece']:g}]" in table
        for method, paper in record["published"].items()
        if method in record["config"]["method"]
    )
    for scale in ("paper", "small"):
        config = Plan.of(read_settings(CONFIGS / f"{name}.yaml"), scale, {}).variants[0]
        if not config.model.startswith("transformers:"):
            assert not config.pretrained or timm.get_pretrained_cfg(config.model).has_weights
            with torch.device("meta"):
                assert timm.create_model(config.model, **config.model_args).get_classifier() is not None


@pytest.mark.parametrize("name", ["pacs", "refresh_scan", "cord_corruptions", "cord", "colored_mnist"])
def test_each_kind_of_plot_is_drawn_again_from_a_stored_sweep(name, tmp_path, in_full):
    assert draw(read_json(ROOT / "results" / f"{name}.json", "sweep"), tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").width > 500


def test_shared_epochs_change_nothing(tmp_path, capsys):
    methods = ["--method", "dual_focal", "fgr", "cagrad", "--rho", "0.5", "--epochs", "4"]
    together = smoke("cifar10", tmp_path / "a", *methods)
    assert capsys.readouterr().out.count("epoch 2/4") == 1
    alone = smoke("cifar10", tmp_path / "b", *methods, "--method", "fgr")
    assert figures(alone).items() <= figures(together).items()
    assert [run["shared_seconds"] > 0 for run in together["runs"] + alone["runs"]] == [False, True, True, False]


def test_a_changed_setting_retrains_exactly_what_it_bears_on(tmp_path, capsys):
    def trained(*flags):
        smoke("cifar10", tmp_path, "--method", "ce", "focal", "fgr", *flags)
        return [
            line.split("-")[0] + line.split()[2][0] for line in capsys.readouterr().out.splitlines() if ": loss" in line
        ]

    assert trained() == ["ce1", "ce2", "focal1", "focal2", "fgr1", "fgr2"]
    assert trained() == trained("--severities", "2") == trained("--corrupted", "generated") == []
    assert trained("--rho", "0.3") == ["fgr2"]
    assert trained("--gamma", "1") == ["fgr1", "fgr2"]
    assert trained("--method-args", "{focal: {gamma: 1}}") == ["focal1", "focal2"]
    assert len(trained("--lr", "0.2")) == 6


def test_a_killed_sweep_loses_and_repeats_nothing(tmp_path, capsys):
    flags = ["--method", "dual_focal", "fgr", "--epochs", "4", "--seed", "0", "1", "--rho", "0.4"]
    run_and_kill("reproduce.py", ["cifar10", "--scale", "smoke", *flags, "--output", tmp_path / "a"], saves=5)
    resumed = smoke("cifar10", tmp_path / "a", *flags)
    assert capsys.readouterr().out.count(": loss") == 2 * (4 + 2) - 5  # fgr shares its first two epochs
    assert figures(resumed) == figures(smoke("cifar10", tmp_path / "b", *flags))


def test_shards_part_the_jobs_and_keep_common_epochs_together(monkeypatch):
    plan = Plan.of(read_settings(CONFIGS / "rho_scan.yaml"), "paper", {})
    assert len(plan.jobs()) == 3 * (1 + 5)
    for count in (1, 2, 3, 50):
        shares = [plan.share(index, count) for index in range(count)]
        assert sorted(job for share in shares for job in share) == sorted(plan.jobs())
        assert all(len(share) == 6 * len({seed for *_, seed in share}) for share in shares)
    for key, value in {"ID": 3, "MIN": 1, "MAX": 4, "COUNT": 4}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{key}", str(value))
    assert slurm_shard() == (2, 4)
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "7")
    with pytest.raises(ValueError, match="gaps"):
        slurm_shard()


@pytest.mark.slow
def test_workers_split_a_sweep(tmp_path, monkeypatch):
    flags = ["--method", "ce", "--test-domain", "photo", "--seed", "0", "1", "2"]
    assert "Only 1 of 3" in describe(smoke("pacs", tmp_path, *flags, "--shard", "2", "3"))
    monkeypatch.setattr(sys, "argv", [str(ROOT / "recipes" / "reproduce.py")])
    for key, value in ENVIRONMENT.items():
        monkeypatch.setenv(key, value)
    assert [run["seed"] for run in smoke("pacs", tmp_path, "--gpus", "0", "1", *flags)["runs"]] == [0, 1, 2]


def test_the_table_averages_cell_by_cell(output):
    record = smoke("ablation", output, "--method", "dual_focal", "fgr")
    values = {"clean": 0.01, "fog/1": 0.1, "jpeg_compression/1": 0.3, "spatter/1": 0.9}

    def run(template, seed, extra):
        cells = {name: dict.fromkeys(template["test"]["clean"], value + extra) for name, value in values.items()}
        return template | {"seed": seed, "test": cells, "test_after_temperature": cells}

    plain, fgr = record["runs"]
    record["runs"] = [run(plain, 0, 0), run(plain, 1, 0.02), run(fgr, 0, -0.01), run(fgr, 1, -0.01)]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in describe(record).splitlines()]
    assert ["Dual focal", "21.0 ± 1.4 [16.19]", "11.0 ± 1.4"] in [[row[0], row[2], row[-1]] for row in rows if row]
    assert ["FGR − dual focal", *["-2.0 (-14.7 to +10.7)"] * 3] in rows


def test_the_best_epoch_is_the_one_that_is_scored(tmp_path, monkeypatch):
    errors = iter([0.3, 0.1, 0.2, 0.3, 0.1])
    summary = {"accuracy": 0.5, "overconfidence": 0}
    monkeypatch.setattr(
        "fgr_accel.experiments._tasks._classification.summarise", lambda *_, **__: summary | {"ece": next(errors)}
    )
    flags = ["--method", "ce", "--milestones", "9"]
    best = smoke("cifar10", tmp_path, *flags, "--epochs", "3")
    assert best["runs"][0]["validation"][0]["epoch"] == 2
    assert figures(best) == figures(smoke("cifar10", tmp_path, *flags, "--select", "last"))


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_cached_features_give_the_frozen_backbones_result_and_eval_shift_agrees(library, tmp_path, output, capsys):
    write_miniature("pacs", output / "miniatures")
    if library == "timm":
        model = timm.create_model("test_vit", img_size=32)
        timm.models.save_for_hf(model, tmp_path / "model", model_args={"img_size": 32}, safe_serialization=True)
    else:
        from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

        shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        ViTForImageClassification(ViTConfig(image_size=32, num_labels=3, **shape)).save_pretrained(tmp_path / "model")
        ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "model")
    data = {"data": "pacs", "data_root": str(output / "miniatures"), "test_domain": "photo"}
    data["max_images"] = "16"
    common = data | {"image_size": 32, "epochs": 2, "batch_size": 8, "method": "ce"}
    first = run_experiment(Config(**common, model=str(tmp_path / "model"), output=str(tmp_path / "first")))
    second = common | {
        "checkpoint": str(first / "ce-seed0"),
        "method": "fgr",
        "gamma": 1,
        "rho": 0.5,
        "augment": "none",
    }
    folders = [run_experiment(Config(**second, cache_features=c, output=str(tmp_path / str(c)))) for c in (True, False)]
    cached, whole = (load_file(folder / "fgr-seed0" / "checkpoint" / "model.safetensors") for folder in folders)
    assert all(torch.allclose(cached[key], whole[key], atol=1e-5) for key in whole)

    flags = [word for key, value in data.items() for word in (f"--{key}", value)]
    scored = evaluate_checkpoint([str(folders[0] / "fgr-seed0"), *flags, "--json", str(tmp_path / "shift.json")])
    (stored,) = json.loads((folders[0] / "results.json").read_text())["runs"]
    for ours, theirs in (("test", "test"), ("test_calibrated", "test_after_temperature")):
        assert scored[ours]["unseen/photo"]["nll"] == pytest.approx(stored[theirs]["unseen/photo"]["nll"], rel=1e-3)
    assert "the checkpoint's own calibrator" in capsys.readouterr().out


def test_eval_shift_takes_bare_weights_and_the_official_arrays(output, tmp_path, capsys):
    write_miniature("cifar10", output / "miniatures")
    torch.save(timm.create_model("test_resnet", num_classes=4).state_dict(), tmp_path / "weights.pth")
    flags = ["--model", "test_resnet", "--image-size", "32", "--data", "cifar10", "--data-root", f"{output}/miniatures"]
    assert len(evaluate_checkpoint([str(tmp_path / "weights.pth"), *flags])["test"]) == 1 + 75
    assert "mean of 15, official" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("cifar11 --scale smoke", "choose one of"),
        ("cifar10", "choose --scale"),
        ("cifar10 --scale paper --shard 2 2", "0 <= I < N"),
        ("cifar10 --scale paper --method adafocal", "choose from ce"),
        ("cifar10 --scale paper --method-args {focal:{a:1}}", "method_args"),
        ("cifar10 --scale paper --cache-features", "no augmentation"),
    ],
)
def test_bad_commands(flags, message, capsys):
    with pytest.raises(SystemExit):
        reproduce(CONFIGS, flags.split())
    assert message in capsys.readouterr().err


def test_shift_aware_on_cached_features_is_that_of_the_whole_model(tmp_path, output, capsys):
    write_miniature("pacs", output / "miniatures")
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True)
    data = {"data": "pacs", "data_root": str(output / "miniatures"), "test_domain": "photo", "holdout": "0.4"}
    options = {"model": f"local-dir:{tmp_path / 'model'}", "pretrained": True, "cache_features": True, "image_size": 32}
    options |= {
        "calibrator": "shift_aware",
        "method": "ce",
        "epochs": 1,
        "lr": 0.05,
        "batch_size": 8,
        "output": str(tmp_path / "run"),
    }
    (stored,) = json.loads((run_experiment(Config(**data, **options)) / "results.json").read_text())["runs"]
    assert "ECE, Shift-aware" in capsys.readouterr().out
    saved = load_calibrated(tmp_path / "run")
    saved.reference.check_model(saved)
    assert saved.reference.images == len(saved.digests.calibrated) + len(saved.digests.referenced)
    flags = [word for key, value in data.items() for word in (f"--{key}", value)]
    scored = evaluate_checkpoint([str(tmp_path / "run" / "ce-seed0"), *flags, "--compare", "oracle"])
    assert scored["test_calibrated"]["clean"] == pytest.approx(stored["post_hoc"]["shift_aware"]["clean"], abs=1e-3)
    assert scored["oracle"]["clean"]["nll"] <= scored["test"]["clean"]["nll"]

    photos = str(output / "miniatures" / "PACS" / "photo")
    evaluate_checkpoint([str(tmp_path / "run" / "ce-seed0"), "--data", photos, "--whole", "--shifts", "fog"])
    assert "150 clean test images" in capsys.readouterr().out


def test_overrides_get_a_report_of_their_own_and_an_early_best_epoch_is_pointed_out(tmp_path, monkeypatch):
    errors = iter([0.1, 0.2])
    summary = {"accuracy": 0.5, "overconfidence": 0}
    monkeypatch.setattr(
        "fgr_accel.experiments._tasks._classification.summarise", lambda *_, **__: summary | {"ece": next(errors)}
    )
    assert "came before the method" in describe(smoke("cifar10", tmp_path, "--method", "fgr"))
    with pytest.raises(ValueError, match="No run with these settings"):
        smoke("cifar10", tmp_path, "--method", "fgr", "--rho", "0.3", "--table")
    assert [path.name.count("-") for path in tmp_path.glob("cifar10-*")] == [2]


def test_a_file_that_extends_another(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"extends: {CONFIGS / 'cifar10.yaml'}\ndata: cifar100\nmethod: brier")
    plan = Plan.of(read_settings(tmp_path / "mine.yaml"), "small", {})
    assert (plan.variants[0].method, plan.variants[0].epochs, plan.section.published) == (["brier"], 14, {})
