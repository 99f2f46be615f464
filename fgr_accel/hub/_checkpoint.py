"""A trained model with all that is known about it."""

import functools
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fgr_accel._core.classes import Order
from fgr_accel._core.tasks import Task, is_multilabel
from fgr_accel.calibrators import Calibrator, load_calibrator
from fgr_accel.data._digests import ImageDigests, read_digests
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._layout import CALIBRATOR, DIGESTS
from fgr_accel.hub._model_libraries import output_count
from fgr_accel.hub._pairing import pair

# The training images of each loaded model, so that saving it elsewhere, with another calibrator, keeps them.
TRAINED_ON: "weakref.WeakKeyDictionary[nn.Module, ImageDigests]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Checkpoint:
    """What `load_checkpoint` returns.

    Attributes:
        model: The model, in eval mode on the CPU, without any calibrator.
        preprocessing: How an image becomes its input. None if the checkpoint does not say.
        labels: The class names in the order of the outputs. None if the checkpoint has none.
        folder: The checkpoint's folder on this machine. None for a file of weights.
        folder_order: How its library numbers class folders, which counts only if there are no `labels`: "natural"
            puts class2 before class10, as timm does, and "text" puts it after.
        training_data: The name of the data that the checkpoint says it was trained on, if it says so.
        tokenizer: That of a text classifier, or None.
    """

    model: nn.Module
    preprocessing: Preprocessing | None
    labels: list[str] | None
    folder: Path | None = None
    folder_order: Order = "text"
    training_data: str | None = None
    tokenizer: Any = None

    @property
    def task(self) -> Task:
        """Either "multilabel", for a sigmoid on each output, or "multiclass"."""
        return "multilabel" if is_multilabel(self.model) else "multiclass"

    @property
    def num_classes(self) -> int | None:
        """The number of classes, which is 2 for a single output. None for an unnamed module of the user's own."""
        outputs = output_count(self.model)
        if outputs is None:
            return None if self.labels is None else len(self.labels)
        return max(outputs, 2)

    @functools.cached_property
    def calibrator(self) -> Calibrator | None:
        """The stored calibrator, or None. It is read on first use, and warns if it belongs to other weights."""
        if self.folder is None or not (self.folder / CALIBRATOR).is_file():
            return None
        calibrator = load_calibrator(self.folder / CALIBRATOR)
        pair(self.model, calibrator)
        return calibrator

    @functools.cached_property
    def digests(self) -> ImageDigests:
        """The images that it was trained and calibrated on. Empty where the checkpoint does not record them."""
        return ImageDigests() if self.folder is None else read_digests(self.folder / DIGESTS)
