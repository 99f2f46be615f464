"""Several constraints at once, and constraints that are some steps old."""

import numpy as np
import pytest
import torch
from scipy import optimize
from torch.nn import functional as F

from fgr_accel import DCTLowPass, GradientRectifier
from fgr_accel.losses import SoftECE
from fgr_accel.training import PCGrad, rectify
from tests.training import reference as ref


def nearest(main, constraints):
    return main + torch.tensor(optimize.nnls(constraints.T.numpy(), -main.numpy())[0]) @ constraints


def step(main, constraints):
    x = torch.zeros_like(main, requires_grad=True)
    rectify(x @ main, [x @ c for c in constraints], x)
    return x.grad


@pytest.mark.parametrize(("count", "size"), [(2, 5), (3, 2), (5, 30), (10, 12)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-3)])
def test_the_nearest_gradient_that_opposes_none(count, size, dtype, tolerance):
    for _ in range(10):
        main, constraints = torch.randn(size).double(), torch.randn(count, size).double()
        got = step(main.to(dtype), (constraints * torch.logspace(-6, 6, count)[:, None]).to(dtype))
        assert (got - nearest(main, constraints)).norm() < tolerance * main.norm()


def test_constraints_that_repeat_cancel_or_are_broken():
    main = torch.tensor([1.0, 1, 1]).double()
    cases = [[-1, 0, 0], [-2, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 0], [0, 0, -np.inf], [np.nan, 0, -1]]
    assert step(main, torch.tensor(cases).double()).tolist() == pytest.approx([0, 0, 1], abs=1e-7)
    assert torch.equal(step(main, torch.eye(3).double()), main)


def hard(logits, target):
    return F.cross_entropy(logits, target.argmax(1))


def gradient(model, loss, scope):
    parameters = ref.head_parameters(model) if scope == "head" else list(model.parameters())
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters, retain_graph=True)])


@pytest.mark.parametrize("scope", ["head", "all"])
def test_two_losses_in_each_domain_under_accumulation(scope):
    model, twin = ref.make_model(), ref.make_model()
    lowpass, domains = DCTLowPass(mean=ref.MEAN, std=ref.STD), torch.arange(16) % 2  # the third domain has no row
    criterion = GradientRectifier(model, lowpass, rho=0.3, scope=scope, constraint=[SoftECE(), hard], num_domains=3)
    seen, main, constraints = ref.record_inputs(model), 0, 0
    for seed in range(2):
        images = ref.make_images(seed=seed)
        target = ref.conflicting_targets(twin(images))
        criterion(model(images), target, domains=domains).backward()
        logits, clean = twin(seen[-1]), ref.clean_rows(images, seen[-1])
        main = main + gradient(twin, F.cross_entropy(logits, target), scope)
        masks = [clean & (domains == d) for d in (0, 1)]
        constraints = constraints + torch.stack(
            [gradient(twin, f(logits[m], target[m]), scope) for f in (ref.soft_ece, hard) for m in masks]
        )
    got = ref.flat_gradient(ref.head_parameters(model) if scope == "head" else model.parameters())
    assert (constraints @ main < 0).sum() > 1
    assert ref.relative_error(got, nearest(main, constraints)) < 1e-7


def test_a_kept_constraint_serves_until_the_next_refresh_and_a_resumed_epoch_is_the_same():
    def run(model, criterion, epoch):
        criterion.set_epoch(epoch)
        for index in range(4):
            images = ref.make_images(seed=10 * epoch + index)
            target = ref.conflicting_targets(model(images).detach())
            model.zero_grad()
            for half in zip(images.chunk(2), target.chunk(2), strict=True):
                criterion(model(half[0]), half[1]).backward()
            yield images, target, ref.flat_gradient(model.parameters())

    model, twin = ref.make_model(), ref.make_model()
    criterion = GradientRectifier(model, scope="all", refresh=3)
    for index, (images, target, got) in enumerate(run(model, criterion, 0)):
        halves = list(zip(twin(images).chunk(2), target.chunk(2), strict=True))
        if index % 3 == 0:
            constraint = gradient(twin, sum(ref.soft_ece(*half) for half in halves), "all")
        main = gradient(twin, sum(F.cross_entropy(*half) for half in halves), "all")
        assert main @ constraint < 0
        assert ref.relative_error(got, nearest(main, constraint[None])) < 1e-8
    model.zero_grad()
    resumed = GradientRectifier(twin, scope="all", refresh=3)
    resumed.load_state_dict(criterion.state_dict())
    assert all(torch.equal(a[2], b[2]) for a, b in zip(run(model, criterion, 1), run(twin, resumed, 1), strict=True))


def test_a_constraint_that_overflowed_is_not_kept():
    model, twin, images = ref.make_model(), ref.make_model(), ref.make_images()
    criterion, target = GradientRectifier(model, scope="all", refresh=2), ref.conflicting_targets(twin(images))
    with model.cls_token.register_hook(lambda gradient: gradient * torch.inf):
        criterion(model(images), target).backward()
    model.zero_grad()
    criterion(model(images), target).backward()
    F.cross_entropy(twin(images), target).backward()
    assert torch.equal(ref.flat_gradient(model.parameters()), ref.flat_gradient(twin.parameters()))


@pytest.mark.parametrize(
    ("options", "domains", "message"),
    [
        ({"num_domains": 2}, None, r"domains=\.\.\."),
        ({"num_domains": 2}, torch.arange(16), "runs from 0 to 15"),
        ({"num_domains": 2}, ["a"] * 16, "must be a tensor"),
        ({"num_domains": 11}, None, "1 to 10"),
        ({"constraint": []}, None, "1 to 10"),
        ({"num_domains": 2, "rule": PCGrad()}, None, "two gradients"),
        ({"refresh": 0}, None, "integer of at least 1"),
    ],
)
def test_refusals(options, domains, message):
    model = ref.make_model()
    with pytest.raises(ValueError, match=message):
        GradientRectifier(model, **options)(model(ref.make_images()), torch.zeros(16).long(), domains=domains)
