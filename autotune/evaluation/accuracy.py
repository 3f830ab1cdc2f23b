"""How much of the float model's accuracy a variant keeps: measured with labels, and estimated without."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.data.dataset import Dataset
from autotune.evaluation.score import Accuracy, AccuracySpec
from autotune.evaluation.storage import Predictions
from autotune.metrics.base import LabelledMeasure, Measure
from autotune.metrics.kept import accuracy_kept
from autotune.metrics.measures import estimate_for, labelled_measure
from autotune.metrics.tally import Tally
from autotune.tasks.base import Labels, Prediction, View

TALLIES = ("tally.npz", "float_tally.npz")  # of all the samples so far, for the next round to add to
EARLIER = "earlier."  # starts the names under which that round gets them


def views_for(spec: AccuracySpec | None) -> tuple[View, ...]:
    """The other views of each photo, on which the float model gives an estimate its truth."""
    estimate = estimate_for(spec.task) if spec and spec.basis == "estimate" else None
    return estimate.views if estimate else ()


def view_file(index: int) -> str:
    return f"view.{index}.npz"


def measure_with_labels(task: str, labels: Sequence[Labels]) -> LabelledMeasure | None:
    example = next((each for each in labels if len(each.classes) or each.class_map is not None), None)
    return labelled_measure(task, example) if example else None


def score_accuracy(
    spec: AccuracySpec, dataset: Dataset, predictions: Sequence[Prediction], floats: Sequence[Prediction]
) -> Accuracy | None:
    """Score one round of samples, in a stage's folder. It is None while the float model scores nothing."""
    labels, estimate = dataset.labels if spec.basis == "labels" else None, estimate_for(spec.task)
    labelled = measure_with_labels(spec.task, labels) if labels else None
    measure: Measure | None = labelled or estimate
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
    accuracy = Accuracy(kept=kept[0], interval=kept[1], samples=dataset.held_out.stop)
    if dataset.held_out.start and (last := accuracy_kept(measure, *latest)):
        accuracy.kept_in_last_round = last[0]
    if labelled:
        ours, theirs = map(labelled.metrics, tallies)
        accuracy.metrics = {name: (ours[name], theirs[name]) for name in [labelled.name, *theirs]}
        of_ours, of_theirs = map(labelled.by_class, tallies)
        accuracy.by_class = {key: (of_ours.get(key, 0), value) for key, value in of_theirs.items()}
        accuracy.samples_by_class = labelled.samples_by_class(tallies[1])
    return accuracy
