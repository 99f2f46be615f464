"""`fgr-accel calibrate` with a method that is fitted on the model and images."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fgr_accel._core.inference import split_batch, to_model
from fgr_accel._core.models import evaluating
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._registry import CalibratorInfo
from fgr_accel.data import corrupt
from fgr_accel.hub._card_metrics import Evaluation, results_table
from fgr_accel.predictions import Predictions

# A method that uses labels is measured on a fifth of the images, within these bounds.
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 25, 500
_CORRUPTIONS, _SEVERITY = ("gaussian_noise", "defocus_blur", "fog", "pixelate"), 3


def fit_on_images(job: Any, method: CalibratorInfo) -> tuple[Calibrator, Evaluation | None]:
    """Fit on the shuffled images of `job`. If there are labels and enough images, measure on some that are held out."""
    held_out = min(job.rows // 5, _MOST_HELD_OUT)
    if not method.needs_labels or held_out < _FEWEST_HELD_OUT or job.rows - held_out < method.min_rows:
        held_out = 0
    # The last images are held out, because the checkpoint records the first `job.rows` as those of the fit.
    split = job.rows - held_out
    fitting, scoring = job.loader(range(split)), job.loader(range(split, job.rows))

    mean, std = job.normalisation()
    calibrator: Any = method.create(mean=mean, std=std)
    calibrator.fit(job.model, fitting, progress=job.progress)
    job.rows = min(split, calibrator.settings.get("max_images", split))
    print(f"Fitted {method.name} on {job.rows:,} images: {calibrator.summary()}.")

    if not held_out:
        reason = "There are too few images to hold some out" if method.needs_labels else "It used no labels"
        print(f"{reason}, so nothing was measured.")
        return calibrator, None
    evaluation = Evaluation(*_predict(job.model, calibrator, scoring, mean, std), f"other images of {job.data_name}")
    print(f"\nOn {held_out:,} other images. The shifts are {', '.join(_CORRUPTIONS)} at severity {_SEVERITY}:\n")
    print(results_table(evaluation.figures()))
    return calibrator, evaluation


def _predict(
    model: nn.Module, calibrator: Calibrator, loader: Iterable[Any], mean: Any, std: Any
) -> tuple[Predictions, Predictions]:
    """The predictions without the calibrator and with it, on clean and corrupted copies of the images."""
    before, after, labels, domains = [], [], [], []
    with evaluating(model), torch.no_grad():
        for seed, batch in enumerate(loader):
            images, targets, _ = split_batch(batch)
            for domain, copies in _clean_and_corrupted(images, mean, std, seed).items():
                output = calibrator.run(model, to_model(copies, model))
                before.append(output.logits.float().cpu())
                after.append(output.log_probs.cpu())
                labels.append(torch.as_tensor(targets))
                domains += [domain] * len(images)
    rows: dict[str, Any] = {"labels": torch.cat(labels), "domains": np.array(domains)}
    return Predictions(logits=torch.cat(before), **rows), Predictions(logits=torch.cat(after), **rows)


def _clean_and_corrupted(images: Tensor, mean: Any, std: Any, seed: int) -> dict[str, Tensor]:
    copies = {"clean": images}
    if images.shape[1] not in (1, 3):  # corruptions are defined for grey and RGB images alone
        return copies
    mean = images.new_tensor(0.0 if mean is None else mean).reshape(-1, 1, 1)
    std = images.new_tensor(1.0 if std is None else std).reshape(-1, 1, 1)
    pixels = (images * std + mean).clamp(0, 1)
    for name in _CORRUPTIONS:
        copies[f"{name}/{_SEVERITY}"] = (corrupt(pixels, name, _SEVERITY, seed=seed) - mean) / std
    return copies
