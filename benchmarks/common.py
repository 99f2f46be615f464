"""The data and the clock that the benchmarks on logits share."""

import math
import statistics
import time

import torch
from threadpoolctl import threadpool_limits


def over_confident(rows=50_000, classes=1_000):
    """float32 logits whose true temperature is 2, with about 74% of the rows right, and their labels."""
    torch.manual_seed(0)
    logits = 1.5 * torch.randn(rows, classes)
    logits[torch.arange(rows), torch.randint(classes, (rows,))] += math.log(classes) + 3 + 2 * torch.randn(rows)
    labels = torch.cat([torch.multinomial(part.softmax(1), 1)[:, 0] for part in logits.split(4096)])
    return logits.mul_(2), labels


def clock(function):
    """The median process time on one thread, over up to 7 calls or 4 seconds, and the last result."""
    torch.set_num_threads(1)
    times = []
    with threadpool_limits(1):
        while len(times) < 7 and sum(times) < 4:
            began = time.process_time()
            result = function()
            times.append(time.process_time() - began)
    return statistics.median(times), result
