"""A folder of images in, a calibrated checkpoint out. Copy this file and edit it.

  accelerate launch recipes/accelerate_loop.py                 built-in digits, no download
  accelerate launch recipes/accelerate_loop.py --data photos/ --model resnet18 --pretrained --size 224 --lr 3e-4

The folder is arranged as photos/<class>/<image>.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import timm
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from fgr_accel import GradientRectifier, RandomPerturbation, calibrate
from fgr_accel.hub import Checkpoint, ImageDigests, Preprocessing


class Transformed(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Pairs of a PIL image and a label, with `transform` applied to the image."""

    def __init__(self, pairs: Any, transform: Any) -> None:
        self.pairs, self.transform = pairs, transform

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self.pairs[index]
        return self.transform(image), label


def load_images(folder: str | None) -> tuple[Any, list[str]]:
    """Pairs of a PIL image and a label, and the class names. `Preprocessing` converts an image of any mode."""
    if folder is None:
        digits = load_digits()
        images = [Image.fromarray((15 * pixels).astype("uint8")) for pixels in digits.images]
        return list(zip(images, digits.target.tolist(), strict=True)), list("0123456789")
    pairs = ImageFolder(folder, loader=Image.open)
    if len(pairs) < 50 or len(pairs.classes) < 2 or set(pairs.classes) <= {"train", "val", "validation", "test"}:
        raise ValueError(f"{folder} needs a folder for each class, and 50 images or more. It has {pairs.classes}.")
    return pairs, pairs.classes


def main(args: argparse.Namespace) -> None:
    if any(Path(args.out).glob("*")):
        raise ValueError(f"{args.out} is not empty. Remove it, or give another --out.")
    if ":" not in args.model and not timm.is_model(args.model):
        raise ValueError(f"timm has no model {args.model!r}. timm.list_models() gives their names.")
    set_seed(0)
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=torch.cuda.is_available()))
    pairs, classes = load_images(args.data)
    held_out: Any
    train, held_out = random_split(pairs, [0.75, 0.25], torch.Generator().manual_seed(0))

    settings = timm.models.resolve_model_input_args(args.model, {"img_size": args.size}, num_classes=len(classes))
    model = timm.create_model(**settings | {"pretrained": args.pretrained})
    preprocessing = Preprocessing(timm.data.resolve_data_config({"img_size": args.size}, model=model))
    augment = v2.Compose([preprocessing, v2.RandomCrop(args.size, args.size // 8, padding_mode="reflect")])

    # These are the two lines that FGR adds. `criterion` is then used like any loss.
    augmentation = RandomPerturbation(mean=preprocessing.mean, std=preprocessing.std)
    criterion = GradientRectifier(model, augmentation, criterion=torch.nn.CrossEntropyLoss())

    options = {"batch_size": args.batch_size, "num_workers": args.workers, "pin_memory": torch.cuda.is_available()}
    model, optimizer, train_loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), args.lr),
        DataLoader(Transformed(train, augment), shuffle=True, drop_last=len(train) > args.batch_size, **options),
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=args.epochs * len(train_loader))

    for epoch in range(args.epochs):
        for images, labels in train_loader:
            accelerator.backward(criterion(model(images), labels))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        accelerator.print(f"Epoch {epoch + 1}: {criterion.stats(reset=True)}")
    criterion.remove()

    weights = accelerator.get_state_dict(model)  # every process takes part, since FSDP gathers its shards here
    if accelerator.is_main_process:
        plain = timm.create_model(**settings)
        plain.load_state_dict(timm.models.clean_state_dict(weights))
        trained = Checkpoint(plain, preprocessing, classes)
        trained.digests = ImageDigests(trained=ImageDigests.of(pairs[row][0] for row in train.indices))

        # This fits the calibrator and the reference for `check`, and measures by cross-validation.
        calibrated = calibrate(trained, held_out, device=accelerator.device)
        calibrated.save(args.out)
        print(calibrated.summary())
        print(f"{accelerator.num_processes} process(es), {accelerator.distributed_type.value}: saved {args.out}")
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a folder of class folders (default: built-in digits)")
    parser.add_argument("--out", default=time.strftime("runs/loop-%Y%m%d-%H%M%S"), help="a new folder")
    parser.add_argument("--model", default="test_resnet", help="any timm model (%(default)s)")
    parser.add_argument("--pretrained", action="store_true", help="start from timm's weights")
    parser.add_argument("--size", type=int, default=32, help="the side of the model's input (%(default)s)")
    parser.add_argument("--epochs", type=int, default=8, help="passes over the training images (%(default)s)")
    parser.add_argument("--batch-size", type=int, default=32, help="for each process (%(default)s)")
    parser.add_argument("--lr", type=float, default=1e-2, help="the peak learning rate (%(default)s)")
    parser.add_argument("--workers", type=int, default=0, help="loader processes (%(default)s)")
    try:
        main(parser.parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
