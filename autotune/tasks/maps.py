"""Moving a map from the model's input to the photo."""

from __future__ import annotations

import numpy as np

from autotune.tasks.base import Array, Placement
from autotune.values import Size


def is_map(sides: tuple[int, ...], image: tuple[int, ...]) -> bool:
    return len(image) == 3 and min(sides) >= 4 and abs(sides[0] * image[1] / image[0] - sides[1]) <= 1


def photo_grid(placement: Placement, cells: int) -> Size:
    """A grid in the photo's shape, with `cells` along its longer side."""
    width, height = placement[2:]
    return Size(*(max(1, round(side * cells / max(width, height))) for side in (height, width)))


def over_photo(maps: Array, size: Size, placement: Placement, grid: Size, *, nearest: bool = False) -> Array:
    """Bilinear samples on a grid over the photo, so that padding and input size drop out."""
    left, top, width, height = placement
    for axis, start, extent in ((1, top, height), (2, left, width)):
        cells, steps, side = maps.shape[axis], grid[axis - 1], size[axis - 1]
        at = ((start + (np.arange(steps) + 0.5) / steps * extent) / side * cells - 0.5).clip(0, cells - 1)
        at = at.round() if nearest else at
        weight = (at % 1).reshape([-1] + [1] * (2 - axis)).astype(np.float32)
        below, above = (maps.take(rounded(at).astype(int), axis) for rounded in (np.floor, np.ceil))
        maps = below * (1 - weight) + above * weight
    return maps
