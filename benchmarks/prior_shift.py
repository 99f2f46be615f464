"""The CPU time of `PriorShift`'s fit and of its EM, for each million scores.

python benchmarks/prior_shift.py
"""

import time

import scipy.optimize  # noqa: F401 - so that the first fit does not pay for the import
import torch

from fgr_accel.calibrators import PriorShift
from fgr_accel.calibrators._prior_shift import estimate_shares

# Samples, classes, and how far the label's logit stands out, in standard deviations of the noise.
SIZES = [(2000, 100, 3), (20_000, 100, 3), (4000, 500, 3), (4000, 2000, 4), (4000, 500, 1)]

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for samples, classes, signal in SIZES:
        labels = torch.arange(samples) % classes
        evidence = torch.randn(samples, classes) + signal * torch.nn.functional.one_hot(labels)
        logits = 1.5 * signal * evidence + torch.randn(classes)
        skewed = logits[torch.multinomial(1 / (1 + labels.float()), samples, replacement=True)]
        start = time.process_time()
        calibrator = PriorShift().fit(logits, labels)
        fitted = time.process_time()
        estimate_shares(calibrator(skewed), calibrator.prevalence)
        fit, em = (1e6 * seconds / logits.numel() for seconds in (fitted - start, time.process_time() - fitted))
        print(f"{samples:,} × {classes:,}, signal {signal}: fit {fit:.2f} s, EM {em:.2f} s for each million scores")
