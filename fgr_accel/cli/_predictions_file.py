"""The flags that say how to read a predictions file. Every command that reads one shares them."""

from argparse import Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fgr_accel.predictions import Predictions


def load_predictions(
    path: str, arguments: Namespace, *, quiet: bool = False, require_labels: bool = True
) -> "Predictions":
    """Read a file as the flags say and, unless `quiet`, print the reading that was taken."""
    from fgr_accel.predictions import Predictions
    from fgr_accel.report._markdown import printable

    classes = arguments.classes
    if classes is not None and len(classes) == 1:
        classes = [name.strip() for name in classes[0].split(",")]
    predictions = Predictions.load(
        path,
        scores=arguments.scores,
        score_columns=arguments.score_columns,
        label_column=arguments.label_column,
        prediction_column=arguments.prediction_column,
        domain_column=arguments.domain_column,
        classes=classes,
        true_labels=arguments.true_labels,
        encoding=arguments.encoding,
        sheet=arguments.sheet,
        require_labels=require_labels,
        task=arguments.task,
    )
    if not quiet:
        print(printable(f"{path}: {predictions.reading}"), end="\n\n")
    return predictions


def refuse_file_flags(arguments: Namespace) -> None:
    """For a command that was given images: refuse the flags that it would otherwise ignore."""
    for name in ("scores", "score_columns", "prediction_column", "classes", "true_labels", "sheet"):
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} describes a predictions file. Leave it out with --data.")
