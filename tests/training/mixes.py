"""One job in every mix of precision, compiler, host, scope and loss. All must end where two plain passes do.

The job has three optimizer steps of two batches each. Its last batch is short, and FGR starts at the second step.
The main loss is cross-entropy, which a transformers model can compute itself, and the constraint opposes it.
"""

import functools
import tempfile
from typing import NamedTuple

import timm.task
import timm.utils
import torch
import transformers
from accelerate import Accelerator
from torch.nn import functional as F

from fgr_accel import DCTLowPass, GradientRectifier
from tests.training import reference as ref, stacks

LR, BATCH = 0.002, 8
IMAGES = ref.make_images(45, dtype=torch.float32)
with torch.no_grad():
    LABELS = stacks.make_model()(IMAGES).logits.argmax(1)
DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Mix(NamedTuple):
    host: str  # plain, accelerate, trainer or timm
    precision: str
    backend: str | None
    scope: str
    own_loss: bool  # the host's, and not criterion=
    device: str = "cpu"

    def __str__(self):
        loss = "own" if self.own_loss else "given"
        return "-".join([self.host, self.precision, self.backend or "eager", self.scope, loss])


def opposing(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing=0.95)


def attach(host, scope="head", own_loss=True):
    criterion = None if own_loss else lambda logits, labels: F.cross_entropy(logits.float(), labels)
    view = DCTLowPass(mean=ref.MEAN, std=ref.STD)
    options = {"criterion": criterion, "constraint": opposing, "rho": 0.3, "scope": scope, "start_step": 1}
    rectifier = GradientRectifier(host, view, **options)
    # A Trainer counts the two batches before the start among the draws, and so all must, to filter the same rows.
    rectifier.load_state_dict(rectifier.state_dict() | {"draws": 2})
    return rectifier


def batches(device="cpu"):
    """Each with whether it ends a step."""
    pairs = zip(IMAGES.to(device).split(BATCH), LABELS.to(device).split(BATCH), strict=True)
    return [(images, labels, index % 2 == 1) for index, (images, labels) in enumerate(pairs)]


@functools.cache
def by_hand(scope):
    """The change of the weights, and what it is without the projection. A rectifier only shows the filtered rows."""
    shown = stacks.Plain(stacks.make_model())
    rectifier, seen = attach(shown), ref.record_inputs(shown)
    for images, labels, last in batches():
        rectifier(shown(images), labels).backward()
        if last:
            shown.zero_grad()
    rectifier.remove()
    given = [(x, labels, ref.clean_rows(images, x)) for x, (images, labels, _) in zip(seen, batches(), strict=True)]
    changes = []
    for projects in (True, False):
        model = stacks.Plain(stacks.make_model())
        names = {name for name, _ in model.named_parameters() if scope == "all" or "classifier" in name}
        for step in range(3):
            constraint = opposing if projects and step else F.cross_entropy
            gradient, _ = ref.naive_gradient(model, names, given[2 * step : 2 * step + 2], constraint=constraint)
            weights = torch.nn.utils.parameters_to_vector(model.parameters())
            torch.nn.utils.vector_to_parameters(weights - LR * gradient, model.parameters())
        changes.append(stacks.change(model))
    return changes


def plain(model, mix):
    model = stacks.Plain(model)
    criterion, optimizer = attach(model, mix.scope, mix.own_loss), torch.optim.SGD(model.parameters(), LR)
    run = model if mix.backend is None else torch.compile(model, backend=mix.backend)
    scaler = torch.amp.GradScaler(mix.device, init_scale=256, enabled=mix.precision == "fp16")
    for images, labels, last in batches(mix.device):
        with torch.autocast(mix.device, DTYPES[mix.precision], enabled=mix.precision != "no"):
            loss = criterion(run(images), labels) / 2
        scaler.scale(loss).backward()
        if last:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return criterion


def timm_task(model, mix):
    task = timm.task.ClassificationTask(stacks.Plain(model), torch.nn.CrossEntropyLoss(), device=mix.device)
    rectifier, optimizer = attach(task, mix.scope, mix.own_loss), torch.optim.SGD(model.parameters(), LR)
    if mix.backend is not None:
        task.compile(backend=mix.backend)
    scaler = timm.utils.NativeScaler(mix.device)
    scaler._scaler = torch.amp.GradScaler(mix.device, init_scale=256, enabled=mix.precision == "fp16")
    for images, labels, last in batches(mix.device):
        with torch.autocast(mix.device, DTYPES[mix.precision], enabled=mix.precision != "no"):
            loss = task(images, labels)["loss"] / 2
        scaler(loss, optimizer, parameters=model.parameters(), need_update=last)
        if last:
            optimizer.zero_grad()
    return rectifier


def small_scale(accelerator):
    """The default scale would skip the first steps."""
    if accelerator.scaler is not None:
        accelerator.scaler._init_scale = 256.0


def accelerate(model, mix):
    accelerator = Accelerator(
        cpu=mix.device == "cpu",
        gradient_accumulation_steps=2,
        mixed_precision=mix.precision,
        dynamo_backend=mix.backend or "no",
    )
    small_scale(accelerator)
    criterion = attach(model, mix.scope, mix.own_loss)
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), LR))
    for images, labels, _ in batches(mix.device):
        with accelerator.accumulate(prepared):
            accelerator.backward(criterion(prepared(pixel_values=images).logits, labels))
            optimizer.step()
            optimizer.zero_grad()
    return criterion


def trainer(model, mix):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"learning_rate": LR, "max_grad_norm": 0, "per_device_train_batch_size": BATCH}
        settings |= {"bf16": mix.precision == "bf16", "fp16": mix.precision == "fp16", "use_cpu": mix.device == "cpu"}
        arguments = stacks.training_arguments(folder, 2, torch_compile_backend=mix.backend, **settings)
        rows = [{"pixel_values": image, "labels": label} for image, label in zip(IMAGES, LABELS, strict=True)]
        host = transformers.Trainer(model, arguments, train_dataset=rows)
        host.model_accepts_loss_kwargs = False  # or it would weigh the short batch by its rows
        small_scale(host.accelerator)
        rectifier = attach(host, mix.scope, mix.own_loss)
        host.train()
    return rectifier


HOSTS = {"plain": plain, "accelerate": accelerate, "trainer": trainer, "timm": timm_task}


def check(mix, monkeypatch):
    projected, unprojected = by_hand(mix.scope)
    if mix.scope == "head":  # a linear head must take the closed form, so the second backward pass is taken away
        monkeypatch.delattr("fgr_accel.training._graph.gradients_from")
    torch.compiler.reset()
    model = stacks.make_model().to(mix.device).train()
    rectifier = HOSTS[mix.host](model, mix)
    rectifier.remove()
    error = stacks.change(model.cpu()) - projected
    # Along the direction in which the projection moves the weights, rounding must be small beside that move.
    move = projected - unprojected
    assert move.norm() > 0.1 * projected.norm()
    tolerance = {"no": 1e-4, "fp16": 0.01, "bf16": 0.08}[mix.precision]
    assert abs(error @ move) < tolerance * (move @ move)
    assert error.norm() < tolerance * projected.norm()
