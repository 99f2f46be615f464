"""The second stage of the benchmark of `check`: how each method does on mixtures of ordinary and changed images.

    python benchmarks/traffic/score.py results/traffic.json CACHE SCENE ... [--methods NAME ...]

It reads the files of record.py, and adds to the results or replaces them. The peers need pytorch-ood. The method
"means" is `check` as it was at commit 0b81014: run it alone, with that commit's package first on PYTHONPATH.

Each draw splits the source into 300 images for the reference and a temperature, 300 for the threshold, and a rest that
500 images of traffic are drawn from. All methods get the same draws.
"""

import argparse
import collections
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from scipy.stats import mannwhitneyu
from torch import Tensor

from fgr_accel import Calibrated
from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.decisions import AcceptThreshold
from fgr_accel.deployment import Reference, check

FITTED, TRAFFIC, PERCENTAGES = 300, 500, (10, 20, 50)
DRAWS, UNCHANGED_FOR_EACH = 20, 5
COSTLY = 0.2  # the loss of accuracy from which a corruption is mixed into traffic, in every second draw
LEVEL, UNFAMILIAR = 0.02, 0.05  # of the peers' tests, and of their gates


class Rows(NamedTuple):
    features: Tensor
    style: Tensor
    labels: Tensor

    def take(self, index) -> "Rows":
        return Rows(*(part[index] for part in self))


class Method:
    """Fitted on one draw. `gate` is None for a method that has no answer of "unfamiliar"."""

    gate = None

    def __init__(self, head, reference: Rows, labelled: Rows, precision: float) -> None:
        self.model = Calibrated(head, TemperatureScaling().fit(head(reference.features), reference.labels))
        self.fit(reference, labelled)
        options = {} if self.gate is None else {"familiar": self.gate(labelled)}
        self.model.accept = AcceptThreshold(precision).fit(self.model(labelled.features), labelled.labels, **options)

    def answers(self, rows: Rows) -> dict:
        log_probs = self.model(rows.features)
        accepted = self.model.accept(log_probs, *([] if self.gate is None else [self.gate(rows)]))
        wrong = accepted & (log_probs.argmax(1) != rows.labels)
        return {"accepted": float(accepted.float().mean()), "wrong": float(wrong.float().mean())}


class Check(Method):
    """The library's own steps, on what it recorded."""

    def sample(self, rows):
        from fgr_accel.reference._sample import Sample

        return Sample(rows.features, rows.style, self.model(rows.features), rows.labels, torch.arange(len(rows.labels)))

    def fit(self, reference, labelled):
        from fgr_accel.reference._reference import reference_of

        self.reference = reference_of(self.model.model, self.sample(reference))

    def score(self, rows):
        return self.reference.familiarity.strangeness(rows._asdict())

    def gate(self, rows):
        return self.reference.familiarity(rows._asdict())

    def test(self, rows):
        from fgr_accel.deployment._check import Traffic, judge

        sample = self.sample(rows)
        verdict = judge(self.model, self.reference, Traffic(sample, self.score(rows), sample.rows, None, []))
        found = {"alarm": verdict.status != 0, "images": verdict.kind == "images", "share": verdict.changed_share}
        return found | {f"looks_like_{kind}": verdict.looks_like == kind for kind in ("style", "content")}


class Means(Method):
    def fit(self, reference, labelled):
        self.reference = Reference().fit(self.model, [(reference.features, reference.labels)])

    def score(self, rows):
        from fgr_accel._traffic._change import find_change

        return find_change(self.reference.statistics, rows.features).unusualness

    def test(self, rows):
        verdict = check(self.model, self.reference, [rows.features])
        return {"alarm": verdict.changed, "images": verdict.kind == "images"}


class Detector(Method):
    """A score of pytorch-ood. Its gate and its rank test compare with the threshold's images, which it did not fit."""

    def fit(self, reference, labelled):
        self.usual = self.score(labelled)

    def gate(self, rows):
        return self.score(rows) <= self.usual.quantile(1 - UNFAMILIAR)

    def test(self, rows):
        alarm = mannwhitneyu(self.score(rows), self.usual, alternative="greater").pvalue <= LEVEL
        return {"alarm": alarm, "images": alarm}


class MaxSoftmax(Detector):
    def score(self, rows):
        from pytorch_ood.detector import MaxSoftmax

        return MaxSoftmax(None).predict_logits(self.model.model(rows.features).double())


class Energy(Detector):
    def score(self, rows):
        from pytorch_ood.detector import EnergyBased

        return EnergyBased(None).predict_logits(self.model.model(rows.features))


class Mahalanobis(Detector):
    def fit(self, reference, labelled):
        from pytorch_ood.detector import Mahalanobis

        # In float32 it cannot invert the covariance of fewer images than features.
        torch.set_default_dtype(torch.float64)
        classes = reference.labels.unique(return_inverse=True)[1]
        self.detector = Mahalanobis(None).fit_features(reference.features.double(), classes)
        torch.set_default_dtype(torch.float32)
        self.root = torch.linalg.cholesky((self.detector.precision + self.detector.precision.T) / 2)
        super().fit(reference, labelled)
        own = self.detector.predict_features(labelled.features[:8].double())
        torch.testing.assert_close(self.usual[:8], own, rtol=1e-3, atol=0)

    def score(self, rows):
        """As `predict_features`, which multiplies by the precision matrix once for each class."""
        return torch.cdist(rows.features.double() @ self.root, self.detector.mu @ self.root).amin(1).square() / 2


