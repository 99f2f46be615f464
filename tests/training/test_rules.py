import pytest
import torch
from scipy import optimize
from torch.nn import functional as F

from fgr_accel import GradientRectifier
from fgr_accel.training import CAGrad, PCGrad, WeightedSum, rectify
from tests.training import reference as ref

RULES = [WeightedSum(0.3), PCGrad(), CAGrad()]


def step(rule, main, constraint):
    x = torch.zeros(len(main), dtype=torch.float64, requires_grad=True)
    rectify(x @ torch.as_tensor(main).double(), x @ torch.as_tensor(constraint).double(), x, rule=rule)
    return x.grad


def test_worked_examples():
    assert step(PCGrad(), [1, 0], [-1, 1]).tolist() == pytest.approx([0.5, 1.5])
    assert step(PCGrad(), [1, 0], [1, 1]).tolist() == [2, 1]
    assert step(WeightedSum(2), [1, 0], [-1, 1]).tolist() == [-1, 2]
    assert step(CAGrad(), [1, 0], [0, 1]).tolist() == pytest.approx([0.5, 0.5])
    assert step(CAGrad(), [1, 2], [1, 2]).tolist() == pytest.approx([1, 2])


@pytest.mark.parametrize("c", [0.2, 0.5, 0.9])
def test_cagrad_solves_the_primal_problem(c):
    for size in (0.1, 0.5, 1, 1, 2, 10):
        first, second = torch.randn(3).double(), size * torch.randn(3).double()
        mean = (first + second) / 2
        g, h, m = first.numpy(), second.numpy(), mean.numpy()
        limits = lambda v, g=g, h=h, m=m: [v[:3] @ g - v[3], v[:3] @ h - v[3], c**2 * m @ m - ((v[:3] - m) ** 2).sum()]  # noqa: E731
        best = optimize.minimize(lambda v: -v[3], [*m, -100], constraints={"type": "ineq", "fun": limits}, tol=1e-12)
        assert (step(CAGrad(c), first, second) * (1 + c)).tolist() == pytest.approx(best.x[:3], abs=1e-3)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("constraint", [[0, 0], [torch.nan, 1], [torch.inf, 1]])
def test_a_useless_constraint_leaves_the_gradient(rule, constraint):
    assert step(rule, [1, 2], constraint).tolist() == [1, 2]
    assert step(rule, [torch.inf, 2], [1, 1]).tolist() == [torch.inf, 2]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("scope", ["head", "all"])
def test_accumulation_and_a_loss_scale_do_not_change_the_balance(rule, scope):
    model, twin = ref.make_model(), ref.make_model()
    criterion = GradientRectifier(model, scope=scope, rule=rule)
    batches = [(images, ref.conflicting_targets(twin(images))) for images in map(ref.make_images, (8, 9, 10))]
    for images, target in batches:
        (1024 * criterion(model(images), target) / 3).backward()
    inside = ref.head_parameters if scope == "head" else torch.nn.Module.parameters
    main, constraint = (
        torch.cat([g.flatten() for g in torch.autograd.grad(total, list(inside(twin)))])
        for total in (sum(loss(twin(x), y) for x, y in batches) / 3 for loss in (F.cross_entropy, ref.soft_ece))
    )
    assert main @ constraint < 0
    assert ref.relative_error(ref.flat_gradient(inside(model)) / 1024, step(rule, main, constraint)) < 1e-8


def test_a_timm_task_gives_the_same_step():
    from timm.task import ClassificationTask

    model, twin, images = ref.make_model(), ref.make_model(), ref.make_images()
    target = ref.conflicting_targets(twin(images))
    task = ClassificationTask(model, torch.nn.CrossEntropyLoss())
    GradientRectifier(task, rule=PCGrad())
    (8 * task(images, target)["loss"]).backward()
    GradientRectifier(twin, rule=PCGrad())(twin(images), target).backward()
    assert ref.relative_error(*(ref.flat_gradient(m.parameters()) / s for m, s in ((model, 8), (twin, 1)))) < 1e-8


def test_bad_rules():
    with pytest.raises(TypeError, match=r"PCGrad\(\)"):
        GradientRectifier(ref.make_model(), rule="pcgrad")
    for make in (lambda: WeightedSum(-1), lambda: CAGrad(1)):
        with pytest.raises(ValueError, match="must"):
            make()
