"""In two processes with uneven parts of a batch, each penalty and FGR must end with one process's gradient."""

import torch
from torch import nn

from fgr_accel import GradientRectifier
from fgr_accel.data import DomainBatchSampler
from fgr_accel.losses import CLOvE, DeepCORAL, IRMv1

generator = torch.Generator().manual_seed(0)
inputs, labels = torch.randn(12, 5, generator=generator).double(), torch.randint(3, (12,), generator=generator)
names = list("aaaaabbbccab")
penalties = [CLOvE(), CLOvE(classwise=True), IRMv1(), IRMv1(unbiased=True), lambda z, _, d: DeepCORAL()(z, d)]


def gradient(penalty, rows, wrap):
    torch.manual_seed(1)
    model = nn.Linear(5, 3).double()
    criterion = GradientRectifier(model)
    wrapped = wrap(model)
    logits = wrapped(inputs[rows])
    main = criterion(logits, labels[rows]) * len(logits) * (torch.distributed.is_initialized() + 1) / 12
    (main + 5 * penalty(logits, labels[rows], names[rows])).backward()
    return model.weight.grad


def in_one_process():
    return [gradient(penalty, slice(None), lambda model: model) for penalty in penalties]


def check(expected, accelerator, _):
    own = slice(5) if accelerator.is_main_process else slice(5, None)  # the first process has a single domain
    for penalty, whole in zip(penalties, expected, strict=True):
        assert torch.allclose(gradient(penalty, own, nn.parallel.DistributedDataParallel), whole), penalty

    domains = torch.arange(64) % 4
    loader = accelerator.prepare(
        torch.utils.data.DataLoader(range(64), batch_sampler=DomainBatchSampler(domains, 8, 4))
    )
    epochs = [torch.cat([accelerator.gather(rows) for rows in loader]) for _ in range(2)]
    assert all(rows.sort().values.tolist() == list(range(64)) for rows in epochs)
    assert not torch.equal(*epochs)
