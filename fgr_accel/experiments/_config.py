"""A recipe's settings. The checks import the registries themselves, so that `--help` need not wait for torch."""

import functools
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fgr_accel._core.limits import CORRUPTING_KINDS, Augment
from fgr_accel._core.plugins import load_plugin


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


T = TypeVar("T")
Several = Annotated[list[T], pydantic.BeforeValidator(_listed)]


def _option(
    default: Any,
    description: str,
    *,
    affects: Literal["training", "scoring", "neither"],
    describes: Literal["testing", "model"] | None = None,
    path: bool = False,
    **limits: Any,
) -> Any:
    """A field of `Config`.

    Args:
        default: Its default value.
        description: Its text in `--help`.
        affects: What a change to it makes out of date: the trained weights, only their scores, or neither.
        describes: What it tells eval_shift.py: how and on which images to test, or how to build and feed the model.
        path: Whether it may hold a path, which a published report must shorten.
        **limits: pydantic's limits on its value.
    """
    facts: dict[str, Any] = {"affects": affects, "describes": describes, "path": path}
    return Field(default, description=description, json_schema_extra=facts, **limits)


_training = functools.partial(_option, affects="training")
_scoring = functools.partial(_option, affects="scoring")
_neither = functools.partial(_option, affects="neither")
_data = functools.partial(_training, describes="testing")
_model = functools.partial(_training, describes="model")
_shifts = functools.partial(_scoring, describes="testing")


def facts_of(key: str) -> Any:
    """The `affects`, `describes` and `path` that a key of `Config` was declared with."""
    return Config.model_fields[key].json_schema_extra


def keys_where(**facts: Any) -> set[str]:
    """The keys of `Config` that were declared with these values, as in `keys_where(affects="scoring")`."""
    return {key for key in Config.model_fields if facts.items() <= facts_of(key).items()}


