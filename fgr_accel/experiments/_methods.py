"""The training methods that a config can name."""

import functools
from collections.abc import Mapping
from typing import Any

import timm.loss
from torch import nn

from fgr_accel import losses
from fgr_accel._core.plugins import is_plugin_name
from fgr_accel.data._pipeline import AugMixViews
from fgr_accel.experiments import _objectives
from fgr_accel.experiments._method_info import FGR_KEYS as FGR_KEYS, Method, Setting, View, fraction, number, switch
from fgr_accel.experiments._objectives import cross_entropy, dual_focal, dual_focal_with, of_loss, without_projection
from fgr_accel.training import CAGrad, PCGrad, RandomPerturbation, WeightedSum

RECOMMENDED = "fgr_wide"


def _low_pass(task: Any, _: Mapping[str, Any]) -> tuple[nn.Module, float]:
    return task.low_pass(), task.config.rho


def _no_view(task: Any, _: Mapping[str, Any]) -> tuple[None, float]:
    return None, task.config.rho


def _perturbation(task: Any, settings: Mapping[str, Any]) -> tuple[nn.Module, float]:
    return RandomPerturbation(task.preprocessing.mean, task.preprocessing.std, settings["kinds"]), settings["rho"]


def _are_kinds(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(kind in RandomPerturbation.KINDS for kind in value)


_LOW_PASS = View(_low_pass, frozenset({"rho", "quality", "fgr_start"}), filters=True)
_NO_VIEW = View(_no_view, frozenset({"fgr_start"}))
_WIDE = View(_perturbation, frozenset(), cacheable=False)
_WIDE_SETTINGS = {
    "rho": number(RandomPerturbation._default_rho, "a share of the rows, from 0 to 1", lambda value: value <= 1),
    "start": number(0, "an epoch, counted from 0", lambda value: isinstance(value, int)),
    "kinds": Setting(list(RandomPerturbation.KINDS), _are_kinds, f"a list from {', '.join(RandomPerturbation.KINDS)}"),
}
_MOMENTS = Setting("mean", lambda value: isinstance(value, str), "a name such as mean")

_on_dual_focal = functools.partial(Method, base="dual_focal", view=_LOW_PASS, searches_gamma=True)
_with_wide_views = functools.partial(Method, base="ce", view=_WIDE, settings=_WIDE_SETTINGS)

_RECORDS = [
    Method("ce", "Cross-entropy", cross_entropy),
    Method(
        "label_smoothing",
        "Label smoothing",
        of_loss(timm.loss.LabelSmoothingCrossEntropy),
        settings={"smoothing": fraction(0.05)},
    ),
    Method(
        "mixup",
        "Mixup",
        _objectives.mixup,
        settings={"alpha": number(0.2, "a number above 0", lambda value: value > 0)},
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
    Method("focal", "Focal", of_loss(losses.FocalLoss), settings={"gamma": number(3.0)}),
    Method("flsd53", "FLSD-53", of_loss(losses.FLSD53Loss)),
    Method("dual_focal", "Dual focal", dual_focal, searches_gamma=True),
    Method("brier", "Brier", of_loss(losses.BrierLoss)),
    Method("mmce", "MMCE", _objectives.mmce, settings={"weight": number(2.0), "weighted": switch(True)}),
    Method("maxent", "MaxEnt", _objectives.maxent, settings={"moments": _MOMENTS, "gamma": number(2.0)}),
    Method("bsce_gra", "BSCE-GRA", of_loss(losses.BSCEGRALoss), settings={"gamma": number(4.0)}),
    _on_dual_focal("fgr", "FGR", dual_focal),
    Method("fgr_ce", "FGR on cross-entropy", cross_entropy, base="ce", view=_LOW_PASS),
    _with_wide_views("fgr_wide", "FGR with wide views", cross_entropy),
    _with_wide_views("views_only", "Wide views only", without_projection(cross_entropy)),
    _on_dual_focal("filter_only", "Filter only", without_projection(dual_focal)),
    _on_dual_focal("projection_only", "Projection only", dual_focal, view=_NO_VIEW),
    _on_dual_focal("weighted_sum", "Weighted sum", dual_focal_with(WeightedSum), settings={"weight": number(1.0)}),
    _on_dual_focal("pcgrad", "PCGrad", dual_focal_with(PCGrad)),
    _on_dual_focal("cagrad", "CAGrad", dual_focal_with(CAGrad), settings={"c": fraction(0.5)}),
    Method("coral", "DeepCORAL", cross_entropy, settings={"weight": number(0.1)}, penalty="coral"),
    Method("irmv1", "IRMv1", cross_entropy, settings={"weight": number(1.0)}, penalty="irmv1"),
    Method(
        "clove", "CLOvE", cross_entropy, settings={"weight": number(10.0), "classwise": switch(False)}, penalty="clove"
    ),
    Method("ce_clove", "Cross-entropy, then CLOvE", cross_entropy, base="ce", penalty="clove"),
    Method("coral_clove", "DeepCORAL, then CLOvE", cross_entropy, base="coral", penalty="clove"),
    Method("irmv1_clove", "IRMv1, then CLOvE", cross_entropy, base="irmv1", penalty="clove"),
]
METHODS = {record.name: record for record in _RECORDS}


def method_info(name: str) -> Method:
    """The record of a built-in method or of "module:Loss". It imports nothing, so `name` may come from a file."""
    if name in METHODS:
        return METHODS[name]
    if not is_plugin_name(name):
        raise ValueError(f"choose from {', '.join(METHODS)}; or name your own loss as my_package:MyLoss")
    return Method(name, name.partition(":")[2], functools.partial(_objectives.of_plugin, name), is_plugin=True)


def check_method_args(method_args: Mapping[str, Mapping[str, Any]]) -> None:
    for name, given in method_args.items():
        if is_plugin_name(name):
            continue
        known = METHODS[name].settings if name in METHODS else {}
        for key, value in given.items():
            if key not in known:
                tunable = ", ".join(f"{record.name}.{setting}" for record in _RECORDS for setting in record.settings)
                raise ValueError(f"method_args has no {name}.{key}; choose from {tunable}")
            if not known[key].accepts(value):
                raise ValueError(f"{name}.{key} must be {known[key].expected}, got {value!r}")
