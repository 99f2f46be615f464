"""Trains one model, an epoch at a time, so that a killed run goes on from its last epoch with the same result."""

import math
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import timm.optim
from accelerate.utils import broadcast_object_list, set_seed
from torch import Tensor, nn
from tqdm.auto import tqdm

from fgr_accel._core.models import find_head, logits_of, unwrap
from fgr_accel.experiments import _regression, _state
from fgr_accel.experiments._batches import Order, training_loader
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._folder import RunFolder, label
from fgr_accel.experiments._methods import METHODS, Objective
from fgr_accel.experiments._penalties import Penalty, penalty_at
from fgr_accel.experiments._scoring import predict, summarise
from fgr_accel.experiments._setup import Setup
from fgr_accel.training import DCTLowPass, GradientRectifier, PrecomputedLowPass, RandomPerturbation

_LARGE_GAP = 0.1


def train(
    accelerator: Any, run: RunFolder, method: str, gamma: float | None, seed: int
) -> tuple[nn.Module, _state.Log]:
    """The trained model and its log, one entry an epoch. A finished training is only loaded."""
    setup, config, name = run.setup, run.setup.config, label(method, gamma, seed)
    folder, start = run.training(method, gamma, seed), run.common_start(method, gamma, seed)
    accelerator.free_memory()
    set_seed(seed)
    model: Any = setup.new_model()
    objective, rectifier = setup.objective(method, gamma), None
    if METHODS[method].rectified:
        view, rho = _view_and_share(setup, method)
        objective.loss = rectifier = GradientRectifier(
            model,
            view,
            criterion=objective.loss,
            rule=objective.rule,
            rho=rho,
            scope=config.scope,
            refresh=config.refresh,
            start_epoch=config.start_of(method),
            seed=seed,
        )
    groups = _parameter_groups(model, config)
    optimizer = timm.optim.create_optimizer_v2(groups, config.optimizer, config.lr, **config.optimizer_args)
    order = Order(setup, accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, training_loader(setup, method, order))

    with ExitStack() as held:
        if rectifier is not None:
            held.callback(rectifier.remove)
        if accelerator.is_main_process:
            held.enter_context(_lock(folder))
        log: _state.Log = []
        if stored := _state.resume(accelerator, folder, start):
            log = stored["epochs"]
            if rectifier is not None and stored["rectifier"]:
                rectifier.load_state_dict(stored["rectifier"])
            accelerator.print(f"{name}: {len(log)} of {config.epochs} epochs are already done")

        for epoch in range(len(log), config.epochs):
            if start is not None and epoch == config.fgr_start:
                _state.share(accelerator, folder, start)
            began = time.perf_counter()
            # All randomness derives from the seed and the epoch, so no generator's state need be stored.
            kind = penalty_at(config, method, epoch)
            order.seed, order.epoch, order.by_domain = seed, epoch, kind is not None
            setup.train.epoch = epoch
            set_seed(int(np.random.SeedSequence([seed, epoch, accelerator.process_index]).generate_state(1)[0]))
            if rectifier is not None:
                rectifier.set_epoch(epoch)
            with ExitStack() as hooks:
                penalty = None if kind is None else Penalty(kind, config.method_args, model, setup.regression, hooks)
                loss = _train_epoch(accelerator, setup, model, objective, penalty, optimizer, loader, epoch)
            entry = {"epoch": epoch + 1, "loss": loss, **_validate(accelerator, model, setup)}
            if rectifier is not None and epoch >= config.start_of(method):
                entry |= rectifier.stats(reset=True)
            log.append({**entry, "seconds": time.perf_counter() - began})
            _report(accelerator, name, log, config, gamma)
            _state.save(accelerator, model, folder, log, rectifier, config.select)
    if config.select != "last":
        accelerator.unwrap_model(model).load_state_dict(_state.best_weights(folder, log))
    # Every process must take the same decisions from the log.
    return model, broadcast_object_list([log])[0]


def _view_and_share(setup: Setup, method: str) -> tuple[nn.Module | None, float]:
    config, mean, std = setup.config, setup.data_config["mean"], setup.data_config["std"]
    if METHODS[method].perturbs:
        settings = config.settings_of(method)
        return RandomPerturbation(mean, std, settings["kinds"]), settings["rho"]
    if not METHODS[method].filters:
        return None, config.rho
    make = DCTLowPass if setup.features is None else PrecomputedLowPass
    return make(config.quality, mean, std), config.rho


def _lock(folder: Path) -> filelock.BaseFileLock:
    """Two commands may want the same training. The second waits, and then finds it done."""
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"Waiting for the other process that is training {folder}")
    lock.release()
    return lock


def _validate(accelerator: Any, model: nn.Module, setup: Setup) -> dict[str, float]:
    images = setup.validation
    if setup.regression:
        return _regression.summarise(_regression.predict(accelerator, model, setup, images), images.images)
    return summarise(predict(accelerator, model, setup, images), groups=images.images.groups)


