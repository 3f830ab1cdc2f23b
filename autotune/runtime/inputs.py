"""What each input of a model takes, and the pixel formats that a script converts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.errors import AutotuneError
from autotune.runtime.tasks.base import Array
from autotune.values import Size

ANTIALIASED, BILINEAR = "antialiased", "bilinear"  # as classifiers are trained, and as YOLOs are
FROM_YUV = {"yuv_to_rgb", "nv12_to_rgb", "yuy2_to_rgb"}
# The conversions whose input is not three full channels, and that input's format.
PACKED = {
    "nv12_to_rgb": "nv12",
    "nv12_to_hailo_yuv": "nv12",
    "yuy2_to_rgb": "yuy2",
    "yuy2_to_hailo_yuv": "yuy2",
    "tf_rgbx_to_hailo_rgb": "rgbx",
}
# BT.601 with limited range: Y runs from 16 to 235, and U and V from 16 to 240.
_LUMA = np.array([0.299, 0.587, 0.114])
_RGB_TO_YUV = (
    np.array([219 * _LUMA, 112 * ([0, 0, 1] - _LUMA) / 0.886, 112 * ([1, 0, 0] - _LUMA) / 0.701]) / 255
)


@dataclass(frozen=True)
class InputSpec:
    name: str
    shape: tuple[int, ...]  # of one sample; an image's is height, width, channels
    channels_first: bool  # in the model's own layout
    mean: tuple[float, ...] | None = None  # None: the data is fed as it is
    std: tuple[float, ...] | None = None
    normalized_on_chip: bool = False
    channels: str = "rgb"
    fit: str = "stretch"
    resampling: str = ANTIALIASED

    @property
    def size(self) -> Size | None:
        return Size(*self.shape[:2]) if len(self.shape) == 3 else None

    @property
    def is_batch(self) -> bool:
        """Whether one frame is a whole batch of maps. `shape` is then the model's own."""
        return self.channels_first and len(self.shape) == 4

    def at(self, size: Size | None) -> InputSpec:
        return replace(self, shape=(*size, self.shape[2])) if size and self.size else self

    def for_model(self, sample: Array) -> Array:
        """One raw sample as the float model takes it."""
        if self.is_batch:
            return sample
        values = sample[None].transpose(0, 3, 1, 2) if self.channels_first else sample[None]
        if self.mean and self.std:
            shape = (-1, 1, 1) if self.channels_first else (-1,)
            values = values.astype(np.float32, order="C")
            values -= np.array(self.mean, np.float32).reshape(shape)
            values /= np.array(self.std, np.float32).reshape(shape)
        return values


def normalization_lines(inputs: Sequence[InputSpec | None]) -> str:
    """The DFC's parser also makes layers named normalization1 and so on, so these get another name."""
    lines = []
    for number, spec in enumerate(inputs, 1):
        if spec and spec.normalized_on_chip:
            layer = f", input_layer{number}" if len(inputs) > 1 else ""
            lines.append(
                f"input_normalization{number} = normalization({list(spec.mean or ())}, "
                f"{list(spec.std or ())}{layer})\n"
            )
    return "".join(lines)


def before_conversion(pixels: Array, conversions: list[str], outer_size: list[int] | None) -> Array:
    """Return what a script's `resize` and `input_conversion` lines turn into these pixels."""
    for axis, side in enumerate(outer_size or ()):
        pixels = pixels.take(np.arange(side) * pixels.shape[axis] // side, axis)
    if "bgr_to_rgb" in conversions:
        pixels = pixels[..., ::-1]
    packing = next((PACKED[kind] for kind in conversions if kind in PACKED), None)
    if FROM_YUV.intersection(conversions) or packing in ("nv12", "yuy2"):
        pixels = as_yuv(pixels)
    return packed(pixels, packing) if packing else pixels


def as_yuv(rgb: Array) -> Array:
    return np.asarray((rgb @ _RGB_TO_YUV.T + [16, 128, 128]).round().clip(0, 255), rgb.dtype)


def packed(pixels: Array, packing: str) -> Array:
    height, width, _ = pixels.shape
    if packing == "rgbx":
        return np.pad(pixels, [(0, 0), (0, 0), (0, 1)])
    if width % 2 or (packing == "nv12" and height % 2):
        raise AutotuneError(
            f"{packing.upper()} needs even sides, not {height}x{width}. Use another resolution."
        )
    if packing == "yuy2":  # each pixel has its Y, and in turn the U or the V of its pair
        return np.dstack([pixels[..., 0], pixels[:, ::2, 1:].reshape(height, width)])
    # The Y plane, then one U and V for each square of four pixels.
    return np.append(pixels[..., 0], pixels[::2, ::2, 1:]).reshape(height // 2, width, 3)
