"""Recomputing the constants that an export derived from its input resolution."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from autotune.model.graph import Shape
from autotune.tasks.base import Array

Grid = tuple[int, ...]  # a feature map's height and width
_WIDEST_WINDOW = 24  # an axis up to this long may be an attention window, which keeps its size


class Unsure(Exception):
    """The resolution cannot be changed safely at this node."""


def _axis_groups(source: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the smallest groups of source and target axes that contain the same elements."""
    left = [axis for axis, extent in enumerate(source) if extent > 1]
    right = [axis for axis, extent in enumerate(target) if extent > 1]
    while left:
        taken, given = [left.pop(0)], [right.pop(0)]
        while difference := math.prod(source[a] for a in taken) - math.prod(target[a] for a in given):
            if difference < 0:
                taken.append(left.pop(0))
            else:
                given.append(right.pop(0))
        yield taken, given


def reshape_target(old_in: Shape, new_in: Shape, old_out: Shape, grids: Mapping[Grid, Grid]) -> Shape:
    target = list(old_out)
    for taken, given in _axis_groups(old_in, old_out):
        if all(old_in[axis] == new_in[axis] for axis in taken):
            continue
        total, last = math.prod(new_in[axis] for axis in taken), taken[-1]
        # Channels that hold several anchors' values are cut into rows, and the row's length stays.
        if (
            len(taken) > 2 == len(given)
            and old_in[last] == new_in[last]
            and not old_in[last] % old_out[given[1]]
        ):
            total //= old_out[given.pop()]
        for axis, extent in zip(given, _split(tuple(old_out[a] for a in given), total, grids), strict=True):
            target[axis] = extent
    if math.prod(target) != math.prod(new_in):
        raise Unsure("it flattens a map that was a single cell")
    return tuple(target)


def _split(old: Shape, total: int, grids: Mapping[Grid, Grid]) -> Shape:
    """Divide `total` elements among axes that had the extents `old`."""
    if len(old) == 1:
        return (total,)
    cells = {math.prod(before): math.prod(after) for before, after in grids.items()}
    as_maps = [(*old[:at], *grids.get(old[at : at + 2], (0,)), *old[at + 2 :]) for at in range(len(old) - 1)]
    as_cells = [(*old[:at], cells.get(extent, 0), *old[at + 1 :]) for at, extent in enumerate(old)]
    *_, second, longest = sorted(old)
    grown = tuple(total * extent // math.prod(old) if extent == longest else extent for extent in old)
    for guesses in (as_maps, as_cells, [grown] * (second <= 4 and longest > _WIDEST_WINDOW)):
        fitting = {guess for guess in guesses if math.prod(guess) == total}
        if len(fitting) == 1:
            return fitting.pop()
        if fitting:
            break
    extents = "x".join(map(str, old))
    raise Unsure(f"it splits positions into {extents}, and any of those could depend on the resolution")


def decoding_constant(values: Array, axis: int, extent: int, levels: Sequence[tuple[Grid, Grid]]) -> Array:
    """Recompute anchor points or strides, with `extent` entries along `axis`.

    They are regenerated only if they are exactly linear in a cell's row and column, in whole steps.
    """
    rows = np.moveaxis(values, axis, 0)
    line: tuple[Grid, Grid] = ((1, len(rows)), (1, extent))
    found = []
    for layout in (list(levels), list(levels)[::-1], *([level] for level in levels), [line]):
        before, after = [math.prod(old) for old, _ in layout], [math.prod(new) for _, new in layout]
        if (sum(before), sum(after)) == (len(rows), extent):
            parts = np.split(rows.reshape(len(rows), -1), np.cumsum(before)[:-1])
            extended = [_extend(part, *grids) for part, grids in zip(parts, layout, strict=True)]
            exact = [part for part in extended if part is not None]
            found += [np.concatenate(exact)] if len(exact) == len(layout) else []
    if not found or any(not np.allclose(other, found[0]) for other in found):
        raise Unsure(
            "its constant has one entry per position, but is not a regular grid of anchor points or strides"
        )
    return np.moveaxis(found[0].reshape(extent, *rows.shape[1:]), 0, axis).astype(values.dtype)


def _extend(cells: Array, old: Grid, new: Grid) -> Array | None:
    table = cells.reshape(*old, -1).astype(np.float64)
    if any(before == 1 < after for before, after in zip(old, new, strict=True)):
        return None
    origin = table[0, 0]
    down = (table[min(1, old[0] - 1), 0] - origin).round()
    across = (table[0, min(1, old[1] - 1)] - origin).round()

    def on(grid: Grid) -> Array:
        row, column = np.indices(grid).reshape(2, -1, 1)
        return np.asarray(origin + row * down + column * across)

    # Coordinates that start away from the corner, and fixed values below 1, are relative to the size.
    step, distance = down + across, np.abs(origin)
    relative = np.where(step != 0, distance > step, (distance > 0) & (distance < 1) & (distance != 0.5))
    return on(new) if np.allclose(on(old), cells, rtol=0, atol=1e-4) and not relative.any() else None
