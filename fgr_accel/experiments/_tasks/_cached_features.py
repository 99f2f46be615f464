"""Training a head alone, on a frozen backbone's outputs that are computed once and kept on disk."""

import copy
import hashlib
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm

from fgr_accel._core.devices import to_device
from fgr_accel._core.files import read_stamped, write_tensors
from fgr_accel._core.inference import Outputs, run_model
from fgr_accel._core.models import find_head, on_head_input, weights_digest
from fgr_accel.calibrators._shift._layers import find_layers, observe
from fgr_accel.data._pipeline import Pixels, normalise
from fgr_accel.data._preprocessing import Preprocessing, pixels_of
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._identity import describe_preprocessing, digest
from fgr_accel.experiments._methods import Method
from fgr_accel.experiments._task import Scores, TrainingSet
from fgr_accel.experiments._tasks._images import ImageTask
from fgr_accel.training import DCTLowPass

_ROWS_A_FILE = 1024


class PrecomputedLowPass(DCTLowPass):
    """The filter for cached features [N, 1 + qualities, D]: a sample's features as they are, and then at each quality.

    It chooses the same samples and qualities as `DCTLowPass`, and puts the features at that quality first.
    """

    def _change(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        chosen = to_device(torch.from_numpy(1 + self._quality_index(uniform)), images.device)
        images[:, 0] = images[torch.arange(len(images), device=images.device), chosen]
        return images

    def _check_first_batch(self, images: Tensor) -> None:
        """Features do not have an image's shape or range."""


class HeadAlone(nn.Module):
    """Takes features [N, V, D] of V forms of each image, such as the filtered ones, and classifies the first."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, views: Tensor) -> Tensor:
        return self.head(views[:, 0])


class _Features(nn.Module):
    """A model's features [N, D] in place of its logits: the head's input, and then the pooled `layers`."""

    def __init__(self, model: nn.Module, layers: Sequence[str]) -> None:
        super().__init__()
        self.model, self.layers = model, layers
        self.widths: list[int] = []

    def forward(self, images: Tensor) -> Tensor:
        seen: list[tuple[Tensor, Tensor]] = []
        with on_head_input(self.model, lambda features, output: seen.append((features, output))):
            logits, pooled = observe(self.model, self.layers, images)
        if len(seen) != 1 or seen[0][1] is not logits:
            raise ValueError("cache_features needs a model whose head gives the logits as they are. Leave it out.")
        parts = [seen[0][0].float(), *pooled]
        self.widths = [part.shape[1] for part in parts]
        return torch.cat(parts, 1)


class FeatureCache:
    """The head's input for an image, looked up by its pixels. Runs with other splits and seeds share the files.

    Args:
        model: The backbone with a linear head. The cache takes it over.
        preprocessing: The model's.
        accelerator: Gives the device and the precision.
        store: The folder for the caches of all models.
        layers: Layers whose pooled activations follow the head's input in each row.
    """

    def __init__(
        self, model: Any, preprocessing: Preprocessing, accelerator: Any, store: Path, layers: Sequence[str] = ()
    ) -> None:
        self.model, self.preprocessing, self.accelerator = model.eval(), preprocessing, accelerator
        self.head: Any = copy.deepcopy(find_head(model)[0])
        for parameter in find_head(model)[0].parameters():  # a new head is random, and has no bearing on the features
            parameter.detach().zero_()
        identity = weights_digest(model), repr(model), describe_preprocessing(preprocessing)
        self.folder = store / f"features-{digest(identity, accelerator.mixed_precision, *layers)[:12]}"
        self.backbone = _Features(model.to(accelerator.device).to(memory_format=torch.channels_last), layers)
        self._compute(torch.zeros(1, *preprocessing.input_size))  # this checks the head, and finds the widths
        self.wider: dict[str, FeatureCache] = {}
        self.known: dict[bytes, Tensor] = {}
        self.unsaved: list[bytes] = []
        self.opened: set[Path] = set()
        self.tables: dict[tuple[Pixels, int | None], Tensor] = {}

    def with_layers(self, layers: Sequence[str]) -> "FeatureCache":
        if str(layers) not in self.wider:
            store = self.folder.parent
            self.wider[str(layers)] = FeatureCache(self.model, self.preprocessing, self.accelerator, store, layers)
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
            self.known.update(zip(missing, self._compute(pixels[list(missing.values())]), strict=True))
            self.unsaved += missing
            if len(self.unsaved) >= _ROWS_A_FILE:
                self.save()
        return torch.stack([self.known[key] for key in keys])

    def _compute(self, pixels: Tensor) -> Tensor:
        with self.accelerator.autocast():
            inputs = normalise(pixels.to(self.accelerator.device), self.preprocessing)
            return Outputs.joined(run_model(self.backbone, [inputs])).logits

    def _open_new_files(self) -> None:
        for path in sorted(set(self.folder.glob("[!.]*.safetensors")) - self.opened):
            tensors, _ = read_stamped(path, "features")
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
        inputs, *pooled = self.features(pixels).to(images.device).split(self.features.backbone.widths, dim=1)
        with self.features.accelerator.autocast():
            return self.head(inputs).float(), pooled


class CachedFeatureTask(ImageTask):
    """The model that it trains is a `HeadAlone`. It gives the result of a frozen backbone without augmentation."""

    _cache: FeatureCache

    def __init__(self, config: Config, accelerator: Any) -> None:
        if not (config.pretrained or config.checkpoint):
            raise ValueError("cache_features would freeze a backbone that is random. Add --pretrained or --checkpoint.")
        super().__init__(config.model_copy(update={"freeze_backbone": True, "augment": "none"}), accelerator)
        heads = find_head(self.source.model)
        if len(heads) != 1 or not isinstance(heads[0], nn.Linear):
            raise ValueError("cache_features needs a model whose head is one linear layer. Leave it out.")

    def start(self, shared: Path) -> None:
        super().start(shared)
        self._cache = FeatureCache(self.source.build(), self.preprocessing, self.accelerator, shared)

    def release(self) -> None:
        super().release()
        vars(self).pop("_cache", None)

    def new_model(self) -> nn.Module:
        return self._cache.new_head(reset=self.config.checkpoint is None)

    def training_set(self, method: Method) -> TrainingSet:
        filters = method.view is not None and method.view.filters
        return TrainingSet(self._cache.dataset(self.train, self.config.quality if filters else []))

    def training_inputs(self, batch: Tensor) -> Tensor:
        return batch

    def inputs(self, batch: Tensor) -> Tensor:
        return self._cache(batch)[:, None].to(batch.device)

    def low_pass(self) -> nn.Module:
        return PrecomputedLowPass(self.config.quality, self.preprocessing.mean, self.preprocessing.std)

    def image_model(self, model: nn.Module) -> nn.Module:
        return HeadOnImages(self._cache, find_head(model)[0])

    def post_hoc_seed(self, seed: int) -> int:
        return 0  # all seeds then share their perturbed images and pairings, and so the cost of their features

    def score(self, model: nn.Module, calibrators: Mapping[str, Any], seed: int) -> Scores:
        scores = super().score(model, calibrators, seed)
        self._cache.save()
        return scores

    def whole_model(self, trained: nn.Module) -> nn.Module:
        model = self.source.build()
        model.load_state_dict(self._cache.model.state_dict())  # layers that the weights lack are drawn at random
        find_head(model)[0].load_state_dict(find_head(trained)[0].state_dict())
        return model
