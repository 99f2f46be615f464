"""A model joined with its calibrator."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.files import StrPath
from fgr_accel.calibrators import Calibrator, create_calibrator, load_calibrator
from fgr_accel.calibrators._base import Folded
from fgr_accel.data._digests import ImageDigests, read_digests
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.hub._attachments import stored_decisions, stored_reference
from fgr_accel.hub._card_metrics import subject
from fgr_accel.hub._checkpoint import Checkpoint
from fgr_accel.hub._layout import CALIBRATOR, CONFIG, DIGESTS, WEIGHTS
from fgr_accel.hub._load import load_checkpoint
from fgr_accel.hub._model_libraries import base_model, checked_labels, class_names, folded_weights, preprocessing_of
from fgr_accel.hub._pairing import pair
from fgr_accel.hub._remote import locate, push_to_hub
from fgr_accel.hub._save import Contents, write_checkpoint
from fgr_accel.hub._text import tokenizer_of
from fgr_accel.reference._reference import Reference


class Calibrated(nn.Module):
    """Any classifier followed by a fitted calibrator: images [N, C, H, W] in, log-probabilities [N, K] out.

    Score maps [N, K, H, W] keep their shape. With a multi-label calibrator, each output is the logarithm of that
    label's own probability. It warns if the calibrator was fitted to other weights.

    It passes `torch.export`; for any batch size, give `dynamic_shapes=(({0: Dim("batch")},),)`.

    Args:
        model: A module that returns logits [N, K], or an output with `logits`.
        calibrator: A calibrator that was fitted on this model.
        labels: The class names in the order of the outputs. Default: the model's own.
        preprocessing: timm's data config, a transformers image processor, or a `Preprocessing`. Default: the model's.
        tokenizer: For a transformers sequence classifier. Default: that of the place that it was loaded from.

    Attributes:
        reference: The checkpoint's `Reference`, for `check` and `adapt`; or None.
        accept: Its `AcceptThreshold`, to call on this module's output; or None.
        sets: Its `PredictionSets`, likewise; or None.

    Examples:
        >>> from fgr_accel.calibrators import TemperatureScaling
        >>> calibrator = TemperatureScaling().fit([[4.0, 0], [0, 4], [4, 0], [4, 0]], [0, 1, 0, 1])
        >>> model = Calibrated(torch.nn.Identity(), calibrator, labels=["cat", "dog"])
        >>> model(torch.tensor([[4.0, 0]])).exp()
        tensor([[0.7500, 0.2500]])
    """

    def __init__(
        self,
        model: nn.Module,
        calibrator: Calibrator,
        *,
        labels: Sequence[str] | None = None,
        preprocessing: Any = None,
        tokenizer: Any = None,
    ) -> None:
        super().__init__()
        self._weights = pair(model, calibrator)
        self.model, self.calibrator, self.training = model, calibrator, model.training
        if (weight := next(model.parameters(), None)) is not None:
            calibrator.to(weight.device)
        self._labels = None if labels is None else checked_labels(labels, calibrator.num_classes)
        self._preprocessing, self._tokenizer = preprocessing, tokenizer
        self._source: Path | None = None
        self.reference: Reference | None = None
        self.accept: AcceptThreshold | None = None
        self.sets: PredictionSets | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run the model and then the calibrator.

        Args:
            *args: The model's own arguments, usually a batch [N, C, H, W].
            **kwargs: The model's own keyword arguments.

        Returns:
            Calibrated log-probabilities of shape [N, K].
        """
        return self.calibrator.run(self.model, *args, **kwargs).log_probs

    def with_unfamiliarity(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Also say how unlike the validation images each image is. It needs a `ShiftAwareTemperature`.

        Args:
            *args: The model's own arguments, usually a batch [N, C, H, W].
            **kwargs: The model's own keyword arguments.

        Returns:
            The log-probabilities [N, K] and, from the same pass, a score [N] that is about 0 ± 1 on new images like
            the validation images.
        """
        output = self.calibrator.run(self.model, *args, **kwargs)
        if output.unfamiliarity is None:
            raise ValueError(f"{type(self.calibrator).__name__} does not look at images. Fit a ShiftAwareTemperature.")
        return output.log_probs, output.unfamiliarity

    @property
    def labels(self) -> list[str]:
        """The class names in the order of the outputs; their numbers if the model has none."""
        names = self._labels or class_names(base_model(self.model))
        return names or [str(index) for index in range(self.calibrator.num_classes or 0)]

    @property
    def transform(self) -> Preprocessing:
        """The checkpoint's preprocessing: call it on a PIL image of any mode to get a tensor [C, H, W]."""
        self._preprocessing = preprocessing_of(base_model(self.model), self._preprocessing)
        if self._preprocessing is None:
            raise ValueError("This model's preprocessing is not known. Give it as preprocessing= when saving.")
        return self._preprocessing

    @property
    def tokenizer(self) -> Any:
        """A text classifier's tokenizer: `model(**model.tokenizer(texts, padding=True, return_tensors="pt"))`."""
        self._tokenizer = tokenizer_of(base_model(self.model), self._tokenizer)
        if self._tokenizer is None:
            raise ValueError("This model has no tokenizer. For a text classifier, give it as tokenizer=.")
        return self._tokenizer

    @property
    def digests(self) -> ImageDigests:
        """The images that its checkpoint was trained and calibrated on. Empty where that is not on record."""
        return ImageDigests() if self._source is None else read_digests(self._source / DIGESTS)

    def with_parts(self, model: nn.Module, calibrator: Calibrator) -> "Calibrated":
        """Join another model and calibrator under the same class names and preprocessing.

        Args:
            model: A classifier with the same classes and input.
            calibrator: A calibrator that was fitted on it.

        Returns:
            A new `Calibrated`, without a reference or decision rules.
        """
        return Calibrated(
            model, calibrator, labels=self._labels, preprocessing=self._preprocessing, tokenizer=self._tokenizer
        )

    def push_to_hub(self, repo_id: str, *, private: bool = True, fold: bool = False, token: str | None = None) -> str:
        """Send the model, the calibrator and the card to the Hub in one commit.

        Args:
            repo_id: The repository, as owner/name.
            private: The visibility of a new repository. An existing one keeps its own.
            fold: Merge the calibrator into the head that is sent, so that serving needs no fgr_accel.
            token: A Hub token with write access. Default: that of `hf auth login`.

        Returns:
            The address of the commit.
        """
        weights = pair(self.model, self.calibrator)
        contents = Contents(
            self.model,
            self.calibrator,
            weights,
            labels=self._labels,
            preprocessing=self._preprocessing,
            tokenizer=self._tokenizer,
            source=self._source,
            reference=self.reference,
            decisions=[rule for rule in (self.accept, self.sets) if rule is not None],
        )
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "checkpoint")
            write_checkpoint(contents, folder, fold=fold)
            return push_to_hub(folder, repo_id, private=private, token=token)


