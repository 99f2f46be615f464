"""How many operations the plugin adds to a training step. On a GPU each is at least one kernel launch.

    python benchmarks/kernel_count.py

It counts what reaches torch's dispatcher in a forward and backward pass, apart from views and bare allocations, as
the mean over several steps. The count does not depend on the device or the image size, so the images are small.
"""

import functools
import statistics

import timm
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fgr_accel import DCTLowPass, GradientRectifier, RandomPerturbation
from fgr_accel._core.text import markdown_table
from fgr_accel.losses import DualFocalLoss, SoftECE

BATCH = 128
FREE = ("empty", "_unsafe_view")


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and not operation.__name__.startswith(FREE):
            self.names.append(operation.__name__)
        return operation(*args, **kwargs or {})


def count(name, make_criterion, steps=4, **keywords):
    """The mean count of `steps` steps that follow a first one."""
    torch.manual_seed(0)
    model = timm.create_model(**timm.models.resolve_model_input_args(name, {"img_size": 16}, num_classes=10))
    criterion, counts = make_criterion(model), []
    for _ in range(1 + steps):
        images, labels = torch.rand(BATCH, 3, 16, 16) * 2 - 1, torch.randint(10, (BATCH,))
        with Counter() as counter:
            criterion(model(images), labels, **keywords).backward()
        model.zero_grad()
        counts.append(len(counter.names))
    return statistics.fmean(counts[1:])


def rectified(view=DCTLowPass, **options):
    return lambda model: GradientRectifier(model, view(mean=0.5, std=0.5), **options)


EVERY_KIND = functools.partial(RandomPerturbation, kinds=RandomPerturbation.KINDS)  # as on images from 64 px
CASES = {
    "Head scope with `DCTLowPass`": (rectified(), {}),
    "Head scope with `RandomPerturbation`": (rectified(EVERY_KIND), {}),
    "`DualFocalLoss` in place of cross-entropy": (lambda _: DualFocalLoss(), {}),
    "Two constraints": (rectified(constraint=[SoftECE(), F.cross_entropy]), {}),
    "Four domains": (rectified(num_domains=4), {"domains": torch.arange(BATCH) % 4}),
    '`scope="all"`': (rectified(scope="all"), {}),
    '`scope="all"`, a step that reuses the gradient': (rectified(scope="all", refresh=8), {}),
}

if __name__ == "__main__":
    names = ("resnet18", "vit_tiny_patch16_224")
    plain = {name: count(name, lambda _: F.cross_entropy, 1) for name in names}
    rows = [["A plain step", *(f"{plain[name]:.0f}" for name in names)]]
    for title, (make, keywords) in CASES.items():
        rows.append([title, *(f"{count(name, make, **keywords) - plain[name]:+.0f}" for name in names)])
    print(markdown_table(["Operations", *names], rows))
