"""How often a 95% interval for the ECE holds the true value, beside the plain percentile bootstrap.

python benchmarks/interval_coverage.py
"""

import numpy as np

from fgr_accel._core.text import markdown_table
from fgr_accel.metrics import ece, interval
from fgr_accel.predictions import Predictions

TRIALS, RESAMPLES = 200, 200
rng, table = np.random.default_rng(0), []
for rows in (200, 2000):
    for shrink in (1, 0.98, 0.9):
        truth = (1 - shrink) * 5 / 6  # confidences follow Beta(5, 1), and accuracy is `shrink` times them
        ends = []
        for _ in range(TRIALS):
            confidence = rng.beta(5, 1, rows)
            right = rng.random(rows) < confidence * shrink
            ours = interval(
                Predictions(confidences=confidence, predictions=right, labels=np.ones(rows)), resamples=RESAMPLES
            )
            plain = [
                ece(confidence=confidence[i], correct=right[i]) for i in rng.integers(rows, size=(RESAMPLES, rows))
            ]
            ends.append([ours[1:], np.quantile(plain, [0.025, 0.975])])
        low, high = np.array(ends).T
        held, width = ((low <= truth) & (truth <= high)).mean(1), (high - low).mean(1)
        table.append(
            [f"{rows:,}", f"{truth:.1%}", *(f"{h:.0%} ({w:.1%} wide)" for h, w in zip(held, width, strict=True))]
        )
print(markdown_table(["Rows", "True ECE", "Ours", "Percentile bootstrap"], table, 0))
