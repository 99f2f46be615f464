"""The record that says what a training method does, needs and offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from fgr_accel.experiments._objectives import Arguments, MakeObjective, Objective


class Setting(NamedTuple):
    """A value that `method_args` may change. `expected` completes the sentence "It must be ..."."""

    default: Any
    accepts: Callable[[Any], bool]
    expected: str


def number(
    default: float, expected: str = "a number of at least 0", test: Callable[..., bool] | None = None
) -> Setting:
    """A setting that is not negative, and passes `test` if there is one."""

    def accepts(value: Any) -> bool:
        return type(value) in (int, float) and 0 <= value < 1e9 and (test is None or test(value))

    return Setting(default, accepts, expected)


def fraction(default: float) -> Setting:
    return number(default, "a number of at least 0 and below 1", lambda value: value < 1)


def switch(default: bool) -> Setting:
    return Setting(default, lambda value: isinstance(value, bool), "true or false")


class View(NamedTuple):
    """What a rectifier does to some rows of each batch.

    Attributes:
        make: Returns the view and the share of the rows that it gets, from the task and the method's settings.
        config_keys: The keys of `Config` that it reads. Without `fgr_start`, it starts at its own setting `start`.
        cacheable: Whether it gives each image only a few forms, so that their features can be cached.
        filters: Whether those forms are the image filtered at each `quality`.
    """

    make: Callable[[Any, Mapping[str, Any]], tuple[nn.Module | None, float]]
    config_keys: frozenset[str]
    cacheable: bool = True
    filters: bool = False


RECTIFIER_KEYS = frozenset({"scope", "refresh"})
FGR_KEYS = RECTIFIER_KEYS | {"rho", "quality", "fgr_start"}


@dataclass(frozen=True)
class Method:
    """One training method.

    Attributes:
        name: What `--method` calls it.
        title: What tables call it.
        objective: Makes its loss.
        base: The method that it equals until it starts. Tables compare the two.
        view: If it has one, it trains under a `GradientRectifier`.
        settings: What `method_args` may change.
        penalty: The name of its penalty over domains. With a `base`, the penalty is what starts.
        searches_gamma: Whether it is trained with each `gamma`, to choose one on validation data.
        mixes_images: Whether its batches hold blended images, which rules out cached features and penalties.
        dataset: Wraps the training images, for a method that needs several views of each.
        is_plugin: Whether it is the user's own loss. That takes any settings, and its source names its runs.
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
    is_plugin: bool = False

    def __post_init__(self) -> None:
        if not callable(self.objective):
            raise TypeError(f"The method {self.name} needs an objective: a function that makes its loss.")

    @property
    def config_keys(self) -> frozenset[str]:
        """Those of `FGR_KEYS` that name its trainings."""
        if self.view is not None:
            return RECTIFIER_KEYS | self.view.config_keys
        return frozenset() if self.base is None else FGR_KEYS  # as in version 0.1.0, though only fgr_start is read

    @property
    def has_own_start(self) -> bool:
        return self.view is not None and "fgr_start" not in self.view.config_keys

    @property
    def family(self) -> str:
        """The methods of one family have the same epochs before `fgr_start`."""
        return self.name if self.base is None or self.has_own_start else self.base

    def resolved_settings(self, method_args: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        defaults = {key: setting.default for key, setting in self.settings.items()}
        return defaults | dict(method_args.get(self.name, {}))

    def start(self, method_args: Mapping[str, Mapping[str, Any]], fgr_start: int | None) -> int:
        """The first epoch, from 0, in which it differs from its base."""
        return self.resolved_settings(method_args)["start"] if self.has_own_start else fgr_start or 0

    def make_objective(
        self, method_args: Mapping[str, Mapping[str, Any]], gamma: float | None, class_counts: Tensor
    ) -> Objective:
        return self.objective(Arguments(self.resolved_settings(method_args), gamma or 0, class_counts))
