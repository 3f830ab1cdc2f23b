"""Semantic labels: a PNG for each photo, whose pixels are class numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from autotune.errors import AutotuneError
from autotune.files import require_file
from autotune.tasks.base import Array
from autotune.values import Size

IGNORED = 255


def read(file: Path | None, size: Size, classes: int, mapping: Mapping[int, int]) -> Array:
    """Return the class of each pixel of the photo. Without a file, every pixel is ignored."""
    if file is None:
        return np.full(size, IGNORED, np.uint8)
    table = np.arange(1 << 16, dtype=np.uint16)
    for value, number in mapping.items():
        table[value : value + 1] = number
    values = table[_values(file)]
    if classes and (wrong := values[(values >= max(classes, 2)) & (values != IGNORED)]).size:
        raise AutotuneError(
            f"{file} has the value {wrong[0]}, but data.yaml has classes 0 to {classes - 1}. Save class "
            f"numbers, with {IGNORED} for pixels to ignore, or add label_mapping to data.yaml."
        )
    return resized(values.astype(np.uint8) if values.max() <= IGNORED else values, size)


def resized(values: Array, size: Size) -> Array:
    if values.shape == size:
        return values
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(values.shape, size, strict=True)
    )
    return np.asarray(values[rows][:, columns])


def is_readable(file: Path) -> bool:
    try:
        _values(file)
    except AutotuneError:
        return False
    return True


def binary_mapping(files: Sequence[Path], classes: int) -> dict[int, int]:
    """Return the mapping for black and white masks of two classes, in which white is not to be ignored."""
    is_binary = files and classes <= 2 and all(np.isin(_values(file), (0, 255)).all() for file in files)
    return {255: 1} if is_binary else {}


def _values(file: Path) -> Array:
    require_file(file, "mask")
    try:
        with Image.open(file, formats=["PNG"]) as image:
            values = np.asarray(image).astype(np.uint16)  # a palette image gives its numbers
    except Exception:  # Pillow's decoders raise many types on damaged files
        raise AutotuneError(f"The mask {file} is damaged, or is not a PNG. Save it again.") from None
    if values.ndim == 2:
        return values
    if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
        raise AutotuneError(f"The mask {file} has colours. Save it as a grey PNG of class numbers.")
    return values[..., 0]
