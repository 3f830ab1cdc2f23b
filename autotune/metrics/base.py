"""What every measure offers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from autotune.metrics.tally import Tally
from autotune.tasks.base import Array, Labels, Prediction, View
from autotune.values import Size


class Measure(Protocol):
    @property
    def name(self) -> str: ...

    def tally(self, predictions: Iterable[Prediction], truth: Iterable[Labels]) -> Tally:
        """Compare each prediction with its labels, one sample at a time."""

    def value(self, tally: Tally, weights: Array | None = None) -> float:
        """Return the metric, or NaN if nothing counts. `weights` says how often each sample counts."""


class LabelledMeasure(Measure, Protocol):
    def metrics(self, tally: Tally) -> dict[str, float]:
        """The measure's own value, and any others that users know."""

    def by_class(self, tally: Tally) -> dict[int, float]:
        """Its own value, for each class that the labels hold."""

    def samples_by_class(self, tally: Tally) -> dict[int, int]: ...


class Estimate(Measure, Protocol):
    """A measure whose labels are the float model's answers for other views of the photo.

    The variant and the float model both differ from those, so merely differing cancels in their ratio.
    Only that ratio has a meaning.
    """

    @property
    def views(self) -> tuple[View, ...]: ...

    def reference(self, predictions: Sequence[Prediction], size: Size) -> Labels:
        """Make one sample's labels from its prediction in each view."""
