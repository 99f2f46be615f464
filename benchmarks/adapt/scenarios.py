"""The traffic on which `adapt` is measured: each shift of `traffic/scenes.py` under four mixtures of images.

    python benchmarks/adapt/scenarios.py DATA CACHE SCENE ...

The command stores what each model gives for all the images, so that methods which leave the network alone need not
run it again.
"""

import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fgr_accel.data import corrupt
from fgr_accel.reference._sample import Sample, batch_samples

sys.path.append(str(Path(__file__).parents[1] / "traffic"))
import scenes
from scenes import Images, Scene, cached

KINDS, DRAWS = ("even", "skewed", "one class", "30% changed"), 3
REFERENCE, ADAPTED, SCORED, LABELS = 300, 300, 500, 50
FEWEST = 135  # images in a scenario, which leaves 50 to adapt on


@dataclass(eq=False)
class Run:
    """One draw of a scenario. Its images are rows of the source followed by the shifted set."""

    kind: str
    draw: int
    adapted: Tensor
    scored: Tensor


def source_rows(scene: Scene, draw: int) -> tuple[Tensor, Tensor]:
    """The source images of this draw's reference, and the others."""
    rows = torch.randperm(len(scene.source.labels), generator=torch.Generator().manual_seed(draw))
    return rows[:REFERENCE], rows[REFERENCE:]


def shift_names(scene: Scene) -> list[str]:
    return [name for name in scene.shifts if name.startswith("domain/") or name.endswith(("/3", "/5"))]


class Shift:
    """A shifted set, with what the model gives for its images and for the source's."""

    def __init__(self, scene: Scene, name: str, data: Path, cache: Path) -> None:
        self.scene, self.name, self.seed = scene, name, zlib.crc32(name.encode())
        shifted = scene.shifts[name]()
        self.size, counts = len(shifted.labels), torch.bincount(shifted.labels)
        self.classes = torch.randperm(len(counts), generator=torch.Generator().manual_seed(self.seed))
        parts = [scene.source, shifted]
        if name.startswith("domain/"):
            self.single = self.classes[counts[self.classes] >= FEWEST][:DRAWS]
        else:
            self.single = self.classes[:DRAWS]
            parts.append(self._more_of_some_classes(data, cache))
        self.images = Images(*map(torch.cat, zip(*parts, strict=True)))
        self.path = cache / f"adapt-{scene.name}-{name.replace('/', '-')}.safetensors"
        source = cached(cache / f"adapt-{scene.name}-source.safetensors", lambda: self._record(scene.source))
        own = cached(self.path, lambda: self._record(self.images.take(slice(len(scene.source.labels), None))))
        self.sample = Sample(**{name: torch.cat([source[name], own[name]]) for name in source})

    def _more_of_some_classes(self, data: Path, cache: Path) -> Images:
        """Enough other CIFAR-10 test images for traffic of one class."""
        test = scenes._read(data, cache, "cifar10", "test", 32, count=10_000)
        test = test.take(slice(scenes.MOST_SOURCE + scenes.MOST_SHIFTED, None))
        pixels, labels = test.take(torch.cat([(test.labels == one).nonzero()[:700, 0] for one in self.single]))
        kind, severity = self.name.split("/")
        path = cache / f"adapt-cifar10-{kind}-{severity}.safetensors"
        made = cached(path, lambda: {"pixels": corrupt(pixels, kind, int(severity), seed=1, frost=data / "frost")})
        return Images(made["pixels"], labels)

    def _record(self, images: Images) -> dict[str, Tensor]:
        parts = batch_samples(self.scene.model, self.scene.batches(images), labelled=True)
        columns = [vars(part) for part in parts]
        return {name: torch.cat([part[name] for part in columns]) for name in columns[0]}

    def runs(self) -> Iterator[Run]:
        """A set with under 800 fitting images is split in the same proportion."""
        for draw in range(DRAWS):
            generator = torch.Generator().manual_seed(self.seed + draw)
            for kind in KINDS:
                rows = self._rows(kind, draw, generator)
                if len(rows) >= FEWEST:
                    rows = rows[torch.randperm(len(rows), generator=generator)][: ADAPTED + SCORED]
                    count = len(rows) * ADAPTED // (ADAPTED + SCORED)
                    yield Run(kind, draw, rows[:count], rows[count:])

    def _rows(self, kind: str, draw: int, generator: torch.Generator) -> Tensor:
        first, labels = len(self.scene.source.labels), self.images.labels
        even = first + torch.randperm(self.size, generator=generator)
        everything = torch.arange(first, len(labels))
        if kind == "even":
            return even
        if kind == "one class":
            return everything[torch.isin(labels[everything], self.single.roll(-draw)[:1])]
        if kind == "skewed":  # a fifth of the classes, and at least two, make up 70% of the traffic
            among = self.classes if self.name.startswith("domain/") else self.single
            count = max(len(self.classes) // 5, 2)
            common = among.roll(-draw * count)[:count]
            most, others = everything[torch.isin(labels[everything], common)], even[~torch.isin(labels[even], common)]
            most = most[torch.randperm(len(most), generator=generator)][: min(560, len(others) * 7 // 3)]
            return torch.cat([most, others[: len(most) * 3 // 7]])
        changed = even[:240]
        return torch.cat([changed, source_rows(self.scene, draw)[1][: len(changed) * 7 // 3]])


if __name__ == "__main__":
    data, cache, *names = sys.argv[1:]
    for scene in (scenes.open_scene(name, data, cache) for name in names):
        for name in shift_names(scene):
            runs = list(Shift(scene, name, Path(data), Path(cache)).runs())
            print(scene.name, name, f"{len(runs)} runs", flush=True)
