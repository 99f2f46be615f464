"""The training methods that a config can name, each as a record of what it does, needs and offers."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import timm.loss
from torch import Tensor, nn

from fgr_accel import losses
from fgr_accel._core.plugins import is_plugin_name
from fgr_accel.data._pipeline import AugMixViews, RandAugmented
from fgr_accel.experiments import _objectives
from fgr_accel.experiments._objectives import (
    Arguments,
    MakeObjective,
    Objective,
    cross_entropy,
    dual_focal,
    dual_focal_with,
    of_loss,
    without_projection,
)
from fgr_accel.training import CAGrad, PCGrad, RandomPerturbation, WeightedSum


class Setting(NamedTuple):
    """A value that `method_args` may change: its default, and the type that pydantic checks it against."""

    default: Any
    annotation: Any


_NOT_NEGATIVE = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


def number(default: float, **limits: Any) -> Setting:
    """A setting that is not negative, within any other `limits` of pydantic's `Field`."""
    return Setting(default, Annotated[_NOT_NEGATIVE, pydantic.Field(**limits)])


class View(NamedTuple):
    """What a rectifier does to some images of each batch.

    Attributes:
        make: Returns the augmentation and its share of the images, from the task and the method's settings.
        config_keys: The keys of `Config` that it reads. Without `fgr_start`, it starts at its own setting `start`.
        cacheable: Whether it gives each image only a few forms, so that their features can be cached.
        filters: Whether those forms are the image filtered at each `quality`.
    """

    make: Callable[[Any, Mapping[str, Any]], tuple[nn.Module | None, float]]
    config_keys: frozenset[str]
    cacheable: bool = True
    filters: bool = False


RECTIFIER_KEYS = frozenset({"scope", "refresh"})
FGR_KEYS = RECTIFIER_KEYS | {"rho", "quality", "fgr_start", "kinds"}


