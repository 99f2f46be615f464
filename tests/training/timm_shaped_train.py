"""A small script with the shape of timm's train.py, which timm's package does not include.

The lines around the task are those that docs/timm-train.patch expects. It has timm's own prefetcher, mixup, random
erasing, EMA, loss scaler and checkpoint saver, and takes the flags that the test gives to the real script.
"""

import argparse
import contextlib
import functools
from pathlib import Path

import torch
from timm import utils
from timm.data import FastCollateMixup, create_dataset, create_loader, resolve_data_config
from timm.loss import SoftTargetCrossEntropy
from timm.models import create_model, resume_checkpoint
from timm.optim import create_optimizer_v2
from timm.task import ClassificationTask


def parse_args():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("data-dir", "output", "experiment", "model", "device", "opt", "resume", "amp-dtype", "torchcompile"):
        parser.add_argument(f"--{name}")
    for name in ("num-classes", "img-size", "batch-size", "epochs", "grad-accum-steps"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("lr", "mixup", "cutmix", "reprob", "clip-grad"):
        parser.add_argument(f"--{name}", type=float)
    parser.set_defaults(rank=0)
    return parser.parse_known_args()[0]


def main():
    args = parse_args()
    device = torch.device(args.device)
    model = create_model(args.model, num_classes=args.num_classes).to(device, memory_format=torch.channels_last)
    data_config = resolve_data_config(vars(args), model=model)
    optimizer = create_optimizer_v2(model, args.opt, args.lr)
    start_epoch = resume_checkpoint(model, args.resume, optimizer) if args.resume else 0
    loading = {key: data_config[key] for key in ("input_size", "mean", "std")} | {"device": device, "num_workers": 0}
    loading |= {"batch_size": args.batch_size, "persistent_workers": False}
    train, validation = (create_dataset("", args.data_dir, split) for split in ("train", "validation"))
    mixup = FastCollateMixup(args.mixup, args.cutmix, num_classes=args.num_classes)
    loader = create_loader(train, is_training=True, re_prob=args.reprob, re_mode="pixel", collate_fn=mixup, **loading)

    if args.model:
        task = ClassificationTask(
            model=model,
            criterion=SoftTargetCrossEntropy(),
            device=device,
            verbose=utils.is_primary(args),
        )

    model = task.get_trainable_module()
    eval_model = task.get_eval_model()

    task.setup_ema()
    if args.torchcompile:
        eval_model = task.compile(backend=args.torchcompile)
    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16) if args.amp_dtype else contextlib.nullcontext
    folder = Path(args.output, args.experiment)
    folder.mkdir(exist_ok=True)
    saver = utils.CheckpointSaver(model, optimizer, args, checkpoint_dir=str(folder), task=task)
    for epoch in range(start_epoch, args.epochs):
        model.train()
        for index, (images, target) in enumerate(loader, 1):
            with autocast():
                loss = task(images.contiguous(memory_format=torch.channels_last), target)["loss"]
            (loss / args.grad_accum_steps).backward()
            if index % args.grad_accum_steps == 0:
                utils.dispatch_clip_grad(model.parameters(), args.clip_grad)
                optimizer.step()
                optimizer.zero_grad()
                task.update_ema()
        saver.save_checkpoint(epoch, validate(eval_model, create_loader(validation, **loading)))


@torch.inference_mode()
def validate(model, loader):
    model.eval()
    return sum(int((model(images).argmax(1) == target).sum()) for images, target in loader)


if __name__ == "__main__":
    main()
