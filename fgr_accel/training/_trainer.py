"""A transformers `Trainer` as the host. The changes are to the one instance, and come off cleanly."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from transformers import TrainerCallback

from fgr_accel.training._hosts import Hook, Hooks, Host


class _Clock(TrainerCallback):
    def __init__(self, tell: Callable[[int, int, int], None]) -> None:
        self.tell = tell

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.tell(state.global_step, int((state.epoch or 0) + 1e-9), args.gradient_accumulation_steps)


def _without_domain(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, {key: value for key, value in kwargs.items() if key != "domain"}


class TrainerHost(Host):
    """The Trainer's own counters say where the run is, so a checkpoint needs nothing of the rectifier's."""

    def __init__(self, trainer: Any) -> None:
        if trainer.model_init is not None:
            raise ValueError("With model_init, train() builds another model than the one attached to. Pass model=.")
        if trainer.is_deepspeed_enabled:
            raise ValueError("GradientRectifier does not support DeepSpeed. Use DDP, or FSDP2 (fsdp_version: 2).")
        if trainer.args.n_gpu > 1:
            raise ValueError("On several GPUs this Trainer would use DataParallel. Start it with `accelerate launch`.")
        super().__init__(trainer.model)
        self.trainer, self.has_loss, self.criterion = trainer, True, None

    def own_criterion(self) -> Any:
        return nn.CrossEntropyLoss()

    def replace_criterion(self, criterion: Any) -> None:
        self.criterion = criterion

    def _connect(self, hooks: Hooks) -> None:
        trainer, clock = self.trainer, _Clock(hooks.tell)
        own_loss, own_log = trainer.compute_loss, trainer.log

        def compute_loss(model: Any, inputs: Any, return_outputs: bool = False, **options: Any) -> Any:
            inputs, domains = dict(inputs), inputs.get("domain")
            if not model.training:
                return own_loss(model, inputs, return_outputs=return_outputs, **options)
            if (labels := inputs.get("labels")) is None:
                raise ValueError(f"The batch has no labels, only {list(inputs)}. Name the column `labels` or `label`.")
            if labels.ndim == 2 and not labels.is_floating_point() and labels.shape[1] > 1:
                raise ValueError(
                    "A multi-label task has no top-label confidence to calibrate. FGR needs one label a row."
                )
            inputs = (hooks.before(model, (), inputs) or ((), inputs))[1]
            result = own_loss(model, inputs, return_outputs=True, **options)
            if not isinstance(result, tuple | list):
                raise ValueError(
                    "FGR needs the logits. End compute_loss with: return (loss, outputs) if return_outputs else loss"
                )
            loss, outputs = result
            # In a tuple, the model's own loss comes first.
            logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[int(outputs[0].ndim == 0)]
            share = self._share(options.get("num_items_in_batch"))
            if self.criterion is not None:
                loss = self.criterion(logits, labels) * share
            hooks.after(model, (None, labels), {"domains": domains}, {"output": logits, "loss": loss, "share": share})
            return (loss, outputs) if return_outputs else loss

        def log(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            if "loss" in logs and (figures := hooks.stats(reset=True))["steps"]:
                logs |= {f"fgr_{name}": value for name, value in figures.items() if name != "steps"}
            own_log(logs, *args, **kwargs)

        for name, function in (("compute_loss", compute_loss), ("log", log)):
            undo = (setattr, trainer, name, vars(trainer)[name]) if name in vars(trainer) else (delattr, trainer, name)
            self.changes.callback(*undo)
            setattr(trainer, name, function)
        if hooks.wants_domains:  # the column stays in the batch for a subclass's compute_loss, but is not the model's
            self.changes.enter_context(self.model.register_forward_pre_hook(Hook(_without_domain), with_kwargs=True))
        trainer.add_callback(clock)
        self.changes.callback(trainer.remove_callback, clock)

    def _share(self, items: Any) -> float:
        """What `compute_loss` must multiply a mean by: `training_step` divides for accumulation only in some cases."""
        trainer = self.trainer
        scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if scaled is None:
            scaled = (trainer.model_accepts_loss_kwargs and items is not None) or trainer.compute_loss_func is not None
        return 1 / trainer.current_gradient_accumulation_steps if scaled else 1.0
