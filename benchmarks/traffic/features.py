"""The first stage of the benchmark of `check` and `adapt`: one file of features for each model.

    python benchmarks/traffic/features.py OUT.npz --data DATA/pacs --checkpoint RUN/ce-seed0 --domain photo
    python benchmarks/traffic/features.py OUT.npz --data DATA/pacs --frozen resnet50.a1_in1k
    python benchmarks/traffic/features.py OUT.npz --data DATA/cifar10 --checkpoint RUN/ce-seed0 [--extra] [--frost DIR]

A file holds a linear head, and the features and labels of `source` (images like the training images, but new to the
model) and of each shifted set. With --baselines it also holds what the two calibrators that need images give: the
shift-aware temperature's log-probabilities, and PseudoCal's temperature for the set's first 500 images. --frozen writes
a file for each domain that is left out, with a logistic regression on the others as its head.
"""

import argparse
import warnings
from pathlib import Path

import datasets
import numpy as np
import timm
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from fgr_accel.calibrators import PseudoCal, ShiftAwareTemperature
from fgr_accel.data import CORRUPTIONS, EXTRA_CORRUPTIONS, corrupt
from fgr_accel.hub import Calibrated, ImageDigests, Preprocessing, load_checkpoint
from fgr_accel.reference._head import Head
from fgr_accel.reference._sample import Observer

SHIFTED_IMAGES, SOURCE_IMAGES, REFERENCE_IMAGES, ADAPTING_IMAGES = 1000, 1300, 300, 500


def shuffled(data, split):
    table = datasets.load_dataset(str(data))[split].shuffle(0)
    return table.rename_column("img", "image") if "img" in table.column_names else table


def read(table, preprocessing, count, trained=()):
    """The uint8 pixels and the labels of the first `count` images that the model was not trained on."""
    pixels, labels, trained = [], [], set(map(int, trained))
    for row in table:
        if not trained or int(ImageDigests.of([row["image"]])[0]) not in trained:
            pixels.append(preprocessing.pixels(row["image"]))
            labels.append(row["label"])
        if len(labels) == count:
            break
    return torch.stack(pixels), torch.tensor(labels)


def of_domain(table, domain):
    return table.select(np.flatnonzero(np.array(table["domain"]) == domain))


def batches(preprocessing, pixels, labels):
    return [(preprocessing.normalise(x), y) for x, y in zip(pixels.split(100), labels.split(100), strict=True)]


def run(model, preprocessing, sets, baselines):
    """The arrays of a file. `sets` yields names with pixels and labels, `source` first."""
    arrays, observer = dict(Head(model).read()._asdict()), Observer(model)
    for name, pixels, labels in sets:
        loader = batches(preprocessing, pixels, labels)
        if baselines and name == "source":
            shift_aware = ShiftAwareTemperature(mean=preprocessing.mean, std=preprocessing.std)
            observer = Observer(Calibrated(model, shift_aware.fit(model, loader[: REFERENCE_IMAGES // 100])))
        features, _, log_probs = map(torch.cat, zip(*(observer(images) for images, _ in loader), strict=True))
        arrays |= {f"features:{name}": features, f"labels:{name}": labels}
        if baselines:
            arrays[f"shift_aware:{name}"] = log_probs
            arrays[f"pseudocal:{name}"] = PseudoCal().fit(model, loader[: ADAPTING_IMAGES // 100]).temperature
        print(name, len(labels), f"{(log_probs.argmax(1) == labels).float().mean():.1%}", flush=True)
    return arrays


def pacs_sets(arguments, checkpoint):
    table, preprocessing = shuffled(arguments.data, "train"), checkpoint.preprocessing
    yield "source", *read(of_domain(table, arguments.domain), preprocessing, SOURCE_IMAGES, checkpoint.digests.trained)
    for domain in sorted(set(table["domain"]) - {arguments.domain}):
        yield domain, *read(of_domain(table, domain), preprocessing, SHIFTED_IMAGES)


def cifar_sets(arguments, checkpoint):
    """With --extra: the four extra corruptions of held-out training images, which are for development."""
    table = shuffled(arguments.data, "train" if arguments.extra else "test")
    pixels, labels = read(table, checkpoint.preprocessing, SOURCE_IMAGES + SHIFTED_IMAGES, checkpoint.digests.trained)
    yield "source", pixels[:SOURCE_IMAGES], labels[:SOURCE_IMAGES]
    for name in EXTRA_CORRUPTIONS if arguments.extra else CORRUPTIONS:
        for severity in (1, 3, 5):
            shifted = corrupt(pixels[SOURCE_IMAGES:], name, severity, seed=0, frost=arguments.frost)
            yield f"{name}/{severity}", shifted, labels[SOURCE_IMAGES:]


def pretrained(name):
    """A timm model, or transformers:HUB_ID, for images of 112 px."""
    library, _, hub_id = name.partition(":")
    if library == "transformers":
        model = transformers.AutoModelForImageClassification.from_pretrained(hub_id, num_labels=7)
    else:
        model = timm.create_model(name, pretrained=True, num_classes=7).to(memory_format=torch.channels_last)
    normalisation = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
    return model.eval(), Preprocessing(
        {"input_size": (3, 112, 112), "crop_pct": 1.0, "interpolation": "bicubic"} | normalisation
    )


def frozen(arguments):
    """Of each domain's 1,300 images, the first 860 train the heads of the others, and the last 440 are their source."""
    model, preprocessing = pretrained(arguments.frozen)
    table, observer, found = shuffled(arguments.data, "train"), Observer(model), {}
    for domain in sorted(set(table["domain"])):
        pixels, labels = read(of_domain(table, domain), preprocessing, SOURCE_IMAGES)
        found[domain] = torch.cat([observer(x)[0] for x, _ in batches(preprocessing, pixels, labels)]), labels
    for left_out, (features, labels) in found.items():
        others = [pair for domain, pair in found.items() if domain != left_out]
        x, y = (torch.cat([pair[part][:860] for pair in others]) for part in (0, 1))
        scale = float(x.var(0).mean().sqrt())
        fit = LogisticRegression(C=0.1, max_iter=500).fit(x.numpy() / scale, y.numpy())
        order = torch.randperm(440 * len(others), generator=torch.Generator().manual_seed(0))[:SOURCE_IMAGES]
        source = [torch.cat([pair[part][860:] for pair in others])[order] for part in (0, 1)]
        arrays = {"weight": fit.coef_ / scale, "bias": fit.intercept_}
        arrays |= {"features:source": source[0], "labels:source": source[1]}
        arrays |= {f"features:{left_out}": features[:SHIFTED_IMAGES], f"labels:{left_out}": labels[:SHIFTED_IMAGES]}
        np.savez(arguments.out.with_stem(f"{arguments.out.stem}-{left_out}"), **arrays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    for flag in ("--data", "--checkpoint", "--domain", "--frozen", "--frost"):
        parser.add_argument(flag)
    parser.add_argument("--extra", action="store_true")
    parser.add_argument("--baselines", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    if arguments.frozen:
        frozen(arguments)
    else:
        checkpoint = load_checkpoint(arguments.checkpoint)
        model = checkpoint.model.to(memory_format=torch.channels_last)
        sets = (pacs_sets if arguments.domain else cifar_sets)(arguments, checkpoint)
        np.savez(arguments.out, **run(model, checkpoint.preprocessing, sets, arguments.baselines))
