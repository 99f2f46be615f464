"""The cells of the support table in docs/training.md."""

import contextlib
import functools

import pytest
import torch
from torch import nn

from fgr_accel import DCTLowPass, GradientRectifier
from fgr_accel.losses import SoftECE
from tests.helpers import ENVIRONMENT, python
from tests.training import reference as ref, stacks, two_processes

HOSTS = stacks.HOSTS
by_hand = functools.cache(stacks.by_hand)


@pytest.mark.parametrize("scope", ["head", "all"])
@pytest.mark.parametrize("host", HOSTS)
def test_accumulation(host, scope):
    assert (host(2, scope=scope) - by_hand(2, scope)).abs().max() < 1e-6
    assert ref.relative_error(host(2, scope=scope, start_step=9), by_hand(2, scope)) > 0.2


def test_two_processes_equal_one_under_ddp_and_fsdp2(tmp_path):
    if torch.accelerator.is_available():  # autograd has started threads for it, which rules out a fork from here
        python("-m", "tests.training.two_processes", tmp_path, env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""})
    else:
        two_processes.main(tmp_path)
    assert len(list(tmp_path.glob("agrees-*"))) == 2


def test_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = stacks.make_model()
            self.criterion = stacks.attach(self.model)

        def training_step(self, batch):
            return self.criterion(self.model(batch[0]).logits, batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), stacks.LR)

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", accumulate_grad_batches=2, gradient_clip_val=stacks.CLIP, **quiet
    )
    trainer.fit(
        module := Module(), torch.utils.data.DataLoader([batch for batch, _ in stacks.batches(2)], batch_size=None)
    )
    assert (stacks.change(module.model) - by_hand(2, "head")).abs().max() < 1e-6


@pytest.mark.parametrize(
    "options",
    [{}, {"scope": "all", "refresh": 2}, {"constraint": [SoftECE(), nn.CrossEntropyLoss()]}, {"num_domains": 3}],
)
def test_a_step_never_reads_from_the_device(options, monkeypatch):
    """The meta device holds no values, so any read fails."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it does not know that device
    model = ref.make_model("resnet").to("meta", torch.float32, memory_format=torch.channels_last)
    criterion = GradientRectifier(model, DCTLowPass(mean=ref.MEAN, std=ref.STD), rho=0.5, **options)
    criterion._checked_first_batch = criterion._constraints._checked_first_batch = True  # those checks do read
    seen, labels = ref.record_inputs(model), torch.zeros(8, dtype=torch.long, device="meta")
    images = torch.empty(8, 3, 16, 16, device="meta", memory_format=torch.channels_last)
    for _ in range(2):
        model.zero_grad()
        for _ in range(2):
            criterion(model(images), labels, **({"domains": labels} if "num_domains" in options else {})).backward()
    assert criterion.state_dict()["step"] == 1
    assert seen[-1] is not images
    assert seen[-1].is_contiguous(memory_format=torch.channels_last)
    assert all(p.grad.stride() == p.stride() for p in model.parameters() if p.ndim == 4 and p.shape[-1] > 1)


@pytest.mark.parametrize("options", [{"start_step": 2}, {"scope": "all", "refresh": 2}])
def test_nothing_recompiles_from_step_to_step(options):
    torch.compiler.reset()
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.Linear(16, 5))
    criterion, compiled = stacks.attach(model, rho=0.1, **options), torch.compile(model, backend="aot_eager")
    for step in range(12):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            criterion(compiled(stacks.IMAGES[:8]), stacks.LABELS[:8]).backward()
        model.zero_grad()
    assert 0 < criterion.stats()["filtered_rows"] < 24


def test_engines_that_would_run_wrong_are_refused_by_name(monkeypatch):
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    for mark, name in (("ds_id", "DeepSpeed"), ("_is_fsdp_flattened", "first version of FSDP")):
        model = ref.make_model()
        GradientRectifier(model)
        setattr(model.head.weight, mark, True)  # as the engine marks it, after attaching
        with pytest.raises(ValueError, match=name):
            model(ref.make_images())
    monkeypatch.setitem(AcceleratorState._shared_state, "distributed_type", DistributedType.DEEPSPEED)
    with pytest.raises(ValueError, match="DeepSpeed"):
        GradientRectifier(ref.make_model())
