"""A recipe's settings."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fgr_accel._core.image_files import image_files
from fgr_accel._datasets import BENCHMARKS
from fgr_accel.data import CORRUPTIONS, EXTRA_CORRUPTIONS
from fgr_accel.experiments._methods import METHODS, check_settings, root
from fgr_accel.experiments._post_hoc_names import title


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


T = TypeVar("T")
Several = Annotated[list[T], pydantic.BeforeValidator(_listed)]


def _option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Config(pydantic.BaseModel):
    """Every key of a recipe's YAML file. Each is also a flag: `batch_size` is `--batch-size`."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    data: str = _option(
        "digits", f"a Hub id, a folder of images or Parquet files, digits (built in), or {', '.join(BENCHMARKS)}"
    )
    data_root: str | None = _option(None, "the folder with the downloads of those benchmarks; default: the Hub")
    image_column: str | None = _option(None, "default: the first image column")
    label_column: str | None = _option(None, "default: label, labels or fine_label")
    domain_column: str | None = _option(None, "default: domain")
    test_domain: str | None = _option(None, "train without this domain, and test on it")
    train_domain: str | None = _option(None, "train on this domain alone, and test on each other")
    validate_in_domain: bool = _option(False, "for WILDS: validate on the training domains, and not on another")
    holdout: float = _option(0.1, "share of the training images for each held-out split that is missing", gt=0, lt=1)
    max_images: PositiveInt | None = _option(None, "use at most this many images of each split, for a trial")
    image_size: PositiveInt | None = _option(None, "default: a pretrained model's own, else the images', up to 224")
    squash: bool = _option(False, "resize whole images to a square; default: crop the centre")
    crop_pct: float | None = _option(
        None, "the share of the resized image that is kept; default: the model's own", gt=0, le=1
    )
    mean: Several[float] | None = _option(None, "three values for normalising; default: the model's own")
    std: Several[PositiveFloat] | None = _option(None, "three values, given with mean")
    augment: Literal["none", "crop", "crop_flip", "alternating_flip", "resized_crop"] | None = _option(
        None,
        "none, crop, crop_flip, alternating_flip or resized_crop; default: crop for digits, crop_flip up to 64 px, "
        "else resized_crop",
    )

    model: str = _option("resnet10t", "any timm model, or transformers:HUB_ID")
    model_args: dict[str, Any] = _option({}, "for timm.create_model, such as '{drop_rate: 0.1}'")
    pretrained: bool = _option(False, "fine-tune timm's weights under a new head")
    checkpoint: str | None = _option(None, "a model's folder, or weights for --model, to run the second stage on")
    freeze_backbone: bool | None = _option(None, "train the head alone; default: only with --checkpoint")
    cache_features: bool = _option(False, "freeze the backbone, do not augment, and run it once for each image")

    method: Several[str] = _option(["fgr"], f"one or more of {', '.join(METHODS)}", min_length=1)
    method_args: dict[str, dict[str, Any]] = _option({}, "the methods' own settings, such as '{focal: {gamma: 2}}'")
    penalty: Literal["clove", "irmv1", "coral"] | None = _option(
        None, "add clove, irmv1 or coral over the domains to any method; method_args has its weight"
    )
    domains_per_batch: PositiveInt | None = _option(None, "under a penalty; default: all, with 8 rows or more each")
    gamma: Several[NonNegativeFloat] = _option(
        [0.5, 1, 2, 3, 5], "dual focal's gamma, or candidates to choose from on validation data", min_length=1
    )
    rho: float = _option(0.05, "share of the images to filter", ge=0, le=1)
    quality: Several[Annotated[int, Field(ge=1, le=100)]] = _option([15, 18, 25], "JPEG qualities", min_length=1)
    scope: Literal["head", "all"] = _option("head", "whose gradient is projected: head or all")
    refresh: PositiveInt = _option(1, "steps between two constraint gradients; 8 makes scope all cheap")
    fgr_start: NonNegativeInt | None = _option(
        None, "first epoch of FGR or of CLOvE tuning, from 0; default: 4/7 in, or 0 for trained weights"
    )

    epochs: PositiveInt = _option(10, "passes over the training split")
    batch_size: int = _option(64, "for each process", ge=2)
    accumulation: PositiveInt = _option(1, "batches for each optimizer step")
    optimizer: str = _option("adamw", "any timm optimizer; momentum is SGD, and sgd is SGD with Nesterov")
    optimizer_args: dict[str, Any] = _option({}, "for timm's create_optimizer_v2, such as '{momentum: 0.6}'")
    lr: PositiveFloat | None = _option(None, "default: 3e-4 to fine-tune a whole trained model, else 1e-3")
    head_lr_scale: PositiveFloat = _option(10.0, "a new head's rate, as a multiple of the pretrained layers'")
    weight_decay: NonNegativeFloat = _option(5e-4, "on weights, not on biases and norms")
    decay_all: bool = _option(False, "decay biases and norms too")
    warmup_epochs: NonNegativeFloat = _option(0.5, "linear warm-up")
    milestones: Several[PositiveInt] = _option([], "epochs at which the rate drops tenfold; default: cosine decay")
    lr_decay: float | None = _option(None, "multiply the rate by this after each epoch; 1 keeps it", gt=0, le=1)
    select: Literal["last", "ece", "accuracy", "worst_group"] = _option(
        "last", "the epoch to keep: the last, or the best on validation data by ece, accuracy or worst_group"
    )
    clip_norm: NonNegativeFloat = _option(2.0, "largest gradient norm; 0 turns clipping off")
    mixed_precision: Literal["no", "fp16", "bf16"] | None = _option(None, "no, fp16 or bf16; default: the launcher's")
    seed: Several[NonNegativeInt] = _option([0], "one run for each", min_length=1)

    shifts: Several[str] = _option(
        ["gaussian_noise", "gaussian_blur", "contrast"],
        "corruptions to test on, or all for the standard 15; none if the data has unseen domains",
    )
    corrupted: str | None = _option(
        None, "an official corrupted set such as CIFAR-10-C, or generated; default: the one in data_root, if any"
    )
    shift_images: PositiveInt | None = _option(None, "test on at most this many images of each corruption")
    frost: str | None = _option(None, "a folder of frost photographs; default: a texture is made")
    severities: Several[Annotated[int, Field(ge=1, le=5)]] = _option([1, 3, 5], "of the test shifts", min_length=1)
    calibrator: Literal["temperature", "shift_aware"] = _option(
        "temperature", "the checkpoint's: temperature or shift_aware"
    )
    compare: Several[str] = _option([], "more post-hoc methods to score, such as pseudocal, oracle or cord_vector")
    output: str | None = _option(None, "the run folder; default: one under runs/, named after the settings")
    save_checkpoint: bool = _option(True, "write each run's calibrated checkpoint and card")
    save_shifted: bool = _option(True, "keep the shifted predictions, and not only their figures")
    workers: NonNegativeInt = _option(4, "loader processes, for sets too large to keep in memory")
    trackers: Several[str] = _option([], "Accelerate trackers, such as tensorboard or wandb")
    push_to_hub: str | None = _option(None, "a Hub repository, owner/name, for the calibrated checkpoint")
    public: bool = _option(False, "make that repository public if it is new")

    def settings_of(self, method: str) -> dict[str, Any]:
        return {**METHODS[method].settings, **self.method_args.get(method, {})}

    def start_of(self, method: str) -> int:
        """The first epoch in which the method differs from its base."""
        return self.settings_of(method)["start"] if METHODS[method].perturbs else self.fgr_start or 0

    def penalties(self) -> set[str]:
        own = (METHODS[name].penalty for method in self.method for name in (method, root(method)))
        return {name for name in (self.penalty, *own) if name}

    @pydantic.field_validator("mixed_precision", mode="before")
    @classmethod
    def _bare_no(cls, value: Any) -> Any:
        return "no" if value is False else value  # YAML reads a bare `no` as false

    @pydantic.field_validator("shifts")
    @classmethod
    def _known_shifts(cls, names: list[str]) -> list[str]:
        if not set(names) <= {"all", *CORRUPTIONS, *EXTRA_CORRUPTIONS}:
            raise ValueError(f"choose all, or from {', '.join(CORRUPTIONS + EXTRA_CORRUPTIONS)}")
        return [shift for name in names for shift in (CORRUPTIONS if name == "all" else [name])]

    @pydantic.field_validator("method")
    @classmethod
    def _known_methods(cls, names: list[str]) -> list[str]:
        if not set(names) <= set(METHODS):
            raise ValueError(f"choose from {', '.join(METHODS)}")
        return names

    @pydantic.field_validator("compare")
    @classmethod
    def _known_comparisons(cls, names: list[str]) -> list[str]:
        return [name for name in names if title(name)]

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "Config":
        if self.fgr_start is not None and self.fgr_start >= self.epochs:
            raise ValueError(f"fgr_start ({self.fgr_start}) must be below epochs ({self.epochs}), or FGR never runs")
        if self.frost is not None and not image_files(Path(self.frost)):
            raise ValueError(f"there is no image in the frost folder {self.frost}")
        if self.push_to_hub and len(self.method) * len(self.seed) > 1:
            raise ValueError("push_to_hub takes one method and one seed; push others with `fgr-accel push`")
        check_settings(self.method_args)
        for name in self.method:
            if METHODS[name].perturbs and not 0 <= self.start_of(name) < self.epochs:
                raise ValueError(f"{name}.start must be an epoch from 0 to {self.epochs - 1}")
            if METHODS[name].perturbs and self.cache_features:
                raise ValueError(f"{name} makes new images in every step, so turn cache_features off")
        if self.push_to_hub and not self.save_checkpoint:
            raise ValueError("push_to_hub needs save_checkpoint")
        if (self.mean is not None or self.std is not None) and not len(self.mean or ()) == len(self.std or ()) == 3:
            raise ValueError("give three values for both mean and std, or neither")
        if self.milestones and self.lr_decay:
            raise ValueError("give either milestones or lr_decay, not both")
        changing = self.freeze_backbone is False or self.augment not in (None, "none")
        if self.cache_features and (changing or {"mixup", "augmix"} & set(self.method)):
            raise ValueError("cache_features needs a frozen backbone and no augmentation, so no mixup or augmix either")
        if self.penalty and any(METHODS[name].penalty or name in ("mixup", "augmix") for name in self.method):
            raise ValueError("penalty does not go with mixup, augmix, or a method that has a penalty of its own")
        if self.checkpoint and self.pretrained:
            raise ValueError("give either checkpoint or pretrained, not both")
        return self
