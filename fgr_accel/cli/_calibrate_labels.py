"""`fgr-accel calibrate` for a multi-label task."""

import warnings
from argparse import Namespace

from fgr_accel.calibrators import Calibrator, PlattScaling, cross_validate
from fgr_accel.calibrators._validation import fit_on
from fgr_accel.hub._card_metrics import Evaluation, results_table
from fgr_accel.predictions import Predictions


def require_multilabel_method(arguments: Namespace) -> None:
    if arguments.method not in ("auto", "platt") or arguments.cord:
        raise ValueError(
            "A multi-label task is calibrated by Platt scaling for each label. Leave out --method, --cord, "
            "--prevalence and --unlabelled."
        )


def fit_labels(predictions: Predictions, arguments: Namespace, data: str) -> tuple[Calibrator, Evaluation]:
    """The calibrator, fitted on all rows, and how it does on rows that it did not see."""
    from fgr_accel.report._markdown import printable

    require_multilabel_method(arguments)
    calibrator = PlattScaling("multilabel")
    with warnings.catch_warnings(action="ignore"):  # the final fit gives the warnings that hold for all rows
        held_out = cross_validate(calibrator, predictions, arguments.folds)
    evaluation = Evaluation(predictions, held_out, data, cross_validated=True)
    results = evaluation.figures()
    print(f"platt, on the held-out rows of {arguments.folds} folds:", results_table(results, printable), sep="\n\n")
    print(f"\nFitted platt on all rows: {fit_on(calibrator, predictions).summary()}.")
    overall = next(iter(results["groups"].values()))
    if (overall["after"]["risk_nll"] or 0) > (overall["before"]["risk_nll"] or float("inf")):
        warnings.warn("On held-out rows the NLL is worse with this calibrator than without it.", stacklevel=2)
    return calibrator, evaluation
