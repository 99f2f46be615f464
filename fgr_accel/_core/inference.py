"""The one loop that runs a model over batches, on any device and any number of processes."""

import contextlib
import functools
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from fgr_accel._core.models import evaluating, logits_of, unwrap

T = TypeVar("T")
# Called for each batch, a recorder gives a context in which the model runs. When that context ends, the dict that it
# yielded holds tensors with one row for each input, such as the features that hooks have seen.
Recorder = Callable[[], contextlib.AbstractContextManager[dict[str, Tensor]]]

_IMAGES = ("pixel_values", "image", "images", "img", "input", "x")
_LABELS = ("labels", "label", "target", "y")
_DOMAINS = ("domains", "domain")


@dataclass
class Outputs:
    """What a model gave for some inputs, on the CPU and in float32 or better.

    Attributes:
        logits: The model's own logits [N, K], before any calibrator.
        log_probs: The calibrator's log-probabilities [N, K], or None if there is no calibrator.
        labels: The labels that came with the batch, or None.
        domains: The domains that came with the batch, or None.
        recorded: The recorder's tensors by name, and the calibrator's "unfamiliarity" if it gives one.
    """

    logits: Tensor
    log_probs: Tensor | None = None
    labels: Tensor | None = None
    domains: list[Any] | None = None
    recorded: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def joined(cls, batches: Iterable[Self]) -> Self:
        """The rows of all the batches. A recorded tensor has the rows of those batches that have it."""
        parts = list(batches)

        def join(tensors: Iterable[Tensor | None]) -> Any:
            present = [tensor for tensor in tensors if tensor is not None]
            return torch.cat(present) if present else None

        return cls(
            join(part.logits for part in parts),
            join(part.log_probs for part in parts),
            join(part.labels for part in parts),
            [domain for part in parts for domain in part.domains or ()] or None,
            {name: join(part.recorded.get(name) for part in parts) for name in parts[0].recorded},
        )


class SharedBatches(ABC):
    """Batches that several processes can work on in turns."""

    @abstractmethod
    def _map(self, run: Callable[[Any], T]) -> Iterator[T]:
        """Call `run` on each batch. Every process must call this, and gets all the results in order."""


def run_model(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    calibrator: Any = None,
    record: Recorder | None = None,
    accelerator: Any = None,
    progress: bool = False,
) -> Iterator[Outputs]:
    """Run a model in eval mode and without gradients, one batch at a time. The model is given back as it was.

    Args:
        model: A classifier, or a `Calibrated` of one.
        batches: In any of the forms that `collect` takes.
        calibrator: A calibrator to run the model through. Default: that of a `Calibrated`.
        record: Records more from each forward pass.
        accelerator: The `Accelerator` that prepared the loader. Every process then gets all rows, each once.
        progress: Whether to show a progress bar.

    Yields:
        The `Outputs` of each batch. There is at least one, or else this raises a ValueError.
    """
    from tqdm.auto import tqdm

    if calibrator is None:
        model, calibrator = split_calibrated(model)
    run = functools.partial(_run_batch, model, calibrator, record, accelerator)
    results = batches._map(run) if isinstance(batches, SharedBatches) else map(run, batches)
    total = len(batches) if progress and hasattr(batches, "__len__") else None  # type: ignore[arg-type]
    is_empty = True
    for outputs in tqdm(results, "Predicting", total, disable=not progress, leave=False):
        is_empty = False
        yield outputs
    if is_empty:
        raise ValueError("The loader yielded no batch. Is it empty, or an iterator that is used up?")


def split_calibrated(model: nn.Module) -> tuple[nn.Module, Any]:
    """The network and the calibrator of a `Calibrated`, or any other module and None."""
    calibrator = getattr(model, "calibrator", None)
    if hasattr(calibrator, "run") and isinstance(getattr(model, "model", None), nn.Module):
        return model.get_submodule("model"), calibrator
    return model, None


@torch.no_grad()
def _run_batch(model: nn.Module, calibrator: Any, record: Recorder | None, accelerator: Any, batch: Any) -> Outputs:
    args, kwargs, labels, domains = _model_inputs(model, batch)
    log_probs = unfamiliarity = None
    recorded: dict[str, Tensor]
    with evaluating(model), contextlib.nullcontext({}) if record is None else record() as recorded:
        if calibrator is None:
            logits = logits_of(model(*args, **kwargs))
        else:
            logits, log_probs, unfamiliarity = calibrator.run(model, *args, **kwargs)
    if unfamiliarity is not None:
        recorded["unfamiliarity"] = unfamiliarity

    def to_cpu(values: Any) -> Any:
        if values is None:
            return None
        values = torch.as_tensor(values)
        if accelerator is not None:
            values = accelerator.gather_for_metrics(values.to(logits.device))
        dtype = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else None
        return values.to("cpu", dtype, copy=True)

    if domains is not None:
        domains = domains.tolist() if hasattr(domains, "tolist") else list(domains)
        if accelerator is not None:
            domains = accelerator.gather_for_metrics(domains, use_gather_object=True)
    recorded = {name: to_cpu(values) for name, values in recorded.items()}
    return Outputs(to_cpu(logits), to_cpu(log_probs), to_cpu(labels), domains, recorded)


def _model_inputs(model: nn.Module, batch: Any) -> tuple[tuple[Tensor, ...], dict[str, Tensor], Any, Any]:
    """The model's positional and keyword arguments for a batch, and the batch's labels and domains."""
    if holds_images(batch):
        images, labels, domains = split_batch(batch)
        return (to_model(images, model),), {}, labels, domains
    inputs = {key: value for key, value in batch.items() if isinstance(value, Tensor) and key not in _LABELS + _DOMAINS}
    parameters = inspect.signature(unwrap(model).forward).parameters
    named = {key: value for key, value in inputs.items() if key in parameters}
    if not named and not (inputs and any(p.kind is p.VAR_KEYWORD for p in parameters.values())):
        raise ValueError(
            f"The batch has the keys {list(batch)}, but no tensor that the model takes: {list(parameters)[:4]}. Name "
            f"the input as the model does, or a tensor of images as any of {_IMAGES}."
        )
    kwargs = {key: to_model(value, model) for key, value in (named or inputs).items()}
    return (), kwargs, _first_of(batch, _LABELS), _first_of(batch, _DOMAINS)


def holds_images(batch: Any) -> bool:
    """Whether `split_batch` applies. It does not to a dict of keyword arguments, such as a tokenizer's output."""
    return not isinstance(batch, Mapping) or (any(key in batch for key in _IMAGES) and "input_ids" not in batch)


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
