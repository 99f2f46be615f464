"""The set-up for CivilComments, with a transformers text model, and for PovertyMap, a regression on eight bands."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
from torch import Tensor, nn

import fgr_accel.networks  # noqa: F401
from fgr_accel._datasets import FOLDS, IN_DOMAIN, Inputs, locate, read_civilcomments, read_official, read_poverty
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._methods import Objective
from fgr_accel.experiments._model import TRANSFORMERS
from fgr_accel.experiments._setup import Setup

_TOKENS = 300
_BEFORE_CLOVE = ["ce", "coral", "irmv1"]
_SUPPORTED = {
    "civilcomments": (
        [*_BEFORE_CLOVE, "clove", *(f"{name}_clove" for name in _BEFORE_CLOVE)],
        ["temperature", "isotonic", "robust_isotonic", "robust_temperature", "oracle"],
    ),
    "poverty": (_BEFORE_CLOVE, ["isotonic", "robust_isotonic"]),
}


class TextModel(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def get_classifier(self) -> nn.Module:
        return self.model.classifier

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=ids != self.model.config.pad_token_id).logits


@dataclass
class OtherSetup(Setup):
    def inputs(self, pixels: Tensor) -> Tensor:
        return pixels

    def new_model(self) -> nn.Module:
        config = self.config
        if self.regression:
            return timm.create_model(config.model, config.pretrained, in_chans=8, num_classes=1, **config.model_args)
        from transformers import AutoModelForSequenceClassification as Auto

        name = config.model.removeprefix(TRANSFORMERS)
        options = {"use_safetensors": True, "trust_remote_code": False, "dtype": "float32", **config.model_args}
        return TextModel(Auto.from_pretrained(name, num_labels=2, **options))

    def objective(self, method: str, gamma: float | None) -> Objective:
        if self.regression:
            return Objective(lambda output, target: nn.functional.mse_loss(output[:, 0], target))
        return super().objective(method, gamma)


def set_up_other(config: Config) -> Setup | None:
    """None for any data but these two."""
    if config.data not in _SUPPORTED:
        return None
    (methods, post_hoc), regression = _SUPPORTED[config.data], config.data == "poverty"
    for_images = config.checkpoint or config.cache_features or config.penalty or config.calibrator != "temperature"
    if for_images or not set(config.method) <= set(methods) or not set(config.compare) <= set(post_hoc):
        raise ValueError(
            f"{config.data} takes --method from {methods}, --compare from {post_hoc}, and no option for RGB images."
        )
    if config.select not in ("last", "worst_group") and regression:
        raise ValueError("A regression has no ECE or accuracy. Give --select last or worst_group.")
    folder, tokenizer = Path(locate(config.data, config.data_root)), None
    if regression:
        if config.test_domain not in tuple(FOLDS):
            raise ValueError(f"For poverty, --test-domain is the fold: one of {', '.join(FOLDS)}.")
        parts, classes = read_official(lambda path: read_poverty(path, str(config.test_domain)), folder)
    else:
        from transformers import AutoTokenizer

        parts, classes = read_official(read_civilcomments, folder)
        tokenizer = AutoTokenizer.from_pretrained(config.model.removeprefix(TRANSFORMERS), trust_remote_code=False)
        tokenizer.model_max_length = min(tokenizer.model_max_length, _TOKENS)
    sets: dict[str, Any] = {role: Inputs(part.sample(config.max_images), tokenizer) for role, part in parts.items()}
    digest = hashlib.sha256()
    for part in sets.values():
        digest.update(part.images.labels.tobytes() + part.images.domains.tobytes() + part[0][0].numpy().tobytes())
    settled = {"shifts": [], "save_checkpoint": False, "freeze_backbone": False, "lr": config.lr or 1e-3}
    config = config.model_copy(update=settled | {"fgr_start": config.fgr_start or 0})
    # CivilComments has no other domain: its shift is to the worst group, and its validation split stands for "clean".
    clean, unseen = sets.get(IN_DOMAIN, sets["validation"]), {config.test_domain or "test": sets["test"]}
    digests, order = {"data": digest.hexdigest()}, np.arange(len(classes))
    return OtherSetup(
        config,
        classes,
        {},
        sets["train"],
        sets["validation"],
        clean,
        unseen,
        None,
        order,
        digests,
        regression=regression,
    )
