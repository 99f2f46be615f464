"""The rectifier as a guest: what it leaves alone, when it starts, and what it refuses."""

import copy
import gc
import io
import json
import random
import weakref

import numpy as np
import pytest
import timm
import timm.task
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fgr_accel import DCTLowPass, GradientRectifier
from fgr_accel.losses import DualFocalLoss
from tests.training import reference as ref

LOWPASS = DCTLowPass(mean=ref.MEAN, std=ref.STD)
IMAGES = ref.make_images()
LABELS = torch.arange(16) % ref.CLASSES


@pytest.fixture
def model():
    return ref.make_model()


def step(model, criterion, accumulation=1):
    model.zero_grad()
    for _ in range(accumulation):
        criterion(model(IMAGES), LABELS).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()


def test_eval_mode_and_no_grad_are_left_alone(model):
    plain = model(IMAGES)
    criterion = GradientRectifier(model, LOWPASS, rho=1)
    with torch.no_grad():
        assert torch.allclose(model(IMAGES), plain)
    assert not torch.allclose(model(IMAGES), plain)
    assert torch.equal(criterion(model.eval()(IMAGES), LABELS), F.cross_entropy(plain, LABELS))


def test_copies_state_dict_input_and_random_streams_are_left_alone(model):
    keys, plain, images = list(model.state_dict()), model(IMAGES), IMAGES.clone()
    criterion = GradientRectifier(model, LOWPASS, rho=0.5)
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    criterion(model(images), LABELS).backward()
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()
    assert states[2] == random.getstate()
    assert torch.equal(images, IMAGES)
    assert list(model.state_dict()) == keys
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (timm.utils.ModelEmaV3(model).module.train(), torch.load(file, weights_only=False)):
        assert torch.equal(twin(IMAGES), plain)


@pytest.mark.parametrize("scope", ["head", "all"])
def test_remove_leaves_no_trace(model, scope):
    def traces():
        attributes = [{k: len(v) if "hooks" in k else id(v) for k, v in vars(m).items() if v} for m in model.modules()]
        return attributes, torch._functorch.config.donated_buffer

    gc.collect()  # an earlier test's rectifier gives the compiler's setting back when it is collected
    before = traces()
    criterion = GradientRectifier(model, LOWPASS, rho=0.5, scope=scope)
    step(model, criterion)
    criterion.remove()
    assert traces() == before
    assert torch.equal(criterion(model(IMAGES), LABELS), F.cross_entropy(model(IMAGES), LABELS))
    GradientRectifier(model).remove()


@pytest.mark.parametrize("scope", ["head", "all"])
def test_a_step_keeps_nothing_alive(model, scope):
    criterion = GradientRectifier(model, LOWPASS, scope=scope)
    gc.disable()
    try:
        target = LABELS.clone()
        watched = weakref.ref(target)
        criterion(model(IMAGES), target).backward()
        del target
        assert watched() is None
    finally:
        gc.enable()


def test_rows_are_filtered_at_the_rate_rho_even_in_small_batches():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 5)).double()
    criterion = GradientRectifier(model, LOWPASS, rho=0.05)
    seen = ref.record_inputs(model)
    for _ in range(250):
        criterion(model(IMAGES[:8]), LABELS[:8]).backward()
    filtered = sum(int((~ref.clean_rows(IMAGES[:8], batch)).sum()) for batch in seen)
    assert filtered == criterion.stats(reset=True)["filtered_rows"]
    assert 70 < filtered < 130
    assert criterion.stats()["filtered_rows"] == 0


def test_start_step_counts_optimizer_steps(model):
    criterion = GradientRectifier(model, LOWPASS, rho=0.5, start_step=2)
    counts = []
    for _ in range(4):
        step(model, criterion, accumulation=2)
        counts.append((criterion.stats()["steps"], criterion.stats()["filtered_rows"] > 0))
    assert counts == [(0, False), (0, False), (1, True), (2, True)]


def test_start_epoch(model):
    criterion = GradientRectifier(model, LOWPASS, start_epoch=2)
    with pytest.raises(ValueError, match="set_epoch"):
        step(model, criterion)
    for epoch in range(4):
        criterion.set_epoch(epoch)
        step(model, criterion)
    assert criterion.stats()["steps"] == 2


