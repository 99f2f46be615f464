import json

import numpy as np
import torch
from PIL import Image

from fgr_accel import save_calibrated
from tests.hub.models import NAMES, fitted, make


def checkpoint_and_photos(folder, count):
    """Writes model/, whose predictions vary, and photos/ with `count` different images in class folders."""
    rng = np.random.default_rng(0)
    for index in range(count):
        (parent := folder / "photos" / NAMES[index % 3]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(2, 2, 3), dtype=np.uint8)).resize((20, 20))
        image.save(parent / f"{index}.png")
    model, preprocessing = make("timm")
    with torch.no_grad():
        logits = model(torch.nn.functional.interpolate(torch.randn(64, 3, 2, 2), 16))
        model.fc.bias.sub_(logits.mean(0)).div_(logits.std(0))
        model.fc.weight.div_(logits.std(0)[:, None])
    save_calibrated(model, fitted(), folder / "model", labels=NAMES, preprocessing=preprocessing)


def json_lines(printed):
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
