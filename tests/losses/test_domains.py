import itertools
import math
from collections import Counter
from fractions import Fraction
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from fgr_accel.data import DomainBatchSampler
from fgr_accel.data._benchmarks.domainbed import colour
from fgr_accel.losses import CLOvE, DeepCORAL, IRMv1
from tests.helpers import in_two_processes
from tests.losses import two_processes

PENALTIES = [CLOvE(), CLOvE(classwise=True), IRMv1(), IRMv1(unbiased=True), lambda z, _, d: DeepCORAL()(z, d)]


def batch(rows=21, classes=4):
    logits = torch.randn(rows, classes, dtype=torch.float64, requires_grad=True)
    return logits, torch.randint(classes, (rows,)), torch.tensor([7, -3, 100, 7] * rows)[:rows]


def squared_mmce(forecast, outcome):
    residual = (outcome.double() - forecast) / len(forecast)
    return residual @ (-(forecast[:, None] - forecast).abs() / 0.4).exp() @ residual


def slope(loss, z, y):
    scale = torch.ones((), requires_grad=True, dtype=z.dtype)
    return torch.autograd.grad(loss(z * scale, y), scale, create_graph=True)[0]


def different_rows(z, y):
    slopes = [slope(F.cross_entropy, a[None], b[None]) for a, b in zip(z, y, strict=True)]
    return torch.stack([a * b for a, b in itertools.permutations(slopes, 2)]).mean()


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    ("penalty", "one_domain"),
    [
        (CLOvE(), lambda z, y: squared_mmce(z.softmax(1).amax(1), z.argmax(1) == y)),
        (
            CLOvE(classwise=True),
            lambda z, y: sum(squared_mmce(p, y == k) for k, p in enumerate(z.softmax(1).T)) / z.shape[1],
        ),
        (IRMv1(), lambda z, y: slope(F.cross_entropy, z, y) ** 2),
        (IRMv1(unbiased=True), different_rows),
        (IRMv1(regression=True), lambda z, y: slope(F.mse_loss, z[:, 0], y.double()) ** 2),
    ],
)
def test_value_and_gradient_against_the_definition(penalty, one_domain, classes):
    logits, labels, domains = batch(classes=classes)
    expected = sum(one_domain(logits[domains == d], labels[domains == d]) for d in (7, -3, 100)) / 3
    inputs = logits[:, :1] if getattr(penalty, "regression", False) else logits
    got = penalty(inputs, labels, domains)
    assert torch.allclose(got, expected)
    assert torch.allclose(*(torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (got, expected)))
    assert torch.allclose(penalty(inputs, labels, ["a"] * 21), one_domain(logits, labels))


def test_coral_against_the_definition():
    features, _, domains = batch()
    parts = [features[domains == d] for d in (7, -3, 100)]
    pairs = [
        ((a.mean(0) - b.mean(0)) ** 2).sum() / 4 + ((a.T.cov() - b.T.cov()) ** 2).sum() / 16
        for a, b in itertools.combinations(parts, 2)
    ]
    assert torch.allclose(DeepCORAL()(features, domains), sum(pairs) / 3)
    assert torch.autograd.gradcheck(DeepCORAL(), (features, domains))
    assert DeepCORAL()(features, [0] * 21) == 0
    assert DeepCORAL()(torch.tensor([[0.0], [2], [1], [5]]), ["a", "a", "b", "b"]) == (3 - 1) ** 2 + (8 - 2) ** 2


def two_bit(alpha, beta):
    """The smallest set of rows in which two bits flip the label at exactly these rates: bits [N, 2], and labels [N]."""
    first, second = (Fraction(rate).limit_denominator(1000) for rate in (alpha, beta))
    cases = list(itertools.product((0, 1), repeat=3))
    shares = [(first if a else 1 - first) * (second if b else 1 - second) for _, a, b in cases]
    total = math.lcm(*(share.denominator for share in shares))
    rows = torch.tensor(cases).repeat_interleave(torch.tensor([int(share * total) for share in shares]), dim=0)
    return rows[:, 1:] ^ rows[:, :1], rows[:, 0]


