"""Finds a benchmark by its name or by its folder's layout, and writes its miniature."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fgr_accel._core.classes import spelling_key
from fgr_accel._core.files import atomic
from fgr_accel.data._benchmarks import BENCHMARKS
from fgr_accel.data._benchmarks._common import Benchmark
from fgr_accel.data._image_files import subfolders
from fgr_accel.data._images import Parts


def official_reader(folder: Path) -> Callable[[Path], Parts] | None:
    """The reader of the benchmark whose official download `folder` is, if it is one."""
    return next((known.read for known in BENCHMARKS.values() if known.recognises and known.recognises(folder)), None)


def benchmark_on_hub(source: str) -> Benchmark | None:
    return next((known for known in BENCHMARKS.values() if known.hub == source), None)


def respelled(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """`names` as `known` spells them, if one list is of a benchmark's Hub copy and the other of its official one."""
    spellings: list[Mapping[str, str]] = [{}]
    for benchmark in BENCHMARKS.values():
        spellings += [benchmark.hub_class_names, {new: old for old, new in benchmark.hub_class_names.items()}]
    candidates = ([spelling.get(name, name) for name in names] for spelling in spellings)
    return next((candidate for candidate in candidates if set(candidate) <= set(known)), list(names))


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
    folders = subfolders(Path(root).expanduser()) if Path(root).expanduser().is_dir() else []
    found = next((folder for folder in folders if spelling_key(folder.name) == spelling_key(name)), None)
    return found and (find_folder(str(found), name) or found)


def write_miniature(name: str, root: Path) -> None:
    """Add a tiny stand-in for the benchmark `name` to `root`, with its corrupted set, unless it is there."""
    known = BENCHMARKS.get(name)
    if known is None or known.write_miniature is None:
        names = [other.name for other in BENCHMARKS.values() if other.write_miniature]
        raise ValueError(f"smoke makes miniatures of {', '.join(names)} only; give --data")
    for folder, write in ((known.folder, known.write_miniature), (known.corrupted, known.write_corrupted_miniature)):
        if folder is not None and write is not None and not (root / folder).exists():
            with atomic(root / folder) as scratch:
                scratch.mkdir()
                write(scratch)
