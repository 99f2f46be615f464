"""The low-level call, for a loop that computes both losses itself."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fgr_accel._core.torch_private import is_sharded
from fgr_accel.training._distributed import fill_gradients, process_count, sum_over_processes
from fgr_accel.training._projection import MOST_CONSTRAINTS, stack_gradients
from fgr_accel.training._rules import Rule, check_rule, combine_


def rectify(
    main_loss: Tensor,
    constraint_loss: Tensor | Sequence[Tensor],
    parameters: Iterable[Tensor] | Tensor,
    *,
    rule: Rule | None = None,
) -> Tensor:
    """Use in place of `main_loss.backward()`: fill `.grad` so that a step does not raise `constraint_loss`.

    With g the main gradient and c the constraint's, both over all of `parameters`, g becomes
    g − (g·c / c·c) c if g·c < 0. Other parameters get their plain gradient. The constraint is never descended.
    With a list of losses, g becomes the nearest gradient that opposes none. A `rule` replaces this projection.

    Call it once per optimizer step: g is all that `.grad` holds after the backward pass, but c comes from this
    call alone. Under DDP, c is averaged over the processes, so all must call it. Under fp16, scale both losses.
    `GradientRectifier` takes care of accumulation and scaling by itself.

    It refuses FSDP. Unlike the projection, a `rule` descends the constraint, so the scale of the two losses matters.

    Args:
        main_loss: the scalar to descend.
        constraint_loss: the scalar that must not rise, or a list of up to 10.
        parameters: those whose gradient is projected.
        rule: `WeightedSum()`, `PCGrad()` or `CAGrad()`, for a single constraint.

    Returns:
        Whether the gradients conflicted, as a boolean tensor on their device.

    Examples:
        >>> x = torch.zeros(2, requires_grad=True)
        >>> rectify(x[0], x[1] - x[0], x)
        tensor(True)
        >>> x.grad
        tensor([0.5000, 0.5000])
    """
    losses = [constraint_loss] if isinstance(constraint_loss, Tensor) else list(constraint_loss)
    if not 1 <= len(losses) <= MOST_CONSTRAINTS:
        raise ValueError(f"rectify takes 1 to {MOST_CONSTRAINTS} constraints, got {len(losses)}.")
    check_rule(rule, len(losses))
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    trainable = [parameter for parameter in dict.fromkeys(given) if parameter.requires_grad]
    if not trainable:
        raise ValueError("None of the parameters requires a gradient: they are frozen, or the iterator is used up.")
    if any(map(is_sharded, trainable)):
        raise ValueError("rectify does not support FSDP. Use GradientRectifier, which does for a linear head.")
    passes = [
        torch.autograd.grad(loss / process_count(), trainable, retain_graph=True, allow_unused=True)
        if loss.requires_grad
        else [None] * len(trainable)
        for loss in losses
    ]
    stacks = [stack_gradients(parameter, gradients) for parameter, *gradients in zip(trainable, *passes, strict=True)]
    main_loss.backward()
    owners, filled = fill_gradients(trainable, sum_over_processes(trainable, stacks, len(losses)), len(losses))
    if not owners:
        return torch.tensor(False)
    return combine_(rule, [owner.grad for owner in owners], filled).projection.conflict  # type: ignore[misc]
