"""How much of the float model's accuracy a variant keeps: measured with labels, and estimated without."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from autotune.data.dataset import Dataset
from autotune.evaluation.storage import Predictions
from autotune.metrics.kept import accuracy_kept
from autotune.metrics.measures import Measure, Tally, View, estimate_for, labelled_measure
from autotune.stages.stage import Stored
from autotune.tasks.base import Labels, Prediction

TALLIES = ("tally.npz", "float_tally.npz")  # of all the samples so far, for the next round to add to
EARLIER = "earlier."  # starts the names under which that round gets them
Pair = tuple[float, float]  # the variant's value, and the float model's


class AccuracySpec(Stored):
    basis: Literal["labels", "estimate", "score_command"]
    task: str
    metric: str


class Accuracy(Stored):
    kept: float
    interval: Pair | None = None  # 90%
    samples: int
    source: str = "float"
    kept_in_last_round: float | None = None
    kept_so_far: dict[int, float] = {}  # after each earlier round, by its number of samples
    metrics: dict[str, Pair] = {}  # with labels; the main one comes first
    by_class: dict[int, Pair] = {}
    samples_by_class: dict[int, int] = {}

    @property
    def name(self) -> str:
        """Without labels, it is always called an estimate."""
        return "estimated accuracy kept" if self.interval and not self.metrics else "accuracy kept"

    @property
    def kept_by_samples(self) -> dict[int, float]:
        """Rounds take the samples in one order, so two values at one number are from the same samples."""
        return {**self.kept_so_far, self.samples: self.kept}

    def is_open_at(self, minimum: float | None) -> bool:
        """Whether more samples could put it on the other side of the minimum."""
        return bool(minimum and self.interval and self.interval[0] < minimum <= self.interval[1])


def views_for(spec: AccuracySpec | None) -> tuple[View, ...]:
    """The other views of each photo, on which the float model gives an estimate its truth."""
    estimate = estimate_for(spec.task) if spec and spec.basis == "estimate" else None
    return estimate.views if estimate else ()


def view_file(index: int) -> str:
    return f"view.{index}.npz"


def measure_with_labels(task: str, labels: Sequence[Labels]) -> Measure | None:
    example = next((each for each in labels if len(each.classes) or each.class_map is not None), None)
    return labelled_measure(task, example) if example else None


def score_accuracy(
    spec: AccuracySpec, dataset: Dataset, predictions: Sequence[Prediction], floats: Sequence[Prediction]
) -> Accuracy | None:
    """Score one round of samples, in a stage's folder. It is None while the float model scores nothing."""
    labels, estimate = dataset.labels if spec.basis == "labels" else None, estimate_for(spec.task)
    measure = measure_with_labels(spec.task, labels) if labels else estimate
    assert measure, "the study was made with this measure"
    views = [Predictions(Path(view_file(index))) for index in range(len(views_for(spec)))]

    def truth() -> Iterator[Labels]:
        for row, index in enumerate(dataset.held_out):
            if labels:
                yield labels[index]
            elif estimate:
                yield estimate.reference([view[row] for view in views], dataset.sizes[index])

    latest = [measure.tally(each, truth()) for each in (predictions, floats)]
    tallies = [
        Tally.join([Tally.load(Path(EARLIER + name)), tally]) if dataset.held_out.start else tally
        for name, tally in zip(TALLIES, latest, strict=True)
    ]
    for name, tally in zip(TALLIES, tallies, strict=True):
        tally.save(Path(name))
    if (kept := accuracy_kept(measure, *tallies)) is None:
        return None
    accuracy = Accuracy(kept=kept.value, interval=(kept.low, kept.high), samples=dataset.held_out.stop)
    if dataset.held_out.start and (last := accuracy_kept(measure, *latest)):
        accuracy.kept_in_last_round = last.value
    if labels:
        ours, theirs = map(measure.details, tallies)
        names = dict.fromkeys([measure.name, *theirs.metrics])
        accuracy.metrics = {name: (ours.metrics[name], theirs.metrics[name]) for name in names}
        accuracy.by_class = {
            key: (ours.by_class.get(key, 0), value) for key, value in theirs.by_class.items()
        }
        accuracy.samples_by_class = dict(theirs.samples_by_class)
    return accuracy
