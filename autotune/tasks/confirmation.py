"""Confirming a reading of a detector's outputs on photos, without labels.

A right reading gives boxes that move with the photo, and on which neighbouring cells agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune.tasks import boxes
from autotune.tasks.base import Array, Layout, TaskSpec, Tensors
from autotune.tasks.detection import CONFIDENT, Detection, read
from autotune.tasks.grids import CELL_KINDS, cells_of
from autotune.values import Size

_BEST_BOXES, _BEST_CELLS = 10, 200
_LEAST_MOVED, _LEAST_NEIGHBOURS = 0.55, 0.6


class Views(NamedTuple):
    """The outputs for one photo."""

    plain: Tensors
    shifted: Tensors  # to the right, by `shift_of`
    mirrored: Tensors


class TypicalOverlaps(NamedTuple):
    """Typical IoUs, or None where nothing could be compared."""

    shifted: float | None
    mirrored: float | None  # only this shows an error that moves all boxes alike
    neighbours: float | None

    @property
    def holds(self) -> bool:
        return (self.shifted or 0) >= _LEAST_MOVED and (
            self.neighbours is None or self.neighbours >= _LEAST_NEIGHBOURS
        )

    @property
    def strength(self) -> float:
        return sum(each or 0 for each in self)


def shift_of(size: Size) -> int:
    """About an eighth of the width, and off the grids so that other cells must find the same boxes."""
    return size.width // 64 * 8 + 4


def evidence_for(layout: Layout, photos: Sequence[Views], size: Size) -> TypicalOverlaps:
    task, whole = Detection(TaskSpec(layout, CONFIDENT / 2, 0.6)), (0, 0, size.width, size.height)
    shift, moved, mirrored, neighbours = (
        shift_of(size) / size.width,
        list[float](),
        list[float](),
        list[float](),
    )
    for views in photos:
        plain, after_shift, after_mirror = (task.decode(each, size, whole).values for each in views)
        plain = boxes.best_first(plain[plain[:, 4] > CONFIDENT], _BEST_BOXES)
        after_mirror[:, [2, 0]] = 1 - after_mirror[:, [0, 2]]
        mirrored += _best_overlaps(plain, after_mirror)
        plain[:, [0, 2]] = (plain[:, [0, 2]] + shift).clip(0, 1)
        moved += _best_overlaps(plain[plain[:, 0] < 1 - shift / 2], after_shift)
        if layout.kind in CELL_KINDS:
            neighbours += _neighbours(layout, views.plain, size)
    return TypicalOverlaps(
        *(float(np.median(each)) if each else None for each in (moved, mirrored, neighbours))
    )


def _best_overlaps(found: Array, again: Array) -> list[float]:
    """Classes do not count, since a mirror turns left into right."""
    classless = [1, 1, 1, 1, 1, 0]
    return list(boxes.overlaps(found * classless, again * classless).max(axis=1, initial=0))


def _neighbours(layout: Layout, outputs: Tensors, size: Size) -> list[float]:
    """The IoU of the boxes of each two cells that touch and see the same class."""
    reading, cells = read(outputs, layout, size), cells_of(layout, size)
    found = boxes.best_first(boxes.candidates(reading.places, reading.scores, CONFIDENT), _BEST_CELLS)
    rows = found[:, 6].astype(int)
    centres, strides = ((cells.at + 0.5) * cells.strides)[rows], cells.strides[rows]
    touch = np.abs(centres[:, None] - centres).max(axis=2) <= np.maximum(strides, strides.T)
    first, second = np.nonzero(np.triu(touch & (found[:, 5, None] == found[:, 5]), 1))
    return list(boxes.paired_overlaps(found[first], found[second]))
