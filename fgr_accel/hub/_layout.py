"""Which files make up a checkpoint, in a folder or in a repository."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from fgr_accel.calibrators._storage import FILE_NAME
from fgr_accel.hub._folders import restore_if_interrupted

CALIBRATOR = FILE_NAME
WEIGHTS, CONFIG, PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
CARD, RESULTS, DIAGRAM = "README.md", "calibration.json", "reliability.png"
HEAD, DIGESTS = "unfolded_head.safetensors", "image_digests.safetensors"
REFERENCE, ACCEPT, SETS = "reference.safetensors", "accept.safetensors", "sets.safetensors"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
UNFOLDED = "unfolded.safetensors"  # all the weights before a fold, as version 0.1.0 kept them
TOKENIZER = "tokenizer_config.json"

# These are names or shell patterns.
WEIGHT_FILES = (WEIGHTS, "model-*-of-*.safetensors", "model.safetensors.index.json")
PROCESSOR_FILES = (PROCESSOR, "processor_config.json")
TOKENIZER_FILES = (TOKENIZER, "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
TOKENIZER_FILES += ("vocab*.txt", "*vocab*.json", "merges.txt", "bpe.codes", "dict.txt", "emoji.json", "*.spm")
TOKENIZER_FILES += ("spiece.model", "spm*.model", "sentencepiece*.model", "tokenizer.model")

# What a push sends.
PUBLISHED = (CONFIG, *WEIGHT_FILES, *PROCESSOR_FILES, *TOKENIZER_FILES, CARD, RESULTS, DIAGRAM)
PUBLISHED += (CALIBRATOR, HEAD, REFERENCE, ACCEPT, SETS)
# What a download fetches.
LOADED = (*PUBLISHED, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
# All that a library may read when it opens the model, or that describes it. No such file outlasts its model.
MODEL_FILES = (*LOADED, DIGESTS, UNFOLDED, "adapter_model.bin", "pytorch_model*.bin", "pytorch_model.bin.index.json")
MODEL_FILES += ("tf_model.h5", "flax_model.msgpack")


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that match any of the patterns, without those in subfolders."""
    patterns = list(patterns)
    return sorted(name for name in names if "/" not in name and any(fnmatchcase(name, each) for each in patterns))


def files_in(folder: Path, patterns: Iterable[str] = MODEL_FILES) -> list[str]:
    """The names of the folder's files that match any of the patterns. The folder need not exist."""
    return matching((path.name for path in folder.glob("*") if path.is_file()), patterns)


def checkpoint_in(folder: Path) -> Path:
    """The folder itself, or the one checkpoint of a recipe's run."""
    restore_if_interrupted(folder)
    if any((folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG, CALIBRATOR)):
        return folder
    if (folder / "checkpoint").is_dir():
        return checkpoint_in(folder / "checkpoint")
    found = sorted(folder.glob("*-seed*/checkpoint"))
    if len(found) > 1:
        raise ValueError(f"{folder} has several checkpoints. Give one of {[str(path.parent) for path in found[:10]]}.")
    return checkpoint_in(found[0]) if found else folder
