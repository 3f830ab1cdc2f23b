"""Scoring a pipeline against the float model, inside a stage's working folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, field_serializer, model_validator

from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.evaluation.accuracy import Accuracy, AccuracySpec, score_accuracy, view_file, views_for
from autotune.evaluation.pipeline import Pipeline, Step
from autotune.evaluation.score_command import run_score_command
from autotune.evaluation.storage import Predictions, stacking
from autotune.model import onnx_file
from autotune.model.graph import Graph, fold
from autotune.model.inputs import InputSpec
from autotune.model.runtime import Tensors
from autotune.stages.stage import Request, Stored
from autotune.tasks.base import AGREEMENT, Layout, Prediction, TaskSpec
from autotune.tasks.detection import MAP_50_95, NMS_OUTPUT
from autotune.tasks.registry import detects, task_for

DATA, MODEL = "data.zip", "model.onnx"
PREDICTIONS = "answers.npz"
FIRST_PREDICTIONS, FIRST_COUNT = "first_answers.npz", 4  # for an export's self-test, where not all are kept
REFERENCE = "reference.npz"  # the predictions of the float model at its native resolution
CONTROL = "control.npz"  # what score_command got for that model
_OUTPUTS = "outputs.scratch"  # and what it gets for a variant
_LAYOUT_FIELDS_OF_FORMAT_1 = 7
OWN_SCORE = "score_command"  # the name of that command's metric


class HostRequest(Request):
    """A stage that autotune computes itself, on the samples at one resolution."""

    inputs: list[InputSpec]
    samples: tuple[int, int] | None = None  # the part of the held-out samples, if not all

    @cached_property
    def dataset(self) -> Dataset:
        dataset = Dataset(Path(DATA))
        dataset.held_out = range(*self.samples) if self.samples else dataset.held_out
        return dataset

    @cached_property
    def graph(self) -> Graph:
        return fold(onnx_file.read_onnx(Path(MODEL)))

    def run(self) -> Stored:
        raise NotImplementedError


class ScoreCommand(Stored):
    line: str
    folder: str
    files: list[str]  # the hashes of the files that it names, so that no score outlives an edit to them


class Scoring(HostRequest):
    task: TaskSpec = Field(validation_alias="judge", serialization_alias="judge")  # as in stored stage keys
    command: ScoreCommand | None
    accuracy: AccuracySpec | None = None

    @field_serializer("task", mode="wrap")
    def _without_later_defaults(self, task: TaskSpec, dump: Callable[[TaskSpec], Any]) -> Any:
        """Leave out unused fields that format 1 lacks, so that its stages keep their keys."""
        dumped = dump(task)
        for each in fields(Layout)[_LAYOUT_FIELDS_OF_FORMAT_1:]:
            if getattr(task.layout, each.name) == each.default:
                del dumped["layout"][each.name]
        return dumped


class CutScoring(Scoring):
    native: bool
    start_nodes: list[str]
    end_nodes: list[str]


class Scored(Stored):
    metrics: dict[str, float] = {}
    accuracy: Accuracy | None = None
    snr_db: dict[str, float] = {}  # by output
    activations: dict[str, str] = {}  # that the script adds, by ONNX tensor
    output_axes: dict[str, list[int]] = {}  # each ONNX tensor's axes after the batch, in the chip's order
    notes: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, reply: dict[str, Any]) -> dict[str, Any]:
        flat = {name: reply[name] for name in (AGREEMENT, MAP_50_95) if reply.get(name) is not None}
        return {"metrics": flat, **reply}


def agreement_in(metrics: Mapping[str, float]) -> float | None:
    """The value that min_agreement applies to."""
    return metrics.get(OWN_SCORE, metrics.get(AGREEMENT))


class Evaluator:
    def __init__(self, request: Scoring) -> None:
        self._request, self._dataset, self.task = request, request.dataset, request.task
        # None while the float model itself is scored.
        self.truth: Sequence[Prediction] | None = (
            Predictions(Path(REFERENCE)) if Path(REFERENCE).exists() else None
        )

    def pipeline(self, *steps: Step) -> Pipeline:
        return Pipeline(self._request.inputs, steps, task_for(self.task))

    def predict(self, pipeline: Pipeline, path: str, outputs: Iterable[Tensors] | None = None) -> Predictions:
        return Predictions.write(Path(path), pipeline.predictions(self._dataset, outputs))

    def score(self, pipeline: Pipeline) -> Scored:
        """Memory does not grow with the number of samples: what must be kept is kept on the disk."""
        command, is_float_model = self._request.command, self.truth is None
        name = PREDICTIONS if detects(self.task) or is_float_model else "predictions.scratch"
        with stacking() as raw:
            outputs = pipeline.outputs(self._dataset)
            is_raw = command and self.task.layout.kind != NMS_OUTPUT
            predictions = self.predict(pipeline, name, raw.passing(outputs) if is_raw else outputs)
            if command:
                raw.save(Path(CONTROL if is_float_model else _OUTPUTS), self._for_command(predictions))
        if name != PREDICTIONS:
            Predictions.write(Path(FIRST_PREDICTIONS), islice(predictions, FIRST_COUNT))
        metrics = pipeline.task.score(predictions, self.truth or predictions)
        if command is None:
            return Scored(metrics=metrics, accuracy=self._accuracy(pipeline, predictions))
        own = self._own_score(command)
        if isinstance(own, AutotuneError):
            return Scored(notes=[str(own)])
        return Scored(metrics={**metrics, OWN_SCORE: own})

    def _accuracy(self, pipeline: Pipeline, predictions: Predictions) -> Accuracy | None:
        spec = self._request.accuracy
        for index, view in enumerate(views_for(spec) if self.truth is None else ()):
            self.predict(replace(pipeline, view=view), view_file(index))
        return score_accuracy(spec, self._dataset, predictions, self.truth or predictions) if spec else None

    def _own_score(self, command: ScoreCommand) -> float | AutotuneError:
        """The command's score, or its error. It raises if the command fails on the float model too."""
        score = partial(run_score_command, command.line, command.folder)
        if self.truth is None:
            return score(Path(CONTROL))
        with suppress(AutotuneError):
            return score(Path(_OUTPUTS))
        score(Path(CONTROL))
        try:
            return score(Path(_OUTPUTS))  # the fault may have passed
        except AutotuneError as error:
            return error

    def _for_command(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        dataset = self._dataset
        arrays: dict[str, Any] = {
            "sample_names": [dataset.names[i] for i in dataset.held_out],
            "placements": dataset.placements(self._request.inputs[0]),
        }
        if detects(self.task):
            scales = [[size.width, size.height] * 2 + [1, 1] for size in dataset.sizes]
            arrays["detections"] = np.concatenate(
                [np.insert(predictions[i].values * scales[i], 0, i, axis=1) for i in dataset.held_out]
            )
        return arrays
