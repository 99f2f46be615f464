"""From a model and labelled images to a `Calibrated`."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fgr_accel._core.arrays import NO_CLASS, two_columns
from fgr_accel._core.files import StrPath
from fgr_accel._core.inference import Outputs, run_model
from fgr_accel.calibrators import Calibrator
from fgr_accel.data._digests import ImageDigests
from fgr_accel.hub import Calibrated, Checkpoint
from fgr_accel.hub._card_metrics import Evaluation
from fgr_accel.hub._checkpoint import pair, refuse_folded, subject
from fgr_accel.hub._model_libraries import base_model, checked_labels, preprocessing_of, tokenizer_of
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._collect import predictions_of
from fgr_accel.reference._head import UnsupportedHeadError
from fgr_accel.reference._moments import Moments, MomentSums
from fgr_accel.reference._reference import FEWEST_FOR_REFERENCE, GOOD_COUNT, reference_of
from fgr_accel.reference._sample import Sample, batch_samples
from fgr_accel.workflow._fitting import Fit, Method, fit_on_images, fit_on_predictions
from fgr_accel.workflow._images import Source, open_images
from fgr_accel.workflow._loaders import ImageLoader, Loader
from fgr_accel.workflow._models import Model, as_checkpoint
from fgr_accel.workflow._restrict import restricted
from fgr_accel.workflow._threshold import new_rules, threshold


def calibrate(
    model: Model,
    images: Source,
    *,
    method: str | Calibrator = "auto",
    folds: int = 5,
    cord: bool = False,
    foldable: bool | None = None,
    prevalence: float | Sequence[float] | None = None,
    unlabelled: Source | None = None,
    only_classes: bool = False,
    class_map: StrPath | Mapping[str, Any] | None = None,
    precision: float | None = None,
    labels: Sequence[str] | None = None,
    preprocessing: Any = None,
    tokenizer: Any = None,
    evaluation: Predictions | tuple[Predictions, Predictions] | None = None,
    evaluated_on: str = "held-out images",
    device: str | torch.device | None = None,
) -> Calibrated:
    """Fit a calibrator, and a reference for `check`, on labelled images that the model was not trained on.

    The model runs once over the images. The reference needs 30 images and a linear head, and is best from 300.

    Args:
        model: A module, a `Checkpoint`, or a folder, file or Hub id as for `load_checkpoint`. A `Calibrated` gets a new
            calibrator in place of its own. The weights are not changed.
        images: A path, a Hub id or batches, as for `open_images`, or its result.
        method: "auto" takes temperature scaling, unless another method or none is better on held-out samples. Or a
            name from `list_calibrators`, or a calibrator. One that is fitted already is used as it is.
        folds: The number of cross-validation folds, on which methods are compared and measured.
        cord: Wrap the method in `CORD`, so that no prediction changes.
        foldable: Whether the method must be one that a save can merge into the model's head. By default `auto` keeps to
            those, so that plain timm and transformers serve what was measured, and a named method is taken as it is.
        prevalence: Fit a `PriorShift` for this prevalence of each class. One number is that of class 1 of two.
        unlabelled: Images from where the model will be used, from which to estimate that prevalence.
        only_classes: Keep only the outputs that have a class in `images`, such as 10 of ImageNet's 1,000.
        class_map: For each class of `images`, one or more of the model's outputs: a dict, or a table's file. The result
            has one output for each entry. Where an entry has several, a linear layer is fitted to their sum.
        precision: Also fit an accept threshold for this precision. The images are then split at random: the calibrator
            and the reference get 300, but at most half and at least a third, and `threshold` gets the others.
            Batches must give the same tensors in each pass.
        labels: The class names in the order of the outputs, in place of the model's own.
        preprocessing: timm's data config, an image processor or a `Preprocessing`, in place of the model's own.
        tokenizer: For a transformers sequence classifier, in place of its own. `images` is then its batches.
        evaluation: For the card, predictions on images that fitted nothing, as for `save_calibrated`. The default is
            the cross-validation.
        evaluated_on: A description of those images.
        device: Where to run. Default: where a module is; for a path, a GPU if there is one. The result stays there.

    Returns:
        A `Calibrated` in eval mode. Its `summary()` says what was found, and its `save` writes a checkpoint.

    Examples:
        >>> images, labels = torch.randn(200, 8), torch.arange(200) % 2
        >>> images[:, 0] += 2 * labels - 1
        >>> model = torch.nn.Linear(8, 1)
        >>> _ = model.load_state_dict({"weight": 9 * torch.eye(1, 8), "bias": torch.zeros(1)})
        >>> calibrated = calibrate(model, [(images, labels)], method="temperature")
        >>> calibrated.calibrator.temperature > 2, calibrated.reference.images
        (True, 200)
    """
    if foldable is None:
        foldable = isinstance(method, str) and method == "auto" and not cord
    plan = Method(method, folds, cord, foldable, prevalence, unlabelled is not None)
    checkpoint = copy.copy(as_checkpoint(model, device))
    checkpoint.tokenizer = tokenizer_of(base_model(checkpoint.model), tokenizer or checkpoint.tokenizer)
    if labels is not None:
        checkpoint.labels = checked_labels(labels, checkpoint.num_classes)
    if preprocessing is not None:
        checkpoint.preprocessing = preprocessing_of(base_model(checkpoint.model), preprocessing)
    plan.check_task(checkpoint.task)
    refuse_folded(checkpoint.model)
    options: dict[str, Any] = {"labelled": plan.needs.needs_labels, "keep_calibrated": True}
    loader = open_images(images, checkpoint, class_map=class_map, no_class=precision is not None, **options)
    checkpoint, loader = restricted(checkpoint, loader, only_classes=only_classes)
    if precision is not None:
        new_rules(precision=precision)  # it refuses a bad value before the model runs
        loader, for_threshold = _split(loader)
    if plan.needs.needs_domains and isinstance(loader, ImageLoader) and loader.images.domains is None:
        raise ValueError(f"{method} needs each image's domain. Give --domain-column.")

    fit, seen = _fit(checkpoint, loader, plan, unlabelled)
    pair(checkpoint.model, fit.calibrator)
    earlier, about = checkpoint._record, subject(fit.calibrator)
    record = replace(earlier.valid_for(checkpoint.model, fit.calibrator), accept=None, sets=None, diagram=None)
    record.labels, record.results = loader.classes, {"subject": about}
    calibrated = Calibrated._of(checkpoint.model, fit.calibrator, record).eval()
    notes = _add_reference(calibrated, seen) if seen and fit.calibrator.task != "multilabel" else []
    if earlier.rules and precision is None:
        notes.append("The earlier decision rules were for the earlier calibrator. Fit them again with `threshold`.")
    record.digests = ImageDigests(earlier.digests.trained, loader.digests)
    if earlier.results.get("subject") == about or (earlier.reference and record.reference is earlier.reference):
        hashes = earlier.digests.calibrated, loader.digests  # what stays of the earlier fit has seen its images
        record.digests = replace(earlier.digests, calibrated=np.concatenate(hashes))
    count = len(loader.digests) if seen is None else len(seen.outputs.logits)
    calibrated._describe(
        Evaluation.of(evaluation, fit.calibrator, evaluated_on) or fit.evaluation,
        fitted_on=f"{count:,} {'texts' if checkpoint.tokenizer else 'images'} of {loader.name}",
        summary="\n\n".join(filter(None, ["\n".join(loader.notes), *fit.paragraphs, *notes])),
        input_size=loader.input_size,
    )
    if precision is None:
        return calibrated
    decided = threshold(calibrated, for_threshold, precision=precision)
    decided._describe(summary=calibrated.summary())
    return decided


def _split(loader: Any) -> tuple[Loader, Loader]:
    """The images for the calibrator and the reference, and those for the threshold."""
    count = len(loader.digests)
    if not count or not getattr(loader, "labelled", True):
        raise ValueError("precision= splits labelled images. For other inputs, call threshold() on other samples.")
    first = max(min(GOOD_COUNT, count // 2), count // 3)
    if isinstance(loader, ImageLoader):
        of_a_class = [row for row in loader.dataset[:first] if loader.images.labels[row] != NO_CLASS]
        return loader._with_rows(of_a_class), loader._with_rows(loader.dataset[first:])
    digests = sorted(loader.digests.tolist())  # a random order, even if the batches are sorted or shuffle themselves
    return replace(loader, only=set(digests[:first]), _pass=None), replace(
        loader, only=set(digests[first:]), _pass=None
    )


class _Seen(NamedTuple):
    """What the model gave for all the labelled images, and a sample with its features if its head is linear."""

    outputs: Outputs
    sample: Sample | None
    moments: Moments | None


def _fit(checkpoint: Checkpoint, loader: Loader, plan: Method, unlabelled: Source | None) -> tuple[Fit, _Seen | None]:
    network, fit = checkpoint.model, None
    if isinstance(plan.method, Calibrator) and plan.method.num_classes is not None:
        fit = Fit(plan.method, None, [f"The calibrator is {plan.method.kind}: {plan.method.summary()}."])
    elif plan.needs.needs_images:
        fit = fit_on_images(network, loader, plan, checkpoint.preprocessing)
    if fit is not None:
        pair(network, fit.calibrator)
        return fit, _run(checkpoint, loader, fit.calibrator) if plan.needs.needs_labels else None

    (outputs, sample, moments), others = _run(checkpoint, loader, None), None
    if unlabelled is not None:
        traffic = open_images(unlabelled, checkpoint, labelled=False, keep_calibrated=True)
        others = two_columns(Outputs.joined(run_model(network, traffic)).logits)
    task = "multilabel" if getattr(plan.method, "task", None) == "multilabel" else checkpoint.task
    fit = fit_on_predictions(predictions_of(outputs, task, loader.classes), plan, loader.name, others)
    if sample is not None:
        sample = replace(sample, log_probs=fit.calibrator(outputs.logits[sample.rows]).float())
    return fit, _Seen(outputs, sample, moments)


def _run(checkpoint: Checkpoint, loader: Loader, calibrator: Calibrator | None) -> _Seen:
    """One pass, in which features are kept for a sample of bounded size."""
    network, batches, sums = checkpoint.model, list[Outputs](), MomentSums()

    def run_and_keep(*args: Any, **options: Any) -> Iterator[Outputs]:
        for outputs in sums.run(*args, calibrator=calibrator, **options):
            batches.append(replace(outputs, recorded={}))
            yield outputs

    sample = None
    if checkpoint.tokenizer is None and getattr(calibrator, "task", None) != "multilabel":
        with contextlib.suppress(UnsupportedHeadError):
            sample = Sample.drawn(batch_samples(network, loader, labelled=True, run=run_and_keep))
    outputs = Outputs.joined(batches if sample is not None else run_model(network, loader, calibrator=calibrator))
    if outputs.labels is None:
        raise ValueError("These batches have no labels. Give each as (images, labels).")
    return _Seen(outputs, sample, sums.moments())


def _add_reference(calibrated: Calibrated, seen: _Seen) -> list[str]:
    """Returns a note if none can be made. The model then keeps any reference that it had."""
    _, sample, moments = seen
    if sample is not None and len(sample.with_labels()) >= FEWEST_FOR_REFERENCE:
        calibrated.reference = reference_of(calibrated.model, sample, moments)
        return []
    lacking = "an image model whose last layer is linear" if sample is None else f"{FEWEST_FOR_REFERENCE} images"
    return [f"No reference for `check` was made, since it needs {lacking}."]
