"""Networks for small images, as timm models. Importing this module registers them.

The FGR paper's have a 3×3 stem of stride 1 and no max-pool, so they differ from timm's models of the same depth.
`cifar_fast` is a small network that reaches 90% on CIFAR-10 in a few epochs.

Their checkpoints need this package, and the recipes and `load_calibrated` register them by themselves.

- `cifar_resnet50` and `cifar_resnet110` have bottleneck blocks 3-4-6-3 and 3-4-26-3. `pooled=2` gives Tiny-ImageNet's
  8,192-wide head.
- `cifar_resnet20` and `cifar_resnet56` are He et al.'s thin networks. Their layers' names and their normalisation are
  those of [Yerlan Idelbayev's published weights](https://github.com/akamaster/pytorch_resnet_cifar10).
- `cifar_densenet121` has blocks 6-12-24-16 and a growth of 32.
- `cifar_wide_resnet26_10` has three stages of four basic blocks, 160, 320 and 640 wide.
- `cifar_fast` has three stages that each halve the image, after a whitening stem. `channels` sets their widths.

For a ViT on CIFAR, use `--model vit_tiny_patch16_224 --model-args '{patch_size: 4}' --optimizer adamw --lr 1e-3`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import DenseNet, build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.resnet import BasicBlock, Bottleneck, downsample_conv
from torch import Tensor, nn
from torch.nn import functional as F

_PREPROCESSING = {
    "input_size": (3, 32, 32),
    "crop_pct": 1.0,
    "interpolation": "bilinear",
    "mean": (0.4914, 0.4822, 0.4465),
    "std": (0.2023, 0.1994, 0.2010),
    "num_classes": 10,
}
default_cfgs = generate_default_cfgs(
    {
        f"cifar_{name}": _PREPROCESSING | {"classifier": "classifier" if name == "densenet121" else "fc"}
        for name in ("resnet50", "resnet110", "densenet121", "wide_resnet26_10", "fast")
    }
    | {
        name: _PREPROCESSING | {"classifier": "linear", "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
        for name in ("cifar_resnet20", "cifar_resnet56")
    }
)


class CifarResNet(nn.Module):
    """Stages of timm's post-activation blocks. The head sees the last map pooled to `pooled` × `pooled`."""

    def __init__(
        self,
        block: Any,
        layers: Sequence[int],
        channels: Sequence[int],
        stem_width: int,
        pooled: int = 1,
        num_classes: int = 10,
        in_chans: int = 3,
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(in_chans, stem_width, 3, padding=1, bias=False), nn.BatchNorm2d(stem_width), nn.ReLU(inplace=True)
        )
        self.stages = nn.Sequential()
        self.feature_info = []
        width = stem_width
        for stage, (depth, planes) in enumerate(zip(layers, channels, strict=True)):
            blocks = nn.Sequential()
            for index in range(depth):
                stride, out = 2 if stage and not index else 1, planes * block.expansion
                shortcut = downsample_conv(width, out, 1, stride) if (stride, width) != (1, out) else None
                blocks.append(block(width, planes, stride, shortcut))
                width = out
            self.stages.append(blocks)
            self.feature_info.append({"num_chs": width, "reduction": 2**stage, "module": f"stages.{stage}"})
        self.global_pool = nn.Sequential(nn.AdaptiveAvgPool2d(pooled), nn.Flatten())
        self.drop = nn.Dropout(drop_rate)
        self.num_features, self.head_hidden_size = width, width * pooled**2
        self.reset_classifier(num_classes)

    def get_classifier(self) -> nn.Module:
        return self.fc

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.fc = nn.Linear(self.head_hidden_size, num_classes) if num_classes else nn.Identity()

    def forward_features(self, x: Tensor) -> Tensor:
        return self.stages(self.stem(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.drop(self.global_pool(x))
        return x if pre_logits else self.fc(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class PaddedBlock(nn.Module):
    """A basic block whose shortcut has no weights: it takes every second pixel, and pads the channels with zeros."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, width // inputs, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.padding = (width - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding)) if self.padding else x
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + shortcut)


class ThinResNet(nn.Module):
    """Three stages of `blocks` blocks each, 16, 32 and 64 wide (arXiv 1512.03385)."""

    def __init__(self, blocks: int, num_classes: int = 10, in_chans: int = 3) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(in_chans, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(PaddedBlock(inputs, width), *(PaddedBlock(width, width) for _ in range(blocks - 1)))
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.num_features = self.head_hidden_size = 64
        self.reset_classifier(num_classes)

    def get_classifier(self) -> nn.Module:
        return self.linear

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.linear = nn.Linear(self.head_hidden_size, num_classes) if num_classes else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x)))))).mean((2, 3)))


class CifarDenseNet(DenseNet):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        first = self.features.conv0
        self.features.conv0 = nn.Conv2d(first.in_channels, first.out_channels, 3, padding=1, bias=False)
        self.features.norm0, self.features.pool0 = nn.Identity(), nn.Identity()
        for stage, info in enumerate(self.feature_info):
            info["reduction"] = 2 ** max(stage - 1, 0)


class PatchWhitening(nn.Module):
    """Fixed 2×2 filters whose outputs on photographs are nearly uncorrelated and of similar size, in both signs.

    The principal components of such patches are close to Haar wavelets of the brightness and of two colour
    differences, so the filters are written down and need no pass over the data.
    """

    filters: Tensor
    # The standard deviation of each component on normalised CIFAR-10 training images. The rows are the brightness
    # and the two colour differences; the columns are the mean and the horizontal, vertical and diagonal differences.
    _DEVIATIONS = ((3.97, 0.72, 0.78, 0.29), (1.15, 0.15, 0.16, 0.05), (0.53, 0.081, 0.085, 0.03))
    # Added to each variance. Without it the faintest components are amplified so much that noise swamps the rest.
    _FLOOR = 0.1
    _COLOURS = {1: ((1.0,),), 3: ((1.0, 1.0, 1.0), (1.0, 0.0, -1.0), (1.0, -2.0, 1.0))}  # noqa: RUF012

    def __init__(self, in_chans: int) -> None:
        super().__init__()
        if in_chans not in self._COLOURS:
            raise ValueError(f"cifar_fast takes greyscale or RGB images, so in_chans must be 1 or 3; got {in_chans}.")
        colours = F.normalize(torch.tensor(self._COLOURS[in_chans]))
        haar = F.normalize(torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
        variances = torch.tensor(self._DEVIATIONS[:in_chans]).view(-1, 1) ** 2
        filters = torch.kron(colours, torch.kron(haar, haar)) / (variances + self._FLOOR).sqrt()
        self.register_buffer("filters", torch.cat([filters, -filters]).view(-1, in_chans, 2, 2))

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(F.conv2d(x, self.filters))


class CifarFast(nn.Module):
    """A whitening stem and three blocks of two convolutions, after Keller Jordan's airbench (arXiv 2404.00498)."""

    def __init__(
        self, channels: Sequence[int] = (64, 128, 128), num_classes: int = 10, in_chans: int = 3, drop_rate: float = 0.0
    ) -> None:
        super().__init__()
        self.stem = PatchWhitening(in_chans)
        self.stages = nn.Sequential()
        self.feature_info = []
        width = len(self.stem.filters)
        for stage, out in enumerate(channels):
            first, second = (nn.Conv2d(inputs, out, 3, padding=1, bias=False) for inputs in (width, out))
            for convolution in (first, second):  # each starts by passing its input on
                nn.init.dirac_(convolution.weight[: convolution.in_channels])
            layers = [first, nn.MaxPool2d(2), nn.BatchNorm2d(out), nn.GELU(), second, nn.BatchNorm2d(out), nn.GELU()]
            self.stages.append(nn.Sequential(*layers))
            self.feature_info.append({"num_chs": out, "reduction": 2 ** (stage + 1), "module": f"stages.{stage}"})
            width = out
        self.drop = nn.Dropout(drop_rate)
        self.num_features = self.head_hidden_size = width
        self.reset_classifier(num_classes)

    def get_classifier(self) -> nn.Module:
        return self.fc

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.fc = nn.Linear(self.head_hidden_size, num_classes) if num_classes else nn.Identity()

    def forward_features(self, x: Tensor) -> Tensor:
        return self.stages(self.stem(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.drop(x.amax((2, 3)))
        return x if pre_logits else self.fc(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def _resnet(name: str, pretrained: bool, options: dict[str, Any], **shape: Any) -> nn.Module:
    features = {"flatten_sequential": True, "out_indices": tuple(range(len((shape | options)["layers"])))}
    return build_model_with_cfg(CifarResNet, name, pretrained, feature_cfg=features, **shape | options)


_BOTTLENECKS = {"block": Bottleneck, "channels": (64, 128, 256, 512), "stem_width": 64}


@register_model
def cifar_resnet20(pretrained: bool = False, **options: Any) -> nn.Module:
    return build_model_with_cfg(ThinResNet, "cifar_resnet20", pretrained, **{"blocks": 3} | options)


@register_model
def cifar_resnet56(pretrained: bool = False, **options: Any) -> nn.Module:
    return build_model_with_cfg(ThinResNet, "cifar_resnet56", pretrained, **{"blocks": 9} | options)


@register_model
def cifar_resnet50(pretrained: bool = False, **options: Any) -> nn.Module:
    return _resnet("cifar_resnet50", pretrained, options, layers=(3, 4, 6, 3), **_BOTTLENECKS)


@register_model
def cifar_resnet110(pretrained: bool = False, **options: Any) -> nn.Module:
    """Bottleneck blocks, as in the paper's code, and not the thin three-stage network of this name."""
    return _resnet("cifar_resnet110", pretrained, options, layers=(3, 4, 26, 3), **_BOTTLENECKS)


@register_model
def cifar_wide_resnet26_10(pretrained: bool = False, **options: Any) -> nn.Module:
    shape = {"block": BasicBlock, "layers": (4, 4, 4), "channels": (160, 320, 640), "stem_width": 16}
    return _resnet("cifar_wide_resnet26_10", pretrained, options, **shape)


@register_model
def cifar_densenet121(pretrained: bool = False, **options: Any) -> nn.Module:
    features = {"flatten_sequential": True}
    return build_model_with_cfg(CifarDenseNet, "cifar_densenet121", pretrained, feature_cfg=features, **options)


@register_model
def cifar_fast(pretrained: bool = False, **options: Any) -> nn.Module:
    features = {"flatten_sequential": True, "out_indices": (0, 1, 2)}
    return build_model_with_cfg(CifarFast, "cifar_fast", pretrained, feature_cfg=features, **options)
