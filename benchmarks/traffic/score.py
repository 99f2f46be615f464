"""The second stage of the benchmark of `check` and `adapt`: one row of results for each model, set and draw.

    python benchmarks/traffic/score.py OUT.json FEATURES.npz ...

The model is a file's linear head, and its images are their features, so the library's public functions run as they are.
A draw takes 300 source images for the reference, adapts on up to 500 images of a set, and scores on the others. For
skewed classes, two random ones keep all their images and the others a fifth. Draw 0 is in the file's own order, for
which it may hold the calibrators that need images. Models that OUT.json has are kept, and not computed again.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from fgr_accel._core.files import write_text
from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.deployment import Reference, adapt, check
from fgr_accel.hub import Calibrated
from fgr_accel.metrics import ece
from fgr_accel.reference._temperature import scale_for_accuracy

REFERENCE, ADAPTING, LABELS, DRAWS, RESPLITS = 300, 500, 50, 3, 200


def atc(source_logits, source_labels, logits):
    """Garg et al., arXiv 2201.04234: the share of confidences above the source's error quantile."""
    errors = int((source_logits.argmax(1) != source_labels).sum())
    threshold = source_logits.double().softmax(1).amax(1).kthvalue(max(errors, 1)).values
    return float((logits.double().softmax(1).amax(1) > threshold).float().mean())