class MMD(Method):
    """A permutation test of the features, with a Gaussian kernel whose width is their median distance."""

    score = None

    def fit(self, reference, labelled):
        self.features = reference.features

    def test(self, rows):
        distances = torch.cdist(both := torch.cat([self.features, rows.features]), both).square()
        kernel = (-distances / distances[::4, ::4].median()).exp().fill_diagonal_(0)
        weights = torch.where(torch.arange(len(both)) < FITTED, 1 / FITTED, -1 / len(rows.features))
        orders = torch.rand(199, len(both), generator=torch.Generator().manual_seed(0)).argsort()
        weights = torch.cat([weights[None], weights[orders]])
        statistics = (weights @ kernel * weights).sum(1)
        alarm = (statistics >= statistics[0]).double().mean() <= LEVEL
        return {"alarm": alarm, "images": alarm}


METHODS = {"check": Check, "softmax": MaxSoftmax, "energy": Energy, "mahalanobis": Mahalanobis, "mmd": MMD}


def traffics(rest: Rows, shifts: dict[str, Rows], random: np.random.Generator):
    """Names and traffic: unchanged, with two classes five times as common as the others, and partly changed."""
    for _ in range(UNCHANGED_FOR_EACH):
        shuffled = rest.take(random.permutation(len(rest.labels)))
        yield "unchanged", shuffled.take(slice(TRAFFIC))
        common = np.isin(shuffled.labels, random.choice(rest.labels.unique(), 2, replace=False))
        yield "skewed", shuffled.take(np.flatnonzero(common | (random.random(len(common)) < 0.2))[:TRAFFIC])
    for name, rows in shifts.items():
        for percentage in PERCENTAGES if name.startswith("domain") else PERCENTAGES[:2]:
            if (count := TRAFFIC * percentage // 100) <= len(rows.labels):
                changed = rows.take(random.permutation(len(rows.labels))[:count])
                ordinary = rest.take(random.permutation(len(rest.labels))[: TRAFFIC - count])
                mixed = Rows(*map(torch.cat, zip(changed, ordinary, strict=True)))
                yield f"{name}@{percentage}", mixed.take(random.permutation(TRAFFIC))


def score_scene(path: Path, kind: type[Method]) -> dict:
    """The mean of each metric over the draws, for each whole set and each traffic."""
    stored = load_file(path)
    head = torch.nn.Linear(*stored["weight"].shape[::-1]).requires_grad_(False)
    head.load_state_dict({name: stored[name] for name in ("weight", "bias")})
    names = [key.removesuffix(":labels") for key in stored if key.endswith(":labels")]
    sets = {name: Rows(*(stored[f"{name}:{key}"] for key in Rows._fields)) for name in names}
    accuracy = {name: float((head(x).argmax(1) == y).float().mean()) for name, (x, _, y) in sets.items()}
    source, precision = sets.pop("source"), 0.95 if accuracy["source"] > 0.9 else 0.9

    found = collections.defaultdict(list)
    for draw in range(DRAWS):
        random = np.random.default_rng(draw)
        reference, labelled, rest = map(source.take, np.split(random.permutation(len(source[0])), [FITTED, 2 * FITTED]))
        method = kind(head, reference, labelled, precision)
        shifts = {name: rows for name, rows in sets.items() if name.startswith(("domain", "unknown")) or draw % 2}
        costly = {name for name in shifts if accuracy[name] <= accuracy["source"] - COSTLY}
        mixed = {name: rows for name, rows in shifts.items() if name in costly or name.startswith("domain")}
        usual = method.score and method.score(rest)
        for name, rows in ({"source": rest} | shifts).items():
            row = method.answers(rows) | {"accuracy": accuracy[name]}
            if method.score and name != "source":
                row["auroc"] = mannwhitneyu(method.score(rows), usual).statistic / len(usual) / len(rows.labels)
            found[name].append(row)
        for name, rows in traffics(rest, mixed, random):
            row, answers = method.test(rows), method.answers(rows)
            row["broken"] = answers["wrong"] > (1 - precision + 0.03) * answers["accepted"]
            row["broken_unseen"] = row["broken"] and not row["alarm"]
            if "share" in row and "@" in name:
                row["share_error"] = abs(row["share"] - int(name.partition("@")[2]) / 100)
            found[name].append(row)
    return {
        name: {key: round(float(np.mean([float(row[key]) for row in rows])), 4) for key in rows[0]}
        for name, rows in found.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("scenes", nargs="+")
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, "means"], default=list(METHODS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # a threshold that is out of reach accepts nothing, and counts so
    for scene in arguments.scenes:
        for name in arguments.methods:
            scores = score_scene(arguments.cache / f"{scene}-recorded.safetensors", METHODS.get(name, Means))
            results = json.loads(arguments.out.read_text(encoding="utf-8")) if arguments.out.exists() else {}
            results.setdefault(scene, {})[name] = scores
            arguments.out.write_text(json.dumps(results) + "\n", encoding="utf-8")
