"""The low-level call, for a loop that computes both losses itself."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fgr_accel.training._projection import fill_gradients, process_count, sum_over_processes, wide
from fgr_accel.training._rules import Rule, check_rule, combine_


def rectify(
    main_loss: Tensor, constraint_loss: Tensor, parameters: Iterable[Tensor] | Tensor, *, rule: Rule | None = None
) -> Tensor:
    """Use in place of `main_loss.backward()`: fill `.grad` so that a step does not raise `constraint_loss`.

    With g the main gradient and c the constraint's, both over all of `parameters`, g becomes
    g − (g·c / c·c) c if g·c < 0. Other parameters get their plain gradient. The constraint is never descended.
    A `rule` takes the place of this projection.

    Call it once per optimizer step: g is all that `.grad` holds after the backward pass, but c comes from this
    call alone. Under DDP, c is averaged over the processes, so all must call it. Under fp16, scale both losses.
    `GradientRectifier` takes care of accumulation and scaling by itself.

    Returns:
        Whether the gradients conflicted, as a boolean tensor on their device.
    """
    check_rule(rule)
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    trainable = [parameter for parameter in dict.fromkeys(given) if parameter.requires_grad]
    if not trainable:
        raise ValueError("None of the parameters requires a gradient: they are frozen, or the iterator is used up.")
    gradients: Sequence[Tensor | None] = [None] * len(trainable)
    if constraint_loss.requires_grad:
        gradients = torch.autograd.grad(constraint_loss, trainable, retain_graph=True, allow_unused=True)
    # autograd may hand out views of one tensor, and the projection writes to them.
    gradients = [None if gradient is None else wide(gradient).clone() for gradient in gradients]
    main_loss.backward()
    if process_count() > 1:
        shares = [None if gradient is None else gradient / process_count() for gradient in gradients]
        gradients = sum_over_processes(trainable, shares)
    mains, constraints = fill_gradients(trainable, gradients)
    return combine_(rule, mains, constraints).conflict if mains else torch.tensor(False)
