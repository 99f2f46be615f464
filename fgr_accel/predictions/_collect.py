"""Runs a model over a loader."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.models import evaluating, logits_of
from fgr_accel.predictions._predictions import Predictions

_IMAGES = ("pixel_values", "image", "images", "img", "input", "x")
_LABELS = ("labels", "label", "target", "y")
_DOMAINS = ("domains", "domain")


def collect(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    accelerator: Any = None,
    classes: Sequence[str] | None = None,
    progress: bool = False,
) -> Predictions:
    """The logits of `model` on every batch of `loader`, in eval mode. The model is given back as it was.

    Args:
        model: a classifier that returns logits [N, K], or an object or tuple that holds them.
        loader: yields images, (images, labels), (images, labels, domains), or dicts with `pixel_values` or `image`
            and, optionally, `labels` or `label` and `domain`. Images are moved to the model's device and precision.
        accelerator: the `Accelerator` that prepared the loader. Every process then gets all rows, each once.
        classes: the class names, to keep with the result.
        progress: show a progress bar.

    Returns:
        The logits, on the CPU and in float32 or better, with their labels and domains. A missing label is −100.

    Example:
        >>> from fgr_accel.predictions import collect
        >>> loader = [(torch.randn(4, 8), torch.tensor([0, 1, 2, 0]))] * 5
        >>> collect(torch.nn.Linear(8, 3), loader)
        Predictions(logits=[20, 3], labels=[20])
    """
    from tqdm.auto import tqdm

    logits, labels = [], []
    domains: list[Any] = []
    with evaluating(model), torch.no_grad():
        for batch in tqdm(loader, desc="Predicting", disable=not progress, leave=False):
            images, target, domain = split_batch(batch)
            output = logits_of(model(to_model(images, model)))
            target = torch.full((len(output),), IGNORE) if target is None else target
            target = torch.as_tensor(target, device=output.device)
            if domain is not None:
                domain = domain.tolist() if hasattr(domain, "tolist") else list(domain)
            if accelerator is not None:
                output, target = accelerator.gather_for_metrics((output, target))
                domain = None if domain is None else accelerator.gather_for_metrics(domain, use_gather_object=True)
            logits.append(output.to("cpu", torch.promote_types(output.dtype, torch.float32), copy=True))
            labels.append(target.to("cpu", copy=True))
            domains.extend(domain or [])
    if not logits:
        raise ValueError("The loader yielded no batch. Is it empty, or an iterator that is used up?")
    return Predictions(logits=torch.cat(logits), labels=torch.cat(labels), domains=domains or None, classes=classes)


def split_batch(batch: Any) -> tuple[Tensor, Any, Any]:
    """The images, labels and domains of a batch; None for what it lacks."""
    if isinstance(batch, Mapping):
        parts = [next((batch[key] for key in keys if key in batch), None) for keys in (_IMAGES, _LABELS, _DOMAINS)]
    else:
        parts = [*(batch if isinstance(batch, tuple | list) else [batch]), None, None]
    if not isinstance(parts[0], Tensor):
        raise ValueError(f"A batch must start with a tensor of images, or be a dict with one under any of {_IMAGES}.")
    return parts[0], parts[1], parts[2]


def to_model(images: Tensor, model: nn.Module) -> Tensor:
    """The images on the model's device and, if they are floating point, in its precision."""
    weight = _first_weight(model)
    if weight is None:
        return images
    return images.to(weight.device, weight.dtype if images.is_floating_point() else None)


def model_device(model: nn.Module) -> torch.device | None:
    """The device that `to_model` moves images to, or None if the model has no weights."""
    weight = _first_weight(model)
    return None if weight is None else weight.device


def _first_weight(model: nn.Module) -> Tensor | None:
    return next((t for t in itertools.chain(model.parameters(), model.buffers()) if t.is_floating_point()), None)
