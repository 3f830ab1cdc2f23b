"""The score stage: samples go through a pipeline, and the answers are compared with the float model's.

A backend runs the chip's steps: in float, in the preview, in the emulator or on the chip.
"""

from __future__ import annotations

import itertools
import math
import pkgutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from autotune.builder.scoring.samples import MODEL, HostRequest, Predictions, Stacker, decoded
from autotune.builder.scoring.score import OWN_SCORE, Accuracy, AccuracySpec, Score
from autotune.builder.scoring.score_command import run_score_command
from autotune.builder.stages.stage import Stored
from autotune.data.dataset import Dataset
from autotune.data.metrics.base import Measure, Tallies, Tally, accuracy_kept
from autotune.data.metrics.measures import estimate_for, labelled_measure
from autotune.data.metrics.pictures import against_interpolation
from autotune.errors import AutotuneError
from autotune.model.parts import Division, Step
from autotune.runtime.steps import RAW
from autotune.runtime.tasks.base import (
    AGREEMENT,
    Array,
    Labels,
    Layout,
    Prediction,
    TaskSpec,
    Tensors,
    View,
    are_chances,
    softmax,
)
from autotune.runtime.tasks.detection import NMS_OUTPUT, confident
from autotune.runtime.tasks.registry import detects, recognize_layout, task_for
from autotune.threads import mapped

PREDICTIONS = "answers.npz"
REFERENCE = "reference.npz"  # the predictions of the float model at its native resolution
RESIZED = "resized.npz"  # and at the variant's
CONTROL = "control.npz"  # what score_command got for that model
_OUTPUTS = "outputs.scratch"  # and what it gets for a variant
TALLIES = [f"tally.{name}.npz" for name in Tallies._fields]  # so far, for the next round to add to
EARLIER = "earlier."  # starts the names under which that round gets them
_SHOWN = 4
_EXTREME_DB = 120.0  # keeps identical or ruined outputs finite, which JSON and Optuna need


class Unreadable(Exception):
    """The outputs cannot be scored. The message says why, and the build goes on without a score."""


class Backend(Stored):
    """It runs inside the stage. This one computes in float."""

    source: ClassVar[str] = "float"
    is_heavy: ClassVar[bool] = False  # so that it is worth sending to a cluster

    def run(
        self, stage: HostRequest, number: int, step: Step | None, frames: Iterable[Tensors], score: Score
    ) -> Iterator[Tensors]:
        """Add the outputs of the chip's step `number` to each frame, and note in `score` what it finds.

        A TFLite model has no `step`.
        """
        assert step
        run = step.in_float
        return mapped(lambda tensors: tensors | run(tensors), frames)

    def in_float(self) -> Backend:
        """The same without quantization, for a model whose answers onnxruntime cannot compute."""
        raise Unreadable("autotune has no float answers to compare with.")


class ChosenBackend(Stored):
    """A backend as a stage's request holds it."""

    name: str  # `module:Class`
    settings: dict[str, Any]

    @staticmethod
    def of(backend: Backend) -> ChosenBackend:
        return ChosenBackend(
            name=f"{type(backend).__module__}:{type(backend).__name__}",
            settings=backend.model_dump(mode="json"),
        )

    def load(self) -> Backend:
        backend: Backend = pkgutil.resolve_name(self.name).model_validate(self.settings)
        return backend


def through(
    stage: HostRequest,
    steps: Sequence[Step],
    backend: Backend,
    frames: Iterable[Tensors],
    score: Score,
    kept: Collection[str],
) -> Iterable[Tensors]:
    """Pass the frames through the steps. Each keeps only what a later step reads, and `kept`."""
    number = 0
    for at, step in enumerate(steps):
        number += step.on_chip
        frames = (backend if step.on_chip else Backend()).run(stage, number, step, frames, score)
        needed = {*kept, *(name for later in steps[at + 1 :] for name in later.inputs)}
        frames = map(partial(_only, needed), frames)
    return frames


def _only(names: Collection[str], tensors: Tensors) -> Tensors:
    return {name: array for name, array in tensors.items() if name.removeprefix(RAW) in names}


class ScoreCommand(Stored):
    line: str
    folder: str
    files: list[str]  # the hashes of the files that it names, so that no score outlives an edit to them


