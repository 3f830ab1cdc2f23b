"""RGB pixels in the formats that cameras give, laid out as the Model Zoo feeds them to the DFC."""

from __future__ import annotations

import numpy as np

from autotune.errors import AutotuneError
from autotune.model.runtime import Array

# BT.601 with limited range: Y runs from 16 to 235, and U and V from 16 to 240.
_LUMA = np.array([0.299, 0.587, 0.114])
_RGB_TO_YUV = (
    np.array([219 * _LUMA, 112 * ([0, 0, 1] - _LUMA) / 0.886, 112 * ([1, 0, 0] - _LUMA) / 0.701]) / 255
)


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
