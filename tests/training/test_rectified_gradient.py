"""The rectified gradient against the naive reference."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fgr_accel import DCTLowPass, GradientRectifier
from fgr_accel.losses import DualFocalLoss
from fgr_accel.training import rectify
from tests.training.reference import (
    CLASSES,
    MEAN,
    MODELS,
    STD,
    clean_rows,
    conflicting_targets,
    flat_gradient,
    make_images,
    make_model,
    naive_gradient,
    record_inputs,
    relative_error,
    scope_of,
    soft_ece,
)

SCOPES = ["head", "all", "list"]


class Case:
    """A model under the rectifier, beside a plain twin."""

    def __init__(self, name="vit", scope="head", dtype=torch.float64, **options):
        self.model, self.dtype = make_model(name, dtype), dtype
        self.twin = copy.deepcopy(self.model)
        argument, self.names = scope_of(self.model, scope)
        self.criterion = GradientRectifier(
            self.model, DCTLowPass(mean=MEAN, std=STD), rho=0.3, scope=argument, **options
        )
        self.seen = record_inputs(self.model)
        self.batches, self.count = [], 0

    def loss(self, rework=lambda logits: logits, rows=16):
        self.count += 1
        images = make_images(rows, self.count, self.dtype)
        logits = self.model(images)
        target = conflicting_targets(logits)
        self.batches.append((self.seen[-1], target, clean_rows(images, self.seen[-1])))
        assert 0 < self.batches[-1][2].sum() < rows
        return self.criterion(rework(logits), target)

    def check(self, tolerance=1e-8, **losses):
        expected, conflict = naive_gradient(self.twin, self.names, self.batches, **losses)
        assert conflict
        assert relative_error(flat_gradient(self.model.parameters()), expected) < tolerance
        self.batches = []
        return expected


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("name", MODELS)
def test_equals_two_backward_passes(name, scope, accumulation):
    case = Case(name, scope)
    for _ in range(2):
        case.model.zero_grad()
        for _ in range(accumulation):
            (case.loss() / accumulation).backward()
        case.check()
    assert case.criterion.stats()["steps"] == 2
    assert case.criterion.stats()["conflict_rate"] == 1


@pytest.mark.parametrize("name", ["resnet", "convnext", "vit", "conv_head"])
def test_a_linear_head_needs_no_second_pass(name, monkeypatch):
    monkeypatch.delattr("fgr_accel.training._graph.gradients_from")
    case = Case(name)
    case.loss(lambda logits: logits.clone().view(16, -1)).backward()
    case.check()


def zero_data(model):
    for parameter in model.parameters():
        parameter.grad.data.zero_()


def assign_zeros(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)


@pytest.mark.parametrize("clear", [nn.Module.zero_grad, lambda m: m.zero_grad(False), zero_data, assign_zeros])
def test_every_way_of_clearing_gradients_starts_a_step(clear):
    case = Case()
    case.loss().backward()
    case.check()
    loss = case.loss()
    clear(case.model)  # between forward and backward, as many loops do
    loss.backward()
    case.check()
    assert case.criterion.stats()["steps"] == 2


@pytest.mark.parametrize("scope", ["head", "all"])
def test_two_forwards_with_a_loss_each(scope):
    case = Case(scope=scope)
    ((case.loss() + case.loss(rows=12)) / 2).backward()
    case.check()


def test_forwards_and_input_gradients_that_reach_no_grad_are_left_out():
    case = Case(scope="all")
    (case.loss() / 2).backward()
    case.model(make_images())
    images = make_images(seed=9).requires_grad_()
    torch.autograd.grad(case.criterion(case.model(images), torch.zeros(16).long()), images)
    (case.loss() / 2).backward()
    case.check()


@pytest.mark.parametrize("in_place", [False, True])
def test_logits_that_the_caller_reworks(in_place):
    case = Case()
    weights = torch.linspace(0.9, 1.1, CLASSES)
    case.loss(lambda logits: logits.mul_(weights) if in_place else logits * weights).backward()
    case.check(main=lambda z, y: F.cross_entropy(z * weights, y), constraint=lambda z, y: soft_ece(z * weights, y))


class ScalesItsLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(12, CLASSES, dtype=torch.float64)

    def forward(self, images):
        return self.fc(images.flatten(1)[:, :12]).mul_(torch.linspace(0.5, 2, CLASSES))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_changes_its_heads_output_in_place(compiled):
    torch.manual_seed(0)
    model, images = ScalesItsLogits(), make_images()
    target = conflicting_targets(model(images).detach())
    batch = images, target, torch.ones(len(images), dtype=torch.bool)
    expected, conflict = naive_gradient(copy.deepcopy(model), {"fc.weight", "fc.bias"}, [batch])
    criterion = GradientRectifier(model)
    criterion(torch.compile(model, backend="aot_eager", disable=not compiled)(images), target).backward()
    assert conflict
    assert relative_error(flat_gradient(model.parameters()), expected) < 1e-8


def test_any_main_and_constraint_loss():
    def hard(logits, target):
        return F.cross_entropy(logits, target.argmax(1))

    case = Case(criterion=DualFocalLoss(3), constraint=hard)
    case.loss().backward()
    case.check(main=DualFocalLoss(3), constraint=hard)
    assert case.criterion.stats()["constraint"] > 0


@pytest.mark.parametrize("scope", ["head", "all"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.05)])
def test_mixed_precision_scaling_and_clipping(scope, dtype, tolerance):
    case = Case(scope=scope, dtype=torch.float32)
    optimizer = torch.optim.SGD(case.model.parameters(), 0.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-32, enabled=dtype == torch.float16)
    for step in range(2):
        optimizer.zero_grad()
        case.batches = []
        for _ in range(2):
            with torch.autocast("cpu", dtype):
                loss = case.loss() / 2
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if step:
            expected = case.check(tolerance)
            nn.utils.clip_grad_norm_(case.model.parameters(), 1e-2)
            assert relative_error(flat_gradient(case.model.parameters()), 1e-2 * expected / expected.norm()) < tolerance
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == (256 if dtype == torch.float16 else 1)  # the first step overflowed and was skipped
    assert all(parameter.isfinite().all() for parameter in case.model.parameters())


@pytest.mark.parametrize("scope", ["head", "all"])
def test_gradient_checkpointing(scope):
    case = Case(scope=scope)
    case.model.set_grad_checkpointing()
    case.loss().backward()
    case.check()


@pytest.mark.parametrize("scope", ["head", "all"])
def test_compiled_model(scope, monkeypatch):
    if scope == "head":
        monkeypatch.delattr("fgr_accel.training._graph.gradients_from")
    torch.compiler.reset()
    architecture, arguments = MODELS["vit"]  # tracing a block takes seconds, and test_mixes.py traces some
    monkeypatch.setitem(MODELS, "vit", (architecture, arguments | {"depth": 0, "global_pool": "avg"}))
    case = Case(scope=scope)
    case.model = torch.compile(case.model, backend="aot_eager")
    for rows in (16, 12):
        case.model.zero_grad()
        case.loss(rows=rows).backward()
        case.check()
    case.criterion.remove()


@pytest.mark.parametrize("seed", range(25))
def test_never_opposes_the_constraint_and_is_untouched_otherwise(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    images, target = torch.randn(10, 6).double(), (torch.randn(10, 3).double() * (seed % 5)).softmax(1)
    if seed % 2:
        target = conflicting_targets(model(images))
    main, constraint = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss(model(images), target), list(model.parameters()))])
        for loss in (F.cross_entropy, soft_ece)
    )
    criterion = GradientRectifier(model, scope="all")
    criterion(model(images), target).backward()
    result = flat_gradient(model.parameters())
    assert result @ constraint >= -1e-15
    assert torch.equal(result, main) == bool(main @ constraint >= 0)
    assert criterion.stats()["cosine"] == pytest.approx(float(F.cosine_similarity(main, constraint, 0)), abs=1e-6)


def test_rectify_projects_over_all_its_parameters_at_once():
    a, b, outside, unused = (torch.zeros((), requires_grad=True) for _ in range(4))
    assert rectify(a + 3 * outside, b - a - outside, [a, b, unused])
    assert (a.grad, b.grad, outside.grad, unused.grad) == (0.5, 0.5, 3, None)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30, float("nan"), float("inf")])
def test_rectify_takes_the_plain_step_for_an_unusable_constraint(size):
    weights = torch.ones(3, requires_grad=True)
    assert not rectify(weights.sum(), -size * weights[0], weights)
    assert weights.grad.tolist() == [1, 1, 1]


def test_rectify_ignores_the_size_of_a_usable_constraint():
    weights = torch.ones(3, requires_grad=True)
    assert rectify(weights.sum(), -1e-12 * weights[0], weights)
    assert weights.grad.tolist() == pytest.approx([0, 1, 1], abs=1e-6)
    with pytest.raises(ValueError, match="frozen"):
        rectify(weights.sum(), weights.sum(), iter([]))
