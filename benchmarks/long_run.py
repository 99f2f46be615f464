"""Memory over 2,000 rectified steps, and the bytes that the rectifier adds to a step of data-parallel training."""

import gc

import psutil
import timm
import torch

from fgr_accel import DCTLowPass, GradientRectifier
from fgr_accel._core.text import markdown_table


def memory(**options):
    model = timm.create_model("test_vit", img_size=32, depth=1, num_classes=10)
    optimizer, readings = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), []
    criterion = GradientRectifier(model, DCTLowPass(), **options)
    for step in range(1, 2001):
        criterion(model(torch.rand(8, 3, 32, 32)), torch.randint(10, (8,))).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (200, 1000, 2000):
            tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
            readings.append(f"{psutil.Process().memory_info().rss / 2**20:.1f} MiB, {tensors} tensors")
    criterion.remove()
    return readings


def traffic(name):
    """The all-reduces' payloads in float32, from the shapes. The tests check these counts on two processes."""
    model = timm.create_model(name, device="meta")
    whole, head = (4 * sum(p.numel() for p in part.parameters()) for part in (model, model.get_classifier()))
    sizes = (head, whole, whole / 8)
    return [name, f"{whole / 1e6:.0f} MB", *(f"{size / 1e6:.1f} MB (+{size / whole:.0%})" for size in sizes)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = {"head": {}, "all": {"scope": "all"}, "all, refresh=8": {"scope": "all", "refresh": 8}}
    print(
        markdown_table(["Scope", "Step 200", "Step 1,000", "Step 2,000"], [[k, *memory(**v)] for k, v in cases.items()])
    )
    rows = [traffic(name) for name in ("resnet50", "vit_base_patch16_224")]
    print("", markdown_table(["Model", "DDP's own", *cases], rows), sep="\n")
