"""One build in progress, with the stages that every compiler shares."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from autotune.alls import settings
from autotune.alls.conversions import PACKED, conversions_in
from autotune.alls.syntax import Script
from autotune.builder.data import Data, Shapes
from autotune.builder.prepare import SOURCE, Prepare, ScoreInFloat
from autotune.builder.spec import BuildSpec, Stops
from autotune.evaluation.accuracy import EARLIER, TALLIES, Accuracy, view_file, views_for
from autotune.evaluation.evaluator import (
    CONTROL,
    DATA,
    MODEL,
    OWN_SCORE,
    PREDICTIONS,
    REFERENCE,
    CutScoring,
    HostRequest,
    ScoreCommand,
    Scored,
    Scoring,
)
from autotune.evaluation.score_command import score_files
from autotune.recipe.recipe import Recipe
from autotune.recipe.repairs import DECONV_AS_CONV
from autotune.stages.chain import Chain, Finished, Inputs, ReplyT
from autotune.stages.stage import EnvironmentFault, Stored

Round = tuple[int, int]  # where a round of held-out samples starts and stops
ScoredT = TypeVar("ScoredT", bound=Scored)


@dataclass(frozen=True)
class Job:
    spec: BuildSpec
    chain: Chain
    stops: Stops
    batch_size: int = 1  # that FPS is estimated for

    def on_host(
        self, request: HostRequest, reply: type[ReplyT], inputs: Inputs, identity: tuple[float, ...] = ()
    ) -> Finished[ReplyT]:
        return self.chain.run(request, reply, {DATA: self.spec.data.input, **inputs}, identity=identity)

    def prepare(self, resolution: str, repairs: Sequence[str] = ()) -> Finished[Scored]:
        spec, first = self.spec, (0, self.stops[0])
        inputs = {SOURCE: spec.exports.get(resolution, spec.model).input}
        inputs |= self._reference(first) if resolution != spec.native else {}
        request = Prepare(**dict(self._scoring(resolution, first)), deconv_as_conv=DECONV_AS_CONV in repairs)
        return self.on_host(request, Scored, inputs)

    def in_rounds(self, score: Callable[[Round, Inputs], Finished[ScoredT]]) -> list[Finished[ScoredT]]:
        """Score each round of samples. A round gets the tallies of those before it."""
        rounds: list[Finished[ScoredT]] = []
        for samples in itertools.pairwise([0, *self.stops]):
            if rounds and not set(TALLIES) <= rounds[-1].files.keys():
                break  # it could not be scored
            rounds.append(
                score(samples, {EARLIER + name: rounds[-1].files[name] for name in TALLIES} if rounds else {})
            )
        return rounds

    def in_float(self, resolution: str) -> list[Finished[Scored]]:
        def score(samples: Round, earlier: Inputs) -> Finished[Scored]:
            if not earlier:
                return self.prepare(resolution)
            inputs = (
                earlier
                | self.model(resolution)
                | (self._reference(samples) if resolution != self.spec.native else {})
            )
            return self.on_host(ScoreInFloat(**dict(self._scoring(resolution, samples))), Scored, inputs)

        return self.in_rounds(score)

    def with_accuracy(self, rounds: Sequence[Finished[ScoredT]]) -> ScoredT:
        """The first round's score, with the accuracy over all the rounds."""
        accuracy, own = rounds[-1].reply.accuracy, rounds[0].reply.metrics.get(OWN_SCORE)
        if accuracy:
            earlier = (each.reply.accuracy for each in rounds[:-1])
            so_far = {each.samples: each.kept for each in earlier if each}
            accuracy = accuracy.model_copy(update={"kept_so_far": so_far})
        if own is not None and self.spec.accuracy:
            floats = self.prepare(self.spec.native).reply.metrics[OWN_SCORE]
            accuracy = Accuracy(kept=own / floats, samples=self.stops[0]) if floats > 0 else None
        return rounds[0].reply.model_copy(update={"accuracy": accuracy})

    def model(self, resolution: str, repairs: Sequence[str] = ()) -> Inputs:
        """Only the compiler needs `repairs`. They change neither the outputs nor the end nodes."""
        if self.spec.is_tflite:
            return {self.spec.model.name: self.spec.model.input}
        return {MODEL: self.prepare(resolution, repairs).files[MODEL]}

    def data(self, recipe: Recipe, script: Script, held_out: Round | None, shapes: Shapes) -> Inputs:
        """The arrays of these held-out samples, or else those to calibrate. `shapes` are as parsed."""
        request, part = (
            self.data_request(recipe, script, held_out, shapes),
            "held_out" if held_out else "calibration",
        )
        files = self.on_host(
            request, Stored, self.model(recipe.resolution) if self.spec.has_front else {}
        ).files
        return {name: file for name, file in files.items() if name.startswith(part)}

    def data_request(self, recipe: Recipe, script: Script, held_out: Round | None, shapes: Shapes) -> Data:
        spec, lines = self.spec, script.find("input_conversion")
        counts = (0, spec.held_out_count) if held_out else (settings.images_used(script), 0)
        takes_images = not spec.has_front and all(each.size for each in spec.inputs)
        return Data(
            inputs=spec.inputs_at(recipe.resolution),
            samples=None if held_out == (0, spec.held_out_count) else held_out,
            front=spec.chip_inputs if spec.has_front else None,
            conversions=[value.text for line in lines for value in line.positional],
            counts=(min(counts[0], spec.calibration_count), counts[1]) if spec.script_rules > 1 else None,
            outer_size=settings.outer_size(script) if PACKED.keys() & conversions_in(script) else None,
            shapes=None if takes_images or not any(shapes) else shapes,
        )

    def scoring(self, recipe: Recipe, samples: Round) -> tuple[CutScoring, Inputs]:
        """The settings and the files of a stage that scores this recipe."""
        spec = self.spec
        request = CutScoring(
            **dict(self._scoring(recipe.resolution, samples)),
            native=recipe.resolution == spec.native,
            start_nodes=recipe.start_nodes,
            end_nodes=recipe.end_nodes,
        )
        return request, {} if spec.is_tflite else {
            **self._reference(samples),
            **self.model(recipe.resolution),
        }

    def _scoring(self, resolution: str, samples: Round) -> Scoring:
        spec, command = self.spec, self._command()
        return Scoring(
            inputs=spec.inputs_at(resolution),
            samples=None if samples == (0, spec.held_out_count) else samples,
            task=spec.task,
            command=command,
            accuracy=None if command else spec.accuracy,
        )

    def _reference(self, samples: Round) -> Inputs:
        """What the float model gives for these samples at its native resolution."""
        so_far = replace(self, stops=[stop for stop in self.stops if stop <= samples[1]])
        files = so_far.in_float(self.spec.native)[-1].files
        views = map(view_file, range(len(views_for(self.spec.accuracy))))
        others = [*views, *[CONTROL] * bool(self.spec.goal.score_command)]
        return {REFERENCE: files[PREDICTIONS], **{name: files[name] for name in others}}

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
