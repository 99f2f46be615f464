"""A model joined with its calibrator."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from fgr_accel._core.files import StrPath
from fgr_accel._core.models import unwrap
from fgr_accel.calibrators import FILE_NAME, Calibrator, load_calibrator
from fgr_accel.hub import _model_libraries
from fgr_accel.hub._pairing import pair
from fgr_accel.hub._remote import locate, push_to_hub
from fgr_accel.hub._save import write_checkpoint


class Calibrated(nn.Module):
    """Any classifier followed by a fitted calibrator: images in, log-probabilities out.

    It warns if the calibrator was fitted to other weights. `labels` and `preprocessing` are as in `save_calibrated`.
    """

    def __init__(
        self,
        model: nn.Module,
        calibrator: Calibrator,
        *,
        labels: Sequence[str] | None = None,
        preprocessing: Any = None,
    ) -> None:
        super().__init__()
        if isinstance(labels, Mapping | str | set):
            raise ValueError("labels must be a list of names in the order of the model's outputs.")
        pair(model, calibrator)
        self.model, self.calibrator, self.training = model, calibrator, model.training
        if (weight := next(model.parameters(), None)) is not None:
            calibrator.to(weight.device)
        self._labels, self._preprocessing = None if labels is None else list(labels), preprocessing
        self._transform: _model_libraries.Transform | None = None
        self._source: Path | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.calibrator.run(self.model, *args, **kwargs).log_probs

    def with_unfamiliarity(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The log-probabilities and, from the same pass, how unlike the validation images each image is.

        That score [N] is about 0 ± 1 on new images like them. It needs a `ShiftAwareTemperature`.
        """
        output = self.calibrator.run(self.model, *args, **kwargs)
        if output.unfamiliarity is None:
            raise ValueError(f"{type(self.calibrator).__name__} does not look at images. Fit a ShiftAwareTemperature.")
        return output.log_probs, output.unfamiliarity

    @property
    def labels(self) -> list[str]:
        """The class names in the order of the outputs; their numbers if the model has none."""
        names, count = (
            self._labels or _model_libraries.class_names(unwrap(self.model)),
            self.calibrator.num_classes or 0,
        )
        return names if names and len(names) == count else [str(index) for index in range(count)]

    @property
    def transform(self) -> Callable[[Image.Image], Tensor]:
        """The checkpoint's preprocessing: a PIL image of any mode to a tensor [C, H, W]."""
        if self._transform is None:
            self._preprocessing = self._preprocessing or _model_libraries.default_preprocessing(unwrap(self.model))
            if self._preprocessing is None:
                raise ValueError("This model's preprocessing is not known. Give it as preprocessing= when saving.")
            self._transform = _model_libraries.Transform(self._preprocessing)
        return self._transform

    def push_to_hub(self, repo_id: str, *, private: bool = True, fold: bool = False, token: str | None = None) -> str:
        """Send model, calibrator and card to the Hub in one commit, and return that commit's address.

        A new repository is private unless asked otherwise. `fold` is as in `save_calibrated`.
        """
        digest = pair(self.model, self.calibrator)
        with tempfile.TemporaryDirectory() as scratch:
            folder, saved = Path(scratch, "checkpoint"), (self._labels, self._preprocessing)
            write_checkpoint(self.model, self.calibrator, digest, folder, fold, *saved, None, None, self._source)
            return push_to_hub(folder, repo_id, private=private, token=token)


def load_calibrated(source: StrPath, *, revision: str | None = None, token: str | None = None) -> Calibrated:
    """A calibrated model, in eval mode on the CPU, from a folder or a Hub id. No code from it is run.

    Args:
        revision: a branch, tag or commit of the Hub repository.
    """
    folder = locate(source, (FILE_NAME, _model_libraries.CONFIG, _model_libraries.WEIGHTS), revision, token)
    calibrator = load_calibrator(folder / FILE_NAME)
    calibrated = Calibrated(_model_libraries.load_model(folder), calibrator).eval()
    calibrated._source = folder
    return calibrated
