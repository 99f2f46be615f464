"""The benchmarks that are known by name: where each is found, and which reader a folder needs."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fgr_accel._datasets import _metadata
from fgr_accel._datasets._cifar import read_cifar
from fgr_accel._datasets._folders import plain, subfolders
from fgr_accel._datasets._images import Parts


class Benchmark(NamedTuple):
    folder: str  # as the official download unpacks
    source: str
    hub: str | None = None
    corrupted: str | None = None


_CIFAR = "https://www.cs.toronto.edu/~kriz/cifar.html"
_WILDS = 'https://wilds.stanford.edu, or with wilds.get_dataset("{}", download=True)'
CAMELYON17_COPY = "wltjr1007/Camelyon17-WILDS"
BENCHMARKS = {
    "cifar10": Benchmark("cifar-10-batches-py", _CIFAR, "uoft-cs/cifar10", "CIFAR-10-C"),
    "cifar100": Benchmark("cifar-100-python", _CIFAR, "uoft-cs/cifar100", "CIFAR-100-C"),
    "tiny_imagenet": Benchmark(
        "tiny-imagenet-200",
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "zh-plus/tiny-imagenet",
        "Tiny-ImageNet-C",
    ),
    "camelyon17": Benchmark("camelyon17_v1.0", _WILDS.format("camelyon17"), CAMELYON17_COPY),
    "iwildcam": Benchmark("iwildcam_v2.0", _WILDS.format("iwildcam")),
    "fmow": Benchmark("fmow_v1.1", _WILDS.format("fmow")),
    "civilcomments": Benchmark("civilcomments_v1.0", _WILDS.format("civilcomments")),
    "poverty": Benchmark("poverty_v1.1", _WILDS.format("poverty")),
    "mnist": Benchmark("mnist", "https://huggingface.co/datasets/ylecun/mnist", "ylecun/mnist"),
    "office_home": Benchmark(
        "OfficeHomeDataset_10072016", "https://www.hemanthdv.org/officeHomeDataset.html", "flwrlabs/office-home"
    ),
    "pacs": Benchmark("PACS", "https://huggingface.co/datasets/flwrlabs/pacs", "flwrlabs/pacs"),
}
CORRUPTED_SOURCES = "Zenodo records 2535967 (CIFAR-10-C), 3555552 (CIFAR-100-C) and 2536630 (Tiny-ImageNet-C)"

# A folder that has all of these entries is that reader's.
_LAYOUTS: dict[tuple[str, ...], Callable[[Path], Parts]] = {
    ("batches.meta",): read_cifar,
    ("wnids.txt", "val/val_annotations.txt", "val/images/*.JPEG"): _metadata.read_tiny_imagenet,
    ("metadata.csv", "patches/patient_*"): _metadata.read_camelyon17,
    ("rgb_metadata.csv",): _metadata.read_fmow,
}


def official_reader(folder: Path) -> Callable[[Path], Parts] | None:
    if all((folder / name).is_file() for name in ("meta", "train")):  # as folders, they would be a user's own
        return read_cifar
    if (folder / "metadata.csv").is_file():
        with (folder / "metadata.csv").open("rb") as file:
            if b"location_remapped" in file.readline():
                return _metadata.read_iwildcam
    return next((read for entries, read in _LAYOUTS.items() if all(any(folder.glob(e)) for e in entries)), None)


def locate(data: str, root: str | None) -> str:
    """The folder or Hub id that a benchmark's name stands for. Anything else is given back."""
    known = BENCHMARKS.get(data)
    if known is None or (root is None and Path(data).exists()):
        return data
    if root is None and known.hub is not None:
        return known.hub
    found = None if root is None else find_folder(root, known.folder) or find_folder(root, data)
    if found is None:
        missing = f"{root} has no folder {known.folder}." if root else f"{data} is not on the Hub."
        other = f" Or leave out --data-root to load {known.hub} from the Hub." if known.hub else ""
        raise ValueError(f"{missing} {how_to_get(known)}{other}")
    return str(found)


def how_to_get(known: Benchmark) -> str:
    return f"Get it from {known.source}, unpack it, and give the folder above {known.folder} as --data-root."


def find_folder(root: str, name: str) -> Path | None:
    """The folder `name` in `root`, however it is spelt. Archivers often wrap it in another of the same name."""
    folder = Path(root).expanduser()
    found = next((f for f in subfolders(folder) if plain(f.name) == plain(name)), None) if folder.is_dir() else None
    return found and (find_folder(str(found), name) or found)
