import copy

import pytest
import timm.task
import torch
import transformers
from torch import nn

from fgr_accel import GradientRectifier, RandomPerturbation
from fgr_accel.losses import SoftECE
from tests.hub.models import make

SOFT_ECE = SoftECE(task="multilabel")


def test_soft_ece_is_its_definition():
    logits, target = torch.randn(20, 3, dtype=torch.float64), torch.randint(2, (20, 3))
    target[0, 0] = -100
    risk, present = logits.sigmoid().flatten()[1:], target.flatten()[1:]
    weights = torch.exp(-((risk[:, None] - torch.linspace(0, 1, 15)) ** 2) / 0.1)
    weights /= weights.sum(1, keepdim=True)
    gaps = (present - risk) @ weights / weights.sum(0)
    assert SOFT_ECE(logits, target) == pytest.approx(float((weights.mean(0) @ gaps**2).sqrt()), rel=1e-5)


def gradient(loss, layer):
    return torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True)]
    )


@pytest.mark.parametrize("host", ["loop", "timm", "trainer"])
def test_the_gradient_is_that_of_two_passes(host, tmp_path):
    """A heavy weight on the positives pushes risks up that are too high already, so the two gradients conflict."""
    model = make("transformers" if host == "trainer" else "timm")[0].train()
    images, target = torch.rand(32, 3, 16, 16), (torch.rand(32, 3) < 0.2).float()
    criterion, plain = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(30.0)), copy.deepcopy(model)
    logits = plain(images).logits if host == "trainer" else plain(images)
    head, plain_head = (side.classifier if host == "trainer" else side.fc for side in (model, plain))
    main, constraint = (gradient(loss(logits, target), plain_head) for loss in (criterion, SOFT_ECE))
    assert main @ constraint < 0

    if host == "loop":
        rectifier = GradientRectifier(model, criterion=criterion, task="multilabel")
        rectifier(model(images), target).backward()
    elif host == "timm":
        task = timm.task.MultiLabelClassificationTask(model, criterion)
        GradientRectifier(task)
        task(images, target)["loss"].backward()
    else:
        model.config.problem_type = "multi_label_classification"
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
        GradientRectifier(trainer, criterion=criterion)
        trainer.compute_loss(model, {"pixel_values": images, "labels": target}).backward()
    found = torch.cat([parameter.grad.flatten() for parameter in head.parameters()])
    assert torch.allclose(found, main - (main @ constraint) / (constraint @ constraint) * constraint, atol=1e-4)


def test_the_default_loss_is_binary_cross_entropy():
    model, target = make("timm")[0].train(), torch.randint(2, (16, 3))
    criterion = GradientRectifier(model, RandomPerturbation(), task="multilabel")
    logits = model(torch.rand(16, 3, 16, 16))
    loss = criterion(logits, target)
    loss.backward()
    assert loss.item() == pytest.approx(nn.BCEWithLogitsLoss()(logits, target.float()).item())
    assert criterion.stats()["filtered_rows"] > 0
    with pytest.raises(ValueError, match="both the rectifier and its SoftECE"):
        GradientRectifier(make("timm")[0], constraint=SoftECE(), task="multilabel")
