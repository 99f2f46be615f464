"""`recipes/eval_shift.py`: scores a checkpoint on clean and shifted test images, with no training."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fgr_accel._core.classes import warn_if_near_chance
from fgr_accel._core.files import write_json
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._registry import calibrator_info
from fgr_accel.data import CORRUPTIONS
from fgr_accel.data._digests import ImageDigests
from fgr_accel.experiments import _flags
from fgr_accel.experiments._checks import check_calibrators, check_domains
from fgr_accel.experiments._config import Config, keys_where
from fgr_accel.experiments._leaks import TRAINING
from fgr_accel.experiments._post_hoc import Fitter
from fgr_accel.experiments._post_hoc_methods import post_hoc_method, post_hoc_title
from fgr_accel.experiments._results import shifts_table
from fgr_accel.experiments._scoring import UNCALIBRATED, score_test_sets
from fgr_accel.experiments._task import CLEAN
from fgr_accel.experiments._tasks import ImageTask, new_accelerator, task_class

_SEVERITIES = [1, 2, 3, 4, 5]
_CALIBRATED = "test_calibrated"


def evaluate_checkpoint(argv: Sequence[str] | None = None, description: str | None = None) -> dict[str, Any]:
    """Run the command line of `recipes/eval_shift.py`: score a checkpoint, and print a table.

    It scores the data's unseen domain, or else all 15 corruptions at five severities; `--shifts none` scores the clean
    images alone. It splits the data as the recipe does, so give `--whole` for a folder that is all test images. Images
    that the checkpoint has seen are left out. The calibrated column uses the checkpoint's calibrator, or else a
    temperature that is fitted on the validation split. `--image-size`, `--crop-pct`, `--mean`, `--std` and `--labels`
    correct the defaults of bare weights. One test set is in memory at a time, unless `--predictions` asks for all the
    logits.

    Args:
        argv: The arguments, such as `["RUN/ce-seed0", "--data", "photos/"]`. Default: those of the process.
        description: The text at the top of `--help`.

    Returns:
        The metrics by test set, as in `result["test"]["fog/3"]["ece"]`. "test" is the uncalibrated model,
        "test_calibrated" the calibrated one, and each name in `--compare` has a key too. "corruptions" says whether
        those were generated or official, and "unfamiliarity" is there if a calibrator gives it.
    """
    arguments, config = _parse(argv, description)
    accelerator = new_accelerator(config)
    task = ImageTask(config, accelerator, default_shifts=CORRUPTIONS, whole=arguments.whole)
    checkpoint: Any = task.source.checkpoint
    own, compare = checkpoint.calibrator, task.config.compare
    fits_temperature = own is None and not arguments.whole
    _check(task, own, fits_temperature or any(post_hoc_method(name).needs_validation for name in compare))
    hint = "" if arguments.whole else " (--whole takes all of a folder)"
    task.say(f"{task.describe_inputs()}\n{len(task.test):,} clean test images{hint}")

    model = accelerator.prepare_model(checkpoint.model.to(memory_format=torch.channels_last), evaluation_mode=True)
    fitter = Fitter(task, accelerator.unwrap_model(model, keep_torch_compile=False), seed=0)
    calibrators, note = {}, ""
    if own is not None:
        calibrators[_CALIBRATED] = own
        note = '\n\n"Calibrated" is with the checkpoint\'s own calibrator.'
    elif fits_temperature:
        calibrators[_CALIBRATED] = fitter.fit(calibrator_info("temperature"))
        note = f'\n\n"Calibrated" is with a temperature fitted on {len(task.validation):,} validation images.'
    calibrators |= fitter.fit_all(compare)
    results = score_test_sets(fitter, calibrators, [*calibrators.keys() & {_CALIBRATED}, *compare], keep=[UNCALIBRATED])

    titles = {name: post_hoc_title(name) for name in results.metrics if name != UNCALIBRATED}
    if _CALIBRATED in titles:
        titles[_CALIBRATED] = "calibrated"
    task.say(shifts_table(results.metrics, titles, task.corruptions) + note)
    report: dict[str, Any] = {"test": results.metrics.pop(UNCALIBRATED), **results.metrics}
    if results.unfamiliarity:
        report["unfamiliarity"] = results.unfamiliarity
    report["corruptions"] = task.corruptions
    if accelerator.is_main_process:
        predictions = results.predictions[UNCALIBRATED]
        clean = predictions[predictions.domains == CLEAN]
        warn_if_near_chance(clean.logits.argmax(1), clean.labels, task.classes)
        if arguments.json:
            write_json(arguments.json, "results", report)
        if arguments.predictions:
            predictions.save(arguments.predictions)
    return report


def _check(task: ImageTask, own: Calibrator | None, uses_validation: bool) -> None:
    """Leave out the images that the checkpoint has seen, and refuse what cannot be scored."""
    seen, preprocessing = task.source.seen_images(), task.preprocessing
    if not len(seen.trained):
        task.say("The checkpoint does not record its training images, so these are taken to be new to it.")
    if own is not None:
        own.check_preprocessing(preprocessing.mean, preprocessing.std, preprocessing.input_size[1:])
    # A calibrator that saw no labels is meant for the very images that it was fitted on.
    seen = ImageDigests(seen.trained, seen.calibrated) if own and own.needs_labels else ImageDigests(seen.trained)
    task.leave_out(seen, unused=[TRAINING] if uses_validation else [TRAINING, "validation"])
    check_domains(task)
    check_calibrators(task, task.source.model)


def _parse(argv: Sequence[str] | None, description: str | None) -> tuple[argparse.Namespace, Config]:
    testing_keys, model_keys = keys_where(describes="testing"), keys_where(describes="model")
    parser = _flags.new_parser(description, "%(prog)s CHECKPOINT --data DATA [--KEY VALUE ...]")
    parser.add_argument("checkpoint", help="a timm or transformers folder or Hub id, or a file of weights")
    parser.add_argument("--config", metavar="FILE", help="take the data and the shifts from this config")
    parser.add_argument("--json", metavar="FILE", help="write the metrics of every test set here")
    parser.add_argument("--predictions", metavar="FILE", help="write the uncalibrated logits here, as .safetensors")
    parser.add_argument("--whole", action="store_true", help="the data has one split, and all of it is for testing")
    defaults = {"shifts": ["all"], "severities": _SEVERITIES, "data": None, "model": None}
    _flags.add_flags(parser, testing_keys | model_keys, defaults)
    arguments, flags = _flags.parse(parser, argv)
    for flag, suffix in (("json", ".json"), ("predictions", ".safetensors")):
        name = getattr(arguments, flag)
        if name is not None and (Path(name).suffix != suffix or Path(name).exists()):
            parser.error(f"--{flag} must be a new {suffix} file")

    with _flags.explained(parser):
        stored = {} if arguments.config is None else _flags.read_settings(Path(arguments.config))
        # A folder describes its own model, so only a file of weights takes that from the config.
        keys = testing_keys | model_keys if Path(arguments.checkpoint).expanduser().is_file() else testing_keys
        if arguments.whole:
            keys = keys - {"compare"}
        stored = {key: value for key, value in stored.items() if key in keys}
        _flags.refuse_unasked_code(stored, flags, arguments.modules)
        settings = {"severities": _SEVERITIES} | stored | flags
        if "data" not in settings:
            parser.error("give --data or --config")
        fixed = {"checkpoint": arguments.checkpoint, "save_shifted": bool(arguments.predictions)}
        config = Config.model_validate(settings | fixed)
    if not task_class(config.data).takes_images:
        parser.error(f"{config.data} is not image classification; run it with reproduce.py")
    for name in config.compare:
        if arguments.whole and post_hoc_method(name).needs_validation:
            parser.error(f"--compare {name} needs validation images, and --whole leaves none")
    return arguments, config
