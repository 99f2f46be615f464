"""Each command's flags. Its work is `run_NAME` in another module, imported once the flags are valid."""

from argparse import BooleanOptionalAction
from typing import Any

from fgr_accel.cli._flags import (
    SOURCE_HELP,
    add_checkpoint_flags,
    add_class_flags,
    add_data_flags,
    add_file_flags,
    add_import_flag,
    add_model_flags,
    add_prior_flags,
    add_source_flags,
    add_traffic_arguments,
)


def add_commands(commands: Any) -> None:
    for add in (_demo, _measure, _report, _calibrate, _threshold, _predict, _push, _check, _adapt, _export):
        add(commands)


def _demo(commands: Any) -> None:
    parser = commands.add_parser("demo", help="see what it does on built-in digits, in a minute, with no download")
    parser.add_argument("--output", default=None, help="the folder for its report (default: runs/demo)")
    parser.add_argument("--seed", type=int, default=0, help="of the split, the weights and the shifts (default: 0)")


def _measure(commands: Any) -> None:
    parser = commands.add_parser("measure", help="print the accuracy and calibration of predictions or a checkpoint")
    parser.add_argument("predictions", metavar="PREDICTIONS", help=SOURCE_HELP)
    parser.add_argument("--against", metavar="BASELINE", help="also test the difference from this one, row by row")
    parser.add_argument("--bins", type=int, default=15, help="default: 15")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with fractions")
    add_source_flags(parser)


def _report(commands: Any) -> None:
    parser = commands.add_parser("report", help="compare predictions or checkpoints on one HTML page")
    parser.add_argument(
        "predictions", metavar="PREDICTIONS", nargs="+", help=f"{SOURCE_HELP}; the first is the baseline"
    )
    parser.add_argument("--out", default="report.html", help="default: report.html")
    parser.add_argument("--names", nargs="+", metavar="NAME", help="one for each file; default: from their paths")
    parser.add_argument("--bins", type=int, default=15, help="default: 15; a diagram of few rows takes fewer")
    add_source_flags(parser)


def _calibrate(commands: Any) -> None:
    parser = commands.add_parser(
        "calibrate", help="fit a calibrator on a predictions file, or on a checkpoint and images"
    )
    parser.add_argument(
        "source", metavar="SOURCE", help="predictions; or, with --data, a folder, Hub id or timm .pth.tar"
    )
    parser.add_argument(
        "--method",
        default="auto",
        metavar="NAME",
        help="auto (the default) takes temperature scaling, unless another method or none is better on held-out rows; "
        "or a name such as temperature, platt, vector or shift_aware (a wrong one lists them all); or your own, as "
        "my_package:MyCalibrator",
    )
    parser.add_argument("--cord", action="store_true", help="wrap the method in CORD, so that no prediction changes")
    add_prior_flags(parser)
    parser.add_argument("--folds", type=int, default=5, help="the number of cross-validation folds (default: 5)")
    parser.add_argument("--out", help="default: calibrator.safetensors, or the folder calibrated/ for a checkpoint")
    group = parser.add_argument_group("for a checkpoint")
    group.add_argument("--data", help="images that the model was not trained on: a folder, Parquet or a Hub id")
    add_data_flags(group, "validation, or the only one")
    add_class_flags(group)
    group.add_argument("--precision", type=float, help="also fit an accept threshold, on images that it sets aside")
    group.add_argument(
        "--fold",
        action=BooleanOptionalAction,
        help="merge the calibrator into the head, for plain timm and transformers (default: where that is possible)",
    )
    add_checkpoint_flags(group)
    add_file_flags(parser)
    parser.set_defaults(shares_work=lambda arguments: arguments.data is not None)


