"""Matches a data set's classes with a trained model's outputs."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from fgr_accel._core.arrays import Array


def match_classes(names: Sequence[str], known: Sequence[str] | None, outputs: int) -> Array:
    """The model's output for each of the data's class `names`. `known` are the model's own names, if it has any.

    Names decide where both sides have them. Numbers are taken as indices, and otherwise the order must agree.
    """
    spellings = [known or []]
    if outputs == 1000 and known and known[0].startswith("tench"):
        from timm.data import ImageNetInfo

        spellings.append(ImageNetInfo().label_names())  # folders are named by WordNet id
    keys: list[Callable[[str], str]] = [str, str.casefold]
    for spelling, key in itertools.product(spellings, keys):
        index = {key(name): position for position, name in enumerate(spelling)}
        if len(index) == len(spelling) and all(key(name) in index for name in names):
            return np.array([index[key(name)] for name in names])
    numbers = [int(name) for name in names if name.isdecimal()]
    if len(numbers) == len(names) and max(numbers) < outputs:
        return np.array(numbers)
    if known and len(numbers) < len(names):
        # Lists such as ImageNet's spell a few classes in several ways.
        agreeing = sum(_stem(a) == _stem(b) for a, b in zip(names, known, strict=False))
        stranger = next((name for name in names if name not in known), None)
        if stranger is not None and (len(names) != outputs or agreeing < 0.9 * outputs):
            raise ValueError(f"The model has no class {stranger!r}. Name the classes as it does: {list(known[:10])}.")
    if len(names) != outputs:
        raise ValueError(f"The data has labels for {len(names)} classes, but the model's head has {outputs}.")
    return np.arange(outputs)


def _stem(name: str) -> str:
    return name.split(",")[0].replace("_", " ").strip().casefold()
