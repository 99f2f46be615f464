"""Settings that are valid alone, but not with this model or data."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from fgr_accel._core.files import read_json
from fgr_accel._core.models import evaluating
from fgr_accel._datasets import Images, normalise, plain
from fgr_accel.data import DomainBatchSampler
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._methods import METHODS
from fgr_accel.experiments._model import checkpoint_folder
from fgr_accel.training import GradientRectifier


def check_domains(config: Config, train: Images, validation: Images) -> None:
    domains = train.domains
    if config.penalties() or any("robust" in name for name in config.compare):
        if domains is None or len(np.unique(domains)) < 2:
            found = "no domains" if domains is None else f"the one domain {str(domains[0])!r}"
            raise ValueError(
                f"A penalty over domains, or a robust calibrator, needs two training domains or more; {config.data} "
                f"has {found}. Check --domain-column."
            )
        sampler = DomainBatchSampler(domains, min(config.batch_size, len(domains)), config.domains_per_batch)
        if config.penalties() and sampler.batch_size < 2 * sampler.domains_per_batch:
            raise ValueError("A penalty needs two rows or more of each domain in a batch. Raise --batch-size.")
    if "coral" in config.penalties() and config.freeze_backbone:
        raise ValueError(
            "DeepCORAL acts on the backbone, which is frozen here. Unfreeze it, or choose another penalty."
        )
    if config.select == "worst_group" and validation.groups is None:
        raise ValueError(f"{config.data} has no official groups. Give another --select.")


def check_second_stage(config: Config) -> None:
    folder = checkpoint_folder(config)
    record = None if folder is None else folder.resolve().parent.parent / "run.json"
    if config.test_domain and record is not None and record.is_file():
        left_out = read_json(record, "run")["settings"].get("test_domain")
        if plain(left_out or "") != plain(config.test_domain):
            warnings.warn(
                f"The checkpoint's run left out {left_out or 'no domain'}, so it may have trained on this one.",
                stacklevel=2,
            )


def try_model(model: nn.Module, config: Config, data_config: dict[str, Any]) -> None:
    if any(METHODS[name].rectified for name in config.method) or config.freeze_backbone:
        GradientRectifier(model, scope=config.scope).remove()
    try:
        with evaluating(model), torch.no_grad():
            model(normalise(torch.zeros(2, 3, *data_config["input_size"][1:]), data_config))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"The model cannot take {config.image_size} px RGB images ({error}). Set --image-size."
        ) from None