class Config(pydantic.BaseModel):
    """Every key of a recipe's YAML file. Each is also a flag: `batch_size` is `--batch-size`.

    `train_fgr.py --help` describes each key, as does `Config.model_fields[key].description`. A key that takes a list
    also takes a single value. A bad value raises pydantic's `ValidationError`, which is a `ValueError`.

    The augmentations:

    - `crop` shifts an image by up to an eighth of its side, over black, and `crop_flip` also mirrors it at random.
    - `alternating_flip` shifts it by up to a sixteenth over its reflection, and mirrors it in every other epoch. It
      suits short trainings.
    - `resized_crop` is timm's random resized crop, of 35% of the area or more, mirrored at random.

    A frozen backbone keeps its batch statistics too, where the FGR authors' code lets them move. `cache_features` runs
    the backbone once for each image, and once more for each `quality`.

    Examples:
        >>> config = Config(data="photos/", epochs=3)
        >>> config.method, config.model, config.pretrained
        (['fgr_wide'], 'resnet18', True)
    """

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=(), defer_build=True)

    data: str = _data(
        "digits",
        "a folder of images or Parquet files, a Hub id, digits (built in), or a benchmark such as cifar10 or pacs",
        path=True,
    )
    data_root: str | None = _neither(
        None, "the folder with the downloads of those benchmarks; default: the Hub", describes="testing", path=True
    )
    image_column: str | None = _data(None, "default: the first image column")
    label_column: str | None = _data(None, "default: label, labels or fine_label")
    domain_column: str | None = _data(None, "default: domain")
    encoding: str = _neither("utf-8", "of a metadata file and of labels, such as cp1252", describes="testing")
    test_domain: str | None = _data(None, "train without this domain, and test on it")
    train_domain: str | None = _data(None, "train on this domain alone, and test on each other")
    validate_in_domain: bool = _data(False, "for WILDS: validate on the training domains, and not on another")
    holdout: float = _data(0.1, "share of the training images for each held-out split that is missing", gt=0, lt=1)
    max_images: PositiveInt | None = _data(None, "use at most this many images of each split, for a trial")
    image_size: PositiveInt | None = _model(None, "default: a pretrained model's own, else the images', up to 224")
    squash: bool = _model(False, "resize whole images to a square; default: crop the centre")
    crop_pct: float | None = _model(
        None, "the share of the resized image that is kept; default: the model's own", gt=0, le=1
    )
    mean: Several[float] | None = _model(None, "a value for each channel, for normalising; default: the model's own")
    std: Several[PositiveFloat] | None = _model(None, "a value for each channel, given with mean")
    augment: Augment | None = _training(
        None,
        "none, crop, crop_flip, alternating_flip or resized_crop; default: crop for digits, crop_flip up to 64 px, "
        "else resized_crop",
    )
    crop_padding: NonNegativeInt | None = _training(
        None, "the largest shift of that crop, in pixels; default: 1/8 of the side, or 1/16 for alternating_flip"
    )

    model: str = _model(
        "resnet10t",
        "a timm model's name; or the Hub id or folder of a timm or transformers model; default: resnet18, or resnet10t "
        "from random weights",
        path=True,
    )
    model_args: dict[str, Any] = _model({}, "for timm.create_model, such as '{drop_rate: 0.1}'")
    pretrained: bool = _training(
        False, "fine-tune the model's weights under a new head; default: if it has any, but not on digits"
    )
    head_first: bool = _training(
        False,
        "fit the new head first, keep the batch statistics, and never end below that head; default: when all layers "
        "of a pretrained model are trained",
    )
    checkpoint: str | None = _training(
        None, "a model's folder, Hub id or file of weights, to run the second stage on", path=True
    )
    trained_on_data: bool = _data(
        False, "the checkpoint was trained on this data's training split, so hold no images of that out"
    )
    freeze_backbone: bool | None = _training(None, "train the head alone; default: only with --checkpoint")
    cache_features: bool = _training(False, "freeze the backbone, do not augment, and run it once for each image")

    method: Several[str] = _neither(
        ["fgr_wide"],
        "one run for each of fgr_wide, ce (plain), fgr (the paper's, and the default beside its own settings or "
        "cache_features), a baseline (a wrong name lists them), your own loss as my_package:MyLoss, or any loss "
        "under the augmentations, as in fgr_wide+focal",
        min_length=1,
    )
    method_args: dict[str, dict[str, Any]] = _training({}, "the methods' own settings, such as '{focal: {gamma: 2}}'")
    penalty: Literal["clove", "irmv1", "coral"] | None = _training(
        None, "add clove, irmv1 or coral over the domains to any method; method_args has its weight"
    )
    domains_per_batch: PositiveInt | None = _training(None, "under a penalty; default: all, with 8 images or more each")
    gamma: Several[NonNegativeFloat] = _training(
        [0.5, 1, 2, 3, 5], "dual focal's gamma, or candidates to choose from on validation data", min_length=1
    )
    rho: float = _training(0.05, "share of the images to filter; fgr_wide has its own in method_args", ge=0, le=1)
    quality: Several[Annotated[int, Field(ge=1, le=100)]] = _training([15, 18, 25], "JPEG qualities", min_length=1)
    kinds: Several[str] = _training(
        list(CORRUPTING_KINDS),
        "of RandomPerturbation, for fgr_wide; default: all, but those that change the style only from 64 px",
        min_length=1,
    )
    scope: Literal["head", "all"] = _training("head", "whose gradient is projected: head or all")
    refresh: PositiveInt = _training(1, "steps between two constraint gradients; 8 makes scope all cheap")
    fgr_start: NonNegativeInt | None = _training(
        None,
        "first epoch of FGR or of CLOvE tuning, from 0; default: 4/7 in, or 0 for trained weights; fgr_wide has its "
        "own in method_args",
    )

    epochs: PositiveInt = _training(10, "passes over the training split")
    batch_size: int = _training(64, "for each process; default: 32 with head_first, else 64", describes="testing", ge=2)
    accumulation: PositiveInt = _training(1, "batches for each optimizer step")
    optimizer: str = _training("adamw", "any timm optimizer; momentum is SGD, and sgd is SGD with Nesterov")
    optimizer_args: dict[str, Any] = _training({}, "for timm's create_optimizer_v2, such as '{momentum: 0.6}'")
    lr: PositiveFloat | None = _training(
        None,
        "default: chosen from the data with head_first; else 2e-5 for a whole trained transformer, 3e-4 for another "
        "trained model, and 1e-3 for random weights or a head",
    )
    head_lr_scale: PositiveFloat = _training(
        10.0,
        "a new head's rate on a pretrained backbone, as a multiple of lr; default: 1 with head_first, else 10, or 50 "
        "at a transformer's default lr",
    )
    weight_decay: NonNegativeFloat = _training(5e-4, "on weights, not on biases and norms")
    decay_all: bool = _training(False, "decay biases and norms too")
    warmup_epochs: NonNegativeFloat = _training(0.5, "linear warm-up")
    milestones: Several[PositiveInt] = _training([], "epochs at which the rate drops tenfold; default: cosine decay")
    lr_decay: float | None = _training(None, "multiply the rate by this after each epoch; 1 keeps it", gt=0, le=1)
    select: Literal["last", "ece", "accuracy", "worst_group", "macro_f1"] = _training(
        "last", "the epoch to keep: the last, or the best on validation data by ece, accuracy, worst_group or macro_f1"
    )
    clip_norm: NonNegativeFloat = _training(2.0, "largest gradient norm; 0 turns clipping off")
    mixed_precision: Literal["no", "fp16", "bf16"] | None = _training(
        None, "no, fp16 or bf16; default: the launcher's", describes="testing"
    )
    seed: Several[NonNegativeInt] = _neither([0], "one run for each", min_length=1)

    shifts: Several[str] = _shifts(
        ["gaussian_noise", "gaussian_blur", "contrast"],
        "corruptions to test on, all for the standard 15, or none; none by default if the data has unseen domains",
    )
    corrupted: str | None = _shifts(
        None,
        "an official corrupted set such as CIFAR-10-C, or generated; default: the one in data_root, if any",
        path=True,
    )
    shift_images: PositiveInt | None = _shifts(None, "test on at most this many images of each corruption")
    frost: str | None = _shifts(None, "a folder of frost photographs; default: a texture is made", path=True)
    severities: Several[Annotated[int, Field(ge=1, le=5)]] = _shifts([1, 3, 5], "of the test shifts", min_length=1)
    calibrator: str = _scoring(
        "temperature", "the checkpoint's: any of `fgr-accel calibrate`, such as shift_aware, or my_package:MyCalibrator"
    )
    compare: Several[str] = _scoring(
        [],
        "more post-hoc methods to score, such as pseudocal, oracle, cord_vector or my_package:MyCalibrator",
        describes="testing",
    )
    output: str | None = _neither(None, "the run folder; default: one under runs/, named after the settings")
    save_checkpoint: bool = _scoring(True, "write each run's calibrated checkpoint and card")
    save_shifted: bool = _scoring(True, "keep the shifted predictions, and not only their metrics")
    workers: NonNegativeInt = _neither(4, "loader processes for large sets, at most one a core", describes="testing")
    persistent_workers: bool = _training(
        False, "keep those processes between epochs; this changes the random draws of their augmentation"
    )
    cudnn_benchmark: bool = _neither(True, "let cuDNN time its algorithms, and use the fastest")
    trackers: Several[str] = _neither([], "Accelerate trackers, such as tensorboard or wandb")
    push_to_hub: str | None = _neither(None, "a Hub repository, owner/name, for the calibrated checkpoint")
    public: bool = _neither(False, "allow that repository to be public, and make a new one so")
    labels: str | None = _model(
        None, "a file with the checkpoint's class names, one a line, in the order of its outputs", path=True
    )

    def penalties(self) -> set[str]:
        """List the penalties over domains.

        Returns:
            The names of those that any of the methods applies in any epoch.
        """
        from fgr_accel.experiments._methods import method_info

        methods = [method_info(name) for name in self.method]
        methods += [method_info(method.base) for method in methods if method.base]
        return {name for name in (self.penalty, *(method.penalty for method in methods)) if name}

    @pydantic.field_validator("mixed_precision", mode="before")
    @classmethod
    def _bare_no(cls, value: Any) -> Any:
        return "no" if value is False else value  # YAML reads a bare `no` as false

    @pydantic.field_validator("method_args", mode="before")
    @classmethod
    def _nested_by_method(cls, value: Any) -> Any:
        if isinstance(value, dict) and not all(isinstance(settings, dict) for settings in value.values()):
            raise ValueError("put each setting under its method's name, as in '{focal: {gamma: 2}}'")
        return value

    @pydantic.field_validator("shifts")
    @classmethod
    def _known_shifts(cls, names: list[str]) -> list[str]:
        from fgr_accel.data import CORRUPTIONS, EXTRA_CORRUPTIONS

        if names == ["none"]:
            return []
        if not set(names) <= {"all", *CORRUPTIONS, *EXTRA_CORRUPTIONS}:
            raise ValueError(f"choose all, or from {', '.join(CORRUPTIONS + EXTRA_CORRUPTIONS)}; or none alone")
        return [shift for name in names for shift in (CORRUPTIONS if name == "all" else [name])]

    @pydantic.field_validator("method")
    @classmethod
    def _known_methods(cls, names: list[str]) -> list[str]:
        from fgr_accel.experiments._methods import method_info

        for name in names:
            if plugin := method_info(name).plugin:
                load_plugin(plugin)
        return names

    @pydantic.field_validator("kinds")
    @classmethod
    def _known_kinds(cls, names: list[str]) -> list[str]:
        from fgr_accel.training import RandomPerturbation

        if not set(names) <= set(RandomPerturbation.KINDS):
            raise ValueError(f"choose from {', '.join(RandomPerturbation.KINDS)}")
        return [name for name in RandomPerturbation.KINDS if name in names]

    @pydantic.field_validator("calibrator")
    @classmethod
    def _known_calibrator(cls, name: str) -> str:
        from fgr_accel.calibrators._registry import calibrator_info

        calibrator_info(name)
        return name

    @pydantic.field_validator("compare")
    @classmethod
    def _known_comparisons(cls, names: list[str]) -> list[str]:
        from fgr_accel.experiments._post_hoc_methods import post_hoc_method

        for name in names:
            post_hoc_method(name)
        return names

    @pydantic.model_validator(mode="after")
    def _implied_settings(self) -> "Config":
        """What the given keys say of those that are left out."""
        import timm

        given = set(self.model_fields_set)
        if "method" not in given and (self.cache_features or given & {"gamma", "rho", "quality", "fgr_start"}):
            self.method = ["fgr"]  # fgr_wide would ignore those keys, and its features cannot be cached
        if "method" not in given and (unused := self.method_args.keys() - {*self.method, self.penalty}):
            raise ValueError(f"method_args has settings for {min(unused)}, which would not run; name it in method")
        if "pretrained" not in given and not self.checkpoint:
            if timm.is_model(self.model):
                # timm's test_* models are toys for unit tests, and the digits are meant to need no download.
                weights = None if self.model.startswith("test_") else timm.models.get_pretrained_cfg(self.model)
                self.pretrained = self.data != "digits" and bool(weights and weights.has_weights)
            else:
                self.pretrained = "/" in self.model or ":" in self.model
        if self.pretrained and "model" not in given:
            self.model = "resnet18"
        return self

    @pydantic.model_validator(mode="after")
    def _check_training(self) -> "Config":
        if self.fgr_start is not None and self.fgr_start >= self.epochs:
            raise ValueError(f"fgr_start ({self.fgr_start}) must be below epochs ({self.epochs}), or FGR never runs")
        if (self.mean is not None or self.std is not None) and not 0 < len(self.mean or ()) == len(self.std or ()):
            raise ValueError("give mean and std together, with a value for each channel")
        if self.milestones and self.lr_decay:
            raise ValueError("give either milestones or lr_decay, not both")
        if self.cache_features and (self.freeze_backbone is False or self.augment not in (None, "none")):
            raise ValueError("cache_features needs a frozen backbone and no augmentation")
        if self.checkpoint and self.pretrained:
            raise ValueError("give either checkpoint or pretrained, not both")
        if (self.labels or self.trained_on_data) and not self.checkpoint:
            raise ValueError("labels and trained_on_data describe a checkpoint, so give checkpoint too")
        return self

    @pydantic.model_validator(mode="after")
    def _check_methods(self) -> "Config":
        from fgr_accel.experiments._methods import check_method_args, method_info

        check_method_args(self.method_args)
        for method in map(method_info, self.method):
            if method.start(self.method_args, self.fgr_start) >= self.epochs:
                raise ValueError(f"{method.name}.start must be an epoch from 0 to {self.epochs - 1}")
            makes_images = method.mixes_images or method.dataset or (method.view and not method.view.cacheable)
            if self.cache_features and makes_images:
                raise ValueError(f"{method.name} makes new images in every step, so turn cache_features off")
            if self.penalty and (method.penalty or method.mixes_images):
                raise ValueError(f"penalty does not go with {method.name}, which blends images or has its own penalty")
        return self

    @pydantic.model_validator(mode="after")
    def _check_scoring(self) -> "Config":
        from fgr_accel.data._image_files import image_files
        from fgr_accel.experiments._post_hoc_methods import post_hoc_method

        if self.frost is not None and not image_files(Path(self.frost)):
            raise ValueError(f"there is no image in the frost folder {self.frost}")
        if self.calibrator in self.compare and post_hoc_method(self.calibrator).for_each_test_set:
            raise ValueError(
                f"as calibrator, {self.calibrator} is fitted on the validation images, and in compare on each test "
                "set; give it as only one of the two"
            )
        if self.push_to_hub and len(self.method) * len(self.seed) > 1:
            raise ValueError("push_to_hub takes one method and one seed; push others with `fgr-accel push`")
        if self.push_to_hub and not self.save_checkpoint:
            raise ValueError("push_to_hub needs save_checkpoint")
        return self
