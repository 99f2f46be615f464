"""`fgr-accel calibrate`."""

import sys
import warnings
from argparse import Namespace
from pathlib import Path

from torch import Tensor

from fgr_accel.calibrators import Calibrator, list_calibrators
from fgr_accel.calibrators._auto import Comparison, compare_calibrators
from fgr_accel.calibrators._registry import CalibratorInfo, calibrator_info
from fgr_accel.calibrators._storage import FILE_NAME
from fgr_accel.cli._calibrate_labels import fit_labels
from fgr_accel.cli._calibrate_on_images import fit_on_images
from fgr_accel.cli._checkpoint import Job
from fgr_accel.cli._predictions_file import load_predictions, refuse_file_flags
from fgr_accel.cli._prior_shift import check_prior_flags, fit_prior_shift, unlabelled_scores
from fgr_accel.cli._runner import running
from fgr_accel.hub._card_metrics import Evaluation, results_table
from fgr_accel.predictions import Predictions

# From this many scores on, the progress bar is shown even where the output is not a terminal.
_SLOW_SCORES = 1_000_000
_FEW_ROWS = 50


def run(arguments: Namespace) -> None:
    check_prior_flags(arguments)
    method = None if arguments.method == "auto" else calibrator_info(arguments.method)
    if arguments.cord and method is not None and method.needs_images and not method.preserves_prediction:
        raise ValueError(f"CORD cannot wrap {method.name}, which is fitted on images. Leave out --cord.")
    if arguments.fold and (arguments.cord or (method is not None and not method.foldable)):
        foldable = ", ".join(list_calibrators(foldable=True))
        raise ValueError(f"Only {foldable} can be folded, and not with --cord. Leave out --fold.")
    if arguments.data is not None:
        refuse_file_flags(arguments)
        return _run_on_checkpoint(arguments, method)
    source, out = Path(arguments.source), Path(arguments.out or FILE_NAME)
    if method is not None and method.needs_images:
        raise ValueError(f"{method.name} is fitted on a checkpoint and images, not on predictions. Give --data.")
    if arguments.fold or source.is_dir() or {".pth", ".pt"} & set(source.suffixes):
        raise ValueError(
            "A checkpoint and --fold need images to run the model on. Give --data. If the file holds logits, save "
            "them with their labels as .npz or .safetensors."
        )
    if arguments.device is not None:
        raise ValueError("--device is where a checkpoint's model runs. Leave it out for a predictions file.")
    if out.suffix != ".safetensors" or out.is_dir() or (out.exists() and not _is_calibrator(out)):
        raise ValueError(f"--out must be a .safetensors file that is new or holds a calibrator; {out} is not.")
    predictions, unlabelled = load_predictions(arguments.source, arguments), None
    if arguments.unlabelled is not None:
        unlabelled = unlabelled_scores(arguments, predictions)
    calibrator, _ = _fit(predictions, method, arguments, source.name, unlabelled)
    calibrator.class_names = predictions.classes
    calibrator.save(out)
    print(f"\nWrote {out}")


def _is_calibrator(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == "fgr-accel/calibrator"
    except SafetensorError:
        return False


def _run_on_checkpoint(arguments: Namespace, method: CalibratorInfo | None) -> None:
    with running(arguments) as runner:
        job = Job(arguments, runner, Path(arguments.out or "calibrated"), method)
        if method is not None and method.needs_images:
            if runner.processes.is_first:
                job.save(*fit_on_images(job, method))
            return
        predictions = job.predict()
        unlabelled = None if arguments.unlabelled is None else job.unlabelled_logits(arguments.unlabelled)
    if runner.processes.is_first:
        job.save(*_fit(predictions, method, arguments, job.data_name, unlabelled))


def _fit(
    predictions: Predictions, method: CalibratorInfo | None, arguments: Namespace, data: str, unlabelled: Tensor | None
) -> tuple[Calibrator, Evaluation | None]:
    """The calibrator, fitted on all rows, and how it does on rows that it did not see."""
    from fgr_accel.report._markdown import printable
    from fgr_accel.report._summary import describe_changes

    if predictions.task == "multilabel":
        return fit_labels(predictions, arguments, data)
    if arguments.prevalence is not None or unlabelled is not None:
        return fit_prior_shift(predictions, arguments.prevalence, unlabelled), None
    scores = predictions.probs if predictions.logits is None else predictions.logits
    slow = scores is not None and scores.numel() >= _SLOW_SCORES
    comparison = compare_calibrators(
        predictions,
        method,
        folds=arguments.folds,
        cord=arguments.cord,
        foldable=arguments.fold,
        progress=slow or sys.stderr.isatty(),
    )
    name = comparison.chosen.info.name
    evaluation = Evaluation(*comparison.before_and_after(), data, cross_validated=True)
    results = evaluation.figures()
    overall = next(iter(results["groups"].values()))
    folds = f"{arguments.folds} folds"
    if len(comparison.held_out) < arguments.folds:
        folds = f"{len(comparison.held_out)} of {folds} ({len(evaluation.before):,} rows)"
    parts = [f"{name}, on the held-out rows of {folds}:", results_table(results, printable), describe_changes(overall)]
    if method is None:  # the findings about a risk come first
        choice = [_candidates_table(comparison), f"auto chose {name}. {comparison.reason}"]
        parts = parts + choice if "mean_risk" in overall["before"] else choice + parts
    print(*parts, sep="\n\n")

    calibrator = comparison.fit()
    print(f"\nFitted {name} on all rows: {calibrator.summary()}.")
    if len(predictions) < _FEW_ROWS:
        warnings.warn(
            f"With {len(predictions)} rows, the fit and these metrics are mostly noise. Give more.", stacklevel=2
        )
    _warn_if_worse(comparison)
    if overall["tpcr"] > 0 and "mean_risk" in overall["before"]:
        print(f"{overall['tpcr']:.2%} of the held-out rows cross 50%. If you act on a threshold, choose it again.")
    elif overall["tpcr"] > 0:
        warnings.warn(
            f"This calibrator changes the predicted class of {overall['tpcr']:.2%} of the held-out rows. To keep every "
            "prediction, add --cord or use --method temperature.",
            stacklevel=2,
        )
    return calibrator, evaluation


def _candidates_table(comparison: Comparison) -> str:
    from fgr_accel.report._markdown import markdown_table

    rows = []
    for trial in comparison.trials:
        gain, standard_error = trial.gain_over(comparison.default)
        shown = "" if trial is comparison.default else f"{gain:+.4f} ± {standard_error:.4f}"
        rows.append([trial.info.name, f"{trial.nll:.4f}", f"{trial.ece:.2%}", shown])
    return markdown_table(["Method", "Held-out NLL", "Held-out ECE", "Gain over temperature ± s.e."], rows)


def _warn_if_worse(comparison: Comparison) -> None:
    gain, standard_error = comparison.chosen.gain_over(comparison.uncalibrated)
    if gain < 0:
        warnings.warn(
            f"On held-out rows the NLL is worse with this calibrator than without it, by {-gain:.4f} with a standard "
            f"error of {standard_error:.4f}. More rows would give a better fit; --method none leaves the model as "
            "it is.",
            stacklevel=2,
        )
