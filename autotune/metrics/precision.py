"""COCO's average precision, with a weight for each sample."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from autotune.metrics.tally import Tally
from autotune.tasks.base import Array
from autotune.tasks.boxes import IOU_STEPS

_RECALLS = np.linspace(0, 1, 101)


class Curves:
    """A precision curve for each IoU step and class. It sorts once, since a bootstrap asks many times."""

    def __init__(self, tally: Tally, kind: str, pooled: bool) -> None:
        (rows, samples), (objects, self._owners) = tally.table(kind), tally.table(f"{kind} truth")
        numbers = rows[:, 0] * (not pooled)
        self.classes, self._objects = np.unique(objects * (not pooled), return_inverse=True)
        order = np.lexsort((-rows[:, 1], numbers))
        order = order[np.isin(numbers[order], self.classes)]
        self._samples, columns = samples[order], np.searchsorted(self.classes, numbers[order])
        hits, ignored = (
            rows[order, at].astype(int) >> np.arange(len(IOU_STEPS))[:, None] & 1 for at in (2, 3)
        )
        # Only hits and ignored detections are visited. The misses between them are a difference of sums.
        steps, self._ranks = np.nonzero(hits | ignored)
        self._hits, self._columns = hits[steps, self._ranks], columns[self._ranks]
        self._class_starts = np.searchsorted(columns, self._columns)
        self._curves = steps * len(self.classes) + self._columns
        self._curve_starts = np.searchsorted(self._curves, self._curves)
        self._firsts = np.unique(self._curve_starts)

    def areas(self, weights: Array) -> Array:
        """Return the average precision by IoU step and class. It is NaN for a class with no object."""
        totals = np.bincount(self._objects, weights[self._owners], len(self.classes))
        ranked = weights[self._samples]
        visited = ranked[self._ranks]
        hits = _sums(visited * self._hits, self._curve_starts, slice(None))
        ignored = _sums(visited, self._curve_starts, slice(None)) - hits
        precision = hits / np.maximum(_sums(ranked, self._class_starts, self._ranks) - ignored, 1e-12)
        # Each curve is lowered below the one before it, so that one running maximum serves them all.
        best = np.maximum.accumulate((precision - self._curves)[::-1])[::-1] + self._curves
        reached = np.searchsorted(_RECALLS, hits / np.maximum(totals, 1e-12)[self._columns], "right")
        gained = np.diff(reached, prepend=0)
        gained[self._firsts] = reached[self._firsts]
        areas = np.bincount(self._curves, best * gained, len(IOU_STEPS) * len(totals)) / len(_RECALLS)
        return np.where(totals > 0, areas.reshape(len(IOU_STEPS), len(totals)), np.nan)


def _sums(values: Array, starts: Array, lasts: Array | slice) -> Array:
    sums = np.concatenate([[0], values.cumsum()])
    return np.asarray(sums[1:][lasts] - sums[starts])


curves_of = lru_cache(maxsize=4)(Curves)