def _parameter_groups(model: Any, config: Config) -> list[dict[str, Any]]:
    """timm's groups for weight decay. A new head on trained weights has further to go, so it learns faster."""
    fresh = config.pretrained and not config.freeze_backbone
    head = {parameter for part in find_head(model) for parameter in part.parameters()} if fresh else set()
    exempt: set[str] = getattr(model, "no_weight_decay", set)()
    groups = timm.optim.param_groups_weight_decay(model, config.weight_decay, no_weight_decay_list=exempt)
    return [
        {**group, "params": parameters, "lr_scale": scale}
        | ({"weight_decay": config.weight_decay} if config.decay_all else {})
        for group in groups
        for scale, inside in ((1, False), (config.head_lr_scale, True))
        if (parameters := [parameter for parameter in group["params"] if (parameter in head) == inside])
    ]


def _train_epoch(
    accelerator: Any,
    setup: Setup,
    model: nn.Module,
    objective: Objective,
    penalty: Penalty | None,
    optimizer: Any,
    loader: Any,
    epoch: int,
) -> float:
    config = setup.config
    model.train()
    if config.freeze_backbone:  # its batch statistics stay frozen too
        inner = unwrap(model)
        for child in inner.children():
            child.eval()
        for head in find_head(inner):
            head.train()
    total: Tensor | float = 0.0
    quiet = None if accelerator.is_local_main_process else True
    for index, ((pixels, labels), domains) in enumerate(tqdm(loader, f"Epoch {epoch + 1}", leave=False, disable=quiet)):
        for group in optimizer.param_groups:
            group["lr"] = group["lr_scale"] * learning_rate(config, epoch + (index + 0.5) / len(loader))
        with accelerator.accumulate(model):
            pixels, labels = objective.mix(pixels, labels)
            logits = logits_of(model(pixels if setup.features else setup.inputs(pixels)))
            loss = objective.loss(logits, labels)
            if penalty is not None:
                loss = loss + penalty(logits, labels, domains)
            accelerator.backward(loss)
            if accelerator.sync_gradients and config.clip_norm:
                accelerator.clip_grad_norm_(model.parameters(), config.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        total = total + loss.detach()
    mean = float(accelerator.reduce(total, "mean")) / len(loader)
    if not math.isfinite(mean):
        raise ValueError(f"The loss became {mean} in epoch {epoch + 1}. Lower --lr.")
    return mean


def learning_rate(config: Config, epochs_done: float) -> float:
    warmup = min(epochs_done / config.warmup_epochs, 1) if config.warmup_epochs else 1
    if config.milestones:
        decay = 0.1 ** sum(epochs_done >= milestone for milestone in config.milestones)
    elif config.lr_decay:
        decay = config.lr_decay ** int(epochs_done)
    else:
        decay = (1 + math.cos(math.pi * epochs_done / config.epochs)) / 2
    return (config.lr or 0) * warmup * decay


def _report(accelerator: Any, name: str, log: list[dict[str, Any]], config: Config, gamma: float | None) -> None:
    entry, epochs = log[-1], config.epochs
    accelerator.log({f"{name}/{key}": value for key, value in entry.items()}, step=entry["epoch"])
    if "pearson" in entry:
        accelerator.print(
            f"{name} epoch {len(log)}/{epochs}: loss {entry['loss']:.3f}, validation r {entry['pearson']:.3f}"
        )
        return
    gap = entry["overconfidence"]
    line = (
        f"{name} epoch {entry['epoch']}/{epochs}: loss {entry['loss']:.3f}, validation accuracy "
        f"{entry['accuracy']:.1%}, ECE {entry['ece']:.1%}, confidence - accuracy {gap:+.1%}"
    )
    accelerator.print(line + (f", conflicts {entry['conflict_rate']:.0%}" if "conflict_rate" in entry else ""))
    # Early epochs are always far off. Speak up once half are done, and again about the final model.
    gaps = [abs(past["overconfidence"]) > _LARGE_GAP for past in log[epochs // 2 :]]
    if gaps and gaps[-1] and (sum(gaps) == 1 or len(log) == epochs) and accelerator.is_main_process:
        if gamma is None:
            cure = "Train for longer or raise --lr" if gap < 0 else "Try --method fgr"
        elif gap > 0 and gamma < max(config.gamma):
            return  # the search goes on to a larger γ by itself
        else:
            cure = f"{'Lower' if gap < 0 else 'Raise'} --gamma from {gamma:g}"
        warnings.warn(
            f"{name} is {'under' if gap < 0 else 'over'}-confident by {abs(gap):.0%} on validation data after epoch "
            f"{len(log)}. {cure}, or use the model with its fitted temperature.",
            stacklevel=2,
        )
