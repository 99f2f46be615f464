"""Every calibrator, with and without CORD, on five random half-and-half splits of predictions files.

    python benchmarks/calibrator_table.py FILE...

Figures are means over the held-out halves. Where a peer has the same method and penalty, it is fitted on the same
float64 probabilities as one of ours, and the last column is our held-out NLL minus its: the mean, and the worst split.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from peers import from_probmetrics, from_scikit_learn

from fgr_accel import metrics
from fgr_accel._core.text import markdown_table
from fgr_accel.calibrators import CORD, create_calibrator, list_calibrators
from fgr_accel.predictions import Predictions

NOT_COMPARED = ("none", "platt", "prior_shift")  # the last two are for two classes, and for other class shares
PEERS = dict.fromkeys(["temperature", "matrix", "isotonic"], from_scikit_learn)
PEERS |= dict.fromkeys(["ensemble_temperature", "vector", "structured_vector", "structured_matrix"], from_probmetrics)


def score(before, after, labels):
    return [
        100 * metrics.tpcr(before, after),
        100 * metrics.ece(after, labels),
        *(m(after, labels) for m in (metrics.nll, metrics.brier)),
    ]


def one_split(name, probs, labels, seed):
    fit, held = np.split(np.random.default_rng(seed).permutation(len(labels)), 2)
    if name == "uncalibrated":
        return [*score(probs[held], probs[held], labels[held]), *[np.nan] * 7]
    began = time.process_time()
    name, pointwise, _ = name.partition(", pointwise")
    base = create_calibrator(name).fit(probs[fit], labels[fit], from_logits=False)
    seconds = time.process_time() - began
    pair = probs[fit], base.predict_proba(probs[fit], from_logits=False)
    cord = CORD(pointwise=bool(pointwise)).fit_pairs(*pair)
    with_cord = time.process_time() - began
    after = base.predict_proba(probs[held], from_logits=False)
    plain, repaired = (score(probs[held], q, labels[held]) for q in (after, cord.repair(probs[held], after)))
    gap = np.nan
    # With more coefficients than rows, an unpenalised matrix has no converged fit to compare with.
    if name in PEERS and not pointwise and not (name == "matrix" and probs.shape[1] ** 2 > len(fit)):
        theirs = PEERS[name](name, probs[fit], labels[fit])(probs[held])
        if name == "isotonic":  # scikit-learn's zeros would make its NLL infinite, so it gets our tie-breaker
            theirs = theirs * (1 - 1e-9) + 1e-9 * probs[held]
        gap = plain[2] - metrics.nll(theirs, labels[held])
    return [*plain, seconds, *repaired, with_cord, gap]


def table(path):
    predictions = Predictions.load(path)
    probs = predictions.probs.double() if predictions.logits is None else predictions.logits.double().softmax(1)
    probs, labels = probs.clamp_min(1e-38).numpy(), predictions.labels.numpy()
    methods = [name for name in list_calibrators(needs_images=False, needs_domains=False) if name not in NOT_COMPARED]
    for name in ["uncalibrated", *methods, "vector, pointwise"]:
        splits = np.array([one_split(name, probs, labels, seed) for seed in range(5)])
        mean, digits = splits.mean(0), [2, 2, 4, 4, 2]
        if name == "uncalibrated":
            yield [name, *(f"{mean[i]:.{digits[i]}f}" for i in range(4)), "", ""]
        else:
            gap = "" if np.isnan(mean[10]) else f"{mean[10]:+.4f}, {splits[:, 10].max():+.4f}"
            yield [name, *(f"{mean[i]:.{d}f} / {mean[i + 5]:.{d}f}" for i, d in enumerate(digits)), gap]


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for path in sys.argv[1:]:
        header = ["Method / with CORD", "TPCR %", "ECE %", "NLL", "Brier", "Fit, s", "NLL − peer's"]
        print(f"### {Path(path).stem}\n\n{markdown_table(header, list(table(path)))}\n", flush=True)
