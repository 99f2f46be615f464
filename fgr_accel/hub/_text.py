"""What differs for a transformers sequence classifier: its tokenizer, and the input that a save is checked on."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fgr_accel.hub._layout import TOKENIZER, TOKENIZER_FILES


def takes_text(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "save_pretrained")


def tokenizer_of(model: Any, given: Any = None) -> Any:
    """The tokenizer that is `given`, or else that of the place which the model was loaded from; or None."""
    if given is not None and not (takes_text(model) and hasattr(given, "save_pretrained")):
        raise ValueError("tokenizer= takes a transformers tokenizer, for a transformers sequence classifier.")
    if given is not None or not takes_text(model) or not model.name_or_path:
        return given
    if Path(model.name_or_path).is_dir() and not any(Path(model.name_or_path, n).is_file() for n in TOKENIZER_FILES):
        return None  # transformers would build one with an empty vocabulary
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except OSError:
        return None


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    if tokenizer is None:
        raise ValueError("This text model's tokenizer is not known. Give it as tokenizer=.")
    before = set(folder.iterdir())
    tokenizer.save_pretrained(folder)
    if others := sorted(file.name for file in set(folder.iterdir()) - before if file.name not in TOKENIZER_FILES):
        warnings.warn(f"A push will send {TOKENIZER}, but not the tokenizer's files {others}.", stacklevel=5)


def text_probe(model: Any) -> Tensor:
    """One row of random tokens, since a model without a padding token takes no more. Some need it to end properly."""
    config = model.config.get_text_config()
    tokens = torch.randint(config.vocab_size, (1, 8), generator=torch.Generator().manual_seed(0))
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        tokens[0, -1] = end
    return tokens
