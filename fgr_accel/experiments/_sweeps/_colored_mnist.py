"""Wald et al.'s Colored MNIST: train a pool of models, and choose one by its calibration in the training domains."""

import functools
import itertools
import math
import statistics
import warnings
from pathlib import Path
from typing import Any, Literal

import datasets
import numpy as np
import pydantic
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

from fgr_accel._core.files import atomic
from fgr_accel._core.text import markdown_table
from fgr_accel.calibrators import select_model
from fgr_accel.data._benchmarks.domainbed import colour
from fgr_accel.data._catalogue import locate
from fgr_accel.data._columns import Reading
from fgr_accel.data._tables import read_labelled
from fgr_accel.experiments._results import spread
from fgr_accel.losses import CLOvE, IRMv1
from fgr_accel.predictions import Predictions

_TITLES = {"plain": "Plain", "irmv1": "IRMv1", "clove": "CLOvE"}
Rates = tuple[float, float]


class Environments(pydantic.BaseModel, extra="forbid"):
    train: list[Rates]  # each domain's α and β
    test: Rates
    min_accuracy: float


class Settings(pydantic.BaseModel, extra="forbid"):
    data: str = "mnist"
    data_root: str | None = None
    seed: list[int]
    environments: dict[str, Environments]
    models: dict[str, pydantic.PositiveInt]  # of each algorithm, by environments
    train_share: float  # of the images in the training domains; the rest are for validation
    steps: pydantic.PositiveInt
    hidden: pydantic.PositiveInt
    # Each model draws these log-uniformly from their ranges.
    lr: Rates
    l2: Rates
    weight: dict[Literal["irmv1", "clove"], Rates]
    warmup: Rates  # the share of the steps before the penalty has its full weight

    @pydantic.model_validator(mode="after")
    def _counted(self) -> "Settings":
        if not set(self.environments) <= set(self.models):
            raise ValueError(f"models needs a number for each of {list(self.environments)}")
        return self


def write_miniature(root: Path) -> None:
    if not (root / "mnist").exists():
        digits = np.arange(240) % 10
        pixels = np.random.default_rng(0).integers(0, 25, (240, 28, 28)) * (digits[:, None, None] + 1)
        table = datasets.Dataset.from_dict(
            {"image": list(map(Image.fromarray, pixels.astype(np.uint8))), "label": digits}
        )
        with atomic(root / "mnist") as scratch:
            table.to_parquet(scratch / "train.parquet")


def jobs(settings: Settings) -> list[dict[str, Any]]:
    """Each holds all that its result depends on."""
    images, digits = _mnist(locate(settings.data, settings.data_root))
    common = settings.model_dump(exclude={"data", "data_root", "seed", "environments", "models"})
    common["data"] = [int(images.sum()), int((digits * torch.arange(len(digits))).sum())]
    grid = itertools.product(
        settings.environments.items(), settings.seed, range(max(settings.models.values())), _TITLES
    )
    return [
        common
        | {"name": name, "train": own.train, "test": own.test, "seed": seed, "index": index, "algorithm": algorithm}
        for (name, own), seed, index, algorithm in grid
        if index < settings.models[name]
    ]


@functools.lru_cache(1)
def _mnist(source: str) -> tuple[Tensor, Tensor]:
    train = read_labelled(source, Reading()).parts["train"]
    images = np.stack([np.asarray(train.open(index))[..., 0] for index in range(len(train))])
    if images.shape[1:] != (28, 28):
        raise ValueError(f"Colored MNIST is made from 28 × 28 digits, but {source} has {images.shape[1:]}.")
    return torch.from_numpy(images), torch.from_numpy(train.labels)


def run(settings: Settings, job: dict[str, Any]) -> dict[str, Any]:
    """The test domain is scored once, and nothing is chosen by it."""
    (images, digits), own = _mnist(locate(settings.data, settings.data_root)), settings.environments[job["name"]]
    generator, cut = torch.Generator().manual_seed(job["seed"]), len(digits) * 5 // 6
    order, count = torch.randperm(cut, generator=generator), len(own.train)
    parts = [
        colour(images[order[e::count]], digits[order[e::count]], *rates, generator) for e, rates in enumerate(own.train)
    ]
    test_inputs, test_labels = colour(images[cut:], digits[cut:], *own.test, generator)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    domains = torch.cat([torch.full_like(labels, e) for e, (_, labels) in enumerate(parts)])
    training = torch.cat([torch.arange(len(labels)) < settings.train_share * len(labels) for _, labels in parts])
    columns = [*map(torch.cat, zip(*parts, strict=True)), domains]
    model, drawn = _train(settings, job, *(column[training].to(device) for column in columns))

    inputs, labels, domains = (column[~training] for column in columns)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        logits = model(inputs.to(device)).cpu()
        figures = select_model({"": Predictions(logits=logits, labels=labels, domains=domains)}, 0).figures[""]
        accuracy = ((model(test_inputs.to(device)).cpu()[:, 0] > 0) == test_labels).float().mean()
    kept = {key: job[key] for key in ("name", "seed", "algorithm")}
    return kept | drawn | figures | {"irm": float(IRMv1()(logits, labels, domains)), "test_accuracy": float(accuracy)}


