"""`fgr-accel demo`: the library's story on scikit-learn's digits. It prints whatever comes out."""

import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm.auto import tqdm

from fgr_accel import GradientRectifier, RandomPerturbation, calibrate, threshold
from fgr_accel._core.text import markdown_table
from fgr_accel.data import corrupt
from fgr_accel.deployment import adapt, check
from fgr_accel.metrics import measure
from fgr_accel.predictions import Predictions, collect
from fgr_accel.report import write_report

_SIDE, _EPOCHS, _BATCH = 24, 40, 50
_SPLITS = (700, 300, 797)  # to train, to calibrate, to test
_CORRUPTIONS, _SEVERITY = ("gaussian_noise", "motion_blur", "fog", "contrast"), 4
_PRECISION = 0.95
_TRAFFIC = 400  # of the test digits; the others score the adapted model

Digits = tuple[Tensor, Tensor]


def run_demo(arguments: Namespace) -> None:
    out = Path(arguments.output or "runs/demo") / "report.html"
    torch.manual_seed(arguments.seed)
    train, held_out, test = _digits()
    print(f"Training a small network on {len(train[1])} digits twice: plainly, and with the two lines.", flush=True)
    models = {name: _trained(*train, name, arguments.seed) for name in ("plain", "two lines")}

    shifted = {name: corrupt(test[0], name, _SEVERITY, seed=arguments.seed) for name in _CORRUPTIONS}
    loader = [(images, test[1], [name] * len(images)) for name, images in ({"clean": test[0]} | shifted).items()]
    scored = {name: collect(model, loader) for name, model in models.items()}
    rows = []
    for name, predictions in scored.items():
        domains = np.asarray(predictions.domains)
        rows.append([name, "clean", *_metrics([predictions[domains == "clean"]])])
        rows.append([name, "corrupted", *_metrics([predictions[domains == shift] for shift in shifted])])
    print("\n1. What noise, blur, fog and low contrast do. The two lines train on changes that resemble these.\n")
    print(markdown_table(["Training", "Test digits", "Accuracy", "Confidence", "ECE"], rows, text_columns=2))
    print("ECE is the mean gap between confidence and accuracy. Lower is better.")

    _after_release(models["two lines"], held_out, test)
    write_report(scored, out)
    print(f"\nThe report on step 1 is {out}. Now try your own images, in a folder for each class:")
    print("  python -m fgr_accel.experiments --data photos/ --method ce fgr_wide")


def _after_release(model: nn.Module, held_out: Digits, test: Digits) -> None:
    served: Any = calibrate(model, [held_out], method="temperature")
    reference, barred = served.reference, _with_a_bar(test[0])
    traffic, later = barred[:_TRAFFIC], [(barred[_TRAFFIC:], test[1][_TRAFFIC:])]

    print(f"\n2. After release, `check` looks at {_TRAFFIC} digits without labels.\n")
    batches = {"As before": test[0][:_TRAFFIC], "With a bar across them, unlike any corruption above": traffic}
    for title, images in batches.items():
        verdict = check(served, reference, [images])
        print(f"{title}: {str(verdict).splitlines()[0]} Expect {verdict.accuracy:.0%} right.")

    few = [(traffic[:50], test[1][:50])]
    versions = {
        "as released": served,
        "adapted, no labels": adapt(served, reference, [traffic], keep_predictions=False),
        "adapted, 50 labels": adapt(served, reference, [traffic], keep_predictions=False, labelled=few),
    }
    print(f"\n3. `adapt` fits the model to them. On {len(later[0][1])} other digits with the bar:\n")
    rows = [[name, *_metrics([collect(version, later)])] for name, version in versions.items()]
    print(markdown_table(["Model", "Accuracy", "Confidence", "ECE"], rows))

    print(f"\n4. `threshold` for a precision of {_PRECISION:.0%} gives each image one of three answers, as released.\n")
    served = threshold(served, [(test[0][:_TRAFFIC], test[1][:_TRAFFIC])], precision=_PRECISION)
    for title, images in {"As before": test[0], "With the bar": barred}.items():
        answers = served.decide(images[_TRAFFIC:]).answers
        print(f"{title}: {', '.join(f'{answers.count(word)} {word}' for word in ('accept', 'review', 'unfamiliar'))}.")


def _digits() -> list[Digits]:
    digits = load_digits()
    images = nn.functional.interpolate(torch.tensor(digits.images).float()[:, None] / 16, _SIDE, mode="bilinear")
    return [(images[rows], torch.tensor(digits.target)[rows]) for rows in torch.randperm(len(images)).split(_SPLITS)]


def _with_a_bar(images: Tensor) -> Tensor:
    """As a faulty scanner would leave them."""
    return images.index_fill(2, torch.arange(10, 14), 1)


def _trained(images: Tensor, labels: Tensor, name: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.MaxPool2d(2), nn.ReLU())
        for before, after in ((1, 16), (16, 32), (32, 64))
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * (_SIDE // 8) ** 2, 10))
    rectifier = GradientRectifier(model, RandomPerturbation(), seed=seed) if name == "two lines" else None
    criterion, optimizer = rectifier or nn.CrossEntropyLoss(), torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, _EPOCHS * math.ceil(len(images) / _BATCH))
    for _ in tqdm(range(_EPOCHS), name, leave=False, disable=not sys.stderr.isatty()):
        for rows in torch.randperm(len(images)).split(_BATCH):
            optimizer.zero_grad()
            criterion(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    if rectifier is not None:
        rectifier.remove()
    return model.eval()


def _metrics(test_sets: list[Predictions]) -> list[str]:
    """The accuracy, the mean confidence and the ECE, as means over the test sets."""
    measured = [measure(predictions, names=["accuracy", "overconfidence", "ece"]) for predictions in test_sets]
    rows = [(one["accuracy"], one["accuracy"] + one["overconfidence"], one["ece"]) for one in measured]
    return [f"{value:.1%}" for value in np.mean(rows, axis=0)]
