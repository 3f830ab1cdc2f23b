"""The metrics of each task: mAP, top-1 and mIoU."""

import math
from collections import Counter
from functools import lru_cache

import numpy as np

from autotune.data.metrics.base import Measure, Record, Tally
from autotune.data.metrics.matching import cells, match
from autotune.runtime.tasks.base import Array, Labels, Prediction
from autotune.runtime.tasks.boxes import IOU_STEPS

_RECALLS = np.linspace(0, 1, 101)
IGNORED_CLASS = 255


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


class MeanAveragePrecision(Measure):
    def __init__(self, kinds: tuple[str, ...]) -> None:
        """Each kind is box, mask, keypoint or oriented. The first one gives the value."""
        self.kinds, self.name = kinds, f"{_prefix(kinds[0])}mAP50-95"

    def _record(self, prediction: Prediction, labels: Labels) -> Record:
        record = {}
        for kind in self.kinds:
            record[kind], record[f"{kind} truth"] = match(kind, prediction, labels)
        return record

    def _value(self, tally: Tally, weights: Array) -> float:
        return mean(curves_of(tally, self.kinds[0], False).areas(weights))

    def metrics(self, tally: Tally) -> dict[str, float]:
        found = dict[str, float]()
        for kind in self.kinds:
            areas = curves_of(tally, kind, False).areas(np.ones(len(tally)))
            found |= {f"{_prefix(kind)}mAP50-95": mean(areas), f"{_prefix(kind)}mAP50": mean(areas[0])}
        return found

    def by_class(self, tally: Tally) -> dict[int, float]:
        curves = curves_of(tally, self.kinds[0], False)
        areas = curves.areas(np.ones(len(tally))).mean(axis=0)
        return dict(zip(curves.classes.tolist(), areas.tolist(), strict=True))

    def samples_by_class(self, tally: Tally) -> dict[int, int]:
        return _samples_by_class(*tally.table(f"{self.kinds[0]} truth"))


class _ByCounts(Measure):
    """A measure whose rows hold a class, then how much of it is right, judged and labelled."""

    def by_class(self, tally: Tally) -> dict[int, float]:
        classes, right, judged, _ = self._totals(tally, np.ones(len(tally)))
        return dict(zip(classes.tolist(), (right / judged).tolist(), strict=True))

    def samples_by_class(self, tally: Tally) -> dict[int, int]:
        rows, samples = _counts_of(tally)
        is_labelled = rows[:, 3] > 0
        return _samples_by_class(rows[is_labelled, 0], samples[is_labelled])

    def _totals(self, tally: Tally, weights: Array) -> tuple[Array, Array, Array, Array]:
        rows, samples = _counts_of(tally)
        right, judged, labelled = (
            np.bincount(rows[:, 0], rows[:, at] * weights[samples]) for at in (1, 2, 3)
        )
        classes = np.flatnonzero(labelled)
        return classes, right[classes], judged[classes], labelled[classes]


def _samples_by_class(classes: Array, samples: Array) -> dict[int, int]:
    return Counter(number for number, _ in set(zip(classes.tolist(), samples.tolist(), strict=True)))


@lru_cache(maxsize=4)
def _counts_of(tally: Tally) -> tuple[Array, Array]:
    return tally.table("counts")


class TopClass(_ByCounts):
    name = "top-1"

    def _record(self, prediction: Prediction, labels: Labels) -> Record:
        rows = [[number, prediction.values.argmax() == number, 1, 1] for number in labels.classes[:1]]
        return {"counts": np.array(rows, np.int64).reshape(-1, 4)}

    def _value(self, tally: Tally, weights: Array) -> float:
        _, right, judged, _ = self._totals(tally, weights)
        return float(right.sum() / judged.sum()) if len(judged) else math.nan


class MeanIoU(_ByCounts):
    """The mean is over the classes that the labels hold, as in mAP."""

    name = "mIoU"

    def _record(self, prediction: Prediction, labels: Labels) -> Record:
        if labels.class_map is None:
            return {"counts": np.zeros((0, 4), np.int64)}
        known = labels.class_map != IGNORED_CLASS
        mine = resampled(prediction.parts["classes"], known.shape)[known].astype(np.int64)
        true = labels.class_map[known].astype(np.int64)
        count = max(mine.max(initial=0), true.max(initial=0)) + 1
        right, found, labelled = (
            np.bincount(each, minlength=count) for each in (true[mine == true], mine, true)
        )
        rows = np.column_stack([np.arange(count), right, found + labelled - right, labelled])
        return {"counts": rows[rows[:, 2] > 0]}

    def _value(self, tally: Tally, weights: Array) -> float:
        _, right, judged, _ = self._totals(tally, weights)
        return mean(right / judged)


def resampled(grid: Array, shape: tuple[int, ...]) -> Array:
    return np.asarray(grid[cells(shape[0], grid.shape[0])][:, cells(shape[1], grid.shape[1])])


def mean(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def _prefix(kind: str) -> str:
    return "" if kind == "box" else f"{kind} "
