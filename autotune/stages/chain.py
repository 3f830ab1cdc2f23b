"""One trial's walk through its stages, and the stages that both compilers share."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from autotune.alls.syntax import parse
from autotune.files import file_hash
from autotune.recipe.script import ModelScript
from autotune.stages.cache import Evicted
from autotune.stages.runner import StageRunner
from autotune.stages.stage import Input, Outcome, Stage, StageProgress
from autotune.study.spec import Source, StudySpec
from autotune.study.trial import Failure, StageRun, TrialResult

T = TypeVar("T")
Inputs = dict[str, Input]


class StageFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Chain:
    def __init__(self, spec: StudySpec, runner: StageRunner, watch: StageProgress) -> None:
        self.spec, self.files, self._runner, self._watch = spec, runner.cache.root, runner, watch
        self.runs: dict[str, StageRun] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._evicted: set[str] = set()
        self._started = time.time() - 1  # file times are coarser than the clock

    def until_done(self, steps: Callable[[], T]) -> T:
        """Making an evicted file again may change its hash and so later keys, so the walk starts over."""
        while True:
            try:
                return steps()
            except Evicted as evicted:
                self._evicted.add(evicted.key)
                self._outcomes.pop(evicted.key, None)

    def run(self, stage: Stage) -> Outcome:
        if stage.key not in self._outcomes:
            started, again = time.time(), stage.key in self._evicted
            outcome, cached = self._runner.outcome(stage, self._watch, again=again, spare=self._started)
            self._evicted.discard(stage.key)
            self._outcomes[stage.key] = outcome
            self.runs[stage.key] = StageRun(
                name=stage.name,
                folder=outcome.folder,
                started=started,
                seconds=outcome.seconds,
                cached=cached,
            )
        self.runs[stage.key] = self.runs.pop(stage.key)  # a record's last stage of a name is its own graph's
        if failure := self._outcomes[stage.key].failure:
            raise StageFailed(failure)
        return self._outcomes[stage.key]

    def host_stage(self, name: str, resolution: str, inputs: Inputs, **request: Any) -> Outcome:
        request["inputs"] = [asdict(spec) for spec in self.spec.inputs_at(resolution)]
        return self.run(Stage(name, request, {"data.zip": _input(self.spec.data), **inputs}))

    def prepare(self, resolution: str) -> Outcome:
        spec = self.spec
        inputs = {"source.onnx": _input(spec.exports.get(resolution, spec.model))}
        inputs |= self._reference() if resolution != spec.native else {}
        return self.host_stage("prepare", resolution, inputs, **self._judging())

    def model(self, resolution: str) -> Inputs:
        if self.spec.is_tflite:
            return {"model.tflite": _input(self.spec.model)}
        return {"model.onnx": self.prepare(resolution).file("model.onnx")}

    def data(self, resolution: str) -> Outcome:
        spec = self.spec
        inputs, front = (self.model(resolution), spec.chip_inputs) if spec.has_front else ({}, None)
        lines = parse(spec.script).find("input_conversion")
        conversions = [value.text for line in lines for value in line.positional]
        return self.host_stage("data", resolution, inputs, front=front, conversions=conversions)

    def scoring_stage(self, name: str, record: TrialResult, inputs: Inputs, **request: Any) -> Outcome:
        spec, (resolution, cut) = self.spec, record.graph
        inputs = inputs if spec.is_tflite else {**self._reference(), **self.model(resolution), **inputs}
        request |= {"start_nodes": spec.start_nodes, "end_nodes": spec.cuts[cut], **self._judging()}
        return self.host_stage(name, resolution, inputs, native=resolution == spec.native, **request)

    def _reference(self) -> Inputs:
        original = self.prepare(self.spec.native)
        control = {"control.npz": original.file("control.npz")} if self.spec.goal.score_command else {}
        return {"reference.npz": original.file("answers.npz"), **control}

    def _judging(self) -> dict[str, Any]:
        """The files that a score_command names are hashed too, so that no score outlives an edit to them."""
        command, folder = self.spec.goal.score_command, self.spec.score_folder
        named = [Path(folder, word) for word in shlex.split(command or "")]
        versions = [file_hash(file) for file in named if os.path.isfile(file)]
        return {
            "judge": asdict(self.spec.judge),
            "command": command and {"line": command, "folder": folder, "files": versions},
        }


def _input(source: Source) -> Input:
    return Input(f"inputs/{source.name}", source.sha256)


def note_recipe(record: TrialResult, recipe: ModelScript) -> None:
    record.script, record.nms_config = recipe.script.text, recipe.nms_config
    record.notes += recipe.notes


def note_score(record: TrialResult, reply: dict[str, Any], source: str) -> None:
    record.agreement, record.map_50_95 = reply.get("agreement"), reply.get("map_50_95")
    record.snr_by_output, record.activations = reply.get("snr_db", {}), reply.get("activations", {})
    record.snr_source = source if record.snr_by_output else None
    record.notes += reply.get("notes", [])
