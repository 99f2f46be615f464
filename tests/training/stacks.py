"""One job, run by each host: two SGD steps on 32 rows. Every host, split and engine must end with the same weights."""

import contextlib
import tempfile

import timm.task
import timm.utils
import torch
import transformers
from accelerate import Accelerator
from torch.nn import functional as F

from fgr_accel import DCTLowPass, GradientRectifier
from tests.training import reference as ref

LR, CLIP, ROWS = 0.5, 0.3, 16
IMAGES = ref.make_images(2 * ROWS, dtype=torch.float32)


class Plain(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def get_classifier(self):
        return self.model.classifier

    def forward(self, images):
        return self.model(images).logits


def make_model():
    torch.manual_seed(1)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=5, initializer_range=0.3, **shape)
    return transformers.ViTForImageClassification(config)


with torch.no_grad():
    LABELS = make_model()(IMAGES).logits.argmax(1)


def main_loss(logits, labels):
    """Wants less confidence in labels that the model has right, where Soft-ECE wants more."""
    return F.cross_entropy(logits.float(), labels, label_smoothing=0.95)


def attach(host, view=None, **options):
    view = view or DCTLowPass(mean=ref.MEAN, std=ref.STD)
    return GradientRectifier(host, view, **{"criterion": main_loss, "rho": 0.3} | options)


def change(model):
    """What training did to the weights."""
    pairs = zip(model.parameters(), make_model().parameters(), strict=True)
    return torch.cat(
        [((p.full_tensor() if hasattr(p, "full_tensor") else p) - start).detach().flatten() for p, start in pairs]
    )


def batches(accumulation):
    rank, count = (
        (torch.distributed.get_rank(), torch.distributed.get_world_size())
        if torch.distributed.is_initialized()
        else (0, 1)
    )
    parts = zip(IMAGES.chunk(2 * accumulation * count), LABELS.chunk(2 * accumulation * count), strict=True)
    return [(part, (index + 1) % accumulation == 0) for index, part in enumerate(list(parts)[rank::count])]


def by_hand(accumulation=1, scope="head", view=None):
    """No hook takes part in the gradient: the rectifier only shows which rows it would filter."""
    model, shown = Plain(make_model()), Plain(make_model())
    rectifier, seen, window = attach(shown, view), ref.record_inputs(shown), []
    for (images, labels), last in batches(accumulation):
        rectifier(shown(images), labels).backward()
        window.append((seen[-1], labels, ref.clean_rows(images, seen[-1])))
        if last:
            names = {name for name, _ in model.named_parameters() if scope == "all" or "classifier" in name}
            gradient, conflict = ref.naive_gradient(model, names, window, main_loss)
            assert conflict
            weights = torch.nn.utils.parameters_to_vector(model.parameters())
            torch.nn.utils.vector_to_parameters(
                weights - LR * gradient * min(1, CLIP / (gradient.norm() + 1e-6)), model.parameters()
            )
            window = []
    return change(model)


def with_timm(accumulation=1, precision=None, compiled=False, wrap=None, **options):
    """The loop of timm's train.py, around its task."""
    model = Plain(make_model())
    task = timm.task.ClassificationTask(model, torch.nn.CrossEntropyLoss())
    attach(task, **options)
    if compiled:
        task.compile(backend="aot_eager")
    if wrap is not None:
        wrap(task)
    optimizer, scaler = torch.optim.SGD(model.parameters(), LR), timm.utils.NativeScaler("cpu")
    scaler._scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=precision == torch.float16)
    for (images, labels), last in batches(accumulation):
        with contextlib.nullcontext() if last else task.no_sync():
            with torch.autocast("cpu", precision, enabled=precision is not None):
                loss = task(images, labels)["loss"] / accumulation
            scaler(loss, optimizer, CLIP, parameters=model.parameters(), need_update=last)
        if last:
            optimizer.zero_grad()
    return change(model)


def with_accelerate(accumulation=1, precision=None, compiled=False, **options):
    accelerator = Accelerator(
        gradient_accumulation_steps=accumulation,
        mixed_precision="bf16" if precision else "no",
        dynamo_backend="aot_eager" if compiled else "no",
    )
    model = make_model()
    criterion = attach(model, **options)
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), LR))
    for (images, labels), _ in batches(accumulation):
        with accelerator.accumulate(prepared):
            accelerator.backward(criterion(prepared(pixel_values=images).logits, labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(prepared.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
    return change(model)


def training_arguments(folder, accumulation=1, **arguments):
    count = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    settings = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": CLIP}
    settings |= {
        "per_device_train_batch_size": ROWS // accumulation // count,
        "gradient_accumulation_steps": accumulation,
    }
    settings |= {
        "num_train_epochs": 1,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    settings |= {"train_sampling_strategy": "sequential", "ddp_backend": "gloo" if count > 1 else None}
    return transformers.TrainingArguments(folder, **settings | arguments)


def make_trainer(folder, model=None, accumulation=1, extra=None, **arguments):
    rows = [
        {"pixel_values": image, "labels": label, **(extra(i) if extra else {})}
        for i, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True))
    ]
    arguments = training_arguments(folder, accumulation, **arguments)
    return transformers.Trainer(
        make_model() if model is None else model, arguments, train_dataset=rows, eval_dataset=rows
    )


def with_trainer(accumulation=1, precision=None, compiled=False, **options):
    with tempfile.TemporaryDirectory() as folder:
        backend = {"torch_compile_backend": "aot_eager"} if compiled else {}
        trainer = make_trainer(folder, accumulation=accumulation, bf16=precision is not None, **backend)
        attach(trainer, **options)
        trainer.train()
    return change(trainer.model)


HOSTS = [with_timm, with_accelerate, with_trainer]
