"""What only a GPU can show. `make gpu` runs these and the benchmarks."""

import pytest
import torch

from fgr_accel import Calibrated, DCTLowPass, GradientRectifier, RandomPerturbation, metrics
from fgr_accel.calibrators import CORD, ShiftAwareTemperature, VectorScaling
from fgr_accel.data import CORRUPTIONS, corrupt
from fgr_accel.losses import SoftECE
from tests.helpers import ENVIRONMENT, ROOT, python, synthetic
from tests.training import reference as ref

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("options", [{}, {"scope": "all"}, {"constraint": [SoftECE(), torch.nn.CrossEntropyLoss()]}])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-3), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
def test_the_gradient_is_the_cpus_and_a_step_never_waits(options, dtype, tolerance):
    gradients = []
    for device in ("cpu", "cuda"):
        model, images = ref.make_model(dtype=torch.float32), ref.make_images(dtype=torch.float32)
        target = ref.conflicting_targets(model(images).detach()).to(device)
        criterion = GradientRectifier(model.to(device), DCTLowPass(mean=ref.MEAN, std=ref.STD), rho=0.3, **options)
        images = images.to(device)
        for step in range(2):
            model.zero_grad()
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            try:
                with torch.autocast("cuda", dtype, enabled=dtype is not None):
                    loss = criterion(model(images), target)
                (256 * loss).backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        gradients.append(ref.flat_gradient(model.parameters()).cpu())
    assert ref.relative_error(*gradients) < tolerance


def test_metrics_calibrators_and_corruptions_agree_with_the_cpu():
    logits, labels = synthetic()
    assert metrics.ece(logits.cuda(), labels.cuda(), from_logits=True) == pytest.approx(
        metrics.ece(logits, labels, from_logits=True)
    )
    fitted = [
        CORD(VectorScaling()).fit(logits.to(d), labels.to(d)).predict_proba(logits.to(d)).cpu() for d in ("cpu", "cuda")
    ]
    assert torch.allclose(*fitted, atol=1e-4)
    images = torch.rand(128, 3, 32, 32)
    for name in CORRUPTIONS:
        assert (corrupt(images.cuda(), name, 3).cpu() - corrupt(images, name, 3)).abs().mean() < 0.01, name
    model = ref.make_model("resnet", torch.float32).eval().cuda()
    calibrated = Calibrated(model, ShiftAwareTemperature().fit(model, [(images, torch.arange(128) % 5)]))
    assert torch.equal(calibrated(images.cuda()).argmax(1), model(images.cuda()).argmax(1))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
@pytest.mark.parametrize(("name", "engine"), [("ddp", "MULTI_GPU"), ("fsdp2", "FSDP")])
def test_the_launch_configs(name, engine, tmp_path):
    environment = {key: value for key, value in ENVIRONMENT.items() if key != "ACCELERATE_USE_CPU"}
    command = ["--config_file", ROOT / "recipes" / "launch" / f"{name}.yaml", ROOT / "recipes" / "accelerate_loop.py"]
    assert f"2 process(es), {engine}: saved" in python(
        "-m", "accelerate.commands.launch", *command, env=environment, cwd=tmp_path
    )


@pytest.mark.parametrize("backend", [None, "inductor"])
@pytest.mark.parametrize("scope", ["head", "all"])
@pytest.mark.parametrize("own_loss", [True, False])
@pytest.mark.parametrize("host", ["accelerate", "trainer"])
def test_fp16_with_the_hosts_own_scaler(host, own_loss, scope, backend, monkeypatch):
    from tests.training import mixes

    mixes.check(mixes.Mix(host, "fp16", backend, scope, own_loss, "cuda"), monkeypatch)


def test_random_perturbation_is_the_cpus_and_waits_only_for_its_first_batch():
    images, results = torch.rand(128, 3, 32, 32), []
    for batch in (images, images.cuda()):
        transform = RandomPerturbation()
        transform(batch)
        torch.manual_seed(0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results.append(transform(batch))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (results[0] - results[1].cpu()).abs().mean() < 1e-3
