"""Features whose true class probabilities are known, and changes of them."""

import torch
from torch import nn

CLASSES, WIDTH = 4, 32
MEANS = 2.2 * torch.eye(CLASSES, WIDTH)
EVEN, SKEWED = torch.ones(CLASSES), torch.tensor([12.0, 4.0, 2.0, 2.0])


def model(overconfidence=2.0):
    """The Bayes classifier for even classes, with its logits scaled."""
    head = nn.Linear(WIDTH, CLASSES).requires_grad_(False)
    head.load_state_dict({"weight": overconfidence * MEANS, "bias": torch.zeros(CLASSES)})
    return head


def draw(rows, seed, shares=EVEN):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(shares, rows, replacement=True, generator=generator)
    return MEANS[labels] + torch.randn(rows, WIDTH, generator=generator), labels


def foggy(rows, seed):
    """All features move together, partly towards class 0."""
    features, labels = draw(rows, seed)
    return features + 0.5 + 2.5 * torch.eye(1, WIDTH), labels


def restyled(rows, seed):
    """Two classes look like each other now, which only labels can show."""
    features, labels = foggy(rows, seed)
    return features, torch.tensor([1, 0, 2, 3])[labels]


def accuracy(classifier, features, labels):
    return float((classifier(features).argmax(1) == labels).float().mean())
