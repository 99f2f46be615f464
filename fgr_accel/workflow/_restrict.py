"""Narrows a published model to the classes of a user's own data."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core.inference import Outputs, run_model
from fgr_accel._core.limits import MOST_IMAGES
from fgr_accel._core.models import unwrap
from fgr_accel.hub import Checkpoint
from fgr_accel.hub._model_libraries import resize_head
from fgr_accel.reference._head import Head, Linear, not_linear
from fgr_accel.reference._recording import recorder
from fgr_accel.workflow._loaders import ImageLoader, Loader


def restricted(checkpoint: Checkpoint, loader: Loader, *, only_classes: bool) -> tuple[Checkpoint, Any]:
    """A copy of the model with one output for each class of the data, and the loader with its labels to match.

    Both come back as they are if the data has a class for each output, or if neither `only_classes` nor a class map
    asks for fewer.
    """
    if not isinstance(loader, ImageLoader) or loader.match is None:
        if only_classes:
            raise ValueError("--only-classes needs labelled images of one class each, in a folder or a table.")
        return checkpoint, loader
    groups = list(loader.match.groups.values())
    if not (only_classes or loader.is_mapped) or len(groups) == checkpoint.num_classes:
        return checkpoint, loader
    if len(groups) < 2:
        raise ValueError(f"{loader.name} has only one class, and a classifier needs two. Add a folder for another.")

    names = _class_names(loader, checkpoint.labels)
    note = f"Kept only the model's outputs for these {len(names):,} classes, so it can no longer give any other answer."
    images = replace(loader.images, labels=loader.match.restrict(loader.images.labels))
    notes = [loader.match.describe(), note, *loader.opening_notes[1:]]
    loader = replace(loader, images=images, classes=names, match=None, opening_notes=notes)

    model = copy.deepcopy(unwrap(checkpoint.model))
    head = Head(model).read()
    if len(head.bias) != checkpoint.num_classes:
        raise not_linear(model)
    if all(len(group) == 1 for group in groups):
        head = Linear(*(part[[output for (output,) in groups]] for part in head))
    else:
        sample = loader._for_step(loader.seen, loader.keep_calibrated, MOST_IMAGES)
        head = _summed(
            head, groups, Outputs.joined(run_model(model, sample, record=recorder(model))).recorded["features"]
        )
    resize_head(model, names)
    Head(model).write(head)

    narrow = Checkpoint(model, checkpoint.preprocessing, names)
    narrow._stored = replace(
        checkpoint._record, reference=None, accept=None, sets=None, results={}, diagram=None, card=""
    )
    return narrow, loader


def _class_names(loader: ImageLoader, known: Sequence[str] | None) -> list[str]:
    """The folders' names, but for WordNet ids, where the model's own read better if they are all different."""
    folders = list(loader.match.groups)
    if known is None or loader.is_mapped or not all(re.fullmatch(r"n\d{8}", name) for name in folders):
        return folders
    names = [known[output] for (output,) in loader.match.groups.values()]
    return names if all(known.count(name) == 1 for name in names) else folders


def _summed(head: Linear, groups: Sequence[Sequence[int]], features: Tensor) -> Linear:
    """A layer whose softmax is near that of `head` with each group's probabilities added up.

    The exact logit of a group is the log-sum-exp of its members', which is not linear. Its mean gradient over the
    `features` [N, D] is taken, and a ridge regression fits what remains. No labels are used.
    """
    from sklearn.linear_model import RidgeCV

    logits = head(features)
    weight = torch.stack([logits[:, group].softmax(1).mean(0) @ head.weight[group] for group in groups])
    remainder = torch.stack([logits[:, group].logsumexp(1) for group in groups], 1) - features @ weight.T
    penalties = np.logspace(-4, 0, 9) * max(len(features) * float(features.var(0).sum()), 1e-6)
    ridge = RidgeCV(alphas=penalties, alpha_per_target=True).fit(features.double(), remainder.double())
    return Linear(weight + torch.tensor(ridge.coef_).float(), torch.tensor(ridge.intercept_).float())