def test_state_dict_resumes_the_same_run(model):
    criterion = GradientRectifier(model, LOWPASS, rho=0.5, start_step=1, seed=3)
    step(model, criterion)
    step(model, criterion)
    twin = copy.deepcopy(model)
    resumed = GradientRectifier(twin, LOWPASS, rho=0.5, start_step=1)
    resumed.load_state_dict(json.loads(json.dumps(criterion.state_dict())))
    step(model, criterion)
    step(twin, resumed)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    with pytest.raises(ValueError, match="newer"):
        resumed.load_state_dict({"format_version": 2})


@pytest.mark.parametrize("scope", ["head", "all"])
@pytest.mark.parametrize("cause", ["no clean row", "saturated", "nearly saturated"])
def test_without_a_usable_constraint_the_step_is_plain(scope, cause):
    model = ref.make_model(dtype=torch.float32)
    images = IMAGES.float()
    with torch.no_grad():
        model.head.bias[0] = {"no clean row": 0, "saturated": 1e4, "nearly saturated": 60}[cause]
    twin, loss = copy.deepcopy(model), nn.CrossEntropyLoss(label_smoothing=0.5)
    criterion = GradientRectifier(model, LOWPASS, criterion=loss, rho=float(cause == "no clean row"), scope=scope)
    seen = ref.record_inputs(model)
    criterion(model(images), LABELS * 0).backward()
    loss(twin(seen[0]), LABELS * 0).backward()
    assert torch.equal(ref.flat_gradient(model.parameters()), ref.flat_gradient(twin.parameters()))
    assert np.isfinite(list(criterion.stats().values())).all()


@pytest.mark.parametrize("ignored", [-100, 255])
def test_ignored_labels(model, ignored):
    twin = copy.deepcopy(model)
    labels = model(IMAGES).argmax(1).masked_fill(torch.arange(16) < 5, ignored)
    loss = nn.CrossEntropyLoss(label_smoothing=0.95, ignore_index=ignored)
    GradientRectifier(model, criterion=loss)(model(IMAGES), labels).backward()
    batches = [(IMAGES, labels, labels != ignored)]
    expected, conflict = ref.naive_gradient(twin, ref.scope_of(twin, "head")[1], batches, main=loss)
    assert conflict
    assert ref.relative_error(ref.flat_gradient(model.parameters()), expected) < 1e-8


@pytest.mark.parametrize("shape", [(16,), (16, 1)])
def test_single_logit_head(shape):
    model = ref.make_model(classes=1)
    twin, target = copy.deepcopy(model), (model(IMAGES) > 0).double() * 0.02 + 0.49
    criterion = GradientRectifier(model, criterion=nn.BCEWithLogitsLoss())
    criterion(model(IMAGES).view(shape), target.view(shape)).backward()
    expected, conflict = ref.naive_gradient(
        twin,
        ref.scope_of(twin, "head")[1],
        [(IMAGES, target, torch.ones(16).bool())],
        main=F.binary_cross_entropy_with_logits,
        constraint=lambda z, y: ref.soft_ece(torch.cat([0 * z, z], 1), (y[:, 0] > 0.5).long()),
    )
    assert conflict
    assert ref.relative_error(ref.flat_gradient(model.parameters()), expected) < 1e-8


def test_transformers_model_called_by_keyword():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(hidden_sizes=[8], depths=[1], embedding_size=8, num_labels=5))
    images = IMAGES.float()
    target = model(images).logits.softmax(1).detach() * 0.01 + 0.99 / 5
    criterion = GradientRectifier(model, LOWPASS, rho=0.2)
    criterion(model(pixel_values=images).logits, target).backward()
    assert criterion.stats()["filtered_rows"] > 0
    assert criterion.stats()["conflict_rate"] == 1


def test_timm_task_with_its_loss_replaced(model):
    twin, task = copy.deepcopy(model), timm.task.ClassificationTask(model, nn.CrossEntropyLoss(), verbose=False)
    own, keys = task.criterion, list(task.state_dict())
    rectifier = GradientRectifier(task, LOWPASS, criterion=DualFocalLoss(2), rho=0.3)
    assert list(task.state_dict()) == keys
    task.setup_ema()
    seen, target = ref.record_inputs(model), ref.conflicting_targets(twin(IMAGES))
    task(IMAGES, target)["loss"].backward()
    batches = [(seen[0], target, ref.clean_rows(IMAGES, seen[0]))]
    expected, conflict = ref.naive_gradient(twin, ref.scope_of(twin, "head")[1], batches, main=DualFocalLoss(2))
    assert conflict
    assert not batches[0][2].all()
    assert ref.relative_error(ref.flat_gradient(model.parameters()), expected) < 1e-8
    rectifier.remove()
    assert task.criterion is own


