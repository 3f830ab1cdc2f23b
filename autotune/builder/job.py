"""One build in progress, with the stages that every compiler shares."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from autotune.alls.syntax import parse
from autotune.builder.data import Data
from autotune.builder.prepare import SOURCE, Prepare
from autotune.builder.spec import BuildSpec
from autotune.evaluation.evaluator import (
    CONTROL,
    DATA,
    MODEL,
    PREDICTIONS,
    REFERENCE,
    CutScoring,
    HostRequest,
    ScoreCommand,
    Scored,
)
from autotune.files import file_hash
from autotune.recipe.recipe import Recipe
from autotune.stages.chain import Chain, Finished, Inputs, ReplyT
from autotune.stages.stage import Stored


@dataclass(frozen=True)
class Job:
    spec: BuildSpec
    chain: Chain
    batch_size: int = 1  # that FPS is estimated for

    def on_host(self, request: HostRequest, reply: type[ReplyT], inputs: Inputs) -> Finished[ReplyT]:
        return self.chain.run(request, reply, {DATA: self.spec.data.input, **inputs})

    def prepare(self, resolution: str) -> Finished[Scored]:
        spec = self.spec
        inputs = {SOURCE: spec.exports.get(resolution, spec.model).input}
        inputs |= self._reference() if resolution != spec.native else {}
        request = Prepare(inputs=spec.inputs_at(resolution), task=spec.task, command=self._command())
        return self.on_host(request, Scored, inputs)

    def model(self, resolution: str) -> Inputs:
        if self.spec.is_tflite:
            return {self.spec.model.name: self.spec.model.input}
        return {MODEL: self.prepare(resolution).files[MODEL]}

    def data(self, recipe: Recipe) -> Finished[Stored]:
        spec, lines = self.spec, parse(recipe.script).find("input_conversion")
        request = Data(
            inputs=spec.inputs_at(recipe.resolution),
            front=spec.chip_inputs if spec.has_front else None,
            conversions=[value.text for line in lines for value in line.positional],
        )
        return self.on_host(request, Stored, self.model(recipe.resolution) if spec.has_front else {})

    def scoring(self, recipe: Recipe) -> tuple[CutScoring, Inputs]:
        """The settings and the files of a stage that scores this recipe."""
        spec = self.spec
        request = CutScoring(
            inputs=spec.inputs_at(recipe.resolution),
            task=spec.task,
            command=self._command(),
            native=recipe.resolution == spec.native,
            start_nodes=recipe.start_nodes,
            end_nodes=recipe.end_nodes,
        )
        return request, {} if spec.is_tflite else {**self._reference(), **self.model(recipe.resolution)}

    def _reference(self) -> Inputs:
        files = self.prepare(self.spec.native).files
        control = {CONTROL: files[CONTROL]} if self.spec.goal.score_command else {}
        return {REFERENCE: files[PREDICTIONS], **control}

    def _command(self) -> ScoreCommand | None:
        line, folder = self.spec.goal.score_command, self.spec.score_folder
        if not line:
            return None
        named = [Path(folder, word) for word in shlex.split(line)]
        return ScoreCommand(
            line=line, folder=folder, files=[file_hash(f) for f in named if os.path.isfile(f)]
        )
