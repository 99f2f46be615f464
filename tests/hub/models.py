"""Small classifiers of both hosts, and calibrators for them."""

import timm
import torch
from PIL import Image

from fgr_accel.calibrators import VectorScaling
from tests.helpers import synthetic

NAMES = ["cat", "dog", "owl"]
SMALL_RESNET = {"channels": [8, 8, 16, 16], "stem_width": 8}
DATA_CONFIG = {"input_size": (3, 16, 16), "mean": (0.2, 0.3, 0.4), "std": (0.5, 0.5, 0.25), "crop_pct": 0.8}
PHOTO = Image.merge("RGB", [Image.effect_noise((30, 20), sigma) for sigma in (20, 60, 90)])


def make(host, classes=3):
    """A model in eval mode, and its preprocessing."""
    if host == "transformers":
        from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        config = ViTConfig(image_size=16, patch_size=8, num_labels=classes, initializer_range=0.5, **sizes)
        return ViTForImageClassification(config).eval(), ViTImageProcessor(size=16, image_mean=[0.2, 0.3, 0.4])
    name, arguments = {
        "timm": ("resnet10t", SMALL_RESNET),
        "distilled": ("deit_tiny_distilled_patch16_224", {"img_size": 16, "embed_dim": 12, "depth": 1}),
        "conv head": ("resnetv2_50", {"width_factor": 0.125, "stem_chs": 64}),
    }[host]
    return timm.create_model(name, num_classes=classes, **arguments).eval(), DATA_CONFIG


def fitted(kind=VectorScaling, classes=3, **options):
    logits, labels = synthetic(classes=classes)
    return kind().fit(logits + torch.arange(classes), labels, **options)
