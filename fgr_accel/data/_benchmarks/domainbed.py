"""Benchmarks of domain generalisation: Colored MNIST, and four whose layout is <domain>/<class>/<image>."""

import torch
from torch import Tensor

from fgr_accel.data._benchmarks._common import Benchmark, write_domain_folders

MNIST = Benchmark(
    name="mnist", folder="mnist", source="https://huggingface.co/datasets/ylecun/mnist", hub="ylecun/mnist"
)


def colour(
    images: Tensor, digits: Tensor, alpha: float, beta: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Colored MNIST (arXiv 1907.02893) from uint8 `images` [N, 28, 28]: inputs [N, 392], and labels [N].

    The label says whether the digit is below 5, flipped with probability α. The colour is that label, flipped with
    probability β, and says which of two channels holds the halved image.
    """
    labels = (digits < 5) ^ (torch.rand(len(digits), generator=generator) < alpha)
    second = labels ^ (torch.rand(len(digits), generator=generator) < beta)
    pixels = images[:, ::2, ::2].flatten(1) / 255
    return torch.cat([pixels * ~second[:, None], pixels * second[:, None]], dim=1), labels.long()


OFFICE_HOME = Benchmark(
    name="office_home",
    folder="OfficeHomeDataset_10072016",
    source="https://www.hemanthdv.org/officeHomeDataset.html",
    hub="flwrlabs/office-home",
    write_miniature=lambda folder: write_domain_folders(folder, ["Art", "Clipart", "Product", "Real World"], each=5),
)


PACS = Benchmark(
    name="pacs",
    folder="PACS",
    source="https://huggingface.co/datasets/flwrlabs/pacs",
    hub="flwrlabs/pacs",
    write_miniature=lambda folder: write_domain_folders(
        folder, ["art_painting", "cartoon", "photo", "sketch"], each=50
    ),
)


OFFICE_31 = Benchmark(
    name="office31",
    folder="office-31",
    source="https://faculty.cc.gatech.edu/~judy/domainadapt/",
    write_miniature=lambda folder: write_domain_folders(
        folder, ["amazon/images", "dslr/images", "webcam/images"], each=10
    ),
)


BLOOD_CELLS = Benchmark(
    name="blood_cells",
    folder="white-blood-cells",
    source="the three sources that recipes/configs/blood_cells.yaml names",
    write_miniature=lambda folder: write_domain_folders(
        folder, ["barcelona", "bccd", "cellavision_blog", "tecom"], each=10
    ),
)
