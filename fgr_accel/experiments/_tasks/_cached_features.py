"""Image classification by a head alone, on a frozen backbone's cached features."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fgr_accel._core.models import find_head
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._features import FeatureCache, HeadOnImages, check_linear_head
from fgr_accel.experiments._identity import PREPROCESSING
from fgr_accel.experiments._method_info import Method
from fgr_accel.experiments._task import Scores, TrainingSet
from fgr_accel.experiments._tasks._images import ImageTask
from fgr_accel.training._lowpass import PrecomputedLowPass


class CachedFeatureTask(ImageTask):
    """The model that it trains is a `HeadAlone`. It gives the result of a frozen backbone without augmentation."""

    _cache: FeatureCache

    def __init__(self, config: Config, accelerator: Any) -> None:
        if not (config.pretrained or config.checkpoint):
            warnings.warn("cache_features freezes a backbone that is random. Add --pretrained.", stacklevel=2)
        super().__init__(config.model_copy(update={"freeze_backbone": True, "augment": "none"}), accelerator)
        check_linear_head(self.source.model)

    def start(self, shared: Path) -> None:
        super().start(shared)
        # Version 0.1.0 cached features under the mean and std alone, also where it fed the model wrongly.
        variant = [self.digests[PREPROCESSING]] if PREPROCESSING in self.digests else []
        self._cache = FeatureCache(self.source.build(), self.preprocessing, self.accelerator, shared, variant=variant)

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
        model.load_state_dict(self._cache.model.state_dict())  # a random backbone would differ
        find_head(model)[0].load_state_dict(find_head(trained)[0].state_dict())
        return model
