"""Training a head alone, on a frozen backbone's outputs that are computed once and kept on disk."""

import copy
import hashlib
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm

from fgr_accel._core.files import check_stamp, read_tensors, write_tensors
from fgr_accel._core.models import find_head, on_head_input, weights_digest
from fgr_accel.calibrators._shift._layers import find_layers, observe
from fgr_accel.data._pipeline import Pixels, normalise
from fgr_accel.data._preprocessing import Preprocessing, pixels_of
from fgr_accel.experiments._identity import digest
from fgr_accel.training import DCTLowPass

_ROWS_A_FILE = 1024


class HeadAlone(nn.Module):
    """Takes features [N, V, D] of V views of each image, and classifies the first."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, views: Tensor) -> Tensor:
        return self.head(views[:, 0])


def check_linear_head(model: nn.Module) -> None:
    heads = find_head(model)
    if len(heads) != 1 or not isinstance(heads[0], nn.Linear):
        raise ValueError("cache_features needs a model whose head is one linear layer. Leave it out.")


class FeatureCache:
    """The head's input for an image, looked up by its pixels. Runs with other splits and seeds share the files.

    Args:
        model: The backbone with a linear head. The cache takes it over.
        preprocessing: The model's.
        accelerator: Gives the device and the precision.
        store: The folder for the caches of all models.
        layers: Layers whose pooled activations follow the head's input in each row.
        variant: Any other digests that the features depend on.
    """

    def __init__(
        self,
        model: nn.Module,
        preprocessing: Preprocessing,
        accelerator: Any,
        store: Path,
        layers: Sequence[str] = (),
        variant: Sequence[str] = (),
    ) -> None:
        self.model, self.preprocessing, self.accelerator = model.eval(), preprocessing, accelerator
        (head,) = find_head(model)
        self.head: Any = copy.deepcopy(head)
        for parameter in head.parameters():  # a new head is random, and has no bearing on the features
            parameter.detach().zero_()
        data_config = preprocessing.data_config
        identity = weights_digest(model), repr(model), data_config["mean"], data_config["std"], *variant
        self.folder = store / f"features-{digest(identity, accelerator.mixed_precision, *layers)[:12]}"
        self.layers, self.variant = list(layers), variant
        self.wider: dict[str, FeatureCache] = {}
        self.widths = [part.shape[1] for part in self._compute(torch.zeros(1, *data_config["input_size"]))]
        self.known: dict[bytes, Tensor] = {}
        self.unsaved: list[bytes] = []
        self.opened: set[Path] = set()
        self.tables: dict[tuple[Pixels, int | None], Tensor] = {}

    def with_layers(self, layers: Sequence[str]) -> "FeatureCache":
        if str(layers) not in self.wider:
            self.wider[str(layers)] = FeatureCache(
                self.model, self.preprocessing, self.accelerator, self.folder.parent, layers, self.variant
            )
        return self.wider[str(layers)]

    def new_head(self, reset: bool) -> HeadAlone:
        head = copy.deepcopy(self.head)
        if reset:
            head.reset_parameters()
        return HeadAlone(head)

    def dataset(self, pixels: Pixels, qualities: Sequence[int]) -> TensorDataset:
        views = torch.stack([self._table(pixels, quality) for quality in (None, *qualities)], dim=1)
        return TensorDataset(views, torch.from_numpy(pixels.images.labels))

    def _table(self, pixels: Pixels, quality: int | None) -> Tensor:
        if (pixels, quality) not in self.tables:
            # A generator of its own, or else the loader would draw from the run's.
            batches = DataLoader(pixels, 64, generator=torch.Generator())
            view = nn.Identity() if quality is None else DCTLowPass(quality)
            parts = [self(view(images)) for images, _ in tqdm(batches, "Features", leave=False, disable=None)]
            self.tables[pixels, quality] = torch.cat(parts)
            self.save()
        return self.tables[pixels, quality]

    def __call__(self, pixels: Tensor) -> Tensor:
        keys = [hashlib.sha256(image.tobytes()).digest()[:16] for image in pixels.cpu().numpy()]
        if not self.known.keys() >= set(keys):
            self._open_new_files()
        missing = {key: row for row, key in enumerate(keys) if key not in self.known}
        if missing:
            self.known.update(zip(missing, torch.cat(self._compute(pixels[list(missing.values())]), 1), strict=True))
            self.unsaved += missing
            if len(self.unsaved) >= _ROWS_A_FILE:
                self.save()
        return torch.stack([self.known[key] for key in keys])

    def _compute(self, pixels: Tensor) -> list[Tensor]:
        seen: list[tuple[Tensor, Tensor]] = []
        self.model.to(self.accelerator.device).to(memory_format=torch.channels_last)
        hook = on_head_input(self.model, lambda features, output: seen.append((features, output)))
        with hook, torch.no_grad(), self.accelerator.autocast():
            logits, pooled = observe(
                self.model, self.layers, normalise(pixels.to(self.accelerator.device), self.preprocessing)
            )
        if len(seen) != 1 or seen[0][1] is not logits:
            raise ValueError("cache_features needs a model whose head gives the logits as they are. Leave it out.")
        return [part.float().cpu() for part in (seen[0][0], *pooled)]

    def _open_new_files(self) -> None:
        for path in sorted(set(self.folder.glob("[!.]*.safetensors")) - self.opened):
            tensors, header = read_tensors(path)
            check_stamp(header, "features", path)
            self.known.update(zip((key.tobytes() for key in tensors["keys"].numpy()), tensors["features"], strict=True))
            self.opened.add(path)

    def save(self) -> None:
        for other in self.wider.values():
            other.save()
        if self.unsaved:
            keys = torch.frombuffer(bytearray().join(self.unsaved), dtype=torch.uint8).view(-1, 16)
            features = torch.stack([self.known[key] for key in self.unsaved])
            path = self.folder / f"{uuid.uuid4().hex}.safetensors"
            write_tensors(path, "features", {"keys": keys, "features": features}, {})
            self.opened.add(path)
            self.unsaved = []


class HeadOnImages(nn.Module):
    """The whole model, on normalised images, with its backbone's outputs looked up. Images are rounded to 8 bits."""

    def __init__(self, features: FeatureCache, head: nn.Module) -> None:
        super().__init__()
        self.features, self.head = features, head

    def forward(self, images: Tensor) -> Tensor:
        return self.observe(images)[0]

    def observable_layers(self) -> list[str]:
        return find_layers(self.features.model)

    def observe_layers(self, layers: list[str], images: Tensor) -> tuple[Tensor, list[Tensor]]:
        return HeadOnImages(self.features.with_layers(layers), self.head).observe(images)

    def observe(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        pixels = pixels_of(images, self.features.preprocessing)
        inputs, *pooled = self.features(pixels).to(images.device).split(self.features.widths, dim=1)
        with self.features.accelerator.autocast():
            return self.head(inputs).float(), pooled
