"""Which images a step may use, in whichever form they come."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from fgr_accel import calibrate, load_calibrated, open_images, threshold
from fgr_accel.hub import ImageDigests, load_checkpoint
from fgr_accel.predictions import collect
from tests.experiments.common import NAMES, picture

pytestmark = pytest.mark.usefixtures("folders")


def test_each_pass_gives_the_same_images_with_their_files_and_labels():
    model = load_calibrated("model")
    loader = open_images("fresh", model, batch_size=30)
    first, second = list(iter(loader)), list(iter(loader))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    inputs, labels = map(torch.cat, zip(*first, strict=True))
    images = [Image.open(file) for file in loader.files]
    assert torch.equal(inputs, torch.stack([model.transform(image) for image in images]))
    assert [loader.classes[label] for label in labels] == [file.parent.name for file in loader.files]
    assert loader.digests.tolist() == ImageDigests.of(images).tolist()
    assert (len(loader), loader.total, collect(model, loader).classes) == (4, 100, NAMES)


def test_copies_count_once_and_earn_no_guarantee():
    for label, name in enumerate(NAMES):
        Path("copies", name).mkdir(parents=True)
        for index in range(30):
            picture(label, 900 + index % 3).save(f"copies/{name}/{index}.{'png' if index % 2 else 'bmp'}")
    assert "Copies count once, which leaves out 108 of 120 images." in open_images("copies", "model").notes
    with pytest.raises(ValueError, match="out of reach with 12 labelled"):
        threshold("model", "copies", precision=0.9)


def test_copies_in_two_classes_are_refused_unless_they_are_as_rare_as_any_wrong_label():
    shutil.copyfile("fresh/class0/100.png", "fresh/class1/copy.png")
    with pytest.warns(UserWarning, match=r"another label, such as .*copy\.png"):
        assert len(open_images("fresh", "model").digests) == 100
    shutil.copyfile("fresh/class0/101.png", "fresh/class1/another.png")
    with pytest.raises(ValueError, match="Remove the copies"):
        calibrate("plain", "fresh")


def test_each_step_applies_its_own_rule_to_a_loader_that_was_opened_before():
    loader = open_images("held-out", "plain")
    model = calibrate("plain", loader, method="temperature")
    with pytest.raises(ValueError, match="calibrated on all 100 images of held-out"):
        threshold(model, loader)
    assert calibrate(model, open_images("held-out", model), method="vector").reference.images == 100


def test_batches_of_tensors_are_known_again_too():
    model, batches = load_calibrated("model").model, list(open_images("fresh", "plain", batch_size=10))
    calibrated = calibrate(model, batches[:5], method="temperature")
    with pytest.raises(ValueError, match="calibrated on all 50"):
        threshold(calibrated, batches[:5], coverage=0.8)
    with pytest.warns(UserWarning, match="Left out 50 of 150"):
        assert threshold(calibrated, batches + batches[5:], coverage=0.8).sets.measured["rows"] == 50


def test_an_image_folder_of_torchvision_is_matched_by_name():
    pairs = ImageFolder("fresh")
    assert pairs.classes != NAMES
    for source in (pairs, Subset(Subset(pairs, range(100)), range(0, 100, 5))):
        predictions = collect(model := load_calibrated("model"), open_images(source, model))
        assert torch.equal(predictions.logits.argmax(1), predictions.labels)
    with pytest.raises(ValueError, match="needs a folder or a table"):
        open_images(pairs, model, class_map={NAMES[0]: 1, NAMES[1]: 0})


def test_a_calibrator_that_is_kept_for_a_new_reference_keeps_its_images_seen():
    model = load_calibrated("model")
    again = calibrate(model, "fresh", method=model.calibrator)
    for folder in ("held-out", "fresh"):
        with pytest.raises(ValueError, match="calibrated on all 100"):
            threshold(again, folder)


def test_a_wrapper_hides_nothing_that_is_known_about_a_model():
    model = load_calibrated("model")
    wrapped, first = torch.nn.DataParallel(model), collect(model, open_images("fresh", model))
    with pytest.raises(ValueError, match="calibrated on all 100"):
        threshold(wrapped, "held-out")
    again = calibrate(wrapped, "held-out", method="temperature")
    torch.testing.assert_close(collect(again, open_images("fresh", again)).logits, first.logits, atol=1e-3, rtol=1e-3)
    network = load_checkpoint("plain", mean=[0.25]).model
    assert open_images("fresh", torch.nn.DataParallel(network)).preprocessing.mean == (0.25,) * 3


def test_an_unreadable_file_is_skipped_only_without_labels():
    Path("fresh/class0/cut.png").write_bytes(Path("fresh/class0/100.png").read_bytes()[:200])
    with pytest.warns(UserWarning, match="cut.png"):
        assert len(open_images(["fresh/class0", "fresh/class1/100.png"], "model", labelled=False).files) == 26
    with pytest.raises(ValueError, match=r"cut\.png"):
        calibrate("plain", "fresh")


def test_a_folder_that_is_named_as_the_training_data_is_refused_until_the_user_says_otherwise():
    shutil.copytree("held-out", "train")
    with pytest.raises(ValueError, match="--split train"):
        calibrate("plain", "train")
    assert len(open_images("train", "plain", split="train").digests) == 100
