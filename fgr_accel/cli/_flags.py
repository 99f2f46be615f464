"""The groups of flags that several commands share. Nothing here imports torch, so that help comes at once."""

from argparse import ArgumentParser, BooleanOptionalAction
from typing import Any

from fgr_accel._core.limits import MOST_IMAGES, MOST_WORKERS

FILE_HELP = "CSV, TSV, JSON lines, .xlsx, Parquet, .npz, .npy or safetensors, with scores, labels and perhaps domains"
SOURCE_HELP = f"{FILE_HELP}; or, with --data, a checkpoint or a Hub id"


def add_import_flag(parser: Any) -> None:
    """`main` imports the modules before it runs the command."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module, which defines your own calibrator or timm model; can be repeated",
    )


def add_model_flags(parser: Any) -> None:
    """The flags that say how to load a checkpoint."""
    parser.add_argument("--revision", help="of the Hub repository")
    parser.add_argument("--model", help="the timm architecture, for bare weights")
    parser.add_argument("--image-size", type=int, metavar="SIDE", help="of the input, as the model was trained")
    parser.add_argument("--mean", type=float, nargs="+", help="subtracted from pixels in [0, 1]; one, or one a channel")
    parser.add_argument("--std", type=float, nargs="+", help="what the pixels are then divided by")
    parser.add_argument("--crop-pct", type=float, help="the share of the resized image's side that is kept")
    parser.add_argument(
        "--ema", action=BooleanOptionalAction, help="take a timm file's averaged weights (default: if they caught up)"
    )
    parser.add_argument("--labels", metavar="FILE", help="class names, one a line, in the order of the model's outputs")
    parser.add_argument("--encoding", default="utf-8", help="of text files, such as cp1252 or utf-16 (default: utf-8)")
    add_import_flag(parser)


def add_checkpoint_flags(parser: Any, batch_size: int = 64) -> None:
    """The flags that say how to load a checkpoint and run it on images."""
    parser.add_argument("--device", help="such as cpu, cuda, cuda:1 or mps (default: a GPU if there is one)")
    parser.add_argument("--batch-size", type=int, default=batch_size, help=f"in each process (default: {batch_size})")
    parser.add_argument(
        "--workers", type=int, help=f"threads that decode images (default: one a core, up to {MOST_WORKERS})"
    )
    add_model_flags(parser)


def add_class_flags(parser: Any) -> None:
    parser.add_argument(
        "--only-classes", action="store_true", help="keep only the model's outputs that have a class in the data"
    )
    parser.add_argument(
        "--class-map", metavar="FILE", help="a table that gives each folder one or more of the model's outputs"
    )


def add_data_flags(parser: Any, default_split: str) -> None:
    """The flags that go with labelled images, but for the columns that a predictions file has too."""
    parser.add_argument("--split", choices=["train", "validation", "test"], help=f"default: {default_split}")
    parser.add_argument("--image-column", help="of a table of images")
    parser.add_argument("--max-images", type=int, help="use a random sample of this many")


def add_file_flags(parser: ArgumentParser) -> None:
    """Add a flag for each keyword argument of `Predictions.load`, but for the encoding."""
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
    group.add_argument("--sheet", metavar="NAME", help="of an Excel workbook")


def add_source_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("for a checkpoint")
    group.add_argument(
        "--data", help="labelled images: a folder, Parquet or a Hub id. Any that it has seen are left out"
    )
    add_data_flags(group, "test, validation, or the only one")
    add_class_flags(group)
    add_checkpoint_flags(group)
    add_file_flags(parser)
    parser.set_defaults(shares_work=lambda arguments: arguments.data is not None)


def add_traffic_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, a Hub id or a timm .pth.tar")
    parser.add_argument(
        "traffic", metavar="TRAFFIC", nargs="+", help="folders of new images, or files; 300 or more is best"
    )
    parser.add_argument("--labelled", metavar="FOLDER", help="some random images of the traffic, in class folders")
    parser.add_argument(
        "--reference-data",
        metavar="DATA",
        help="labelled held-out images of the old kind, in place of a stored reference",
    )
    group = parser.add_argument_group("for the images and the checkpoint")
    group.add_argument(
        "--max-images",
        type=int,
        default=MOST_IMAGES,
        help=f"take a random sample of the traffic (default: {MOST_IMAGES})",
    )
    add_checkpoint_flags(group)


def add_prior_flags(parser: ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--prevalence",
        type=float,
        nargs="+",
        metavar="SHARE",
        help="calibrate for this prevalence of each class, in order; one number is that of class 1 of two",
    )
    group.add_argument(
        "--unlabelled",
        metavar="SOURCE",
        help="estimate that prevalence from a predictions file or, with --data, images",
    )
