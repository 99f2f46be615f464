"""Each process takes half of every batch, and must end with one process's gradient."""

import contextlib
import copy

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn import functional as F

from fgr_accel import DCTLowPass, GradientRectifier
from fgr_accel.training import PCGrad, rectify
from tests.training import reference as ref


def hard(logits, target):
    return F.cross_entropy(logits, target.argmax(1))


def prepare(name, scope, options):
    model = ref.make_model(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    twin = copy.deepcopy(model)
    argument, names = ref.scope_of(model, scope)
    criterion = GradientRectifier(model, DCTLowPass(mean=ref.MEAN, std=ref.STD), scope=argument, **options)
    return model, twin, names, criterion


def batch(twin, seed, rows):
    images = ref.make_images(rows, seed)
    return images, ref.conflicting_targets(twin(images))


def one_process(name, scope, accumulation, rows, options):
    """Two steps' gradients before the process group exists, checked against the naive reference."""
    model, twin, names, criterion = prepare(name, scope, options)
    seen, gradients, masks = ref.record_inputs(model), [], []
    for step in range(2):
        model.zero_grad()
        batches = []
        for part in range(accumulation):
            images, target = batch(twin, 10 * step + part, rows)
            (criterion(model(images), target) / accumulation).backward()
            batches.append((seen[-1], target, ref.clean_rows(images, seen[-1])))
            masks.append(batches[-1][2])
        expected, conflict = ref.naive_gradient(
            twin, names, batches, constraint=options.get("constraint", ref.soft_ece)
        )
        gradients.append(ref.flat_gradient(model.parameters()))
        assert conflict
        assert "rule" in options or ref.relative_error(gradients[-1], expected) < 1e-8
    assert rows > 4 or any(not half.any() for mask in masks for half in mask.chunk(2)), "no rank lacks a clean row"
    return gradients, criterion.stats()


def two_processes(name, scope, accumulation, rows, options, ddp_options, no_sync):
    model, twin, _, criterion = prepare(name, scope, options)
    ddp, gradients = nn.parallel.DistributedDataParallel(model, **ddp_options), []
    for step in range(2):
        model.zero_grad()
        for part in range(accumulation):
            images, target = (
                whole.chunk(2)[torch.distributed.get_rank()] for whole in batch(twin, 10 * step + part, rows)
            )
            with ddp.no_sync() if no_sync and part < accumulation - 1 else contextlib.nullcontext():
                (criterion(ddp(images), target) / accumulation).backward()
        gradients.append(ref.flat_gradient(model.parameters()))
    return gradients, criterion.stats()


usual, sparse = {"rho": 0.3}, {"rho": 0.5, "seed": 1}
cases = [
    (name, scope, 2, 16, usual, {}, True)
    for name, scope in [("resnet", "head"), ("resnet", "all"), ("convnext", "list"), ("vit", "list"), ("deit", "head")]
]
for scope in ("head", "all"):
    cases += [
        ("vit", scope, 1, 16, usual, {"static_graph": True}, False),
        ("vit", scope, 2, 16, usual, {"find_unused_parameters": True}, True),
        ("vit", scope, 3, 16, usual, {"gradient_as_bucket_view": True}, False),
        ("vit", scope, 3, 16, usual, {"gradient_as_bucket_view": True}, True),
        ("vit", scope, 2, 4, sparse, {}, True),
        ("vit", scope, 2, 16, {**usual, "rule": PCGrad()}, {}, True),
        ("vit", scope, 2, 4, {**sparse, "constraint": hard}, {}, True),
    ]


def in_one_process():
    return [one_process(*case[:5]) for case in cases]


def compare(expectations):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    assert accelerator.num_processes == 2
    rank = accelerator.process_index
    for case, (expected, expected_stats) in zip(cases, expectations, strict=True):
        got, stats = two_processes(*case)
        assert max(map(ref.relative_error, got, expected)) < 1e-8, case
        assert all(abs(stats[key] - expected_stats[key]) < 1e-6 for key in stats if key != "filtered_rows"), case

    model, twin, names, criterion = prepare("resnet", "head", usual)
    model = accelerator.prepare(model)
    for part in range(2):
        images, target = (whole.chunk(2)[rank] for whole in batch(twin, part, 16))
        with accelerator.accumulate(model):
            accelerator.backward(criterion(model(images), target))
    assert ref.relative_error(ref.flat_gradient(model.parameters()), expectations[0][0][0]) < 1e-8

    model = nn.parallel.DistributedDataParallel(copy.deepcopy(twin))
    images, target = batch(twin, 0, 16)
    logits, own = model(images.chunk(2)[rank]), target.chunk(2)[rank]
    assert rectify(F.cross_entropy(logits, own), hard(logits, own), ref.head_parameters(model.module))
    expected, _ = ref.naive_gradient(twin, names, [(images, target, torch.ones(16).bool())], constraint=hard)
    assert ref.relative_error(ref.flat_gradient(model.parameters()), expected) < 1e-8