@pytest.mark.parametrize("kind", ["Logit", "Feature", "Token"])
def test_timm_distillation_tasks(kind):
    student = ref.make_model("deit" if kind == "Token" else "vit", torch.float32)
    target = ref.conflicting_targets(student(IMAGES.float()))
    task = getattr(timm.task, f"{kind}DistillationTask")(student, ref.make_model("vit", torch.float32), verbose=False)
    rectifier = GradientRectifier(task, LOWPASS, rho=0.3)
    task(IMAGES.float(), target)["loss"].backward()
    assert rectifier.stats()["filtered_rows"] > 0
    assert rectifier.stats()["cosine"] != 0


def train(model, loss, steps, fused=False):
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for _ in range(steps):
        loss(model.forward(IMAGES) if loss is F.nll_loss else model(IMAGES), LABELS).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("bypass", ["other loss", "no hooks", "eval mode", "around the task"])
def test_training_without_the_rectifier_stops_before_its_second_step(model, bypass, fused):
    attached_to = timm.task.ClassificationTask(model, verbose=False) if bypass == "around the task" else model
    criterion = GradientRectifier(attached_to, LOWPASS)
    model.train(bypass != "eval mode")
    loss = {"eval mode": criterion, "no hooks": F.nll_loss}.get(bypass, F.cross_entropy)
    train(model, loss, 1, fused)
    with pytest.warns(UserWarning, match="never fired"):
        criterion.stats()
    with pytest.raises(ValueError, match="training without FGR"):
        train(model, loss, 1, fused)
    with pytest.warns(UserWarning, match="never fired"):
        criterion.remove()
    train(model, loss, 2, fused)


@pytest.mark.parametrize(("fused", "steps"), [(False, 4), (True, 55)])
def test_a_loop_that_stays_in_eval_mode_after_validating_stops(fused, steps):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 5)).double()
    criterion = GradientRectifier(model, LOWPASS)
    train(model, criterion, 2, fused)
    with pytest.raises(ValueError, match="training without FGR"):
        train(model.eval(), criterion, steps, fused)


@pytest.mark.filterwarnings("error")
def test_passes_that_do_not_train_and_a_few_steps_on_another_loss_are_ordinary(model):
    criterion, weights = GradientRectifier(model, LOWPASS), copy.deepcopy(model.state_dict())
    model(IMAGES)
    for _ in range(3):
        model.load_state_dict(weights)
        for training in (False, False, True, True, True):  # saliency maps, and adversarial examples
            F.cross_entropy(model.train(training)(IMAGES), LABELS).backward()
        step(model, criterion)
        train(model, F.cross_entropy, 1)
    assert criterion.stats()["steps"] == 3


def test_any_loss_will_do_before_start_epoch(model):
    criterion = GradientRectifier(model, LOWPASS, start_epoch=1)
    criterion.set_epoch(0)
    train(model, F.cross_entropy, 3)
    criterion.set_epoch(1)
    train(model, criterion, 2)
    assert criterion.stats()["steps"] == 2


def test_says_so_at_the_end_if_it_was_never_even_called(caplog):
    gc.collect()
    caplog.clear()
    GradientRectifier(nn.Linear(2, 2))
    gc.collect()
    assert "never fired" in caplog.text


