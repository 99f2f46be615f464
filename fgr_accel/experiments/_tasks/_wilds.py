"""What the two WILDS benchmarks without RGB images share: their few methods, and their official splits."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from fgr_accel.data._images import IN_DOMAIN, Images
from fgr_accel.data._pipeline import Inputs
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._task import Task


def check_supported(config: Config, methods: Sequence[str], post_hoc: Sequence[str]) -> None:
    for_images = config.checkpoint or config.cache_features or config.penalty or config.calibrator != "temperature"
    if for_images or not set(config.method) <= set(methods) or not set(config.compare) <= set(post_hoc):
        raise ValueError(
            f"{config.data} takes --method from {methods}, --compare from {post_hoc}, and no option for RGB images."
        )


def use_splits(task: Task, parts: Mapping[str, Images], tokenizer: Any = None) -> None:
    """Give `task` its sets and their digest, and fill in its config's defaults."""
    config = task.config
    config.shifts, config.save_checkpoint, config.freeze_backbone = [], False, False
    config.lr, config.fgr_start = config.lr or 1e-3, config.fgr_start or 0

    sets = {role: Inputs(part.sample(config.max_images), tokenizer) for role, part in parts.items()}
    task.train, task.validation = sets["train"], sets["validation"]
    # CivilComments has no other domain: its shift is to the worst group, and its validation split stands for "clean".
    task.test = sets.get(IN_DOMAIN, sets["validation"])
    task.unseen = {config.test_domain or "test": sets["test"]}

    digest = hashlib.sha256()
    for rows in sets.values():
        domains: Any = rows.images.domains
        first_input, _ = rows[0]
        digest.update(rows.images.labels.tobytes() + domains.tobytes() + first_input.numpy().tobytes())
    task.digests = {"data": digest.hexdigest()}
