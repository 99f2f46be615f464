"""Importance-weighted temperatures, the baselines of the PseudoCal paper, as its authors' code defines them."""

import numpy as np
import torch
from scipy import optimize
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F


def importance_weights(source: Tensor, target: Tensor, held_out: Tensor) -> Tensor:
    """P(target) / P(source) for the features `held_out`, from a logistic regression that weighs the two equally."""
    side = np.repeat([0, 1], [len(source), len(target)])
    model = LogisticRegression(class_weight="balanced", max_iter=1000).fit(torch.cat([source, target]).numpy(), side)
    return torch.from_numpy(model.decision_function(held_out.numpy())).double().clamp(-30, 30).exp()


def cpcs(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    """The temperature with the least weighted Brier score on source rows (Park et al., AISTATS 2020)."""
    truth, weights = F.one_hot(labels, logits.shape[1]), weights / weights.sum()

    def brier(log_temperature: float) -> float:
        return float(weights @ ((logits.double() / np.exp(log_temperature)).softmax(1) - truth).square().sum(1))

    return float(np.exp(optimize.minimize_scalar(brier, bounds=(-3, 4)).x))


def transcal(target_logits: Tensor, logits: Tensor, labels: Tensor, weights: Tensor, confidence: float) -> float:
    """The T ≥ 1 at which the target's mean confidence meets an estimate of its accuracy (Wang et al., NeurIPS 2020).

    The estimate weighs the source's errors by a power of `weights`, which is fitted too. It has two control variates:
    the weights, whose mean should be 1, and correctness, whose mean should be the calibrated source `confidence`.
    """
    right = (logits.argmax(1) == labels).double().numpy()

    def gap(point: np.ndarray) -> float:
        powered = weights.numpy() ** point[1]
        errors = _controlled(_controlled(powered * (1 - right), powered, 1), right, confidence)
        return abs(float((target_logits.double() / point[0]).softmax(1).amax(1).mean()) - (1 - errors.mean()))

    return float(optimize.minimize(gap, np.array([2, 0.5]), method="SLSQP", bounds=[(1, None), (0, 1)]).x[0])


def _controlled(values: np.ndarray, control: np.ndarray, known_mean: float) -> np.ndarray:
    covariance, variance = np.cov(values, control)[1]
    return values - covariance / max(variance, 1e-300) * (control - known_mean)
