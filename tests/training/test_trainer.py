import warnings

import pytest
import torch
from torch.nn import functional as F
from transformers import ConvNextConfig, ConvNextForImageClassification

from fgr_accel import GradientRectifier
from fgr_accel.losses import CLOvE
from fgr_accel.training import PCGrad
from tests.training import reference as ref, stacks


def summed(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits, labels, label_smoothing=0.95, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize("loss", ["smoothing", "function"])
@pytest.mark.parametrize("rule", [None, PCGrad()])
def test_the_trainers_own_loss_is_kept_however_it_is_scaled(tmp_path, loss, rule):
    expected = stacks.with_accelerate(2, rule=rule)
    trainer = stacks.make_trainer(tmp_path, accumulation=2, label_smoothing_factor=0.95 * (loss == "smoothing"))
    trainer.compute_loss_func = summed if loss == "function" else None
    stacks.attach(trainer, criterion=None, rule=rule)
    trainer.train()
    assert (stacks.change(trainer.model) - expected).abs().max() < 1e-6


def test_logs_evaluation_and_removal(tmp_path):
    trainer = stacks.make_trainer(tmp_path, logging_steps=1, num_train_epochs=2)
    before, own = trainer.evaluate()["eval_loss"], (set(vars(trainer)), len(trainer.callback_handler.callbacks))
    rectifier = stacks.attach(trainer, start_epoch=1)
    assert trainer.evaluate()["eval_loss"] == before
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert ["fgr_conflict_rate" in entry for entry in logs] == [False, False, True, True]
    assert logs[2]["fgr_filtered_rows"] > 0
    rectifier.remove()
    assert not {"log", "compute_loss"} & set(vars(trainer))
    assert len(trainer.callback_handler.callbacks) == own[1]


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    ends = []
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        # Not the ViT, whose weights transformers 5.27 saves under other names than its Trainer resumes from.
        torch.manual_seed(len(ends))
        model = ConvNextForImageClassification(ConvNextConfig(num_stages=1, hidden_sizes=[8], depths=[1], num_labels=5))
        trainer = stacks.make_trainer(tmp_path, model, 2, num_train_epochs=3, save_strategy="steps", save_steps=3)
        stacks.attach(trainer, scope="all", refresh=3)
        trainer.train(checkpoint)
        ends.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert torch.equal(*ends)


@pytest.mark.parametrize("scope", ["head", "all"])
def test_lora_with_gradient_checkpointing(tmp_path, scope, monkeypatch):
    import peft

    def lora():
        names = [name for name, _ in stacks.make_model().named_modules() if name.endswith(("query", "q_proj"))]
        config = peft.LoraConfig(
            r=2, lora_alpha=1, target_modules=names, modules_to_save=["classifier"], init_lora_weights=False
        )
        return peft.get_peft_model(stacks.make_model(), config)

    if scope == "head":
        monkeypatch.delattr("fgr_accel.training._graph.gradients_from")
    trainer = stacks.make_trainer(tmp_path, lora(), max_steps=1, max_grad_norm=0, gradient_checkpointing=True)
    stacks.attach(trainer, scope=scope, rho=0)
    trainer.train()
    twin = stacks.Plain(lora())
    names = {name for name, _ in twin.named_parameters() if scope == "all" or "classifier" in name}
    batch = stacks.IMAGES[:16], stacks.LABELS[:16], torch.ones(16).bool()
    expected, conflict = ref.naive_gradient(twin, names, [batch], stacks.main_loss)
    moved = torch.cat([(a - b).flatten() for a, b in zip(twin.parameters(), trainer.model.parameters(), strict=True)])
    assert conflict
    assert (moved - stacks.LR * expected).abs().max() < 1e-6


def test_domains_come_from_the_batch(tmp_path):
    trainer = stacks.make_trainer(tmp_path, extra=lambda row: {"domain": row % 2}, remove_unused_columns=False)
    stacks.attach(trainer, num_domains=2)
    trainer.train()
    assert ref.relative_error(stacks.change(trainer.model), stacks.by_hand()) > 1e-3
    trainer = stacks.make_trainer(tmp_path, extra=lambda row: {"domain": row % 2})
    stacks.attach(trainer, num_domains=2)
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        trainer.train()


def test_a_subclass_keeps_its_domain_column_and_must_return_the_outputs(tmp_path):
    def compute_loss(model, inputs, return_outputs=False, **_):
        outputs = model(inputs["pixel_values"])
        loss = F.cross_entropy(outputs.logits, inputs["labels"]) + CLOvE()(
            outputs.logits, inputs["labels"], inputs.pop("domain")
        )
        return (loss, outputs) if return_outputs and careful else loss

    trainer = stacks.make_trainer(tmp_path, extra=lambda row: {"domain": row % 2}, remove_unused_columns=False)
    trainer.compute_loss, careful = compute_loss, True
    rectifier = stacks.attach(trainer, criterion=None, num_domains=2)
    trainer.train()
    assert rectifier.state_dict()["step"] == 2
    careful = False
    with pytest.raises(ValueError, match="if return_outputs else loss"):
        trainer.train()


def test_refusals(tmp_path):
    for name, value, message in (
        ("model_init", stacks.make_model, "model_init"),
        ("is_deepspeed_enabled", True, "DeepSpeed"),
    ):
        trainer = stacks.make_trainer(tmp_path)
        setattr(trainer, name, value)
        with pytest.raises(ValueError, match=message):
            GradientRectifier(trainer)


def test_a_second_trainer_stops_until_it_has_a_rectifier_of_its_own(tmp_path):
    first = stacks.make_trainer(tmp_path)
    stacks.attach(first)
    first.train()
    first.model.train()(stacks.IMAGES)  # a forward pass alone is no training
    second, before = stacks.make_trainer(tmp_path, first.model, logging_steps=1), stacks.change(first.model)
    with pytest.raises(ValueError, match="training without FGR"):
        second.train()
    assert torch.equal(stacks.change(first.model), before)
    stacks.attach(second)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*FGR")
        second.train()
    assert "fgr_conflict_rate" in second.state.log_history[0]
    assert "compute_loss" not in vars(first)


def test_a_backward_pass_outside_the_trainer_is_no_training(tmp_path):
    trainer = stacks.make_trainer(tmp_path, logging_steps=1)
    stacks.attach(trainer)
    for _ in range(2):  # a check that gradients flow before training, and a saliency map after it
        trainer.model.train()(stacks.IMAGES).logits.sum().backward()
        trainer.train()
    assert "fgr_conflict_rate" in trainer.state.log_history[0]