@pytest.mark.parametrize(
    ("attach", "message"),
    [
        (lambda m: GradientRectifier(m, rho=1.5), "rho"),
        (lambda m: GradientRectifier(m, rho=float("nan")), "rho"),
        (lambda m: GradientRectifier(m, DCTLowPass(p=0.05)), "rho=0.05"),
        (lambda m: GradientRectifier(m, nn.CrossEntropyLoss()), "criterion="),
        (lambda m: GradientRectifier(m, scope="tail"), "scope must"),
        (lambda m: GradientRectifier(m, scope=[nn.Linear(2, 2)]), "not a parameter of the model"),
        (lambda m: GradientRectifier(m, scope=[]), "empty"),
        (lambda m: GradientRectifier(ref.make_model(classes=0)), "No classifier head"),
        (lambda m: GradientRectifier(nn.LSTM(2, 2)), "No classifier head"),
        (lambda m: (m.head.requires_grad_(False), GradientRectifier(m)), "frozen"),
        (lambda m: GradientRectifier(m, task="binary"), "task must be"),
        (lambda m: (GradientRectifier(m), GradientRectifier(m)), "already attached"),
        (lambda m: (GradientRectifier(m), GradientRectifier(timm.task.ClassificationTask(m))), "already attached"),
        (lambda m: GradientRectifier("resnet18"), "model or a timm task"),
    ],
)
def test_refused_when_attaching(model, attach, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attach(model)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m, c: c(m(IMAGES), LABELS + 1), "Label 5 is out of range"),
        (lambda m, c: c(m(IMAGES), torch.ones(16, 5)), "multi-label"),
        (lambda m, c: c(m(IMAGES), LABELS, domains=LABELS), "num_domains"),
        (lambda m, c: m(IMAGES * 255), "range does not fit"),
        (lambda m, c: m({"patches": IMAGES}), "NaFlex"),
        (lambda m, c: c(m(IMAGES) + m(IMAGES), LABELS), "two forward passes"),
        (lambda m, c: c(m(IMAGES)[:8], LABELS[:8]), "saw 16 samples"),
        (lambda m, c: c(m.forward(IMAGES), LABELS), "do not come from"),
        (lambda m, c: (m.reset_classifier(3), m(IMAGES)), "after replacing the head"),
        (lambda m, c: c(checkpoint(m, IMAGES, use_reentrant=False), LABELS).backward(), "Checkpoint its blocks"),
    ],
)
def test_refused_at_the_first_step(model, use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use(model, GradientRectifier(model, LOWPASS))


def test_normalised_batch_needs_the_mean_but_random_erasing_is_fine(model):
    rectifier = GradientRectifier(model, DCTLowPass())
    with pytest.raises(ValueError, match="mean and std"):
        model(IMAGES)
    rectifier.remove()
    erased = timm.data.random_erasing.RandomErasing(1.0, mode="pixel", device="cpu")(torch.rand(16, 3, 16, 16) * 2 - 1)
    GradientRectifier(model, DCTLowPass(mean=0.5, std=0.5))
    assert model(erased.double()).isfinite().all()


@pytest.mark.parametrize("images", [torch.rand_like(IMAGES), torch.randint(150, 256, IMAGES.shape).double() / 255])
def test_images_that_were_never_normalised_are_refused(model, images):
    GradientRectifier(model, DCTLowPass(mean=0.5, std=0.5))
    with pytest.raises(ValueError, match="do not look normalised"):
        model(images)


@pytest.mark.parametrize(("darkest", "mixed"), [(128, False), (150, True)])
def test_pale_images_that_have_no_negative_value_after_normalising_are_fine(model, darkest, mixed):
    images = torch.randint(darkest, 256, IMAGES.shape).double() / 127.5 - 1
    images[:, :, :4] = 0  # erased
    criterion = GradientRectifier(model, DCTLowPass(mean=0.5, std=0.5))
    criterion(model(images.lerp(images.flip(0), 0.3 * mixed)), LABELS).backward()
    assert criterion.stats()["steps"] == 1


def test_a_hidden_layer_named_fc_is_not_taken_for_the_head():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.out = nn.Linear(4, 8), nn.Parameter(torch.ones(8, 3))

        def forward(self, x):
            return self.fc(x) @ self.out

    model = Net()
    GradientRectifier(model)
    with pytest.raises(ValueError, match="real head as scope="):
        model(torch.rand(2, 4))


def test_gradients_of_one_loaded_checkpoint_after_another_are_no_training(model):
    criterion, checkpoints = GradientRectifier(model, LOWPASS), []
    for _ in range(5):
        train(model, criterion, 1)
        checkpoints.append(copy.deepcopy(model.state_dict()))
    for weights in checkpoints:  # as for a saliency map or an attack on each
        model.load_state_dict(weights)
        F.cross_entropy(model.eval()(IMAGES), LABELS).backward()
    with pytest.raises(ValueError, match="training without FGR"):
        train(model, F.cross_entropy, 4)


def test_any_loss_will_do_in_a_run_that_is_resumed_before_start_epoch(model):
    first = GradientRectifier(copy.deepcopy(model), start_epoch=1)
    first.set_epoch(0)
    criterion = GradientRectifier(model, LOWPASS, start_epoch=1)
    criterion.load_state_dict(first.state_dict())
    train(model, F.cross_entropy, 3)
    criterion.set_epoch(1)
    train(model, criterion, 2)
    assert criterion.stats()["steps"] == 2
    first.remove()
