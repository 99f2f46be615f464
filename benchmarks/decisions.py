"""How often the decision rules keep their guarantees, on the scores of four published CIFAR classifiers.

    python benchmarks/decisions.py LOGITS_FOLDER [--rows 1000] [--draws 300]

Each file's 10,000 rows stand for the whole traffic. A draw fits a rule on rows drawn from them with replacement, and
measures it on all of them, which gives its true precision or coverage.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch

from fgr_accel._core.text import markdown_table
from fgr_accel.decisions import AcceptThreshold, PredictionSets

FILES = ("cifar10_resnet50_brier", "cifar10_wrn16_4_probs", "cifar100_resnet50_brier", "cifar100_densenet_bc100_probs")
PRECISION, DELTA, COVERAGE = 0.95, 0.1, 0.9


def load(path):
    stored = np.load(path)
    logits = torch.tensor(stored["logits"]) if "logits" in stored else torch.tensor(stored["probs"]).log()
    return logits, torch.tensor(stored["labels"]).long()


def best_in_hindsight(logits, labels):
    """The largest share that a threshold on the confidence accepts at the target precision."""
    confidence, predicted = logits.double().softmax(1).max(1)
    confidence, order = confidence.sort(descending=True)
    precision = (predicted == labels)[order].cumsum(0) / torch.arange(1, len(order) + 1)
    last_of_ties = confidence.diff(append=torch.zeros(1)) < 0
    return (int(((precision >= PRECISION) & last_of_ties).nonzero().max()) + 1) / len(order)


def simulate(logits, labels, rows, draws):
    """For each draw: whether the precision was missed, the share accepted, the coverage, and the mean size of a set."""
    right, generator, results = logits.argmax(1) == labels, torch.Generator().manual_seed(0), []
    for _ in range(draws):
        chosen = torch.randint(len(labels), (rows,), generator=generator)
        accepted = AcceptThreshold(PRECISION, DELTA).fit(logits[chosen], labels[chosen])(logits)
        sets = PredictionSets(COVERAGE).fit(logits[chosen], labels[chosen])(logits)
        missed = right[accepted].sum() < PRECISION * accepted.sum()
        covered = sets.gather(1, labels[:, None])
        results.append([float(part.double().mean()) for part in (missed, accepted, covered, sets.sum(1))])
    return np.array(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=300)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # a draw that accepts nothing counts as such
    table = []
    for name in FILES:
        logits, labels = load(arguments.folder / f"{name}.npz")
        missed, accepted, covered, size = simulate(logits, labels, arguments.rows, arguments.draws).mean(0)
        of_best = accepted / best_in_hindsight(logits, labels)
        table.append([name, f"{missed:.1%}", f"{accepted:.1%}", f"{of_best:.2f}", f"{covered:.2%}", f"{size:.2f}"])
    print(markdown_table(["Scores", "Precision missed", "Accepted", "Of the best", "Coverage", "Set size"], table))