class Scoring(HostRequest):
    stage = "score"
    task: TaskSpec
    command: ScoreCommand | None = None
    accuracy: AccuracySpec | None = None
    division: Division | None = None  # None runs the whole model in one step
    has_nms: bool = False
    is_native: bool = True  # whether this is the model's own resolution
    backend: ChosenBackend
    _truth: Sequence[Prediction] | None = None

    @property
    def label(self) -> str:
        source = self.backend.load().source
        return self.stage if source == "emulator" else source

    @property
    def is_heavy(self) -> bool:
        return self.backend.load().is_heavy

    @property
    def is_float_model(self) -> bool:
        """Whether this score gives the truth, and so has none."""
        return self._truth is None

    def run(self) -> Score:
        backend = self.backend.load()
        score = Score(source=backend.source)
        self._truth = Predictions(Path(REFERENCE)) if Path(REFERENCE).exists() else None
        lacks_floats = not Path(MODEL).exists() or (self.has_nms and not detects(self.task))
        if self.has_nms:
            self.task = replace(self.task, layout=Layout(NMS_OUTPUT, (NMS_OUTPUT,)))
        try:
            if lacks_floats:
                self._take_as_truth(backend.in_float())
            self._score(backend, score)
        except Unreadable as why:
            score.notes.append(f"Agreement is unknown: {why}")
        return score

    def _outputs(self, backend: Backend, score: Score, view: View | None = None) -> Iterator[Tensors]:
        """The model's outputs for each held-out sample."""
        frames = self.frames(self.dataset.held_out, view)
        if not Path(MODEL).exists():
            return backend.run(self, 1, None, frames, score)
        graph = self.graph
        steps = [Step(graph, graph.nodes, graph.inputs, graph.outputs, on_chip=True)]
        if self.division:
            steps = self.division.steps(graph)
        if self.has_nms and not steps[-1].on_chip:  # NMS takes the place of the tail
            steps.pop()
        names = [NMS_OUTPUT] if self.has_nms else graph.outputs
        return (
            {name: each[name] for name in names}
            for each in through(self, steps, backend, frames, score, names)
        )

    def _answers(self, outputs: Iterable[Tensors], file: str, view: View | None = None) -> Predictions:
        return Predictions.write(
            Path(file), decoded(self.task, outputs, self.dataset, self.inputs[0], view=view)
        )

    def _take_as_truth(self, floats: Backend) -> None:
        """A TFLite model, or one that ends at its raw heads, has float answers only in the compiler."""
        if not self.is_native:
            raise Unreadable("the native resolution has no float boxes to compare.")
        if not self.has_nms:
            layout = recognize_layout(next(self._outputs(floats, Score())), self.inputs[0].shape, {})
            self.task = replace(self.task, layout=layout)
        self._truth = truth = self._predict(
            floats, Score(), "truth.scratch", _OUTPUTS if self._truth else CONTROL
        )
        if detects(self.task) and not any(len(confident(found.values)) for found in truth):
            raise Unreadable("the float model detects nothing. Check the preprocessing.")

    def _predict(self, backend: Backend, score: Score, file: str, command_file: str) -> Predictions:
        """Memory does not grow with the number of samples: what must be kept is kept on the disk."""
        with Stacker() as raw:
            outputs = self._outputs(backend, score)
            predictions = self._answers(
                raw.passing(outputs) if self.command and not self.has_nms else outputs, file
            )
            if self.command:
                raw.save(Path(command_file), self._for_command(predictions))
        return predictions

    def _score(self, backend: Backend, score: Score) -> None:
        is_kept = detects(self.task) or self.is_float_model or self.task.layout.kind == "vector"
        file = PREDICTIONS if is_kept else "predictions.scratch"  # maps would fill the disk
        predictions = self._predict(backend, score, file, CONTROL if self.is_float_model else _OUTPUTS)
        if not is_kept and predictions[0].parts:  # a few for the report
            Predictions.write(Path(f"first.{PREDICTIONS}"), itertools.islice(predictions, _SHOWN))
        truth = self._truth or predictions
        # Undoing a softmax that the script adds would magnify its rounding, so the truth gets one too.
        if self.task.layout.kind == "vector" and _is_softmax(predictions[0]) and not _is_softmax(truth[0]):
            truth = [Prediction(softmax(each.values)) for each in truth]
        metrics = task_for(self.task).score(predictions, truth)
        if "pixels" in truth[0].parts and not self.is_float_model:
            pixels = (sample[0] for sample in self.dataset.samples(self.dataset.held_out, self.inputs))
            photos = zip(pixels, self.dataset.placements(self.inputs[0]), strict=True)
            metrics[AGREEMENT] = min(metrics[AGREEMENT], against_interpolation(predictions, truth, photos))
        if self.command:
            metrics[OWN_SCORE] = self._own_score(self.command)
        elif self.accuracy:
            for index, view in enumerate(views_for(self.accuracy) if self.is_float_model else ()):
                self._answers(self._outputs(backend, score, view), view_file(index), view)
            resized = (
                Predictions(Path(RESIZED))
                if Path(RESIZED).exists()
                else truth
                if self.division
                else predictions
            )
            score.accuracy = score_accuracy(self.accuracy, self.dataset, [predictions, truth, resized])
        score.metrics = metrics

    def _own_score(self, command: ScoreCommand) -> float:
        """A failure costs only this score, unless the command fails on the float model too."""
        score = partial(run_score_command, command.line, command.folder)
        if self.is_float_model:
            return score(Path(CONTROL))
        with suppress(AutotuneError):
            return score(Path(_OUTPUTS))
        score(Path(CONTROL))
        try:
            return score(Path(_OUTPUTS))  # the fault may have passed
        except AutotuneError as error:
            raise Unreadable(str(error)) from None

    def _for_command(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        dataset = self.dataset
        arrays: dict[str, Any] = {
            "sample_names": [dataset.names[i] for i in dataset.held_out],
            "placements": dataset.placements(self.inputs[0]),
        }
        if detects(self.task):
            scales = [[size.width, size.height] * 2 + [1, 1] for size in dataset.sizes]
            arrays["detections"] = np.concatenate(
                [np.insert(predictions[i].values * scales[i], 0, i, axis=1) for i in dataset.held_out]
            )
        return arrays


def _is_softmax(prediction: Prediction) -> bool:
    return are_chances(prediction.values) and bool(abs(prediction.values.sum() - 1) < 0.25)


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
    spec: AccuracySpec, dataset: Dataset, answers: list[Sequence[Prediction]]
) -> Accuracy | None:
    """Score one round of samples, in a stage's folder. It is None while the float model scores nothing.

    `answers` are in the order of `Tallies`.
    """
    labels, rows = dataset.labels if spec.basis == "labels" else None, dataset.held_out
    measure = measure_with_labels(spec.task, labels) if labels else estimate_for(spec.task)
    assert measure, "the study was made with this measure"
    views = [Predictions(Path(view_file(index))) for index in range(len(measure.views))]

    def truth() -> Iterator[Labels]:
        for row, index in enumerate(rows):
            yield (
                labels[index]
                if labels
                else measure.reference([each[row] for each in views], dataset.sizes[index])
            )

    latest = {
        id(each): measure.tally(each, truth()) for each in {id(each): each for each in answers}.values()
    }
    so_far = []
    for name, found in zip(TALLIES, answers, strict=True):
        earlier = Tally.load(Path(EARLIER + name)).records if rows.start else ()
        so_far.append(Tally(earlier + latest[id(found)].records))
        so_far[-1].save(Path(name))
    tallies, scenes = Tallies(*so_far), dataset.scenes[: rows.stop]
    if (kept := accuracy_kept(measure, tallies, scenes)) is None:
        return None
    accuracy = Accuracy(kept=kept[0], interval=kept[1], samples=rows.stop, scenes=len(set(scenes)))
    accuracy.samples_by_class = measure.samples_by_class(tallies.native)
    if labels:
        ours, theirs = map(measure.metrics, tallies[:2])
        accuracy.metrics = {name: (ours[name], theirs[name]) for name in [measure.name, *theirs]}
        of_ours, of_theirs = map(measure.by_class, tallies[:2])
        accuracy.by_class = {key: (of_ours.get(key, 0), value) for key, value in of_theirs.items()}
    return accuracy


class SnrMeter:
    def __init__(self) -> None:
        self._signal: dict[str, float] = defaultdict(float)
        self._noise: dict[str, float] = defaultdict(float)

    def add(self, output: str, exact: Array, quantized: Array) -> None:
        signal = np.asarray(exact, np.float64)
        self._signal[output] += float(np.square(signal).sum())
        self._noise[output] += float(np.square(signal - quantized).sum())

    def decibels(self) -> dict[str, float]:
        """An output that is always zero in float has no SNR, and is left out."""
        return {
            output: _decibels(signal, self._noise[output])
            for output, signal in self._signal.items()
            if 0 < signal < math.inf
        }


def _decibels(signal: float, noise: float) -> float:
    if not math.isfinite(noise):
        return -_EXTREME_DB
    if noise == 0:
        return _EXTREME_DB
    return round(max(-_EXTREME_DB, min(10 * math.log10(signal / noise), _EXTREME_DB)), 3)