def _threshold(commands: Any) -> None:
    parser = commands.add_parser("threshold", help="store a rule that accepts predictions at a guaranteed precision")
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a folder, a Hub id or a timm .pth.tar; or, without --data, a predictions file",
    )
    parser.add_argument(
        "--data",
        help="labelled random images of the traffic, less any that the checkpoint saw; or its predictions file",
    )
    parser.add_argument(
        "--calibrated",
        action=BooleanOptionalAction,
        help="whether the predictions in --data are those with the checkpoint's calibrator",
    )
    parser.add_argument("--precision", type=float, help="of the accepted predictions (default: 0.95)")
    parser.add_argument("--delta", type=float, default=0.1, help="the chance that it is missed (default: 0.1)")
    parser.add_argument("--coverage", type=float, help="store sets of classes that hold the true one so often")
    parser.add_argument("--per-class", action="store_true", help="keep that coverage within each class")
    parser.add_argument(
        "--out",
        help="default: the checkpoint's own folder, if it is a calibrated one; for a predictions file, this folder",
    )
    group = parser.add_argument_group("for the images and the checkpoint")
    add_data_flags(group, "test, validation, or the only one")
    add_checkpoint_flags(group)
    add_file_flags(parser)
    parser.set_defaults(shares_work=lambda arguments: arguments.data is not None)


def _predict(commands: Any) -> None:
    parser = commands.add_parser("predict", help="print each image's label with its calibrated confidence")
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a folder, a Hub id or weights; or the file of a calibrator or a rule"
    )
    parser.add_argument(
        "images",
        metavar="IMAGES",
        nargs="+",
        help="image files or folders; for a calibrator or a rule, one predictions file",
    )
    parser.add_argument(
        "--top", type=int, default=1, metavar="K", help="classes to show (default: 1), besides any label above 50%%"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object for each image")
    parser.add_argument("--out", metavar="FILE.csv", help="write a predictions file, with every class's probability")
    add_checkpoint_flags(parser, batch_size=32)
    add_file_flags(parser)
    parser.set_defaults(shares_work=lambda _: True)


def _push(commands: Any) -> None:
    parser = commands.add_parser("push", help="send a calibrated checkpoint to the Hub in one commit")
    parser.add_argument("checkpoint", metavar="FOLDER")
    parser.add_argument("repo_id", metavar="OWNER/NAME")
    parser.add_argument("--public", action="store_true", help="allow a public repository, and make a new one public")
    add_import_flag(parser)


def _check(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="say whether unlabelled traffic has changed, and what accuracy to expect",
        epilog="Several folders, such as one a week, also get a verdict each. The exit status is 0 if nothing was "
        "found, 3 if only the classes' prevalence has moved, 4 if the images have changed or some are unreadable, 5 if "
        "a stored rule is refuted or was fitted on other images, 6 if the accuracy is too low, and 1 or 2 on an error.",
    )
    add_traffic_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with fractions")
    parser.add_argument("--html", metavar="FILE.html", help="also write a page that shows the strangest images")
    parser.add_argument("--min-accuracy", type=float, help="such as 0.85: the measured accuracy, or else the estimate")
    parser.add_argument(
        "--to-label", metavar="FOLDER", help="copy 50 random images into this new folder, sorted by predicted class"
    )


def _adapt(commands: Any) -> None:
    parser = commands.add_parser("adapt", help="write a checkpoint that is fitted to new traffic")
    add_traffic_arguments(parser)
    parser.add_argument(
        "--keep-predictions",
        action=BooleanOptionalAction,
        help="change only the confidence (default: keep them, unless --labelled is given)",
    )
    parser.add_argument(
        "--prior-shift",
        action="store_true",
        help="if only the prevalence has moved: estimate and apply the new one",
    )
    parser.add_argument(
        "--fold",
        action=BooleanOptionalAction,
        help="merge the calibrator into the head, with one temperature for all images (default: where it is linear)",
    )
    parser.add_argument("--out", default="adapted", help="default: adapted/")


def _export(commands: Any) -> None:
    parser = commands.add_parser("export", help="write the model and its calibrator as one ONNX graph")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, a Hub id or weights")
    parser.add_argument("--onnx", required=True, metavar="FILE.onnx", help="the file to write")
    add_model_flags(parser)