@dataclass(frozen=True)
class Method:
    """One training method.

    Attributes:
        name: What `--method` calls it.
        title: What tables call it.
        objective: Makes its loss.
        base: The method that it equals until it starts. Tables compare the two.
        view: Its augmentation. If it has one, it trains under a `GradientRectifier`.
        settings: What `method_args` may change.
        penalty: The name of its penalty over domains. With a `base`, the penalty is what starts.
        searches_gamma: Whether it is trained with each `gamma`, to choose one on validation data.
        mixes_images: Whether its batches hold blended images, which rules out cached features and penalties.
        dataset: Wraps the training images, for a method that needs several augmentations of each.
        loss_name: The method whose settings its loss takes, if that is another one.
    """

    name: str
    title: str
    objective: MakeObjective
    base: str | None = None
    view: View | None = None
    settings: Mapping[str, Setting] = field(default_factory=dict)
    penalty: str | None = None
    searches_gamma: bool = False
    mixes_images: bool = False
    dataset: Callable[[Any], Any] | None = None
    loss_name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.objective):
            raise TypeError(f"The method {self.name} needs an objective: a function that makes its loss.")

    @property
    def config_keys(self) -> frozenset[str]:
        """Those of `FGR_KEYS` that name its trainings."""
        if self.view is not None:
            return RECTIFIER_KEYS | self.view.config_keys
        return frozenset() if self.base is None else frozenset({"fgr_start"})

    @property
    def plugin(self) -> str | None:
        """The user's own loss, as "module:Loss", if it has one. That takes any settings, and its source names runs."""
        name = self.loss_name or self.name
        return name if is_plugin_name(name) else None

    @property
    def is_loss(self) -> bool:
        """Whether it is a loss and nothing else, so that it can go under the augmentations."""
        return not (self.base or self.penalty or self.mixes_images or self.dataset)

    @property
    def settings_name(self) -> str:
        """Its key in `method_args`."""
        return self.name if self.loss_name is None else self.name.removesuffix(f"+{self.loss_name}")

    @property
    def has_own_start(self) -> bool:
        return self.view is not None and "fgr_start" not in self.view.config_keys

    @property
    def family(self) -> str:
        """The methods of one family have the same epochs before `fgr_start`."""
        return self.name if self.base is None or self.has_own_start else self.base

    def resolved_settings(self, method_args: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        defaults = {key: setting.default for key, setting in self.settings.items()}
        return defaults | dict(method_args.get(self.settings_name, {}))

    def start(self, method_args: Mapping[str, Mapping[str, Any]], fgr_start: int | None) -> int:
        """The first epoch, from 0, in which it differs from its base."""
        return self.resolved_settings(method_args)["start"] if self.has_own_start else fgr_start or 0

    def make_objective(
        self, method_args: Mapping[str, Mapping[str, Any]], gamma: float | None, class_counts: Tensor
    ) -> Objective:
        owner = self if self.loss_name is None else method_info(self.loss_name)
        return self.objective(Arguments(owner.resolved_settings(method_args), gamma or 0, class_counts))


def _low_pass(task: Any, _: Mapping[str, Any]) -> tuple[nn.Module, float]:
    return task.low_pass(), task.config.rho


def _no_view(task: Any, _: Mapping[str, Any]) -> tuple[None, float]:
    return None, task.config.rho


def _perturbation(task: Any, settings: Mapping[str, Any]) -> tuple[nn.Module, float]:
    kinds = settings["kinds"] or task.config.kinds
    return RandomPerturbation(task.preprocessing.mean, task.preprocessing.std, kinds), settings["rho"]


_LOW_PASS = View(_low_pass, frozenset({"rho", "quality", "fgr_start"}), filters=True)
_NO_VIEW = View(_no_view, frozenset({"fgr_start"}))
_WIDE = View(_perturbation, frozenset({"kinds"}), cacheable=False)
_KIND: Any = Literal[RandomPerturbation.KINDS]
_WIDE_SETTINGS = {
    "rho": number(RandomPerturbation._default_rho, le=1),
    "start": Setting(0, pydantic.NonNegativeInt),
    "kinds": Setting(None, pydantic.conlist(_KIND, min_length=1)),
}

_on_dual_focal = functools.partial(Method, base="dual_focal", view=_LOW_PASS, searches_gamma=True)
_with_wide_views = functools.partial(Method, base="ce", view=_WIDE, settings=_WIDE_SETTINGS)

_RECORDS = [
    Method("ce", "Cross-entropy", cross_entropy),
    Method(
        "label_smoothing",
        "Label smoothing",
        of_loss(timm.loss.LabelSmoothingCrossEntropy),
        settings={"smoothing": number(0.05, lt=1)},
    ),
    Method(
        "weighted_ce",
        "Weighted cross-entropy",
        _objectives.weighted_cross_entropy,
        settings={"weights": Setting(None, list[_NOT_NEGATIVE]), "smoothing": number(0, lt=1)},
    ),
    Method(
        "mixup",
        "Mixup",
        _objectives.mixup,
        settings={"alpha": number(0.2, gt=0)},
        mixes_images=True,
    ),
    Method(
        "augmix",
        "AugMix",
        _objectives.augmix,
        settings={"weight": number(12.0)},
        mixes_images=True,
        dataset=AugMixViews,
    ),
    Method("randaugment", "RandAugment", cross_entropy, dataset=RandAugmented),
    Method("focal", "Focal", of_loss(losses.FocalLoss), settings={"gamma": number(3.0)}),
    Method("flsd53", "FLSD-53", of_loss(losses.FLSD53Loss)),
    Method("dual_focal", "Dual focal", dual_focal, searches_gamma=True),
    Method("brier", "Brier", of_loss(losses.BrierLoss)),
    Method("mmce", "MMCE", _objectives.mmce, settings={"weight": number(2.0), "weighted": Setting(True, bool)}),
    Method("maxent", "MaxEnt", _objectives.maxent, settings={"moments": Setting("mean", str), "gamma": number(2.0)}),
    Method("bsce_gra", "BSCE-GRA", of_loss(losses.BSCEGRALoss), settings={"gamma": number(4.0)}),
    _on_dual_focal("fgr", "FGR", dual_focal),
    Method("fgr_ce", "FGR on cross-entropy", cross_entropy, base="ce", view=_LOW_PASS),
    _with_wide_views("fgr_wide", "FGR with augmentations", cross_entropy),
    _with_wide_views("views_only", "Augmentations only", without_projection(cross_entropy)),
    _on_dual_focal("filter_only", "Filter only", without_projection(dual_focal)),
    _on_dual_focal("projection_only", "Projection only", dual_focal, view=_NO_VIEW),
    _on_dual_focal("weighted_sum", "Weighted sum", dual_focal_with(WeightedSum), settings={"weight": number(1.0)}),
    _on_dual_focal("pcgrad", "PCGrad", dual_focal_with(PCGrad)),
    _on_dual_focal("cagrad", "CAGrad", dual_focal_with(CAGrad), settings={"c": number(0.5, lt=1)}),
    Method("coral", "DeepCORAL", cross_entropy, settings={"weight": number(0.1)}, penalty="coral"),
    Method("irmv1", "IRMv1", cross_entropy, settings={"weight": number(1.0)}, penalty="irmv1"),
    Method(
        "clove",
        "CLOvE",
        cross_entropy,
        settings={"weight": number(10.0), "classwise": Setting(False, bool)},
        penalty="clove",
    ),
    Method("ce_clove", "Cross-entropy, then CLOvE", cross_entropy, base="ce", penalty="clove"),
    Method("coral_clove", "DeepCORAL, then CLOvE", cross_entropy, base="coral", penalty="clove"),
    Method("irmv1_clove", "IRMv1, then CLOvE", cross_entropy, base="irmv1", penalty="clove"),
]
METHODS = {record.name: record for record in _RECORDS}


def method_info(name: str) -> Method:
    """The record of a built-in method, of "module:Loss", or of "fgr_wide+LOSS".

    It imports nothing, so `name` may come from a file.
    """
    if name in METHODS:
        return METHODS[name]
    if "+" in name:
        return _under_augmentations(*name.split("+", 1))
    if not is_plugin_name(name):
        raise ValueError(f"choose from {', '.join(METHODS)}; or name your own loss as my_package:MyLoss")
    return Method(name, name.partition(":")[2], functools.partial(_objectives.of_plugin, name))


def _under_augmentations(outer_name: str, loss_name: str) -> Method:
    outer, is_known = METHODS.get(outer_name), loss_name in METHODS or is_plugin_name(loss_name)
    if outer is None or outer.view is not _WIDE or not is_known or not (loss := method_info(loss_name)).is_loss:
        names = ", ".join(record.name for record in _RECORDS if record.is_loss)
        raise ValueError(f"write fgr_wide+LOSS or views_only+LOSS, where LOSS is my_package:MyLoss or one of {names}")

    def objective(arguments: Arguments) -> Objective:
        return replace(outer.objective(arguments), loss=loss.objective(arguments).loss)

    return replace(
        outer,
        name=f"{outer.name}+{loss.name}",
        title=f"{outer.title} + {loss.title}",
        objective=objective,
        base=loss.name,
        loss_name=loss.name,
        searches_gamma=loss.searches_gamma,
    )


def check_method_args(method_args: Mapping[str, Mapping[str, Any]]) -> None:
    for name, given in method_args.items():
        if "+" in name:
            raise ValueError(f"method_args takes the settings of {' and of '.join(name.split('+'))} apart")
        if is_plugin_name(name):
            continue
        known = METHODS[name].settings if name in METHODS else {}
        for key, value in given.items():
            if key not in known:
                tunable = ", ".join(f"{record.name}.{setting}" for record in _RECORDS for setting in record.settings)
                raise ValueError(f"method_args has no {name}.{key}; choose from {tunable}")
            try:
                pydantic.TypeAdapter(known[key].annotation).validate_python(value, strict=True)
            except pydantic.ValidationError as error:
                raise ValueError(f"{name}.{key}: {error.errors()[0]['msg'].lower()}, got {value!r}") from None
