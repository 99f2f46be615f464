"""Opens images for a model."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fgr_accel._core.classes import match_classes
from fgr_accel._core.files import StrPath
from fgr_accel._core.limits import MOST_WORKERS
from fgr_accel.data._image_files import image_files
from fgr_accel.data._images import Images, to_channels
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.data._to_label import refuse_unchecked
from fgr_accel.hub import Checkpoint
from fgr_accel.hub._layout import PROCESSOR
from fgr_accel.workflow._loaders import BatchLoader, ImageLoader, Loader
from fgr_accel.workflow._models import Model, as_checkpoint

Source = StrPath | Iterable[Any]


def open_images(
    source: Source,
    model: Model,
    *,
    labelled: bool = True,
    split: str | None = None,
    max_images: int | None = None,
    keep_calibrated: bool = False,
    no_class: bool = False,
    class_map: StrPath | Mapping[str, Any] | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    domain_column: str | None = None,
    encoding: str = "utf-8",
    batch_size: int = 64,
    workers: int | None = None,
) -> Any:
    """Open the images that are new to a model, preprocessed for it and with their labels numbered as its outputs.

    Copies of an image count once. The images that the model was trained or calibrated on are left out, where its
    checkpoint has their hashes. Files are known by their decoded pixels, and batches by their tensors, so an image that
    was seen in one form is not known in the other. `calibrate`, `threshold`, `check` and `adapt` all open their images
    with this function, so you need it only to set its options or to run a model yourself.

    Args:
        source: A folder of class folders or with a metadata.csv, Parquet, or a Hub id. Without labels, any files or
            folders of images, or a list of those. Or a data set of pairs of a PIL image and a label, such as an
            `ImageFolder`. Or batches that are ready for the model, in any form that `collect` takes.
        model: A module, a `Checkpoint`, a `Calibrated`, or a folder or Hub id.
        labelled: Whether labels are read. Without them, an unreadable file is skipped with a warning.
        split: "train", "validation" or "test". Default: the only one, or else the first of test and validation; with
            `keep_calibrated`, validation.
        max_images: Take a random sample of this many. Of batches, it takes the first.
        keep_calibrated: Keep the images that the calibrator was fitted on, as when a new one is to replace it.
        no_class: Keep the images of a folder `_none`, which belong to no class, with the label −1.
        class_map: For each folder, the model's output or outputs by name or number: a dict, or a table's file.
        image_column: The column of a table that holds the images, where its name does not say.
        label_column: The same for the labels.
        domain_column: The column of each image's domain, if that is wanted.
        encoding: That of a metadata file or a class map.
        batch_size: The number of images in a batch.
        workers: The number of threads that decode images. Default: one for each core, up to 8.

    Returns:
        A loader that can be gone through again and again, always in the same shuffled order. It yields inputs
        [N, C, H, W], or tuples of those with their labels [N] and any domains. It has the model's `classes`, each
        image's `digests` and `files`, the `total` number of images in the source, messages about `unreadable` files,
        and `notes` on how it was read.

    Examples:
        >>> images, labels = torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 0, 1])
        >>> loader = open_images([(images, labels), (images, labels)], torch.nn.Conv2d(3, 2, 8))
        >>> len(loader.digests), loader.notes
        (4, ['Copies count once, which leaves out 4 of 8 images.'])
    """
    options = {name: value for name, value in locals().items() if name not in ("source", "model")}
    if min(batch_size, 1 if workers is None else workers, 1 if max_images is None else max_images) < 1:
        raise ValueError("--batch-size, --workers and --max-images must be at least 1.")
    checkpoint = as_checkpoint(model)
    if isinstance(source, Loader):
        if isinstance(source, ImageLoader) and (class_map is not None or not _suits(source, checkpoint)):
            mapping = {} if class_map is None else {"class_map": class_map}
            source = replace(source.reopen(checkpoint, **mapping), processes=source.processes)
        return source._for_step(checkpoint.digests, keep_calibrated, max_images)
    rule = {"seen": checkpoint.digests, "keep_calibrated": keep_calibrated, "max_images": max_images}
    paths, classes, match, notes = _paths(source), checkpoint.labels, None, []
    if paths is None and class_map is not None:
        raise ValueError("class_map= needs a folder or a table. Label other data with the model's outputs.")
    if paths is None and not _holds_pairs(source):
        return BatchLoader(batches=source, name="the given batches", classes=classes, **rule)  # type: ignore[arg-type]

    preprocessing = preprocessing_for(checkpoint)
    images: Any
    if paths is None:
        images, name = _Pairs(source, checkpoint), "the given data set"
    elif not labelled and (len(paths) > 1 or _is_image_file(paths[0])):
        images, name = Images.of_files(files_at(paths)), Path(paths[0]).resolve().parent.name
    elif len(paths) > 1:
        raise ValueError("Labelled images come from one folder or table. Put their class folders under one folder.")
    else:
        if labelled:
            refuse_unchecked(paths[0])
        from fgr_accel.data._labelled import open_data  # it loads pandas and torchvision

        images, match, name, taken = open_data(
            paths[0],
            known=checkpoint.labels,
            outputs=checkpoint.num_classes or 0,
            multilabel=checkpoint.task == "multilabel",
            folder_order=checkpoint.folder_order,
            preferred=("validation",) if keep_calibrated else ("test", "validation"),
            labelled=labelled,
            split=split,
            no_class=no_class,
            class_map=class_map,
            **{key: options[key] for key in ("image_column", "label_column", "domain_column", "encoding")},
        )
        if match is not None:
            classes, notes = match.output_names, [match.describe()]
        if labelled and not len(checkpoint.digests.trained):
            if split is None and taken == "train":
                _refuse_training_data(name, checkpoint)
            notes.append("The checkpoint does not record its training images, so these are taken to be new to it.")
    if preprocessing.assumed:
        from fgr_accel.hub._assumptions import check_assumptions

        notes += check_assumptions(checkpoint.model, preprocessing, images if labelled and paths else None)
    return ImageLoader(
        images=images,
        match=match,
        is_mapped=class_map is not None,
        order=np.random.default_rng(0).permutation(len(images)).tolist(),  # PseudoCal pairs the images of a batch
        labelled=labelled,
        preprocessing=preprocessing,
        batch_size=batch_size,
        workers=workers or min(os.cpu_count() or 1, MOST_WORKERS),
        reopen=functools.partial(open_images, source, **options),
        name=name,
        classes=classes,
        opening_notes=notes,
        **rule,  # type: ignore[arg-type]
    )


def preprocessing_for(checkpoint: Checkpoint) -> Preprocessing:
    if checkpoint.tokenizer is not None:
        raise ValueError(
            "This model classifies text, so it cannot run on images. In Python, give it a tokenizer's batches. The "
            "commands take the predictions file that collect(...).save() writes."
        )
    if checkpoint.preprocessing is None:
        raise ValueError(
            f"This model's preprocessing is not known. Save its {PROCESSOR} into its folder; or, in Python, give "
            "preprocessing= or batches of tensors."
        )
    return checkpoint.preprocessing


def files_at(paths: Sequence[str]) -> list[Path]:
    """The images at these files and folders, each once."""
    found: list[Path] = []
    for path in (Path(name).expanduser() for name in paths):
        files = [path] if path.is_file() else image_files(path)
        if not files:
            raise FileNotFoundError(f"There is no image at {path}.")
        found += files
    return list(dict.fromkeys(found))


def _suits(loader: ImageLoader, checkpoint: Checkpoint) -> bool:
    """Whether it was opened for a model with these classes and this input."""
    has_same_input = loader.preprocessing.stored == preprocessing_for(checkpoint).stored
    return has_same_input and checkpoint.labels in (None, loader.classes)


def _paths(source: Any) -> list[str] | None:
    sources = source if isinstance(source, list | tuple) and source else [source]
    return list(map(os.fspath, sources)) if all(isinstance(each, str | os.PathLike) for each in sources) else None


def _is_image_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_file() and path.suffix.lower() != ".parquet"


def _holds_pairs(source: Any) -> bool:
    if not (hasattr(source, "__getitem__") and hasattr(source, "__len__") and len(source)):
        return False
    return isinstance(first := source[0], tuple | list) and isinstance(first[0], Image.Image)


def _refuse_training_data(name: str, checkpoint: Checkpoint) -> None:
    """Without hashes, only a name can show that these are the training images."""
    if name.lower() in (str(checkpoint.training_data).lower(), "train", "training"):
        raise ValueError(
            f"By its name, {name} holds the model's training images, on which it is more accurate than in use. Give "
            "held-out images. If the model was not trained on these, say so with --split train."
        )


class _Pairs:
    """A data set of PIL images and labels, as `ImageLoader` reads it. Each label is noted when its image is opened."""

    domains = None

    def __init__(self, pairs: Any, checkpoint: Checkpoint) -> None:
        self._pairs, self.labels, self._outputs = pairs, np.zeros(len(pairs), np.int64), None
        while hasattr(pairs, "dataset"):  # as a Subset has
            pairs = pairs.dataset
        if (names := getattr(pairs, "classes", None)) is not None and checkpoint.labels is not None:
            self._outputs = match_classes(names, checkpoint.labels, len(checkpoint.labels)).outputs

    def __len__(self) -> int:
        return len(self.labels)

    def open(self, row: int, channels: int) -> Image.Image:
        image, label = self._pairs[row][:2]
        self.labels[row] = label if self._outputs is None else self._outputs[label]
        return to_channels(image, channels)

    def file(self, row: int) -> None:
        return None

    def name(self, row: int) -> str:
        return f"image {row}"
