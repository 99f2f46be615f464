import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file

from fgr_accel import load_calibrated
from fgr_accel.experiments import Config, run_experiment
from fgr_accel.predictions import Predictions
from tests.experiments.common import NAMES, write_noisy_photos
from tests.helpers import ENVIRONMENT, ROOT, launcher, python

LAUNCH = ROOT / "recipes" / "launch"
LOOP = ROOT / "recipes" / "accelerate_loop.py"
TINY = {"model": "cifar_wide_resnet26_10", "model_args": {"layers": [1], "channels": [8], "drop_rate": 0.2}}
TINY |= {"max_images": 18, "batch_size": 6, "gamma": 1, "rho": 0.3, "fgr_start": 1, "scope": "all", "refresh": 2}
TINY |= {"shifts": "none", "save_checkpoint": False}


def final_weights(folder):
    (state,) = folder.glob("fgr-seed0/*/state-*")
    return torch.cat([value.flatten() for value in load_file(state / "model.safetensors").values()])


BOTH_RECIPES = """
import runpy, sys, accelerate
accelerate.Accelerator.end_training = lambda _: None  # it would close the group before the next recipe
for sys.argv in {commands!r}:
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_ddp_config_launches_both_training_recipes(tmp_path):
    """One launch serves both, since starting the processes takes most of the time."""
    photos, script = write_noisy_photos(tmp_path / "photos", each=23), tmp_path / "both.py"
    (tmp_path / "tiny.yaml").write_text(
        json.dumps(TINY | {"data": photos, "max_images": None, "epochs": 2, "holdout": 0.15})
    )
    loop = [str(LOOP), "--data", photos, "--epochs", "1", "--batch-size", "8", "--out", "loop"]
    recipe = [str(LOOP.with_name("train_fgr.py")), "--config", "tiny.yaml", "--output", "run", "--batch-size", "5"]
    script.write_text(BOTH_RECIPES.format(commands=[loop, [*recipe, "--shifts", "fog", "--save-checkpoint"]]))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--config_file", LAUNCH / "ddp.yaml", "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    output = python("-m", "accelerate.commands.launch", *flags, script, cwd=tmp_path)

    assert "2 process(es), MULTI_CPU: saved" in output
    assert "{'steps': 4" in output  # each process takes half of the 8 batches
    assert {*load_calibrated(tmp_path / "loop").labels} == {*load_calibrated(tmp_path / "run").labels} == {*NAMES}
    assert json.loads((tmp_path / "run" / "run.json").read_text())["settings"]["processes"] == 2
    assert len(Predictions.load(tmp_path / "run/fgr-seed0/test.safetensors")) == 4 * 12  # each once, in uneven batches
    assert load_config_from_file(str(LAUNCH / "fsdp2.yaml")).fsdp_config["fsdp_version"] == 2


def test_the_slurm_script_gives_each_node_its_rank(tmp_path):
    stand_ins = {
        "scontrol": "printf 'first\\nsecond\\n'",
        "srun": 'for node in 0 1; do SLURM_NODEID=$node "$@"; done',
        "accelerate": "printf '%s|' \"$@\"; echo",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "n", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_ID": "7"}
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", LAUNCH / "nodes.sbatch", "ddp.yaml", "train.py", "--data", "my $photos"]
    lines = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split("|")[2] for line in lines] == ["0", "1"]
    assert "--num_processes|8|--main_process_ip|first|" in lines[1]
    assert lines[1].endswith("|train.py|--data|my $photos|")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_cut_off_at_any_write_resumes_to_the_same_weights(tmp_path, monkeypatch):
    """Stops before each step of the saves in turn, and leaves a half-written file there."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())  # these two are slow
    monkeypatch.setattr("fgr_accel.experiments._scoring._intervals", lambda _: {})
    expected = final_weights(run_experiment(Config(**TINY, epochs=3, output=str(tmp_path / "whole"))))
    countdown = [0]

    def fragile(function, target):
        def wrapper(*args, **kwargs):
            countdown[0] -= 1
            if countdown[0] == 0:
                if target is not None:
                    Path(args[target]).write_bytes(b"cut")
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return wrapper

    for owner, name, target in ((torch, "save", 1), (os, "replace", 0), (shutil, "rmtree", None)):
        monkeypatch.setattr(owner, name, fragile(getattr(owner, name), target))
    for moment in range(5, 16, 2):
        config, countdown[0] = Config(**TINY, epochs=3, output=str(tmp_path / str(moment))), moment
        with pytest.raises(KeyboardInterrupt):
            run_experiment(config)
        run_experiment(config)
        latest = max(Path(config.output).glob("fgr-seed0/*/state-*")) / "model.safetensors"
        assert torch.equal(torch.cat([value.flatten() for value in load_file(latest).values()]), expected), moment


@pytest.mark.slow
def test_two_processes_killed_in_a_save_resume_to_the_same_weights(tmp_path):
    script = tmp_path / "run.py"
    script.write_text(
        "import json, sys\nfrom fgr_accel.experiments import Config, run_experiment\nimport accelerate\n"
        "accelerate.Accelerator.end_training = lambda _: None  # it would close the group before the next run\n"
        f"for folder in sys.argv[1:]: run_experiment(Config(**{TINY!r}, epochs=12, output=folder))\n"
    )
    command = [sys.executable, *launcher(2), script, tmp_path / "whole", tmp_path / "killed"]
    epoch = random.randint(2, 8)
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not any(tmp_path.glob(f"killed/*/*/state-[{epoch}-9]")) and process.poll() is None:
            time.sleep(0.001)
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    assert len(json.loads(next(tmp_path.glob("killed/*/*/log.json")).read_text())["epochs"]) < 12, epoch
    python(script, tmp_path / "killed", processes=2)
    assert torch.equal(final_weights(tmp_path / "killed"), final_weights(tmp_path / "whole")), epoch


def test_a_wheel_holds_every_file_of_the_package(tmp_path):
    for name in ("fgr_accel", "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=tmp_path)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist())
    files = {str(f.relative_to(ROOT)) for f in (ROOT / "fgr_accel").rglob("*") if f.is_file() and f.suffix != ".pyc"}
    assert files - packed == set()
