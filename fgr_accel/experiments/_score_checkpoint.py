"""`recipes/eval_shift.py`: scores a checkpoint on clean and shifted test images, with no training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fgr_accel._core.files import write_json
from fgr_accel.calibrators import FILE_NAME, load_calibrator
from fgr_accel.data import CORRUPTIONS
from fgr_accel.experiments import _flags
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._experiment import prepare
from fgr_accel.experiments._model import checkpoint_folder
from fgr_accel.experiments._post_hoc import PostHoc
from fgr_accel.experiments._results import shifts_table
from fgr_accel.experiments._scoring import Map, Reader, score
from fgr_accel.hub import CONFIG, WEIGHTS, locate, pair

_DATA = {"data", "data_root", "image_column", "label_column", "domain_column", "test_domain", "holdout", "max_images"}
_DATA |= {"shifts", "severities", "corrupted", "frost", "shift_images", "batch_size", "workers", "mixed_precision"}
_DATA |= {"compare", "train_domain", "validate_in_domain"}
_MODEL = {"model", "model_args", "image_size", "squash", "crop_pct", "mean", "std"}  # a folder has its own
_SEVERITIES = [1, 2, 3, 4, 5]


def evaluate_checkpoint(argv: Sequence[str] | None = None, description: str | None = None) -> dict[str, Any]:
    """The command line of `recipes/eval_shift.py`. Returns the figures of each test set."""
    parser = _flags.new_parser(description, "%(prog)s CHECKPOINT --data DATA [--KEY VALUE ...]")
    parser.add_argument("checkpoint", help="a timm or transformers folder or Hub id, or weights for --model")
    parser.add_argument("--config", metavar="FILE", help="take the data and the shifts from this config")
    parser.add_argument("--json", metavar="FILE", help="write every cell's figures here")
    parser.add_argument("--predictions", metavar="FILE", help="write the uncalibrated logits here, as .safetensors")
    parser.add_argument("--whole", action="store_true", help="the data has one split, and all of it is for testing")
    _flags.add_flags(parser, _DATA | _MODEL, {"shifts": ["all"], "severities": _SEVERITIES, "data": None})
    own, flags = _flags.parse(parser, argv)
    if own.whole and "compare" in flags:
        parser.error("--compare needs validation images, and --whole leaves none")
    for flag, suffix in (("json", ".json"), ("predictions", ".safetensors")):
        name = getattr(own, flag)
        if name is not None and (Path(name).suffix != suffix or Path(name).exists()):
            parser.error(f"--{flag} must be a new {suffix} file")
    source = Path(own.checkpoint).expanduser()
    if not source.exists():
        source = locate(own.checkpoint, (CONFIG, WEIGHTS), None, None)
    with _flags.explained(parser):
        stored = {} if own.config is None else _flags.read_settings(Path(own.config))
        settings = {key: stored[key] for key in (_DATA | _MODEL if source.is_file() else _DATA) & set(stored)} | flags
        if "data" not in settings:
            parser.error("give --data or --config")
        fixed = {
            "checkpoint": str(source),
            "method": "ce",
            "freeze_backbone": False,
            "save_shifted": bool(own.predictions),
        }
        config = Config.model_validate({"severities": _SEVERITIES} | settings | fixed)

    accelerator, run = prepare(config, shifts=CORRUPTIONS, whole=own.whole)
    setup, folder = run.setup, checkpoint_folder(config)
    model = setup.new_model()
    calibrator = load_calibrator(folder / FILE_NAME) if folder and (folder / FILE_NAME).exists() else None
    if calibrator is not None:
        pair(model, calibrator)
    model = accelerator.prepare_model(model, evaluation_mode=True)
    shape = ", ".join(f"{key} {value}" for key, value in setup.data_config.items())
    accelerator.print(
        f"Preprocessing: {shape}\n{len(setup.test):,} clean test images"
        + " (--whole takes all of a folder)" * (not own.whole)
    )

    maps: dict[str, Map] = {"test": lambda cell: cell.plain.logits}
    after = "the checkpoint's own calibrator"
    if calibrator is not None and calibrator.reads_model:
        model = Reader(model, calibrator)
        maps["test_calibrated"] = lambda cell: cell.read
    elif calibrator is not None:
        maps["test_calibrated"] = lambda cell: calibrator(cell.plain.logits)
    if not own.whole:
        post_hoc = PostHoc(accelerator, model.model if isinstance(model, Reader) else model, setup, 0)
        if calibrator is None:
            maps["test_calibrated"] = post_hoc.map("temperature")
            after = (
                f"a temperature fitted on {len(setup.validation):,} validation images, which must be new to the model"
            )
        names = [name for name in config.compare if name != "shift_aware" or not isinstance(model, Reader)]
        maps |= {name: post_hoc.map(name) for name in names}
        model = model if isinstance(model, Reader) else post_hoc.reader or model
    figures, (predictions,) = score(accelerator, model, setup, maps, ["test"])
    figures["corruptions"] = setup.corruptions
    if accelerator.is_main_process:
        print(
            shifts_table(figures, list(maps)[1:]) + f'\n\n"Calibrated" is with {after}.' * ("test_calibrated" in maps)
        )
        if own.json:
            write_json(own.json, "results", figures)
        if own.predictions:
            predictions.save(own.predictions)
    return figures
