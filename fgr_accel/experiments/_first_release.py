"""Recognises the stored runs that version 0.1.0 got wrong, so that they are refused and never reused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import timm.data
import torch

from fgr_accel._core.classes import ClassMatch
from fgr_accel.data._images import Images
from fgr_accel.data._preprocessing import Preprocessing, complete_data_config
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._identity import DEEP_IMAGES, PREPROCESSING, changed_settings, digest
from fgr_accel.experiments._model import requested_preprocessing
from fgr_accel.hub._model_libraries import is_transformers, preprocessing_of

_REASONS = {
    PREPROCESSING: "did not use the model's own preprocessing",
    DEEP_IMAGES: "misread the 16-bit or float images",
}


@dataclass
class Faults:
    """What version 0.1.0 did wrong with a task's model and data.

    Attributes:
        digests: One for each fault that neither the settings nor the data's digest would show. They join the task's
            digests, so that its runs get other names than the wrong ones.
        former_size: The image size that it used in place of the model's own, if it did.
        matched_by_position: Whether it may have matched the classes by a wrong position.
    """

    digests: dict[str, str] = field(default_factory=dict)
    former_size: int | None = None
    matched_by_position: bool = False

    def is_same_command(self, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
        """Whether the command that gives `settings` now gave the `stored` settings in version 0.1.0."""
        changed = set(changed_settings(stored, settings))
        if self._has_former_size(stored):
            changed -= {"image_size", "augment"}  # the default augmentation follows the size
        return not changed

    def of_run(self, stored: Mapping[str, Any], digests: Mapping[str, str]) -> list[str]:
        """What is wrong with a run of the same command, given its run.json. Each completes "Version 0.1.0 ..."."""
        reasons = [_REASONS[key] for key in self.digests]
        if self._has_former_size(stored["settings"]):
            reasons.append("did not use the model's own image size")
        if self.matched_by_position and stored["digests"]["data"] != digests["data"]:
            reasons.append("matched the classes to the wrong outputs")
        return reasons

    def _has_former_size(self, settings: Mapping[str, Any]) -> bool:
        return self.former_size is not None and settings.get("image_size") == self.former_size


def is_from_first_release(stored: Mapping[str, Any]) -> bool:
    """Later versions record the preprocessing in run.json."""
    return "preprocessing" not in stored


def find_faults(
    config: Config, model: Any, preprocessing: Preprocessing, parts: Sequence[Images], match: ClassMatch | None
) -> Faults:
    """`config` holds the image size only if the user or the data set it."""
    faults = Faults(matched_by_position=match is not None and _fell_back_on_position(match))
    height, width = preprocessing.input_size[1:]
    colour = torch.tensor([10.0, 90.0, 200.0, 255.0])[: preprocessing.channels, None, None]
    if is_transformers(model):
        former_size = config.image_size or height
        same = height == width and _scales_as_stated(config, model, preprocessing, colour)
    else:
        former = timm.data.resolve_data_config({"img_size": config.image_size}, model=model)
        former_size = former["input_size"][-1]
        if height == width:  # the size is a setting, so it needs no digest
            former["input_size"] = (3, height, width)
        former |= {key: value for key, value in requested_preprocessing(config).items() if value is not None}
        same = preprocessing.channels == 3 and _complete(former) == _complete(preprocessing.data_config)
    if former_size != width:
        faults.former_size = former_size
    if not same:
        scaled = [round(value, 4) for value in preprocessing.normalise(colour).flatten().tolist()]
        faults.digests[PREPROCESSING] = digest(preprocessing.data_config, scaled)
    if any(part.has_deep_images() for part in parts):
        faults.digests[DEEP_IMAGES] = "scaled"
    return faults


def _complete(data_config: Mapping[str, Any]) -> dict[str, Any]:
    """A model whose statistics do not suit its channels could not be run at all, so it matches nothing."""
    try:
        return complete_data_config(data_config)
    except ValueError:
        return {}


def _scales_as_stated(config: Config, model: Any, preprocessing: Preprocessing, colour: torch.Tensor) -> bool:
    """Version 0.1.0 read a processor's `image_mean` and `image_std`, and none of its switches."""
    own = preprocessing_of(model)
    if own is None or preprocessing.channels != 3:
        return False
    mean = config.mean or getattr(own.stored, "image_mean", None) or timm.data.IMAGENET_DEFAULT_MEAN
    std = config.std or getattr(own.stored, "image_std", None) or timm.data.IMAGENET_DEFAULT_STD
    former = (colour / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    return torch.allclose(former, preprocessing.normalise(colour), atol=1e-4)


def _fell_back_on_position(match: ClassMatch) -> bool:
    """Version 0.1.0 matched equal names, or numbers from 0, and otherwise kept the data's order."""
    pairs = [(name, int(output)) for name, output in zip(match.names, match.outputs, strict=True) if output >= 0]
    known = None if match.by_position else match.output_names
    by_name = known is not None and all(name.casefold() == known[output].casefold() for name, output in pairs)
    by_number = all(name == str(output) for name, output in pairs)
    in_order = match.outputs.tolist() == list(range(len(match.names)))
    return not (by_number or in_order or (by_name and not all(name.isdecimal() for name in match.names)))
