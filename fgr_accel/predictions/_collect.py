"""Runs a model over a loader."""

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.models import evaluating, logits_of, unwrap
from fgr_accel._core.tasks import Task, is_multilabel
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
    task: Task | None = None,
) -> Predictions:
    """The logits of `model` on every batch of `loader`, in eval mode. The model is given back as it was.

    Args:
        model: a classifier that returns logits [N, K], or an object or tuple that holds them.
        loader: yields images, (images, labels), (images, labels, domains), or dicts with `pixel_values` or `image`
            and, optionally, `labels` or `label` and `domain`. Images are moved to the model's device and precision.
            Any other dict, such as a tokenizer's output, gives the model those of its tensors that `forward` takes.
        accelerator: the `Accelerator` that prepared the loader. Every process then gets all rows, each once.
        classes: the class names, to keep with the result.
        progress: show a progress bar.
        task: as for `Predictions`. The default is "multilabel" if the model's config says so, and else "multiclass".

    Returns:
        The logits, on the CPU and in float32 or better, with their labels and domains. A missing label is −100.

    Examples:
        >>> from fgr_accel.predictions import collect
        >>> loader = [(torch.randn(4, 8), torch.tensor([0, 1, 2, 0]))] * 5
        >>> collect(torch.nn.Linear(8, 3), loader)
        Predictions(logits=[20, 3], labels=[20])
    """
    from tqdm.auto import tqdm

    if task is None:
        task = "multilabel" if is_multilabel(unwrap(model)) else "multiclass"
    logits, labels = [], []
    domains: list[Any] = []
    with evaluating(model), torch.no_grad():
        for batch in tqdm(loader, desc="Predicting", disable=not progress, leave=False):
            output, target, domain = _run(model, batch)
            if target is None:
                target = torch.full(output.shape if task == "multilabel" else output.shape[:1], IGNORE)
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
    return Predictions(
        logits=torch.cat(logits), labels=torch.cat(labels), domains=domains or None, classes=classes, task=task
    )


def _run(model: nn.Module, batch: Any) -> tuple[Tensor, Any, Any]:
    """The logits, labels and domains of a batch."""
    if not isinstance(batch, Mapping) or (any(key in batch for key in _IMAGES) and "input_ids" not in batch):
        images, labels, domains = split_batch(batch)
        return logits_of(model(to_model(images, model))), labels, domains
    inputs = {key: value for key, value in batch.items() if isinstance(value, Tensor) and key not in _LABELS + _DOMAINS}
    parameters = inspect.signature(unwrap(model).forward).parameters
    named = {key: value for key, value in inputs.items() if key in parameters}
    if not named and not (inputs and any(p.kind is p.VAR_KEYWORD for p in parameters.values())):
        raise ValueError(
            f"The batch has the keys {list(batch)}, but no tensor that the model takes: {list(parameters)[:4]}. Name "
            f"the input as the model does, or a tensor of images as any of {_IMAGES}."
        )
    output = model(**{key: to_model(value, model) for key, value in (named or inputs).items()})
    return logits_of(output), _first_of(batch, _LABELS), _first_of(batch, _DOMAINS)


def _first_of(batch: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((batch[key] for key in keys if key in batch), None)


def split_batch(batch: Any) -> tuple[Tensor, Any, Any]:
    """The images, labels and domains of a batch; None for what it lacks."""
    if isinstance(batch, Mapping):
        parts = [_first_of(batch, keys) for keys in (_IMAGES, _LABELS, _DOMAINS)]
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
