"""Attaches a rectifier to a transformers `Trainer`. The changes are to the one instance, and come off cleanly."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from fgr_accel._core import torch_private
from fgr_accel.training._hosts import Hook, Host


class _Clock(TrainerCallback):
    def __init__(self, set_position: Callable[[int, int, int], None]) -> None:
        self.set_position = set_position

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.set_position(state.global_step, int((state.epoch or 0) + 1e-9), args.gradient_accumulation_steps)


class TrainerHost(Host):
    """The Trainer's own counters say where the run is, so a checkpoint needs nothing of the rectifier's."""

    def __init__(self, trainer: Any) -> None:
        if trainer.model_init is not None:
            raise ValueError("With model_init, train() builds another model than the one attached to. Pass model=.")
        if trainer.is_deepspeed_enabled:
            raise ValueError("GradientRectifier does not support DeepSpeed. Use DDP, or FSDP2 (fsdp_version: 2).")
        if trainer.args.n_gpu > 1:
            raise ValueError("On several GPUs this Trainer would use DataParallel. Start it with `accelerate launch`.")
        self.trainer = trainer
        super().__init__(trainer.model)
        self.has_loss, self.criterion, self._in_own_step = True, None, False

    def replace_criterion(self, criterion: Any) -> None:
        self.criterion = criterion

    def _may_replace(self, earlier: Host) -> bool:
        """A script may hand its model to a new Trainer for a second stage, without having kept the first rectifier."""
        return isinstance(earlier, TrainerHost) and earlier.trainer is not self.trainer

    def _connect(self) -> None:
        trainer, clock = self.trainer, _Clock(self.hooks.set_position)
        self._trainers_loss, self._trainers_log = trainer.compute_loss, trainer.log
        for name, function in (("compute_loss", self._compute_loss), ("log", self._log)):
            if name in vars(trainer):
                self.changes.callback(setattr, trainer, name, vars(trainer)[name])
            else:
                self.changes.callback(delattr, trainer, name)
            setattr(trainer, name, function)
        self.changes.enter_context(self.model.register_forward_pre_hook(Hook(self._before_model), with_kwargs=True))
        trainer.add_callback(clock)
        self.changes.callback(trainer.remove_callback, clock)

    def _compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **options: Any) -> Any:
        inputs, domains = dict(inputs), inputs.get("domain")
        if not model.training:
            return self._trainers_loss(model, inputs, return_outputs=return_outputs, **options)
        labels = _labels_of(inputs)
        if changed := self.hooks.before_forward(model, (), inputs):
            _, inputs = changed
        self._in_own_step = True
        try:
            result = self._trainers_loss(model, inputs, return_outputs=True, **options)
        finally:
            self._in_own_step = False
        if not isinstance(result, tuple | list):
            raise ValueError(
                "FGR needs the logits. End compute_loss with: return (loss, outputs) if return_outputs else loss"
            )
        loss, outputs = result
        # In a tuple, the model's own loss comes first.
        logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[int(outputs[0].ndim == 0)]
        share = torch_private.trainer_loss_share(self.trainer, options.get("num_items_in_batch"))
        if self.criterion is not None:
            loss = self.criterion(logits, labels) * share
        if self.hooks.after_forward(logits):
            loss = self.hooks.after_loss(logits, labels, domains, loss, share)
        return (loss, outputs) if return_outputs else loss

    def _log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (stats := self.hooks.stats(reset=True))["steps"]:
            logs |= {f"fgr_{name}": value for name, value in stats.items() if name != "steps"}
        self._trainers_log(logs, *args, **kwargs)

    def _before_model(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_own = self._in_own_step or self.trainer.is_in_train
        self.hooks.watchdog.in_other_trainer = module.training and not is_own and _is_in_a_training_step()
        if self.hooks.wants_domains:  # the column stays in the batch for a subclass's compute_loss
            kwargs = {key: value for key, value in kwargs.items() if key != "domain"}
        return args, kwargs


def _is_in_a_training_step() -> bool:
    """Whether some Trainer is calling the model. Only the call stack shows that, and a compiled graph has none."""
    if torch.compiler.is_compiling():
        return True
    return any(frame.f_code.co_name == "training_step" for frame, _ in traceback.walk_stack(None))


def _labels_of(inputs: dict[str, Any]) -> Tensor:
    if (labels := inputs.get("labels")) is None:
        raise ValueError(f"The batch has no labels, only {list(inputs)}. Name the column `labels` or `label`.")
    return labels
