"""`PriorShift` on real scores: each CIFAR-10 class against the rest, thinned from 10% to 1%.

python benchmarks/risks/prior_shift.py LOGITS/cifar10_resnet50_brier.npz LOGITS/cifar10_wrn16_4_probs.npz

Half of the rows calibrate, at a prevalence of 10%. In the other half, positives are dropped until they are 1%.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch

from fgr_accel._core.text import markdown_table
from fgr_accel.calibrators import PlattScaling, PriorShift
from fgr_accel.predictions import Predictions

PREVALENCE, SPLITS = 0.01, 5


def ratios(log_probs, labels, positive, random):
    """The mean risk over the prevalence: with Platt scaling, with the prevalence given, and with it estimated."""
    logit = log_probs[:, positive] - log_probs[:, torch.arange(log_probs.shape[1]) != positive].logsumexp(1)
    present = (labels == positive).numpy()
    source, target = np.array_split(random.permutation(len(labels)), 2)
    negatives = target[~present[target]]
    target = np.r_[negatives, target[present[target]][: round(len(negatives) * PREVALENCE / (1 - PREVALENCE))]]
    rows = logit[source], present[source]
    fitted = (
        PlattScaling().fit(*rows),
        PriorShift(PREVALENCE).fit(*rows),
        PriorShift().fit(*rows, unlabelled=logit[target]),
    )
    return [float(one.predict_proba(logit[target])[:, 1].mean()) / present[target].mean() for one in fitted]


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    lines = []
    for path in map(Path, sys.argv[1:]):
        read, random = Predictions.load(path), np.random.default_rng(0)
        log_probs = read.probs.double().clamp_min(1e-38).log() if read.logits is None else read.logits.double()
        found = np.array([[ratios(log_probs, read.labels, k, random) for k in range(10)] for _ in range(SPLITS)])
        means, errors = found.mean((0, 1)), np.abs(found - 1).mean((0, 1))
        lines.append([path.stem, *(f"{mean:.2f} ({error:.2f})" for mean, error in zip(means, errors, strict=True))])
    print("Mean risk over prevalence, and in brackets the mean distance of one class's ratio from 1:\n")
    print(markdown_table(["Scores", "Platt, no shift", "Prevalence given", "Prevalence estimated"], lines))
