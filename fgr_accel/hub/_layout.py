"""The names of a checkpoint's files."""

from fgr_accel.calibrators._storage import FILE_NAME

CALIBRATOR = FILE_NAME
WEIGHTS, CONFIG, PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
CARD, RESULTS, DIAGRAM = "README.md", "calibration.json", "reliability.png"
UNFOLDED, DIGESTS = "unfolded.safetensors", "image_digests.safetensors"
REFERENCE, ACCEPT, SETS = ATTACHMENTS = "reference.safetensors", "accept.safetensors", "sets.safetensors"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
PICKLED_WEIGHTS = "pytorch_model.bin"  # never written here, but timm pushes one beside the safetensors
TOKENIZER = "tokenizer_config.json"
TOKENIZER_FILES = (
    *(TOKENIZER, "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *(
        "vocab.txt",
        "vocab.json",
        "merges.txt",
        "spiece.model",
        "spm.model",
        "sentencepiece.bpe.model",
        "tokenizer.model",
    ),
)

# Only these travel to the Hub and back.
PUBLISHED = (CONFIG, WEIGHTS, CALIBRATOR, PROCESSOR, RESULTS, DIAGRAM, CARD, *ATTACHMENTS, *TOKENIZER_FILES)
PRIVATE = (UNFOLDED, DIGESTS)
