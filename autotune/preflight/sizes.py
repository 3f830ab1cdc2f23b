"""The input sizes that a search tries."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from autotune.errors import AutotuneError
from autotune.values import Size

_SCALES = (1.0, 0.8, 0.65, 0.5)
_SMALLEST_SIDE = 32


def photo_aspect(photos: Sequence[Size]) -> float:
    """Width over height."""
    return statistics.median(photo.width / photo.height for photo in photos)


def default_sizes(native: Size, stride: int, aspect: float | None) -> list[Size]:
    """Smaller copies of the native size and, with `aspect`, the rectangle that a photo fills in each."""
    step = max(stride, 8)
    sizes = [native]
    for scale in _SCALES:
        box = (
            Size(*(max(step, round(side * scale / step) * step) for side in native)) if scale < 1 else native
        )
        sizes.append(box)
        if aspect:
            filled = (min(box.height, box.width / aspect), min(box.width, box.height * aspect))
            sizes.append(Size(*(math.ceil(side / step - 1e-6) * step for side in filled)))
    smaller = (size for size in sizes if math.prod(size) < math.prod(native) and min(size) >= _SMALLEST_SIDE)
    return list(dict.fromkeys([native, *smaller]))


def require_stride(size: Size, stride: int) -> None:
    if any(side % stride for side in size):
        lower, upper = (
            Size(*(max(1, nearest(side / stride)) * stride for side in size))
            for nearest in (math.floor, math.ceil)
        )
        offers = " or ".join(map(str, dict.fromkeys([lower, upper])))
        raise AutotuneError(f"{size} (height x width) is off the model's stride of {stride}. Use {offers}.")


def orientation_warning(size: Size, aspect: float) -> str | None:
    if (
        size.height == size.width
        or abs(math.log(aspect)) < 0.05
        or (size.width > size.height) == (aspect > 1)
    ):
        return None
    ours, theirs = ("portrait", "landscape") if aspect > 1 else ("landscape", "portrait")
    return (
        f"{size} is {ours}, since a resolution is height x width, but the photos are {theirs}. "
        f"Did you mean {size.width}x{size.height}?"
    )
