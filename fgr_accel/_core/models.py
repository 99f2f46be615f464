"""What the library needs to know about a model: its wrappers, its head and its logits."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fgr_accel._core.torch_private import uncompiled

_HEAD_NAMES = ("fc", "classifier", "head", "score")
_IMAGE_ARGUMENTS = ("pixel_values", "input", "x", "images")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any `torch.compile` and data-parallel wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = uncompiled(model)
    return model if inner is model else unwrap(inner)


def find_head(model: nn.Module) -> list[nn.Module]:
    """The modules that make up the classifier: two for a distilled model, none if there is no telling."""
    model = unwrap(model)
    owner: Any = getattr(model, "timm_model", model)
    if hasattr(owner, "get_classifier"):
        head = owner.get_classifier()
        heads = list(head) if isinstance(head, tuple | list) else [head]
    elif hasattr(model, "distillation_classifier"):
        heads = [model.cls_classifier, model.distillation_classifier]
    elif isinstance(model, nn.Sequential):
        last = [layer for layer in model if list(layer.parameters())][-1:]
        heads = last if not last or isinstance(last[0], nn.Linear | nn.Conv2d) else find_head(last[0])
    elif isinstance(model, nn.Linear):
        heads = [model]
    else:
        heads = [getattr(model, name) for name in _HEAD_NAMES if hasattr(model, name)][:1]
        if not hasattr(model, "config"):  # the user's own module, whose layers may have any names
            heads = _final_layer(model, heads)
        if heads and hasattr(model, "dist_head"):
            heads.append(model.dist_head)
    return [head for head in heads if isinstance(head, nn.Module) and list(head.parameters())]


def _final_layer(model: nn.Module, named: list[Any]) -> list[Any]:
    """`named` if it can be the head, and otherwise the last layer whose output no other linear layer is shaped for."""
    parts = [part for name, part in model.named_modules() if "aux" not in name.lower() and list(part.parameters(False))]
    linear = [part for part in parts if isinstance(part, nn.Linear)]
    if named and isinstance(named[0], nn.Module) and list(named[0].parameters()):
        own = [layer for layer in linear if layer in set(named[0].modules())]
        if not own or all(own[-1].out_features != later.in_features for later in linear[linear.index(own[-1]) + 1 :]):
            return named
    final = [
        one for one in linear if all(one.out_features != other.in_features for other in linear if other is not one)
    ]
    if parts and isinstance(parts[-1], nn.Conv2d) and not final:  # a head can be a convolution, as in SqueezeNet
        return parts[-1:]
    return (final or linear)[-1:]


def last_layers(model: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    """The last linear or convolutional layer of each module of the head. Empty if any of them has none."""
    layers = [[part for part in head.modules() if isinstance(part, nn.Linear | nn.Conv2d)] for head in find_head(model)]
    return [parts[-1] for parts in layers] if all(layers) else []


def on_head_input(model: nn.Module, receive: Callable[[Tensor, Tensor], object]) -> RemovableHandle:
    """Call `receive(features, output)` whenever the model's head runs, with the head's input and output as they are.

    A distilled model's first head is the one watched. Use the result in a `with` statement, or call its `remove()`.
    """
    heads = find_head(model)
    if not heads:
        raise ValueError(f"The head of {type(unwrap(model)).__name__} was not found. End it in a linear layer.")

    def hook(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        receive(inputs[0], output)

    return heads[0].register_forward_hook(hook)


def logits_of(output: Any) -> Tensor:
    """The logits in a model's output: a tensor, a transformers output, or a tuple that starts with them."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out", output))  # torchvision's segmentation models say "out"
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(f"Expected logits (a tensor, or an output with `logits`), got {type(output).__name__}.")
    return output


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for the block; afterwards every submodule has the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def weights_digest(model: nn.Module, *, without: Sequence[nn.Module] = ()) -> str:
    """A hash of the weights, but for those of `without`. It does not depend on a device, memory layout or wrapper."""
    digest = hashlib.sha256()
    left_out = {id(parameter) for module in without for parameter in module.parameters()}
    for _, tensor in sorted(unwrap(model).state_dict(keep_vars=True).items()):
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and id(tensor) not in left_out:
            digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def images_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[str | None, Tensor]:
    """The batch among a model's arguments, and its keyword if it has one."""
    name = None if args else next((name for name in _IMAGE_ARGUMENTS if name in kwargs), next(iter(kwargs), ""))
    images = args[0] if name is None else kwargs.get(name)
    if not isinstance(images, Tensor):
        raise TypeError(
            f"The model's first argument must be the batch, as a tensor; got {type(images).__name__}. "
            "Batches of patches, such as timm's NaFlex loader makes, are not supported."
        )
    return name, images