@pytest.mark.parametrize("classwise", [False, True])
def test_two_bits_exactly(classwise):
    """In (0.25, 0.1) and (0.25, 0.2), the first bit is right 75% of the time in both, and the second 90% and 80%."""
    parts = [two_bit(0.25, beta) for beta in (0.1, 0.2)]
    bits, labels = map(torch.cat, zip(*parts, strict=True))
    domains = torch.cat([torch.full_like(own, index) for index, (_, own) in enumerate(parts)])

    def penalty(bit, confidence):
        logits = (2 * bits[:, bit].double() - 1) * math.log(confidence / (1 - confidence))
        return float(CLOvE(classwise=classwise)(logits, labels, domains))

    assert penalty(0, 0.75) == pytest.approx(0, abs=1e-15)
    # Each domain is off by 0.05. By class, the halves at p = 0.85 and p = 0.15 are off in opposite directions.
    assert penalty(1, 0.85) == pytest.approx(0.05**2 * ((1 - math.exp(-0.7 / 0.4)) / 2 if classwise else 1))
    assert min(penalty(1, confidence / 100) for confidence in range(70, 100)) > 0.0009


@pytest.mark.parametrize("penalty", PENALTIES)
def test_names_single_rows_and_bad_domains(penalty):
    logits, labels, domains = batch()
    assert torch.allclose(penalty(logits, labels, [f"hospital {d}" for d in domains]), penalty(logits, labels, domains))
    alone = penalty(logits, labels, range(21))
    alone.backward()
    assert logits.grad.isfinite().all()
    assert (alone == 0) == (penalty in PENALTIES[3:])  # these need two rows
    for wrong, message in (
        (None, "needs each sample's domain"),
        (domains[:5], "each of the 21 rows"),
        (domains / 2, "whole"),
    ):
        with pytest.raises(ValueError, match=message):
            penalty(logits, labels, wrong)


@pytest.mark.parametrize("penalty", PENALTIES[:4])
def test_ignored_rows_soft_targets_and_half_precision(penalty):
    logits, labels, domains = batch()
    kept = domains != 100
    assert torch.allclose(
        penalty(logits, labels.masked_fill(~kept, -100), domains), penalty(logits[kept], labels[kept], domains[kept])
    )
    assert torch.allclose(penalty(logits, F.one_hot(labels, 4).double(), domains), penalty(logits, labels, domains))
    assert penalty((1e4 * logits).half(), labels, domains).isfinite()


def test_two_processes_give_the_gradient_of_one(tmp_path):
    in_two_processes(partial(two_processes.check, two_processes.in_one_process()), tmp_path)


def test_the_sampler_balances_domains_and_repeats_only_by_epoch():
    domains = ["a"] * 90 + ["b"] * 29 + ["c"]
    sampler = DomainBatchSampler(domains, 25)
    first, second = list(sampler), list(sampler)
    assert len(first) == len(sampler) == 4
    assert all(sorted(Counter(domains[row] for row in rows).values()) == [8, 8, 9] for rows in first)
    large = [row for rows in first for row in rows if row < 90]
    assert len(set(large)) == len(large)
    sampler.set_epoch(1)
    assert first != second == list(sampler)
    assert {len({domains[row] for row in rows}) for rows in DomainBatchSampler(domains, 8, 2)} == {2}
    assert len(next(iter(DomainBatchSampler([0] * 9, 4)))) == 4
    with pytest.raises(ValueError, match="from 1 to 3"):
        DomainBatchSampler(domains, 8, 4)


def test_colours_follow_the_noisy_label():
    digits = torch.arange(20_000) % 10
    inputs, labels = colour(torch.full((20_000, 28, 28), 255), digits, 0.25, 0.1, torch.Generator().manual_seed(0))
    assert (inputs.sum(1) == 196).all()
    assert (labels != (digits < 5)).float().mean() == pytest.approx(0.25, abs=0.01)
    assert (labels != inputs[:, -1]).float().mean() == pytest.approx(0.1, abs=0.01)