def cot(source_labels, logits):
    """Lu et al., arXiv 2305.15640: the mean probability under the best assignment with the source's class shares."""
    classes = source_labels.sort().values[torch.arange(len(logits)) * len(source_labels) // len(logits)]
    gains = logits.softmax(1)[:, classes].numpy()
    return float(gains[linear_sum_assignment(gains, maximize=True)].mean())


def skewed(rows, labels, random):
    common = random.choice(int(labels.max()) + 1, 2, replace=False)
    return rows[np.isin(labels[rows], common) | (random.random(len(rows)) < 0.2)]


def split(rows):
    """The rows to adapt on, and those to score on."""
    count = min(ADAPTING, max(len(rows) // 2, LABELS))
    return rows[:count], rows[count:]


class Model:
    def __init__(self, path):
        self.arrays = {name: torch.tensor(values) for name, values in np.load(path).items()}
        self.head = torch.nn.Linear(*self.arrays["weight"].shape[::-1]).requires_grad_(False)
        self.head.load_state_dict({name: self.arrays[name] for name in ("weight", "bias")})
        self.sets = [name.partition(":")[2] for name in self.arrays if name.startswith("features:")]

    def pair(self, name, rows=slice(None)):
        return self.arrays[f"features:{name}"][rows], self.arrays[f"labels:{name}"][rows]

    def order(self, name, draw):
        count = len(self.pair(name)[1])
        return np.random.default_rng([draw, count]).permutation(count) if draw else np.arange(count)

    def prepared(self, rows):
        features, labels = self.pair("source", rows)
        calibrated = Calibrated(self.head, TemperatureScaling().fit(self.head(features), labels))
        return calibrated, Reference().fit(calibrated, [(features, labels)])


def false_alarms(model):
    """How often `check` finds a change in source images, and how often changed images in skewed ones."""
    even, skew = [], []
    for draw in range(1, RESPLITS + 1):
        order = model.order("source", draw)
        reference, rest = Reference().fit(model.head, [model.pair("source", order[:REFERENCE])]), order[REFERENCE:]
        even.append(check(model.head, reference, [model.pair("source", rest[:ADAPTING])]).changed)
        rest = skewed(rest, model.pair("source")[1], np.random.default_rng(draw))[:ADAPTING]
        skew.append(check(model.head, reference, [model.pair("source", rest)]).kind)
    return {
        "even": np.mean(even),
        "skewed_images": skew.count("images") / RESPLITS,
        "skewed_noticed": 1 - skew.count("unchanged") / RESPLITS,
    }


def one_draw(model, name, draw, skew):
    source_rows, other_source_rows = np.split(model.order("source", draw), [REFERENCE])
    calibrated, reference = model.prepared(source_rows)
    rows = other_source_rows if name == "source" else model.order(name, draw)
    if skew:
        rows = skewed(rows, model.pair(name)[1], np.random.default_rng([draw, *name.encode()]))
    adapting, scoring = split(rows)
    (x, y), (test_x, test_y) = model.pair(name, adapting), model.pair(name, scoring)
    source_x, source_y = model.pair("source", source_rows)

    verdict, few = check(calibrated, reference, [x]), [(x[:LABELS], y[:LABELS])]
    estimates = {"check": verdict.accuracy, "confidence": verdict.confidence}
    estimates |= {"atc": atc(calibrated(source_x), source_y, calibrated(x)), "cot": cot(source_y, calibrated(x))}
    logits = calibrated(test_x)
    outputs = {
        "temperature": logits,
        "oracle": TemperatureScaling().fit(logits, test_y)(logits),
        **{method: logits * scale_for_accuracy(calibrated(x), estimates[method]) for method in ("atc", "cot")},
        "adapt": adapt(calibrated, reference, [x])(test_x),
        "adapt_labels": adapt(calibrated, reference, [x], labelled=few)(test_x),
        "refit": adapt(calibrated, reference, [x], keep_predictions=False)(test_x),
        "refit_labels": adapt(calibrated, reference, [x], keep_predictions=False, labelled=few)(test_x),
    }
    if not draw and f"shift_aware:{name}" in model.arrays:
        outputs["shift_aware"] = model.arrays[f"shift_aware:{name}"][scoring]
        if not skew and name != "source":
            outputs["pseudocal"] = model.head(test_x) / float(model.arrays[f"pseudocal:{name}"])

    row = {"kind": verdict.kind, "true": float((calibrated(x).argmax(1) == y).float().mean())}
    row["source"] = float((calibrated(model.pair("source")[0]).argmax(1) == model.pair("source")[1]).float().mean())
    row |= {f"estimate:{method}": value for method, value in estimates.items()}
    for method, output in outputs.items():
        row[f"accuracy:{method}"] = float((output.argmax(1) == test_y).float().mean())
        row[f"ece:{method}"] = ece(output, test_y, from_logits=True)
    old_x, old_y = model.pair("source", other_source_rows)
    if name != "source" and not skew:
        row |= decisions("old", calibrated(old_x), old_y, logits, test_y) | decisions(
            "new", calibrated(x), y, logits, test_y
        )
    return row


def decisions(rows, logits, labels, test_logits, test_labels):
    """Rules for a precision and a coverage of 90%, fitted on old or new rows and applied to the shifted ones."""
    accepted = AcceptThreshold(0.9).fit(logits, labels)(test_logits)
    right = (test_logits.argmax(1) == test_labels)[accepted]
    covered = PredictionSets(0.9).fit(logits, labels)(test_logits).gather(1, test_labels[:, None])
    values = {
        "accepted": accepted.sum() / len(accepted),
        "right": right.sum() / len(accepted),
        "covered": covered.sum() / len(covered),
    }
    return {f"{key}:{rows}": float(value) for key, value in values.items()}


def rounded(row):
    return {key: round(float(value), 4) if isinstance(value, float) else value for key, value in row.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    out, *files = map(Path, sys.argv[1:])
    results = json.loads(out.read_text(encoding="utf-8")) if out.exists() else {}
    for file in files:
        if file.stem not in results:
            model = Model(file)
            cases = [(name, draw, skew) for name in model.sets for draw in range(DRAWS) for skew in (False, True)]
            rows = [dict(zip(("set", "draw", "skewed"), case, strict=True)) | one_draw(model, *case) for case in cases]
            results[file.stem] = {"false_alarms": rounded(false_alarms(model)), "rows": list(map(rounded, rows))}
            write_text(out, json.dumps(results) + "\n")
