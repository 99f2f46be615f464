import unicodedata
import warnings

import numpy as np
import pytest
from timm.data import ImageNetInfo

from fgr_accel._core.classes import match_classes, warn_if_near_chance

TWELVE = sorted(f"class{number}" for number in range(12))
FROM_ONE = sorted(str(number) for number in range(1, 13))


@pytest.mark.parametrize(
    ("names", "known", "outputs", "order", "expected"),
    [
        (["a", "b"], ["b", "c", "a"], 3, "text", [2, 0]),
        (["Sea_Lion", "tench"], ["tench, Tinca tinca", "sea lion"], 2, "text", [1, 0]),
        ([unicodedata.normalize("NFD", "café")], ["tea", "café"], 2, "text", [1]),
        (["A", "a"], ["a", "A"], 2, "text", [1, 0]),
        (["2020", "2021"], ["2021", "2020", "2018"], 3, "text", [1, 0]),
        (["01", "02"], ["2", "1"], 2, "text", [1, 0]),
        (["0", "2"], ["x", "y", "z"], 3, "text", [0, 2]),
        (["1"], None, 3, "given", [1]),
        (FROM_ONE, None, 12, "text", [int(name) - 1 for name in FROM_ONE]),
        (TWELVE, None, 12, "natural", [int(name[5:]) for name in TWELVE]),
        (TWELVE, None, 12, "text", list(range(12))),
        (["n01443537"], ImageNetInfo().label_descriptions(), 1000, "text", [1]),
        (["z", "a"], None, 2, "given", [0, 1]),
    ],
)
def test_each_class_meets_its_output(names, known, outputs, order, expected):
    assert match_classes(names, known, outputs, order=order).outputs.tolist() == expected


@pytest.mark.parametrize(
    ("names", "known", "outputs", "message"),
    [
        ([*"abcdefghi", "zebra"], [*"abcdefghi", "truck"], 10, "no class 'zebra'.*truck"),
        (["2019", "2020", "2021"], ["2021", "2020", "2018"], 3, "no class '2019'"),
        (["Paris, Texas"], ["Paris, France", "Rome"], 2, "no class"),
        (["1", "2"], None, 3, "from 0 or from 1"),
        (["0", "3"], None, 3, "has 3 outputs"),
        (["a", "b"], None, 3, "no class names"),
        (["a"], ["a", "b", "c"], 2, "3 class names"),
        (["1", "01", "0"], None, 3, "both stand for output 1"),
    ],
)
def test_a_doubtful_match_is_refused(names, known, outputs, message):
    with pytest.raises(ValueError, match=message):
        match_classes(names, known, outputs, order="natural")


def test_a_match_by_position_is_never_silent():
    with pytest.warns(UserWarning, match="'crane2' as 'crane'"):
        match_classes([*"abcdefghi", "crane2"], [*"abcdefghi", "crane"], 10)
    match = match_classes(["b10", "b2"], None, 2, order="natural")
    assert match.output_names == ["b2", "b10"]
    assert "by position" in match.describe()
    assert "'b2' is output 0, 'b10' is output 1" in match.describe()


def test_accuracy_near_chance_names_the_likely_cause():
    generator = np.random.default_rng(0)
    labels = generator.integers(10, size=500)
    with pytest.warns(UserWarning, match="near chance.*other rows"):
        warn_if_near_chance(generator.permutation(labels), labels)
    with pytest.warns(UserWarning, match="count from 1"):
        warn_if_near_chance(labels, labels + 1)
    with pytest.warns(UserWarning, match="100.0%.*'a' as 'b'"):
        warn_if_near_chance(np.array([1, 2, 0, *range(3, 10)])[labels], labels, list("abcdefghij"))
    with warnings.catch_warnings(action="error"):
        warn_if_near_chance(np.where(generator.random(500) < 0.25, labels, generator.permutation(labels)), labels)
        warn_if_near_chance(np.zeros(500), labels > 6)
