"""The flags that say how to read a predictions file. Every command that reads one shares them."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fgr_accel.predictions import Predictions

FILE_HELP = "CSV, TSV, JSON lines, .xlsx, Parquet, .npz, .npy or safetensors, with scores, labels and perhaps domains"


def add_file_flags(parser: ArgumentParser) -> None:
    """Add a flag for each keyword argument of `Predictions.load`."""
    group = parser.add_argument_group("how to read a predictions file, where its names do not say")
    group.add_argument(
        "--scores",
        choices=["logits", "probs", "confidence"],
        help="the kind of score; a confidence is the probability of the predicted class",
    )
    group.add_argument(
        "--task",
        choices=["binary", "multilabel"],
        help="multilabel: each score is a sigmoid of its own; also for a checkpoint whose config does not say so",
    )
    group.add_argument("--score-columns", nargs="+", metavar="NAME", help="in order, or a pattern such as 'out_*'")
    group.add_argument("--label-column", metavar="NAME", help="the true class; also in a table of images")
    group.add_argument("--prediction-column", metavar="NAME", help="the predicted class, beside one score a row")
    group.add_argument("--domain-column", metavar="NAME", help="for a table by domain, and the robust calibrators")
    group.add_argument("--classes", nargs="+", metavar="NAME", help="the class names, in the order of the scores")
    group.add_argument("--true-labels", metavar="FILE", help="the labels, if they are in a file of their own")
    group.add_argument("--encoding", default="utf-8", help="of a text file, such as cp1252 or utf-16 (default: utf-8)")
    group.add_argument("--sheet", metavar="NAME", help="of an Excel workbook")


def load_predictions(
    path: str, arguments: Namespace, *, quiet: bool = False, require_labels: bool = True
) -> "Predictions":
    """Read a file as the flags say and, unless `quiet`, print the reading that was taken."""
    from fgr_accel.predictions import Predictions
    from fgr_accel.report import printable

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
