"""A multi-label model that is trained with a weighted loss, calibrated, folded, and served by transformers.

python benchmarks/risks/mosaics.py DATA/cifar10

A mosaic is four CIFAR-10 images, and its labels are their classes, which are drawn unevenly so that some are rare. A
pretrained ResNet-18 is fine-tuned on mosaics of training images, and calibrated and scored on two halves of the test
images. It also folds a temperature into a pretrained DistilBERT.
"""

import sys
import tempfile

import datasets
import numpy as np
import timm
import torch
import transformers
from PIL import Image

from fgr_accel import Calibrated, GradientRectifier, RandomPerturbation, load_calibrated, save_calibrated
from fgr_accel.calibrators import PlattScaling, TemperatureScaling
from fgr_accel.metrics import measure
from fgr_accel.predictions import Predictions, collect

MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
SHARES = 0.65 ** np.arange(10)


def mosaics(table, count, seed):
    """Pixels [N, 64, 64, 3] and labels [N, 10]."""
    images, classes = np.stack([np.asarray(image) for image in table["img"]]), np.array(table["label"])
    chosen = np.random.default_rng(seed).choice(len(images), (count, 4), p=SHARES[classes] / SHARES[classes].sum())
    pixels = images[chosen].reshape(count, 2, 2, 32, 32, 3).transpose(0, 1, 3, 2, 4, 5).reshape(count, 64, 64, 3)
    return pixels, torch.eye(10)[classes[chosen]].amax(1)


def batches(pixels, labels):
    images = ((torch.tensor(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)
    return list(zip(images.split(64), labels.split(64), strict=True))


def trained(pixels, labels):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).train()
    weighted = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - labels.mean(0)) / labels.mean(0))
    criterion = GradientRectifier(model, RandomPerturbation(mean=MEAN, std=STD), criterion=weighted, task="multilabel")
    loader, optimizer = batches(pixels, labels), torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=len(loader))
    for images, targets in loader:
        optimizer.zero_grad()
        criterion(model(images), targets).backward()
        optimizer.step()
        schedule.step()
    criterion.remove()
    return model.eval()


def largest_difference(answers, names, probs):
    served = [[{entry["label"]: entry["score"] for entry in answer}[name] for name in names] for answer in answers]
    return float((torch.tensor(served) - probs).abs().max())


def several_labels(data):
    splits = datasets.load_dataset(data)
    names, test = splits["train"].features["label"].names, splits["test"]
    model = trained(*mosaics(splits["train"].select(range(25_000)), 12_800, 0))
    held_out = collect(model, batches(*mosaics(test.select(range(5000)), 2000, 1)), task="multilabel")
    pixels, labels = mosaics(test.select(range(5000, 10_000)), 4000, 2)
    before = collect(model, batches(pixels, labels), task="multilabel")
    calibrator = PlattScaling("multilabel").fit(held_out.logits, held_out.labels)
    after = Predictions(probs=calibrator.predict_proba(before.logits), labels=labels, task="multilabel")
    for title, predictions in (("Before", before), ("After", after)):
        values = measure(predictions, names=["risk_ece", "risk_brier", "auroc"])
        print(title, {name: round(value, 4) for name, value in values.items()})
    config = {"input_size": (3, 64, 64), "mean": MEAN, "std": STD, "crop_pct": 1.0}
    with tempfile.TemporaryDirectory() as folder:
        save_calibrated(model, calibrator, folder, fold=True, labels=names, preprocessing=config)
        answers = transformers.pipeline("image-classification", folder)([*map(Image.fromarray, pixels[:50])], top_k=10)
    print(f"The pipeline differs by at most {largest_difference(answers, names, after.probs[:50]):.1e}.")


def text():
    name, texts = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["A fine film.", "Long, but not dull."]
    model, calibrator = transformers.AutoModelForSequenceClassification.from_pretrained(name), TemperatureScaling()
    calibrator.set_fitted({"inverse_temperature": 0.4}, 2)  # any temperature shows whether the fold is exact
    unfolded = Calibrated(model, calibrator)
    probs = unfolded(**unfolded.tokenizer(texts, padding=True, return_tensors="pt")).exp().detach()
    with tempfile.TemporaryDirectory() as folder:
        save_calibrated(model, calibrator, folder, fold=True)
        answers = transformers.pipeline("text-classification", folder)(texts, top_k=None)
        names = load_calibrated(folder).labels
    print(f"DistilBERT's pipeline differs by at most {largest_difference(answers, names, probs):.1e}.")


if __name__ == "__main__":
    torch.manual_seed(0)
    several_labels(sys.argv[1])
    text()
