"""FGR written naively, with two full backward passes, and the models and batches to compare on."""

import timm
import torch
from torch.nn import functional as F

CLASSES = 5
MEAN, STD = (0.5, 0.45, 0.4), (0.25, 0.2, 0.3)
TRANSFORMER = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
MODELS = {
    "resnet": ("resnet10t", {"channels": (8, 8, 16, 16), "stem_width": 8, "output_stride": 8}),
    "convnext": ("convnext_atto", {"dims": (8, 8, 16, 16), "depths": (1, 1, 1, 1), "output_stride": 8}),
    "vit": ("vit_tiny_patch16_224", TRANSFORMER),
    "deit": ("deit_tiny_distilled_patch16_224", TRANSFORMER),
    "conv_head": ("resnetv2_50", {"width_factor": 0.125, "stem_chs": 64}),
}


def make_model(name="vit", dtype=torch.float64, classes=CLASSES):
    torch.manual_seed(1)
    architecture, arguments = MODELS[name]
    model = timm.create_model(architecture, num_classes=classes, **arguments).to(dtype)
    for parameter in head_parameters(model):
        torch.nn.init.normal_(parameter, std=parameter.shape[-1 if parameter.ndim < 4 else 1] ** -0.5)
    return model


def head_parameters(model):
    head = model.get_classifier()
    return [p for part in (head if isinstance(head, tuple) else [head]) for p in part.parameters()]


def make_images(rows=16, seed=0, dtype=torch.float64):
    pixels = torch.rand(rows, 3, 16, 16, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return ((pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]).to(dtype)


def conflicting_targets(logits):
    """The model's own prediction, smoothed almost flat: Soft-ECE wants more confidence and the main loss less."""
    return (
        F.one_hot(logits.argmax(1), logits.shape[1]).to(torch.promote_types(logits.dtype, torch.float32)) * 0.05
        + 0.95 / logits.shape[1]
    )


def soft_ece(logits, target):
    confidence, prediction = logits.softmax(1).max(1)
    correct = (prediction == (target.argmax(1) if target.ndim == 2 else target)).to(logits.dtype)
    weights = torch.stack([torch.exp(-((confidence - m / 14) ** 2) / 0.1) for m in range(15)], 1)
    weights = weights / weights.sum(1, keepdim=True)
    total = 0
    for column in weights.T:
        mass = column.sum() + 1e-8
        total = total + mass / len(logits) * ((column @ correct) / mass - (column @ confidence) / mass) ** 2
    return total.sqrt()


def flat_gradient(parameters):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])


def record_inputs(model):
    """The batches that the model really gets. Call it after attaching."""
    seen = []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    return seen


def clean_rows(given, seen):
    return (given == seen).flatten(1).all(1)


def naive_gradient(model, names, batches, main=F.cross_entropy, constraint=soft_ece):
    """The whole model's gradient, projected over the parameters `names`, and whether there was a conflict.

    `batches` holds (images as the model saw them, target, clean mask).
    """
    gradients = []
    for loss in (lambda z, y, clean: main(z, y), lambda z, y, clean: constraint(z[clean], y[clean])):
        model.zero_grad()
        for images, target, clean in batches:
            (loss(model(images), target, clean) / len(batches)).backward()
        gradients.append(flat_gradient(model.parameters()))
    inside = torch.cat([torch.full((p.numel(),), name in names) for name, p in model.named_parameters()])
    g, c = gradients[0], gradients[1] * inside
    return (g - (g @ c) / (c @ c) * c if g @ c < 0 else g), bool(g @ c < 0)


def scope_of(model, kind):
    """The `scope=` argument and the names that it stands for."""
    named = dict(model.named_parameters())
    chosen = {"head": head_parameters(model), "all": list(named.values()), "list": list(named.values())[-2::-4]}[kind]
    return (chosen if kind == "list" else kind), {name for name, p in named.items() if p in set(chosen)}


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())
