"""A model joined with its calibrator, and with all else that a checkpoint holds."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from fgr_accel._core.files import StrPath
from fgr_accel._core.inference import Outputs, Recorder, run_model
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._base import Folded
from fgr_accel.calibrators._registry import no_calibrator
from fgr_accel.data._digests import ImageDigests
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.decisions._base import Decision
from fgr_accel.hub._card_metrics import Evaluation, results_table
from fgr_accel.hub._checkpoint import Checkpoint, Record, pair, record_of, subject
from fgr_accel.hub._layout import CALIBRATOR
from fgr_accel.hub._load import load_checkpoint
from fgr_accel.hub._model_libraries import (
    base_model,
    checked_labels,
    class_names,
    folded_weights,
    preprocessing_of,
    tokenizer_of,
)
from fgr_accel.hub._remote import locate, push_to_hub
from fgr_accel.hub._save import write_checkpoint
from fgr_accel.predictions import Predictions
from fgr_accel.reference._recording import recorder
from fgr_accel.reference._reference import Reference


class Decided(NamedTuple):
    """What `Calibrated.decide` returns. A field is None if the checkpoint has nothing that gives it.

    Attributes:
        probabilities: The calibrated probabilities [N, K].
        familiar: Whether each image is like the reference's images, bool [N].
        accepted: Whether each prediction passes the `accept` rule, bool [N]. That of an unfamiliar image never does.
        sets: The classes in each image's prediction set, bool [N, K].
        unfamiliarity: The score [N] of a `ShiftAwareTemperature`.
    """

    probabilities: Tensor
    familiar: Tensor | None = None
    accepted: Tensor | None = None
    sets: Tensor | None = None
    unfamiliarity: Tensor | None = None

    @property
    def answers(self) -> list[str] | None:
        """For each image "unfamiliar", or else "accept" or "review"; without an accept rule, "familiar"."""
        if self.familiar is None and self.accepted is None:
            return None
        if self.accepted is None:
            answers = np.full(len(self.probabilities), "familiar")
        else:
            answers = np.where(self.accepted.cpu(), "accept", "review")
        return (answers if self.familiar is None else np.where(self.familiar.cpu(), answers, "unfamiliar")).tolist()


def _part_of_record(name: str) -> Any:
    return property(lambda self: getattr(self._record, name), lambda self, value: setattr(self._record, name, value))


class Calibrated(nn.Module):
    """Any classifier followed by a fitted calibrator: images [N, C, H, W] in, log-probabilities [N, K] out.

    It carries all that a checkpoint holds, so `load_calibrated(a).save(b)` loses nothing. A model that was loaded from
    a checkpoint brings along whatever that holds for these weights and this calibrator.

    Score maps [N, K, H, W] keep their shape. With a multi-label calibrator, each output is the logarithm of that
    label's own probability. A calibrator that was fitted to other weights is refused.

    It passes `torch.export`; for any batch size, give `dynamic_shapes=(({0: Dim("batch")},),)`.

    Args:
        model: A module that returns logits [N, K], or an output with `logits`.
        calibrator: A calibrator that was fitted on this model.
        labels: The class names in the order of the outputs. Default: the model's own.
        preprocessing: timm's data config, a transformers image processor, or a `Preprocessing`. Default: the model's.
        tokenizer: For a transformers sequence classifier. Default: that of the place that it was loaded from.

    Attributes:
        reference: The checkpoint's `Reference`, for `check` and `adapt`; or None.
        accept: Its `AcceptThreshold`, which `decide` applies; or None.
        sets: Its `PredictionSets`, likewise; or None.
        digests: The `ImageDigests` of the images that it was trained and calibrated on, where those are on record.

    Examples:
        >>> from fgr_accel.calibrators import TemperatureScaling
        >>> calibrator = TemperatureScaling().fit([[4.0, 0], [0, 4], [4, 0], [4, 0]], [0, 1, 0, 1])
        >>> model = Calibrated(torch.nn.Identity(), calibrator, labels=["cat", "dog"])
        >>> model(torch.tensor([[4.0, 0]])).exp()
        tensor([[0.7500, 0.2500]])
    """

    reference: Reference | None = _part_of_record("reference")
    accept: AcceptThreshold | None = _part_of_record("accept")
    sets: PredictionSets | None = _part_of_record("sets")
    digests: ImageDigests = _part_of_record("digests")

    def __init__(
        self,
        model: nn.Module,
        calibrator: Calibrator,
        *,
        labels: Sequence[str] | None = None,
        preprocessing: Any = None,
        tokenizer: Any = None,
    ) -> None:
        pair(model, calibrator)
        record = record_of(model).valid_for(model, calibrator)
        if labels is not None:
            record.labels = checked_labels(labels, calibrator.num_classes)
        record.preprocessing = record.preprocessing if preprocessing is None else preprocessing
        record.tokenizer = record.tokenizer if tokenizer is None else tokenizer
        self._join(model, calibrator, record)

    @classmethod
    def _of(cls, model: nn.Module, calibrator: Calibrator, record: Record) -> Self:
        """Join parts that are known to belong together, without hashing the weights again."""
        calibrated = cls.__new__(cls)
        calibrated._join(model, calibrator, record)
        return calibrated

    def _join(self, model: nn.Module, calibrator: Calibrator, record: Record) -> None:
        super().__init__()
        self.model, self.calibrator, self._record, self.training = model, calibrator, record, model.training
        if (weight := next(model.parameters(), None)) is not None:
            calibrator.to(weight.device)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run the model and then the calibrator.

        Args:
            *args: The model's own arguments, usually a batch [N, C, H, W].
            **kwargs: The model's own keyword arguments.

        Returns:
            Calibrated log-probabilities of shape [N, K].
        """
        return self.calibrator.run(self.model, *args, **kwargs).log_probs

    def decide(self, batch: Any) -> Decided:
        """Give each image its probabilities and its decisions, from one forward pass in eval mode.

        Args:
            batch: Preprocessed images [N, C, H, W] on any device, or a batch in another form that `collect` takes.

        Returns:
            The `probabilities`, and whichever of `familiar`, `accepted` and `sets` the checkpoint can give, on the CPU.
        """
        (outputs,) = self._run([batch])
        assert outputs.log_probs is not None
        if outputs.log_probs.isnan().any():
            raise ValueError("The model gives NaN. Its weights are damaged, or its training diverged.")
        return self._decisions(outputs.log_probs, outputs.recorded)

    def familiar(self, batch: Any) -> Tensor:
        """Say which images are like those of the reference, in style and in content.

        Args:
            batch: Preprocessed images [N, C, H, W], as for `decide`.

        Returns:
            A bool mask [N] on the CPU. About 95% of new images of the reference's kind are familiar.
        """
        if self._record.gate is None:
            raise ValueError("This model has no reference that knows single images. Make one with calibrate().")
        (outputs,) = self._run([batch])
        return outputs.recorded["familiar"]

    def _run(self, batches: Iterable[Any]) -> Iterator[Outputs]:
        return run_model(self, batches, record=self._recorder())

    def _recorder(self) -> Recorder:
        """It records each image's "strangeness" and whether it is "familiar", if the reference can tell."""
        self._check_gate()
        if self.reference is None or self.reference.familiarity is None:
            return lambda: contextlib.nullcontext({})
        familiarity, record_features = self.reference.familiarity, recorder(self.model)

        @contextlib.contextmanager
        def record() -> Iterator[dict[str, Tensor]]:
            recorded: dict[str, Tensor] = {}
            with record_features() as features:
                yield recorded
            recorded["strangeness"] = strangeness = familiarity.strangeness(features)
            recorded["familiar"] = familiarity.is_familiar(strangeness)

        return record

    def _check_gate(self) -> None:
        if self._record.has_other_gate:
            raise ValueError("The accept rule was fitted together with another reference. Call threshold() again.")

    def _decisions(self, log_probs: Tensor, recorded: Mapping[str, Tensor]) -> Decided:
        """The part of `decide` that follows the model. An ONNX graph runs it too."""
        familiar = recorded.get("familiar")
        accepted = None if self.accept is None else self.accept(log_probs, familiar)
        sets = None if self.sets is None else self.sets(log_probs)
        return Decided(log_probs.exp(), familiar, accepted, sets, recorded.get("unfamiliarity"))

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
        names = self._record.labels or class_names(base_model(self.model))
        return names or [str(index) for index in range(self.calibrator.num_classes or 0)]

    @property
    def transform(self) -> Preprocessing:
        """The checkpoint's preprocessing: call it on a PIL image of any mode to get a tensor [C, H, W]."""
        self._record.preprocessing = preprocessing_of(base_model(self.model), self._record.preprocessing)
        if self._record.preprocessing is None:
            raise ValueError("This model's preprocessing is not known. Give it as preprocessing= when saving.")
        return self._record.preprocessing

    @property
    def tokenizer(self) -> Any:
        """A text classifier's tokenizer: `model(**model.tokenizer(texts, padding=True, return_tensors="pt"))`."""
        self._record.tokenizer = tokenizer_of(base_model(self.model), self._record.tokenizer)
        if self._record.tokenizer is None:
            raise ValueError("This model has no tokenizer. For a text classifier, give it as tokenizer=.")
        return self._record.tokenizer

    def with_parts(self, model: nn.Module, calibrator: Calibrator) -> "Calibrated":
        """Join another model and calibrator under the same class names, preprocessing, card and image hashes.

        Args:
            model: A classifier with the same classes and input.
            calibrator: A calibrator that was fitted on it.

        Returns:
            A new `Calibrated`, without a reference, decision rules or results.
        """
        pair(model, calibrator)
        record = replace(self._record, reference=None, accept=None, sets=None, diagram=None)
        return Calibrated._of(model, calibrator, replace(record, results={"subject": subject(calibrator)}))

    def _describe(self, evaluation: Evaluation | None = None, **results: Any) -> None:
        """Record what was done, for the card and for `summary`. A value of None leaves an earlier one in place.

        Args:
            evaluation: Held-out predictions without the calibrator and with it.
            **results: Values for calibration.json, such as `fitted_on`, `adapted_to` and the text of the `summary`.
        """
        if evaluation is not None:
            results["evaluation"], self._record.diagram = evaluation.metrics, evaluation.diagram()
        self._record.results = self._record.results | {k: value for k, value in results.items() if value is not None}

    def summary(self) -> str:
        """Describe the calibrator, what was measured with it, and the decision rules.

        Returns:
            The text that the commands print.
        """
        results = self._current_record().results
        text = results.get("summary")
        if "adaptation" in results and self._record.rules:  # they were fitted since, and are the news
            text = f"It was adapted: {results['adapted_to']}."
        elif text is None:
            text = f"The calibrator is {self.calibrator.kind}: {self.calibrator.summary()}."
            if evaluation := results.get("evaluation"):
                text += (
                    f" When it was fitted, this was measured on {evaluation['data']}:\n\n{results_table(evaluation)}"
                )
        return "\n\n".join([text, *(rule.summary() for rule in self._record.rules.values())])

    def save(
        self, folder: StrPath, *, fold: bool | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Path | None:
        """Write a checkpoint: an ordinary timm or transformers folder, with a card and all that this module holds.

        If the save would lose other weights, an adapter, a reference or a decision rule, the folder's earlier
        checkpoint moves to its subfolder `replaced-1`. A folder with another model that is not calibrated is refused,
        and so is the folder that this came from if something else has saved into it since. Other files, added keys of
        config.json, and your own text in README.md are kept.

        If the save fails or is interrupted, the folder stays as it was. After a `kill -9` while files are being moved,
        the next load or save by fgr-accel puts the old files back; until then a plain loader may find no config.json,
        but never a mix. Files are not synced, so a power cut is not covered.

        A timm or transformers model must be one that its library builds again from its config, so layers that were
        swapped by hand are refused. PEFT adapters are saved merged. Any other module is saved too, and loads with
        `load_calibrated(folder, model=...)`.

        Args:
            folder: Where to write.
            fold: Merge the calibrator into the saved head, so that plain timm and transformers give calibrated
                probabilities. The default does so where it can: for a linear calibrator and a float32 linear head,
                checked on random inputs. `load_calibrated` still gives the first model and its calibrator apart. For
                a head of one logit, the folded probability is its sigmoid.
            metadata: Keys for the card's YAML block, such as `license`, `base_model` and `datasets`.

        Returns:
            The subfolder to which an earlier checkpoint was moved, or None.
        """
        calibrator, record = self.calibrator, self._current_record()
        pair(self.model, calibrator)
        self._check_gate()
        record.metadata = record.metadata | dict(metadata or {})
        return write_checkpoint(self.model, calibrator, record, Path(folder).expanduser(), fold=fold)

    def push_to_hub(
        self, repo_id: str, *, private: bool = True, fold: bool | None = None, token: str | None = None
    ) -> str:
        """Send the checkpoint to the Hub in one commit, as `fgr_accel.hub.push_to_hub` does with a folder.

        Args:
            repo_id: The repository, as owner/name.
            private: A new repository is private, and an existing public one is refused. False allows a public one.
            fold: As for `save`.
            token: A Hub token with write access. Default: that of `hf auth login`.

        Returns:
            The address of the commit.
        """
        with tempfile.TemporaryDirectory() as scratch:
            self.save(folder := Path(scratch, "checkpoint"), fold=fold)
            return push_to_hub(folder, repo_id, private=private, token=token)

    def _current_record(self) -> Record:
        """A copy of the record, without results that describe a calibrator which has been swapped since."""
        if self._record.results.get("subject") == subject(self.calibrator):
            return replace(self._record)
        return replace(self._record, results={}, diagram=None)


def load_calibrated(
    source: StrPath, *, revision: str | None = None, token: str | None = None, model: nn.Module | None = None
) -> Calibrated:
    """Load a model with its calibrator. No code from the checkpoint is run.

    Args:
        source: A folder that `Calibrated.save`, a command or the recipe wrote, or a Hub id.
        revision: A branch, tag or commit of the Hub repository.
        token: A Hub token. Default: that of `hf auth login`.
        model: For a model from neither timm nor transformers, the same module built again. The weights go into it.

    Returns:
        A `Calibrated` in eval mode on the CPU, with the checkpoint's `labels` and `transform`, and any `reference`,
        `accept` and `sets`. Its `model` and `calibrator` are apart, even if the checkpoint has them folded.

    Examples:
        >>> import torchvision
        >>> from fgr_accel import save_calibrated
        >>> from fgr_accel.calibrators import TemperatureScaling
        >>> calibrator = TemperatureScaling().fit([[4.0, 0], [0, 4], [4, 0], [4, 0]], [0, 1, 0, 1])
        >>> save_calibrated(torchvision.models.squeezenet1_1(num_classes=2), calibrator, "own", labels=["cat", "dog"])
        >>> load_calibrated("own", model=torchvision.models.squeezenet1_1(num_classes=2)).labels
        ['cat', 'dog']
    """
    if Path(source).expanduser().is_file():
        raise FileNotFoundError(f"{source} is a file, with no calibrator. Give a checkpoint folder, or a Hub id.")
    folder = locate(source, revision, token)
    if not (folder / CALIBRATOR).is_file():
        raise FileNotFoundError(f"{source} has no {CALIBRATOR}. Fit one with calibrate() or `fgr-accel calibrate`.")
    return served_model(load_checkpoint(folder, model=model, token=token))


def served_model(checkpoint: Checkpoint) -> Calibrated:
    """A checkpoint with its calibrator, or with one that changes nothing."""
    model, calibrator = checkpoint.model, checkpoint.calibrator
    if calibrator is None:
        if checkpoint.num_classes is None:
            raise ValueError("The number of this model's classes is not known. Call calibrate() on it first.")
        if folded_weights(model) is None:
            calibrator = no_calibrator(checkpoint.task, checkpoint.num_classes)
        else:  # its calibrator's file was not copied along
            calibrator = Folded("unknown", checkpoint.task)
            calibrator.num_classes = checkpoint.num_classes
        pair(model, calibrator)
    stored = checkpoint._record
    record = stored.valid_for(model, calibrator)
    if checkpoint.calibrator is None:
        record.digests = stored.digests
    for name in ("reference", "accept", "sets"):
        if getattr(record, name) is not getattr(stored, name):
            warnings.warn(
                f"The checkpoint's {name}.safetensors belongs to other weights or another calibrator, so it is not "
                f"used. Make it again with `fgr-accel {'calibrate' if name == 'reference' else 'threshold'}`.",
                stacklevel=3,
            )
    return Calibrated._of(model, calibrator, record)


def save_calibrated(
    model: nn.Module,
    calibrator: Calibrator,
    folder: StrPath,
    *,
    fold: bool | None = None,
    labels: Sequence[str] | None = None,
    preprocessing: Any = None,
    fitted_on: str | None = None,
    evaluation: Predictions | tuple[Predictions, Predictions] | None = None,
    evaluated_on: str = "held-out images",
    digests: ImageDigests | None = None,
    metadata: Mapping[str, Any] | None = None,
    reference: Reference | None = None,
    decisions: Sequence[Decision] = (),
    tokenizer: Any = None,
) -> Path | None:
    """Write a model with a calibrator that you fitted yourself. `Calibrated.save` says what happens to the folder.

    The card lives between two comment markers in README.md. Its metrics are dropped when the weights or the calibrator
    change. Samples that fitted the calibrator are recognised in `evaluation` by their values, if they make up 5% of it.
    That cannot show training images, scores so coarse that they repeat, or the samples of a calibrator that was loaded
    or fitted on images.

    Args:
        model: The classifier. It is not changed.
        calibrator: A calibrator that was fitted on this model.
        folder: Where to write.
        fold: Merge the calibrator into the saved head. The default does so where it can.
        labels: The class names in the order of the outputs. Default: those of `evaluation`, or the model's own.
        preprocessing: As the model was trained: timm's data config, a transformers image processor, or a
            `Preprocessing`. Default: that of the model's config, or of the place that it was loaded from.
        fitted_on: A description of the calibration data, for the card.
        evaluation: The uncalibrated model's predictions on images that fitted nothing, for the card's table and
            diagram. For a calibrator that looks at the model, a pair: the predictions of the model, and those of
            `Calibrated`. Samples that the calibrator was just fitted on are left out, with a warning.
        evaluated_on: A description of those images.
        digests: The hashes of the images that the model was trained and calibrated on, so that later steps know
            them again. Default: those that are on record for this model.
        metadata: Keys for the card's YAML block, such as `license`, `base_model` and `datasets`.
        reference: What `check` and `adapt` compare traffic with. Default: any that the folder has for this model.
        decisions: An `AcceptThreshold`, `PredictionSets`, or both, fitted on the calibrated output. Those that the
            folder has stay, if the weights and the calibrator do.
        tokenizer: For a transformers sequence classifier. Default: that of the place that it was loaded from.

    Returns:
        The subfolder to which an earlier checkpoint was moved, or None.

    Examples:
        >>> import timm
        >>> from fgr_accel.calibrators import TemperatureScaling
        >>> model = timm.create_model("test_resnet", num_classes=2)
        >>> calibrator = TemperatureScaling().fit([[4.0, 0], [0, 4], [4, 0], [4, 0]], [0, 1, 0, 1])
        >>> save_calibrated(model, calibrator, "saved", labels=["cat", "dog"])
        >>> load_calibrated("saved").labels
        ['cat', 'dog']
    """
    if labels is None and evaluation is not None:
        labels = (evaluation if isinstance(evaluation, Predictions) else evaluation[0]).classes
    calibrated = Calibrated(model, calibrator, labels=labels, preprocessing=preprocessing, tokenizer=tokenizer)
    calibrated._describe(Evaluation.of(evaluation, calibrator, evaluated_on), fitted_on=fitted_on)
    record = calibrated._record
    record.digests, record.reference = digests or record.digests, reference or record.reference
    record.metadata = record.metadata | dict(metadata or {})
    if len({type(rule) for rule in decisions}) < len(decisions):
        raise ValueError("A checkpoint holds one decision rule of each kind. Give each kind once.")
    for rule in decisions:
        if not isinstance(rule, AcceptThreshold | PredictionSets):
            raise TypeError(f"decisions takes an AcceptThreshold or PredictionSets, got {type(rule).__name__}.")
        setattr(record, rule.kind, rule)
    return write_checkpoint(model, calibrator, record, Path(folder).expanduser(), fold=fold, merge=True)
