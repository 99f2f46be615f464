"""How an image becomes a model's input, by timm's data config or by a transformers image processor."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fgr_accel._core.devices import to_device
from fgr_accel.data._images import to_channels

# Resizing the short side enlarges the long one too, before the crop. Past this many pixels, an image is refused.
_MOST_RESIZED_PIXELS = 50_000_000
_BILINEAR, _BICUBIC = 2, 3


class _Scaling(NamedTuple):
    """Channel k of the input is (pixels[order[k]] / 255 − mean[k]) / std[k]."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    order: list[int]


class Preprocessing:
    """A checkpoint's own preprocessing: call it on a PIL image of any mode to get the model's input [C, H, W].

    It can also be taken in two steps, `normalise(pixels(image))`, which gives the same. Corruptions, augmentation and
    caching go between them.

    Args:
        stored: timm's data config, or a transformers image processor. timm's defaults fill what a config lacks.
        channels: The number of channels that the model takes, for an image processor: 1, 3 or 4.

    Attributes:
        stored: The data config or the image processor, as it is saved.
        channels: The number of channels of the input.
        assumed: The settings of `changed` that a file of bare weights did not state, and that are only defaults.

    Examples:
        >>> from PIL import Image
        >>> preprocessing = Preprocessing({"input_size": (1, 8, 16), "mean": (0.5,), "std": (0.5,)})
        >>> image = Image.new("RGB", (40, 30), "white")
        >>> preprocessing(image).shape, preprocessing(image).max(), preprocessing.pixels(image).max()
        (torch.Size([1, 8, 16]), tensor(1.), tensor(255, dtype=torch.uint8))
    """

    def __init__(self, stored: Any, channels: int = 3) -> None:
        self.stored, self.channels = stored, channels
        self.assumed: Sequence[str] = ()
        self._config: dict[str, Any] | None = None
        config = getattr(stored, "data_config", stored)  # transformers' processor for a timm model has one
        if isinstance(config, Mapping):
            self._config = complete_data_config(config)
            self.channels = self._config["input_size"][0]

    def __call__(self, image: Image.Image) -> Tensor:
        if self._config is None:
            return self._process(self._convert(image))
        return self.normalise(self.pixels(image))

    def pixels(self, image: Image.Image) -> Tensor:
        """Resize and crop an image.

        Args:
            image: A PIL image of any mode.

        Returns:
            uint8 pixels of shape [C, H, W]: grey, RGB or RGBA.
        """
        if self._config is None:
            return _to_pixels(self._process(self._convert(image)), self._scaling)
        return self._resize(self._convert(image))

    def normalise(self, pixels: Tensor) -> Tensor:
        """Turn pixels into the model's input.

        Args:
            pixels: Values from 0 to 255, of shape [..., C, H, W], on any device.

        Returns:
            float32 inputs of the same shape.
        """
        return _to_inputs(pixels, self._scaling)

    @property
    def mean(self) -> tuple[float, ...] | None:
        """For each channel of the input, what is subtracted from pixels in [0, 1]. None if they stay as they are."""
        return self._scaling.mean if self._normalises else None

    @property
    def std(self) -> tuple[float, ...] | None:
        """For each channel of the input, what pixels in [0, 1] are then divided by. None if they stay as they are."""
        return self._scaling.std if self._normalises else None

    @functools.cached_property
    def input_size(self) -> tuple[int, ...]:
        """The shape of the input: (C, H, W)."""
        if self._config is not None:
            return tuple(self._config["input_size"])
        return tuple(self._process(_noise(self.channels, 64, 64)).shape)

    @property
    def data_config(self) -> dict[str, Any]:
        """timm's data config. For an image processor it is the nearest one, which describes it but may not equal it."""
        if self._config is not None:
            return dict(self._config)
        size = dict(self.stored.size or {})
        resized = size.get("shortest_edge") or size.get("height") or self.input_size[1]
        return {
            "input_size": self.input_size,
            "interpolation": "bilinear" if self.stored.resample == _BILINEAR else "bicubic",
            "mean": self._scaling.mean,
            "std": self._scaling.std,
            "crop_pct": getattr(self.stored, "crop_pct", None) or self.input_size[1] / resized,
            "crop_mode": "center" if size.get("shortest_edge") else "squash",
        }

    def changed(
        self,
        *,
        image_size: int | None = None,
        crop_pct: float | None = None,
        crop_mode: str | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> "Preprocessing":
        """Make a preprocessing with other settings. None keeps a setting.

        Args:
            image_size: The side of a square input.
            crop_pct: The share of the resized image's side that is kept.
            crop_mode: "center" keeps the aspect ratio, and "squash" does not.
            mean: One value, or one for each channel.
            std: One value, or one for each channel.

        Returns:
            This very object if nothing differs. Otherwise a new one, stored in the same library's form.
        """
        size = None if image_size is None else (self.channels, image_size, image_size)
        asked = {"input_size": size, "crop_pct": crop_pct, "crop_mode": crop_mode, "mean": mean, "std": std}
        asked = {key: value for key, value in asked.items() if value is not None}
        if not asked:
            return self
        config = complete_data_config(self.data_config | asked)
        if config == self.data_config:
            return self
        if isinstance(self.stored, Mapping):
            return Preprocessing(config)
        if self._config is not None:
            return Preprocessing(type(self.stored)(config))
        if self._scaling.order != sorted(self._scaling.order):
            raise ValueError(f"{type(self.stored).__name__} reorders the channels, so its settings cannot be changed.")
        return Preprocessing(processor_for(config), self.channels)

    @property
    def _normalises(self) -> bool:
        return self._config is not None or set(self._scaling.mean) != {0} or set(self._scaling.std) != {1}

    @functools.cached_property
    def _resize(self) -> Any:
        from timm.data import create_transform

        return create_transform(**self.data_config, normalize=False)

    def _convert(self, image: Image.Image) -> Image.Image:
        if max(image.size) * min(self.input_size[1:]) ** 2 > _MOST_RESIZED_PIXELS * min(image.size):
            raise ValueError(f"An image of {image.width} × {image.height} pixels is too narrow to resize. Crop it.")
        return to_channels(image, self.channels)

    def _process(self, image: Image.Image) -> Tensor:
        source: Any = image
        options = {}
        if self.channels != 3:  # a processor expects RGB unless it is told otherwise
            source = np.atleast_3d(np.array(image)).transpose(2, 0, 1).copy()
            options = {"do_convert_rgb": False, "input_data_format": "channels_first"}
        try:
            return self.stored(source, return_tensors="pt", **options)["pixel_values"][0].float()
        except (KeyError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"{type(self.stored).__name__} gives no pixel_values for an image of {self.channels} channel(s) "
                f"({error}). Check that it is this model's image processor."
            ) from None

    @functools.cached_property
    def _scaling(self) -> _Scaling:
        if self._config is not None:
            return _Scaling(self._config["mean"], self._config["std"], list(range(self.channels)))
        scaling = self._measure_scaling()
        for width, height in ((64, 64), (70, 45)):
            inputs = self._process(_noise(self.channels, width, height))
            again = _to_inputs(_to_pixels(inputs, scaling), scaling)
            if inputs.shape != self.input_size or not (again - inputs).abs().max() <= 1e-4 / min(scaling.std):
                raise ValueError(
                    f"{type(self.stored).__name__} does more than resize images to one size and scale each channel, "
                    "so nothing can be done between those steps. Use a processor that does only that."
                )
        return scaling

    def _measure_scaling(self) -> _Scaling:
        """Processors have many switches that rescale or reorder the channels, so this reads their joint effect."""
        colours = 255 * np.eye(self.channels + 1, self.channels, k=-1, dtype=np.uint8)  # black, then each channel
        outputs = [self._process(Image.fromarray(np.tile(colour, (64, 64, 1)).squeeze())) for colour in colours]
        centres = torch.stack([output[:, output.shape[1] // 2, output.shape[2] // 2] for output in outputs]).double()
        gain, order = (centres[1:] - centres[0]).max(0)
        measured = torch.stack([-centres[0] / gain, 1 / gain])
        stated: list[Any] = [getattr(self.stored, name, None) for name in ("image_mean", "image_std")]
        unscaled: list[Any] = [0.0, 1.0]
        for candidate in (stated, unscaled):  # these are free of the measurement's rounding
            if all(values is not None and np.size(values) in (1, self.channels) for values in candidate):
                exact = torch.from_numpy(np.array([np.broadcast_to(v, self.channels) for v in candidate], np.float64))
                if torch.allclose(exact, measured, atol=1e-5):
                    measured = exact
        return _Scaling(tuple(measured[0].tolist()), tuple(measured[1].tolist()), order.tolist())


def complete_data_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """timm's data config with all its keys, and with a mean and a std for each channel."""
    from timm.data import resolve_data_config

    if isinstance(config.get("input_size"), int):
        raise ValueError("input_size must be (channels, height, width).")
    asked = {key: value for key, value in config.items() if key not in ("mean", "std")}
    complete = resolve_data_config(asked, pretrained_cfg={"interpolation": "bilinear"})
    channels = complete["input_size"][0]
    for key in ("mean", "std"):
        values = np.ravel(complete[key] if config.get(key) is None else config[key]).astype(float).tolist()
        if len(values) not in (1, channels):
            raise ValueError(f"The preprocessing's {key} has {len(values)} values for {channels} channel(s).")
        complete[key] = tuple(values * (channels // len(values)))
    return complete | {key: config[key] for key in ["crop_border_pixels"] if config.get(key)}


def pixels_of(inputs: Tensor, preprocessing: Preprocessing) -> Tensor:
    """The inverse of `preprocessing.normalise`, rounded to uint8 and on the CPU."""
    return _to_pixels(inputs.cpu(), preprocessing._scaling)


def _to_inputs(pixels: Tensor, scaling: _Scaling) -> Tensor:
    mean, std = (to_device(torch.tensor(values), pixels.device)[:, None, None] for values in scaling[:2])
    if scaling.order != sorted(scaling.order):
        pixels = torch.stack([pixels.select(-3, channel) for channel in scaling.order], -3)
    return (pixels / 255 - mean) / std


def _to_pixels(inputs: Tensor, scaling: _Scaling) -> Tensor:
    mean, std = (torch.tensor(values)[:, None, None] for values in scaling[:2])
    pixels = ((inputs * std + mean) * 255).round().clamp(0, 255).to(torch.uint8)
    return pixels[..., np.argsort(scaling.order).tolist(), :, :]


def _noise(channels: int, width: int, height: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, channels), dtype="u1").squeeze())


def processor_for(config: Mapping[str, Any]) -> Any:
    """A transformers image processor that does what timm's data config says."""
    from transformers import BitImageProcessor

    channels, height, width = config["input_size"]
    resized = {"height": int(height / config["crop_pct"]), "width": int(width / config["crop_pct"])}
    return BitImageProcessor(
        size=resized if config["crop_mode"] == "squash" else {"shortest_edge": max(resized.values())},
        crop_size={"height": height, "width": width},
        resample=_BILINEAR if config["interpolation"] == "bilinear" else _BICUBIC,
        image_mean=list(config["mean"]),
        image_std=list(config["std"]),
        do_convert_rgb=channels == 3,
    )
