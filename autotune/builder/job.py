"""One build in progress, with the stages that every compiler shares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from autotune.alls import settings
from autotune.alls.conversions import PACKED, conversions_in
from autotune.alls.syntax import Script
from autotune.builder.data import Data, Shapes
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
from autotune.evaluation.score_command import score_files
from autotune.recipe.recipe import Recipe
from autotune.stages.chain import Chain, Finished, Inputs, ReplyT
from autotune.stages.stage import EnvironmentFault, Stored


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

    def data(
        self, recipe: Recipe, script: Script, part: Literal["calibration", "held_out"], shapes: Shapes
    ) -> Inputs:
        """One part's arrays, by name. `shapes` are those that the parse gave the chip's inputs."""
        spec, lines = self.spec, script.find("input_conversion")
        counts = (settings.images_used(script), 0) if part == "calibration" else (0, spec.held_out_count)
        takes_images = not spec.has_front and all(each.size for each in spec.inputs)
        request = Data(
            inputs=spec.inputs_at(recipe.resolution),
            front=spec.chip_inputs if spec.has_front else None,
            conversions=[value.text for line in lines for value in line.positional],
            counts=(min(counts[0], spec.calibration_count), counts[1]) if spec.script_rules > 1 else None,
            outer_size=settings.outer_size(script) if PACKED.keys() & conversions_in(script) else None,
            shapes=None if takes_images or not any(shapes) else shapes,
        )
        files = self.on_host(request, Stored, self.model(recipe.resolution) if spec.has_front else {}).files
        return {name: file for name, file in files.items() if name.startswith(part)}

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
        files = score_files(line, folder)
        stored = files if self.spec.score_files is None else self.spec.score_files
        if changed := [path for path, sha256 in stored.items() if files.get(path) != sha256]:
            raise EnvironmentFault(
                f"{changed[0]}, which score_command names, has changed, so new scores would not compare with "
                "the old. `autotune resume` scores every trial again. A file that the command itself writes "
                "must not be named in it."
            )
        return ScoreCommand(line=line, folder=folder, files=list(stored.values()))
