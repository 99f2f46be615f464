"""The training methods that a config can name, and what each does to a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import timm.data
import timm.loss
from torch import Tensor, nn
from torch.nn import functional as F

from fgr_accel import losses
from fgr_accel.training import CAGrad, PCGrad, RandomPerturbation, Rule, WeightedSum


class Method(NamedTuple):
    title: str
    base: str | None = None  # the method that it equals until `fgr_start`
    filtered: bool = True
    settings: Mapping[str, Any] = {}  # what `method_args` may change
    penalty: str | None = None  # over the domains. With a base, it is what starts, and else the rectifier is
    perturbs: bool = False  # its view is RandomPerturbation, and its share of rows and start are among its settings

    @property
    def rectified(self) -> bool:
        return self.base is not None and self.penalty is None

    @property
    def filters(self) -> bool:
        return self.rectified and self.filtered and not self.perturbs


_WIDE = {"rho": RandomPerturbation._default_rho, "start": 0, "kinds": list(RandomPerturbation.KINDS)}
METHODS = {
    "ce": Method("Cross-entropy"),
    "label_smoothing": Method("Label smoothing", settings={"smoothing": 0.05}),
    "mixup": Method("Mixup", settings={"alpha": 0.2}),
    "augmix": Method("AugMix", settings={"weight": 12.0}),
    "focal": Method("Focal", settings={"gamma": 3.0}),
    "flsd53": Method("FLSD-53"),
    "dual_focal": Method("Dual focal"),
    "brier": Method("Brier"),
    "mmce": Method("MMCE", settings={"weight": 2.0, "weighted": True}),
    "maxent": Method("MaxEnt", settings={"moments": "mean", "gamma": 2.0}),
    "bsce_gra": Method("BSCE-GRA", settings={"gamma": 4.0}),
    "fgr": Method("FGR", "dual_focal"),
    "fgr_ce": Method("FGR on cross-entropy", "ce"),
    "fgr_wide": Method("FGR with wide views", "ce", settings=_WIDE, perturbs=True),
    "views_only": Method("Wide views only", "ce", settings=_WIDE, perturbs=True),
    "filter_only": Method("Filter only", "dual_focal"),
    "projection_only": Method("Projection only", "dual_focal", filtered=False),
    "weighted_sum": Method("Weighted sum", "dual_focal", settings={"weight": 1.0}),
    "pcgrad": Method("PCGrad", "dual_focal"),
    "cagrad": Method("CAGrad", "dual_focal", settings={"c": 0.5}),
    "coral": Method("DeepCORAL", settings={"weight": 0.1}, penalty="coral"),
    "irmv1": Method("IRMv1", settings={"weight": 1.0}, penalty="irmv1"),
    "clove": Method("CLOvE", settings={"weight": 10.0, "classwise": False}, penalty="clove"),
    "ce_clove": Method("Cross-entropy, then CLOvE", "ce", penalty="clove"),
    "coral_clove": Method("DeepCORAL, then CLOvE", "coral", penalty="clove"),
    "irmv1_clove": Method("IRMv1, then CLOvE", "irmv1", penalty="clove"),
}


def root(method: str) -> str:
    return METHODS[method].base or method


@dataclass
class Objective:
    loss: Callable[[Tensor, Tensor], Tensor]
    mix: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda images, labels: (images, labels)
    rule: Rule | None = None


def objective(method: str, gamma: float | None, given: Mapping[str, Any], counts: Tensor) -> Objective:
    """`given` overrides the method's settings. `counts` are the training images of each class."""
    settings = {**METHODS[method].settings, **given}
    if root(method) == "dual_focal":
        rules: dict[str, Any] = {"weighted_sum": WeightedSum, "pcgrad": PCGrad, "cagrad": CAGrad}
        rule = WeightedSum(0) if method == "filter_only" else rules[method](**settings) if method in rules else None
        return Objective(losses.DualFocalLoss(gamma or 0), rule=rule)
    if method == "views_only":
        return Objective(nn.CrossEntropyLoss(), rule=WeightedSum(0))
    match root(method):
        case "label_smoothing":
            return Objective(timm.loss.LabelSmoothingCrossEntropy(**settings))
        case "mixup":
            mixup = timm.data.Mixup(settings["alpha"], label_smoothing=0, num_classes=len(counts))
            return Objective(
                timm.loss.SoftTargetCrossEntropy(), lambda images, labels: _in_pairs(mixup, images, labels)
            )
        case "augmix":
            consistency = timm.loss.JsdCrossEntropy(num_splits=3, alpha=settings["weight"], smoothing=0)
            return Objective(consistency, lambda views, labels: (views.transpose(0, 1).flatten(0, 1), labels))
        case "focal":
            return Objective(losses.FocalLoss(**settings))
        case "flsd53":
            return Objective(losses.FLSD53Loss())
        case "brier":
            return Objective(losses.BrierLoss())
        case "mmce":
            penalty = losses.MMCEPenalty(weighted=settings["weighted"])
            return Objective(lambda z, y: F.cross_entropy(z, y) + settings["weight"] * penalty(z, y))
        case "maxent":
            return Objective(losses.MaxEntLoss(counts, **settings))
        case "bsce_gra":
            return Objective(losses.BSCEGRALoss(**settings))
    return Objective(nn.CrossEntropyLoss())


def _in_pairs(mixup: Any, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    even = len(images) // 2 * 2  # timm mixes each row with its mirror image in the batch
    return mixup(images[:even].float(), labels[:even])


def check_settings(given: Mapping[str, Mapping[str, Any]]) -> None:
    for method, settings in given.items():
        known = METHODS[method].settings if method in METHODS else {}
        for key, value in settings.items():
            if key not in known:
                tunable = ", ".join(f"{name}.{key}" for name, entry in METHODS.items() for key in entry.settings)
                raise ValueError(f"method_args has no {method}.{key}; choose from {tunable}")
            number = isinstance(value, int | float) and not isinstance(value, bool)
            if isinstance(known[key], float):
                if not (number and 0 <= value < (1 if key in ("smoothing", "c") else 1e9)) or (key, value) == (
                    "alpha",
                    0,
                ):
                    raise ValueError(f"{method}.{key} must be a number such as {known[key]}, got {value!r}")
            elif type(value) is not type(known[key]):
                raise ValueError(f"{method}.{key} must be a value such as {known[key]!r}, got {value!r}")
            if key == "rho" and value > 1:
                raise ValueError(f"{method}.rho is a share of the rows and must lie in [0, 1], got {value!r}")
            if key == "kinds":
                RandomPerturbation(kinds=value)