def load_calibrated(
    source: StrPath, *, revision: str | None = None, token: str | None = None, model: nn.Module | None = None
) -> Calibrated:
    """Load a model with its calibrator. No code from the checkpoint is run.

    Args:
        source: A folder that `save_calibrated`, `fgr-accel calibrate` or the recipe wrote, or a Hub id.
        revision: A branch, tag or commit of the Hub repository.
        token: A Hub token. Default: that of `hf auth login`.
        model: For a model from neither timm nor transformers, the same module built again. The weights go into it.

    Returns:
        A `Calibrated` in eval mode on the CPU, with the checkpoint's `labels` and `transform`, and any `reference`,
        `accept` and `sets`.

    Examples:
        >>> import torchvision
        >>> from fgr_accel import save_calibrated
        >>> from fgr_accel.calibrators import TemperatureScaling
        >>> calibrator = TemperatureScaling().fit([[4.0, 0], [0, 4], [4, 0], [4, 0]], [0, 1, 0, 1])
        >>> save_calibrated(torchvision.models.squeezenet1_1(num_classes=2), calibrator, "own", labels=["cat", "dog"])
        >>> load_calibrated("own", model=torchvision.models.squeezenet1_1(num_classes=2)).labels
        ['cat', 'dog']
    """
    folder = locate(source, (CALIBRATOR, CONFIG, WEIGHTS), revision, token)
    calibrator = load_calibrator(folder / CALIBRATOR)
    return _joined(load_checkpoint(folder, model=model), calibrator)


def served_model(checkpoint: Checkpoint) -> Calibrated:
    """A checkpoint with its calibrator, or with one that changes nothing."""
    calibrator = checkpoint.calibrator
    if calibrator is None:
        classes = checkpoint.num_classes or 0
        if checkpoint.task == "multilabel":
            calibrator = create_calibrator("platt", task="multilabel")
            calibrator.set_fitted({"scale": torch.ones(classes), "bias": torch.zeros(classes)}, classes)
        else:
            calibrator = create_calibrator("none")
            calibrator.set_fitted({"inverse_temperature": 1.0}, classes)
        if folded_weights(checkpoint.model) is not None:  # its calibrator's file was not copied along
            calibrator = Folded("unknown", checkpoint.task)
            calibrator.num_classes = checkpoint.num_classes
    return _joined(checkpoint, calibrator)


def _joined(checkpoint: Checkpoint, calibrator: Calibrator) -> Calibrated:
    model, folder = checkpoint.model, checkpoint.folder
    calibrated = Calibrated(
        model,
        calibrator,
        labels=checkpoint.labels,
        preprocessing=checkpoint.preprocessing,
        tokenizer=checkpoint.tokenizer,
    )
    if folder is not None:
        calibrated._source, calibrated.reference = folder, stored_reference(folder, model)
        rules: Any = {rule.kind: rule for rule in stored_decisions(folder, subject(calibrator, calibrated._weights))}
        calibrated.accept, calibrated.sets = rules.get(AcceptThreshold.kind), rules.get(PredictionSets.kind)
    return calibrated.eval()