def _train(
    settings: Settings, job: dict[str, Any], inputs: Tensor, labels: Tensor, domains: Tensor
) -> tuple[nn.Module, dict[str, float]]:
    """Full-batch Adam, as in the IRM authors' code, which also divides the loss by a weight above 1."""
    random, algorithm = np.random.default_rng([job["seed"], job["index"]]), job["algorithm"]
    ranges = {"lr": settings.lr, "l2": settings.l2, "warmup": settings.warmup}
    ranges |= {"weight": settings.weight[algorithm]} if algorithm != "plain" else {}
    drawn = {key: math.exp(random.uniform(*np.log(span))) for key, span in ranges.items()}
    torch.manual_seed(int(random.integers(1 << 31)))
    layers = [nn.Linear(*sizes) for sizes in itertools.pairwise((inputs.shape[1], settings.hidden, settings.hidden, 1))]
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    model = nn.Sequential(layers[0], nn.ReLU(True), layers[1], nn.ReLU(True), layers[2]).to(inputs.device)
    optimizer = torch.optim.Adam(model.parameters(), drawn["lr"])
    penalty = {"irmv1": IRMv1(across_processes=False), "clove": CLOvE(classwise=True, across_processes=False)}.get(
        algorithm
    )
    start = round(drawn["warmup"] * settings.steps)
    for step in range(settings.steps):
        logits = model(inputs)
        loss = nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float())
        loss = loss + drawn["l2"] * sum(parameter.square().sum() for parameter in model.parameters())
        if penalty is not None:
            weight = drawn["weight"] if step >= start else 1
            if step == start:  # as in WILDS: the old second moments would stall the far smaller gradients
                optimizer.state.clear()
            loss = (loss + weight * penalty(logits, labels, domains)) / max(weight, 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model, drawn


def _choose(pool: list[dict[str, Any]], key: str, floor: float) -> dict[str, Any] | None:
    return min((m for m in pool if m["accuracy"] >= floor), key=lambda m: (m[key], -m["accuracy"]), default=None)


def _pools(record: dict[str, Any], name: str) -> list[list[dict[str, Any]]]:
    pools = [[m for m in record["runs"] if (m["name"], m["seed"]) == (name, seed)] for seed in record["config"]["seed"]]
    return [pool for pool in pools if len(pool) == 3 * record["config"]["models"][name]]


def describe(record: dict[str, Any]) -> list[str]:
    config, parts = record["config"], []
    for name, own in config["environments"].items():
        if not (pools := _pools(record, name)):
            continue
        floor = own["min_accuracy"]
        choices: dict[str, list[Any]] = {
            "Plain, the most accurate": [
                max((m for m in pool if m["algorithm"] == "plain"), key=lambda m: m["accuracy"]) for pool in pools
            ],
            "Lowest mean ECE": [_choose(pool, "mean_ece", floor) for pool in pools],
            "Lowest IRMv1 penalty": [_choose(pool, "irm", floor) for pool in pools],
        }
        published, table = record["published"].get(name, {}), []
        for title, picks in choices.items():
            found = [pick for pick in picks if pick is not None]
            cells = [
                spread([100 * pick[key] for pick in found]) if found else ""
                for key in ("accuracy", "mean_ece", "test_accuracy")
            ]
            paper = f" [{published['accuracy']:g}]" if title == "Lowest mean ECE" and "accuracy" in published else ""
            table.append(
                [
                    title,
                    ", ".join(_TITLES[pick["algorithm"]] if pick else "none" for pick in picks),
                    *cells[:2],
                    cells[2] + paper,
                ]
            )
        links = [
            f"{title} {spread([_correlation(pool, key) for pool in pools], 2)}"
            + (f" [{published[key]:g}]" if key in published else "")
            for key, title in (("mean_ece", "mean ECE"), ("irm", "IRMv1 penalty"))
        ]
        note = " The paper is in brackets." if published else ""
        parts += [
            f"**{name}**: trained on (α, β) = {' and '.join(str(tuple(rates)) for rates in own['train'])}, tested on "
            f"{tuple(own['test'])}. {len(pools)} pool(s) of {len(pools[0])} models; the accuracy floor is {floor:.0%}. "
            f"Correlation with test accuracy: {', '.join(links)}.{note}",
            markdown_table(["Choice", "Chosen", "Validation accuracy %", "Mean ECE %", "Test accuracy %"], table, 2),
        ]
    return parts


def _correlation(pool: list[dict[str, Any]], key: str) -> float:
    try:
        return statistics.correlation([m[key] for m in pool], [m["test_accuracy"] for m in pool])
    except statistics.StatisticsError:
        return 0.0


def figure(record: dict[str, Any]) -> Figure:
    names = record["config"]["environments"]
    result = Figure(figsize=(0.6 + 4.2 * len(names), 4), layout="constrained")
    for ax, (name, own) in zip(result.subplots(1, len(names), squeeze=False)[0], names.items(), strict=True):
        pools = _pools(record, name)
        groups = {title: [m for pool in pools for m in pool if m["algorithm"] == key] for key, title in _TITLES.items()}
        groups["Chosen"] = [pick for pool in pools if (pick := _choose(pool, "mean_ece", own["min_accuracy"]))]
        for (title, models), marker in zip(groups.items(), "os^o", strict=True):
            style = (
                {"s": 110, "facecolors": "none", "edgecolors": "black"}
                if title == "Chosen"
                else {"s": 16, "alpha": 0.7}
            )
            ax.scatter(
                *([100 * m[key] for m in models] for key in ("mean_ece", "test_accuracy")),
                marker=marker,
                label=title,
                **style,
            )
        weak = [m for pool in pools for m in pool if m["accuracy"] < own["min_accuracy"]]
        points = ([100 * m[key] for m in weak] for key in ("mean_ece", "test_accuracy"))
        ax.scatter(*points, marker="x", color="black", s=30, linewidths=0.7, label="Under the accuracy floor")
        ax.set(
            title=name,
            xlabel="Mean ECE over the training domains, %",
            ylabel="Accuracy on the test domain, %",
            ylim=(0, 100),
        )
        ax.spines[["top", "right"]].set_visible(False)
    result.axes[0].legend(frameon=False)
    return result
