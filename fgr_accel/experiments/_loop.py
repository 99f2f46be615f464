"""Trains one method and seed, an epoch at a time, so that a killed run resumes with the same result."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import timm.optim
import torch
from accelerate.utils import broadcast_object_list, set_seed
from torch import Tensor, nn
from tqdm.auto import tqdm

from fgr_accel._core.models import find_head, logits_of
from fgr_accel.experiments import _state
from fgr_accel.experiments._batches import TrainingBatches
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._folder import RunFolder, exclusive
from fgr_accel.experiments._methods import METHODS, Method, method_info
from fgr_accel.experiments._objectives import Penalty
from fgr_accel.training import GradientRectifier

_LARGE_GAP = 0.1


class Training:
    """One method, γ and seed.

    Attributes:
        model: The model, without the wrappers for several processes and for compiling.
        log: One entry for each finished epoch.
        outcome: After `run`, the log's entry for the chosen epoch, with the validation metrics of the final weights.
    """

    def __init__(self, folder: RunFolder, method: Method, gamma: float | None, seed: int) -> None:
        self.task, self.config, self.accelerator = folder.task, folder.task.config, folder.task.accelerator
        self.method, self.gamma, self.seed = method, gamma, seed
        self.name = folder.training_label(method.name, gamma, seed)
        self.path = folder.training(method.name, gamma, seed)
        self.common_start = folder.common_start(method, gamma, seed)
        self.start_epoch = method.start(self.config.method_args, self.config.fgr_start)
        self.log: _state.Log = []
        self.outcome: dict[str, Any] = {}

        self.accelerator.free_memory()
        set_seed(seed)
        model = self.task.new_model().to(self.accelerator.device)
        self.objective = self.task.objective(method, gamma)
        if self.task.first_head is not None:
            self.task.first_head.start(model, self.objective.class_weights)
        if isinstance(self.objective.loss, nn.Module):
            self.objective.loss.to(self.accelerator.device)
        self.rectifier = self._attach_rectifier(model)
        self.batches = TrainingBatches(self.task, method, seed)
        self.prepared, self.optimizer = self.accelerator.prepare(model, create_optimizer(model, self.config))
        self.model: nn.Module = self.accelerator.unwrap_model(self.prepared, keep_torch_compile=False)

    def _attach_rectifier(self, model: nn.Module) -> GradientRectifier | None:
        if self.method.view is None:
            return None
        view, rho = self.method.view.make(self.task, self.method.resolved_settings(self.config.method_args))
        return GradientRectifier(
            model,
            view,
            criterion=self.objective.loss,
            rule=self.objective.rule,
            rho=rho,
            scope=self.config.scope,
            refresh=self.config.refresh,
            start_epoch=self.start_epoch,
            seed=self.seed,
        )

    def run(self) -> None:
        """Train the epochs that are not stored yet, and leave the model with the weights of the chosen epoch."""
        with ExitStack() as held:
            if self.rectifier is not None:
                held.callback(self.rectifier.remove)
            if self.config.cudnn_benchmark:
                held.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = True
            held.enter_context(exclusive(self.path, self.accelerator))
            self._resume()
            for epoch in range(len(self.log), self.config.epochs):
                if self.common_start is not None and epoch == self.config.fgr_start:
                    _state.share(self.accelerator, self.path, self.common_start)
                self.log.append(self._run_epoch(epoch))
                self._report()
                _state.save(self.accelerator, self.model, self.path, self.log, self.rectifier, self.config.select)
        if self.config.select != "last":
            self.model.load_state_dict(_state.best_weights(self.path, self.log))
        self.log = broadcast_object_list([self.log])[0]  # every process must take the same decisions from it
        self.outcome = _state.chosen(self.log, self.config.select)
        if self.task.first_head is not None:
            self._hold_floor()

    def _hold_floor(self) -> None:
        share = self.task.first_head.hold_floor(self.model, self.objective.class_weights, self.outcome)
        self.outcome = self.outcome | {"fine_tuning_kept": share}
        if share < 1:
            self.outcome |= self.task.validate(self.model)
            advice = "" if share > 0.5 else " Little or none of its training is left, so try a lower --lr."
            self.task.say(
                f"{self.name} ended below its first head on the validation images, so it keeps {share:.0%} of the "
                f"change in its weights: {self.task.describe_validation(self.outcome)}.{advice}"
            )

    def _resume(self) -> None:
        stored = _state.resume(self.accelerator, self.path, self.common_start)
        if stored is None:
            return
        self.log = stored["epochs"]
        if self.rectifier is not None and stored["rectifier"]:
            self.rectifier.load_state_dict(stored["rectifier"])
        self.task.say(f"{self.name}: {len(self.log)} of {self.config.epochs} epochs are already done")

    def _run_epoch(self, epoch: int) -> dict[str, Any]:
        """Train and validate. Returns the log's entry."""
        began = time.perf_counter()
        # All randomness derives from the seed and the epoch, so no generator's state need be stored.
        set_seed(int(np.random.SeedSequence([self.seed, epoch, self.accelerator.process_index]).generate_state(1)[0]))
        if self.rectifier is not None:
            self.rectifier.set_epoch(epoch)
        with ExitStack() as hooks:
            try:
                loss = self._train(epoch, self._penalty(epoch, hooks))
            except torch.OutOfMemoryError:
                raise ValueError(
                    f"{self.name} ran out of the device's memory. Halve --batch-size and double --accumulation, give "
                    "--mixed-precision bf16, or leave this method out."
                ) from None
        entry = {"epoch": epoch + 1, "loss": loss, **self.task.validate(self.prepared)}
        if self.rectifier is not None and epoch >= self.start_epoch:
            entry |= self.rectifier.stats(reset=True)
        return entry | {"seconds": time.perf_counter() - began}

    def _penalty(self, epoch: int, hooks: ExitStack) -> Penalty | None:
        """The penalty over domains that applies in this epoch, if any."""
        method, config = self.method, self.config
        if method.base is not None and epoch < (config.fgr_start or 0):
            method = method_info(method.base)
        if (name := method.penalty or config.penalty) is None:
            return None
        settings = METHODS[name].resolved_settings(config.method_args)
        return Penalty(name, settings, self.model, hooks, regression=self.task.is_regression)

    def _train(self, epoch: int, penalty: Penalty | None) -> float:
        """One pass over the training set. Returns the mean loss."""
        self.prepared.train()
        if self.config.freeze_backbone:  # its batch statistics stay frozen too
            for child in self.model.children():
                child.eval()
            for head in find_head(self.model):
                head.train()
        if self.config.head_first:  # the head was fitted to the pretrained batch statistics
            for module in self.model.modules():
                if hasattr(module, "running_mean"):
                    module.eval()
        total: Tensor | float = 0.0
        quiet = None if self.accelerator.is_local_main_process else True
        batches = self.batches.of_epoch(epoch, by_domain=penalty is not None)
        steps = len(self.batches)
        title = f"{self.name}, epoch {epoch + 1} of {self.config.epochs}"  # the time left is that of all epochs
        bar = tqdm(batches, title, steps * self.config.epochs, leave=False, initial=steps * epoch, disable=quiet)
        for index, batch in enumerate(bar):
            rate = learning_rate(self.config, epoch + (index + 0.5) / len(self.batches))
            for group in self.optimizer.param_groups:
                group["lr"] = group["lr_scale"] * rate
            total = total + self._step(batch, penalty)
        mean = float(self.accelerator.reduce(total, "mean")) / len(self.batches)
        if not math.isfinite(mean):
            raise ValueError(f"The loss became {mean} in epoch {epoch + 1}. Lower --lr.")
        return mean

    def _step(self, batch: Any, penalty: Penalty | None) -> Tensor:
        inputs, labels, domains = batch
        criterion = self.objective.loss if self.rectifier is None else self.rectifier
        with self.accelerator.accumulate(self.prepared):
            inputs, labels = self.objective.mix(inputs, labels)
            logits = logits_of(self.prepared(self.task.training_inputs(inputs)))
            loss = criterion(logits, labels)
            if penalty is not None:
                loss = loss + penalty(logits, labels, domains)
            self.accelerator.backward(loss)
            if self.accelerator.sync_gradients and self.config.clip_norm:
                self.accelerator.clip_grad_norm_(self.prepared.parameters(), self.config.clip_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()

    def _report(self) -> None:
        entry = self.log[-1]
        self.accelerator.log({f"{self.name}/{key}": value for key, value in entry.items()}, step=entry["epoch"])
        summary = f"loss {entry['loss']:.3f}, {self.task.describe_validation(entry)}"
        self.task.say(f"{self.name} epoch {entry['epoch']}/{self.config.epochs}: {summary}")


def create_optimizer(model: Any, config: Config) -> Any:
    groups = parameter_groups(model, config)
    return timm.optim.create_optimizer_v2(groups, config.optimizer, config.lr, **config.optimizer_args)


def parameter_groups(model: Any, config: Config) -> list[dict[str, Any]]:
    """timm's groups for weight decay. A new head on trained weights has further to go, so it learns faster."""
    new_head = set()
    if config.pretrained and not config.freeze_backbone:
        new_head = {parameter for part in find_head(model) for parameter in part.parameters()}
    exempt: set[str] = getattr(model, "no_weight_decay", set)()
    groups = []
    for group in timm.optim.param_groups_weight_decay(model, config.weight_decay, no_weight_decay_list=exempt):
        if config.decay_all:
            group["weight_decay"] = config.weight_decay
        backbone = [parameter for parameter in group["params"] if parameter not in new_head]
        head = [parameter for parameter in group["params"] if parameter in new_head]
        for parameters, scale in ((backbone, 1), (head, config.head_lr_scale)):
            if parameters:
                groups.append(group | {"params": parameters, "lr_scale": scale})
    return groups


def learning_rate(config: Config, epochs_done: float) -> float:
    warmup = min(epochs_done / config.warmup_epochs, 1) if config.warmup_epochs else 1
    if config.milestones:
        decay = 0.1 ** sum(epochs_done >= milestone for milestone in config.milestones)
    elif config.lr_decay:
        decay = config.lr_decay ** int(epochs_done)
    else:
        decay = (1 + math.cos(math.pi * epochs_done / config.epochs)) / 2
    return (config.lr or 0) * warmup * decay


@dataclass
class TrainedModel:
    """What `Experiment.train` returns.

    Attributes:
        method: The name of the training method.
        seed: The seed.
        model: The trained module, on the device. With `cache_features` it is the head alone.
        record: What results.json says of the training: the chosen `gamma`, each candidate's `validation` metrics, and
            the seconds that it took.
    """

    method: str
    seed: int
    model: nn.Module
    record: dict[str, Any]


def train_best(folder: RunFolder, method: Method, seed: int) -> TrainedModel:
    """Train, or load what is trained. Of several γ, the one with the lowest validation ECE is kept."""
    config = folder.task.config
    candidates: list[Any] = sorted(set(config.gamma)) if method.searches_gamma else [None]
    tried: list[dict[str, Any]] = []
    epochs: _state.Log = []
    best: dict[str, Any] = {}
    for gamma in candidates:
        training = Training(folder, method, gamma, seed)
        training.run()
        epochs += training.log
        tried.append({"gamma": gamma, **training.outcome})
        if best and tried[-1]["ece"] >= best["ece"]:
            break
        best, weights = tried[-1], _state.copy_weights(training.model)
        # A larger γ only lowers the confidence, so the search ends once that is too low.
        if gamma is None or best["overconfidence"] <= 0:
            break
        if gamma != candidates[-1]:
            del training  # its memory is needed for the next one
    training.model.load_state_dict(weights)
    if method.searches_gamma and abs(gap := best["overconfidence"]) > _LARGE_GAP:
        folder.task.say(
            f"Without its calibrator, {method.name} is {'under' if gap < 0 else 'over'}-confident by {abs(gap):.0%} on "
            f"validation images. {'Lower' if gap < 0 else 'Raise'} --gamma from {best['gamma']:g}."
        )
    record = {
        "gamma": best["gamma"],
        "validation": tried,
        "training_seconds": sum(entry["seconds"] for entry in epochs),
        "shared_seconds": sum(entry["seconds"] for entry in epochs if entry.get("shared")),
    }
    return TrainedModel(method.name, seed, training.model, record)
