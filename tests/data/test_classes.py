import unicodedata
import warnings

import numpy as np
import pytest
from timm.data import ImageNetInfo
from torchvision.models import ResNet18_Weights

from fgr_accel._core.classes import find_classes, label_sets, match_classes, warn_if_near_chance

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
        (["002.sea_lion", "1-2", "A-"], ["12", "1_2", "SeaLion", "A", "a-"], 5, "text", [2, 1, 4]),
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


IMAGENET = ImageNetInfo().label_descriptions()
WORDNET_IDS = ImageNetInfo().label_names()
TORCHVISION = ResNet18_Weights.DEFAULT.meta["categories"]
FIRST_SYNONYMS = [name.split(",")[0] for name in IMAGENET]
ON_THE_HUB = [*IMAGENET[:517], "crane2", *IMAGENET[518:]]


@pytest.mark.parametrize("known", [IMAGENET, WORDNET_IDS, TORCHVISION, FIRST_SYNONYMS], ids=lambda names: names[639])
def test_all_usual_spellings_of_imagenet_match(known):
    joined = [f"{id_}_{name}" for id_, name in zip(WORDNET_IDS, FIRST_SYNONYMS, strict=True)]
    for names in (WORDNET_IDS, TORCHVISION, ON_THE_HUB, joined, [name.replace(" ", "_") for name in TORCHVISION]):
        assert match_classes(names[::-1], known, 1000, order="text").outputs.tolist() == list(range(1000))[::-1]
    assert find_classes(["trash can", "Crane (bird)", "tank suit", "Cardigan", "yak"], known) == [
        412,
        134,
        639,
        264,
        None,
    ]


def test_a_few_of_imagenets_classes_keep_their_other_names():
    assert find_classes(["n01443537", "Tinca_tinca"], ["tench", "goldfish"]) == [1, 0]
    assert find_classes(["tench", "trash can"], ["n02747177", "n01440764"]) == [1, 0]


def test_a_crane_alone_is_refused_with_a_cure():
    with pytest.raises(ValueError, match=r"134.*n02012849.*crane bird.*517"):
        match_classes(["crane", "hen"], IMAGENET, 1000)


def test_labels_of_several_classes_use_the_same_rule():
    assert label_sets([["Sea_Lion", 0], []], ["owl", "sea lion", "cat"]).tolist() == [[1, 1, 0], [0, 0, 0]]


def test_a_match_by_position_is_never_silent():
    with pytest.raises(ValueError, match="no class 'yak'"):
        match_classes([*"abcdefghi", "yak"], [*"abcdefghi", "wolf"], 10)
    match = match_classes(["b10", "b2"], None, 2, order="natural")
    assert match.output_names == ["b2", "b10"]
    assert "by position" in match.describe()
    assert "'b2' is output 0, 'b10' is output 1" in match.describe()


def test_accuracy_near_chance_names_the_likely_cause():
    generator = np.random.default_rng(0)
    labels = generator.integers(10, size=500)
    with pytest.warns(UserWarning, match="near chance.*other samples"):
        warn_if_near_chance(generator.permutation(labels), labels)
    with pytest.warns(UserWarning, match="counts from 1"):
        warn_if_near_chance(labels, labels + 1)
    with pytest.warns(UserWarning, match="100.0%.*'a' as 'b'"):
        warn_if_near_chance(np.array([1, 2, 0, *range(3, 10)])[labels], labels, list("abcdefghij"))
    with warnings.catch_warnings(action="error"):
        warn_if_near_chance(np.where(generator.random(500) < 0.25, labels, generator.permutation(labels)), labels)
        warn_if_near_chance(np.zeros(500), labels > 6)


@pytest.mark.parametrize("classes", [2, 3, 20, 1000])
@pytest.mark.filterwarnings("ignore:The accuracy")
def test_a_fit_refuses_mismatched_classes_but_no_weak_model(classes):
    generator = np.random.default_rng(classes)
    labels = np.arange(30 * classes) % classes
    guessing = generator.integers(classes, size=len(labels))
    good = np.where(generator.random(len(labels)) < 0.8, labels, guessing)
    with pytest.raises(ValueError, match="predicts 0 as 1, 1 as 0"):
        warn_if_near_chance(np.where(good < 2, 1 - good, good), labels, fitting=True)
    one_grade_higher, collapsed = np.minimum(good + (classes < 99), classes - 1), good // 2 * 2
    for weak in (guessing, 0 * labels, one_grade_higher, collapsed):
        for count in (12, classes, len(labels)):
            warn_if_near_chance(weak[:count], labels[:count], fitting=True)


def test_labels_of_one_class_are_not_off_by_one_because_it_is_taken_for_its_neighbour():
    predicted = [2] * 80 + [3] * 10 + [7] * 10
    with pytest.warns(UserWarning, match="near chance"):
        warn_if_near_chance(predicted, [3] * 100, fitting=True)
