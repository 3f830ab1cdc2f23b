"""What every measure offers, what it keeps of each sample, and the share of it that a variant keeps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autotune.runtime.tasks.base import Array, Labels, Prediction, View
from autotune.values import Size

Record = Mapping[str, Array]  # one sample's tables of numbers, by name
_LENGTHS = "lengths"
_RESAMPLES = 300
_TAIL = 0.05


@dataclass(frozen=True, eq=False)
class Tally:
    records: tuple[Record, ...]

    def __len__(self) -> int:
        return len(self.records)

    def table(self, name: str) -> tuple[Array, Array]:
        """Return the rows of all samples, and the sample that each row belongs to."""
        tables = [record[name] for record in self.records]
        return np.concatenate(tables), np.repeat(np.arange(len(self)), [len(table) for table in tables])

    def save(self, path: Path) -> None:
        names = sorted(self.records[0]) if self.records else []
        arrays = {name: self.table(name)[0] for name in names}
        arrays[_LENGTHS] = np.array([[len(each[name]) for each in self.records] for name in names], np.int64)
        with path.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type, unused-ignore]

    @staticmethod
    def load(path: Path) -> Tally:
        with np.load(path, allow_pickle=False) as arrays:
            names = sorted(set(arrays) - {_LENGTHS})
            ends = arrays[_LENGTHS].cumsum(axis=-1)
            tables = [np.split(arrays[name], at[:-1]) for name, at in zip(names, ends, strict=True)]
        return Tally(tuple(dict(zip(names, each, strict=True)) for each in zip(*tables, strict=True)))


class Tallies(NamedTuple):
    """Of the same samples."""

    variant: Tally
    native: Tally  # of the float model at its own resolution
    resized: Tally  # of the float model at the variant's


class Measure:
    """A metric that keeps a record of each sample, so that a bootstrap can weigh the samples anew.

    Without labels, the float model's answers for other `views` of the photo take their place. The variant
    and the float model both differ from those, so only the ratio of their values has a meaning.
    """

    name: str
    views: tuple[View, ...] = ()

    def tally(self, predictions: Iterable[Prediction], truth: Iterable[Labels]) -> Tally:
        return Tally(tuple(self._record(*pair) for pair in zip(predictions, truth, strict=True)))

    def value(self, tally: Tally, weights: Array | None = None) -> float:
        """Return the metric, or NaN if nothing counts. `weights` says how often each sample counts."""
        if not len(tally):
            return math.nan
        return self._value(tally, np.ones(len(tally)) if weights is None else np.asarray(weights, np.float64))

    def kept(self, tallies: Tallies, weights: Array) -> float:
        """The variant's share of the native float model's value, or NaN if that is 0."""
        whole = self.value(tallies.native, weights)
        return self.value(tallies.variant, weights) / whole if whole > 0 else math.nan

    def metrics(self, tally: Tally) -> dict[str, float]:
        """The measure's own value, and any others that users know."""
        return {self.name: self.value(tally)}

    def by_class(self, tally: Tally) -> dict[int, float]:
        raise NotImplementedError

    def samples_by_class(self, tally: Tally) -> dict[int, int]:
        raise NotImplementedError

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        """Make one sample's labels from its prediction in each view."""
        raise NotImplementedError

    def _record(self, prediction: Prediction, labels: Labels) -> Record:
        raise NotImplementedError

    def _value(self, tally: Tally, weights: Array) -> float:
        raise NotImplementedError


def accuracy_kept(
    measure: Measure, tallies: Tallies, scenes: Sequence[int]
) -> tuple[float, tuple[float, float]] | None:
    """The share kept, with the 90% interval of a paired bootstrap that draws whole scenes."""
    numbers, scene_of = np.unique(scenes, return_inverse=True)
    value, count = measure.kept(tallies, np.ones(len(scenes))), len(numbers)
    if math.isnan(value):
        return None
    random = np.random.RandomState(0)  # unlike the newer generators, its numbers never change
    draws = (np.bincount(random.randint(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    ratios = [value, *(measure.kept(tallies, times[scene_of]) for times in draws)]
    low, high = np.nanquantile(ratios, (_TAIL, 1 - _TAIL)).tolist()
    # A bootstrap knows only the samples that it has. This share of photos could differ, and all be missed.
    unseen = 1 - _TAIL ** (1 / count)
    below, above = math.hypot(max(value - low, 0), unseen * value), max(high - value, unseen * (1 - value), 0)
    return value, (max(value - below, 0), value + above)
