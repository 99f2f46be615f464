"""Text classification on CivilComments, with a transformers model."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fgr_accel.data._benchmarks.wilds import read_civilcomments
from fgr_accel.data._catalogue import locate
from fgr_accel.data._tables import read_official
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._model import TRANSFORMERS
from fgr_accel.experiments._tasks._classification import ClassificationTask
from fgr_accel.experiments._tasks._wilds import check_supported, use_splits

_MOST_TOKENS = 300
_METHODS = ["ce", "coral", "irmv1", "clove", "ce_clove", "coral_clove", "irmv1_clove"]
_POST_HOC = ["temperature", "isotonic", "robust_isotonic", "robust_temperature", "oracle"]


class TextModel(nn.Module):
    """Takes padded token ids [N, T] alone, and returns logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def get_classifier(self) -> nn.Module:
        return self.model.classifier

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=ids != self.model.config.pad_token_id).logits


class TextTask(ClassificationTask):
    miniature_model = "civilcomments_v1.0/model"

    def __init__(self, config: Config, accelerator: Any) -> None:
        from transformers import AutoTokenizer

        check_supported(config, _METHODS, _POST_HOC)
        super().__init__(config, accelerator)
        self._model_name = config.model.removeprefix(TRANSFORMERS)
        parts, self.classes = read_official(read_civilcomments, Path(locate(config.data, config.data_root)))
        tokenizer = AutoTokenizer.from_pretrained(self._model_name, trust_remote_code=False)
        tokenizer.model_max_length = min(tokenizer.model_max_length, _MOST_TOKENS)
        use_splits(self, parts, tokenizer)

    def new_model(self) -> nn.Module:
        from transformers import AutoModelForSequenceClassification as Auto

        options = {"use_safetensors": True, "trust_remote_code": False, "dtype": "float32", **self.config.model_args}
        return TextModel(Auto.from_pretrained(self._model_name, num_labels=2, **options))
