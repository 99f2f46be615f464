"""The first stage of the benchmark of `check`: each model runs once over each of its sets of images.

    python benchmarks/traffic/record.py DATA CACHE [SCENE ...]

CACHE/SCENE-recorded.safetensors gets the last layer, and each set's features, style and labels. See scenes.py for DATA.
"""

import sys
from pathlib import Path

from scenes import DEVELOPMENT, HELD_OUT, Scene, cached, open_scene

from fgr_accel._core.inference import Outputs, run_model
from fgr_accel.reference._head import Head
from fgr_accel.reference._recording import recorder

SEVERITIES, CORRUPTED_IMAGES, OTHER_IMAGES = ("3", "5"), 300, 600


def recorded(scene: Scene) -> dict:
    sets = {"source": scene.source}
    for name, make in scene.shifts.items():
        if name.startswith(("domain", "unknown")):
            sets[name] = make().take(slice(OTHER_IMAGES))
        elif name.endswith(SEVERITIES):
            sets[name] = make().take(slice(CORRUPTED_IMAGES))
    tensors = Head(scene.model).read()._asdict()
    for name, images in sets.items():
        outputs = Outputs.joined(run_model(scene.model, scene.batches(images), record=recorder(scene.model)))
        tensors |= {f"{name}:{key}": values for key, values in (outputs.recorded | {"labels": outputs.labels}).items()}
    return tensors


if __name__ == "__main__":
    data, cache, *names = sys.argv[1:]
    for name in names or DEVELOPMENT + HELD_OUT:
        cached(Path(cache, f"{name}-recorded.safetensors"), lambda name=name: recorded(open_scene(name, data, cache)))
