"""Checking one HEF's answers on the chip. It needs neither the compiler nor a study."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from autotune.alls.conversions import conversions_in
from autotune.alls.settings import has_nms, outer_size
from autotune.alls.syntax import Script, parse
from autotune.builder.job import BuildContext
from autotune.builder.pipeline import pipeline_of, preprocessing_of
from autotune.builder.reference import has_float_answers
from autotune.builder.result import BuildResult, ChipCheck
from autotune.compilers.build import Builder
from autotune.compilers.dfc.emulator import CHIP_SAMPLE, chip_sample
from autotune.data.pixel_formats import PACKED
from autotune.device.chip_runner import find_python
from autotune.device.faults import FAULTS, DeviceError
from autotune.device.meter import Meter
from autotune.errors import AutotuneError
from autotune.evaluation.score import Score, Stops
from autotune.inference.steps import Entry
from autotune.measurement.on_device import Compare, Compared, OnChip
from autotune.recipe.recipe import Recipe
from autotune.stages.chain import Inputs
from autotune.stages.stage import EnvironmentFault, Interrupted, StageFailed, StageProgress

T = TypeVar("T")
TRIES = 3  # of a check that meets a mishap
_PAUSE_SECONDS = 2  # before the second try, and twice that before the third


class CheckError(AutotuneError):
    """autotune cannot tell whether this HEF is right. The message is a reason, with no full stop."""


class NeverChecked(CheckError):
    """That is so for every such HEF or device, so another try would not help."""


def with_obstacle(check: ChipCheck, error: Exception) -> ChipCheck:
    is_usual = isinstance(error, NeverChecked)
    is_usual |= isinstance(error, DeviceError) and error.fault.name == "no_binding"
    return check.model_copy(update={"obstacle": str(error).rstrip("."), "could_not_run": not is_usual})


def new_check(meter: Meter, result: BuildResult, trial: int = 0) -> ChipCheck:
    return ChipCheck(
        trial=trial, hef_hashes=result.hef_hashes, host=meter.host, setup=(meter.identity, meter.runtime)
    )


@dataclass(frozen=True)
class ChipChecker:
    builder: Builder  # one of its own, since the search's may be in a compile of an hour
    meter: Meter
    python: list[str]
    stop: threading.Event

    def compare(self, recipe: Recipe, result: BuildResult, trial: int = 0) -> ChipCheck:
        """Compare each HEF with the emulator on a few frames. Raises DeviceError if a fault may pass."""
        spec, check = self.builder.spec, new_check(self.meter, result, trial)

        def steps(job: BuildContext) -> Compared:
            chip, inputs = self._of_build(job, recipe, result)
            if sample := chip_sample(self.builder.files, result.score):
                inputs[CHIP_SAMPLE] = sample
            elif has_float_answers(spec, parse(result.script)):
                inputs |= job.model(recipe.resolution)
            else:
                raise CheckError("the emulator's outputs for it are lost. `autotune resume` makes them again")
            request = Compare(
                inputs=spec.inputs_at(recipe.resolution), chip=chip, task=spec.task, score=result.score
            )
            compared = job.on_host(request, Compared, inputs).reply
            if not compared.frames:
                raise NeverChecked("neither the chip nor the emulator finds a sure box to compare")
            return compared

        try:
            return check.model_copy(update=dict(self._guarded(steps, result.score.stops)))
        except CheckError as error:
            return with_obstacle(check, error)

    def with_score(self, check: ChipCheck, recipe: Recipe, result: BuildResult) -> ChipCheck:
        """Add the accuracy on all the validation data, in the rounds that the emulator had."""
        stops = sorted({*result.score.stops, self.builder.spec.held_out_count})
        as_built = recipe.model_copy(update={"parts": result.parts})
        try:
            score = self.score(
                as_built, parse(result.script), lambda job: self._of_build(job, recipe, result), stops
            )
        except CheckError as error:
            return with_obstacle(check, error)
        update = {"score": score, "score_files": self.builder.spec.score_files}
        return check.model_copy(update={**update, "obstacle": None, "could_not_run": False})

    def score(
        self,
        recipe: Recipe,
        script: Script,
        chip: Callable[[BuildContext], tuple[OnChip, Inputs]],
        stops: Stops,
    ) -> Score:
        if not has_float_answers(self.builder.spec, script):
            raise NeverChecked("only the DFC can compute this model's float answers")

        def steps(job: BuildContext) -> Score:
            backend = chip(job)
            return job.score(recipe.resolution, lambda _: backend, recipe.division, has_nms=has_nms(script))

        score = self._guarded(steps, stops)
        if not score.metrics:
            raise CheckError(" ".join(score.notes).rstrip("."))
        return score

    def backend(self, pipeline: list[Entry], resolution: str, script: Script) -> OnChip:
        if PACKED.keys() & conversions_in(script):
            raise NeverChecked("autotune does not know how HailoRT takes a packed input")
        if outer_size(script):
            raise NeverChecked("the emulator did not get the frames that the script resizes")
        return OnChip(
            meter=self.meter,
            python=self.python,
            steps=[step for step in pipeline if step["on"] == "chip"],
            preprocessing=preprocessing_of(self.builder.spec, resolution, script),
            time=time.time(),
        )

    def _of_build(self, job: BuildContext, recipe: Recipe, result: BuildResult) -> tuple[OnChip, Inputs]:
        pipeline = pipeline_of(job.spec, recipe, result, job.graph(recipe.resolution))
        chip = self.backend(pipeline, recipe.resolution, parse(result.script))
        return chip, {step["hef"]: file for step, file in zip(chip.steps, result.hef_files, strict=True)}

    def _guarded(self, steps: Callable[[BuildContext], T], stops: Stops) -> T:
        try:
            return self.builder.run(steps, StageProgress(self.stop.is_set), stops)
        except StageFailed as failed:
            raise CheckError(failed.failure.summary.rstrip(".")) from None
        except EnvironmentFault as fault:
            raise CheckError(str(fault).rstrip(".")) from None
        except DeviceError as error:
            if error.fault.name == "no_answer":  # hailortcli has just run this HEF, so waiting would not help
                error = DeviceError(FAULTS["binding_failed"], error.host, "it did not finish in time")
            if error.fault.blame == "passing":
                raise
            raise CheckError(str(error).rstrip(".")) from None


def check_build(
    builder: Builder, meter: Meter, recipe: Recipe, result: BuildResult, stop: threading.Event
) -> ChipCheck:
    """Compare a HEF with the emulator and score it. A mishap gets a few more tries."""
    check = new_check(meter, result)
    for attempt in range(TRIES):
        stop.wait(_PAUSE_SECONDS * attempt)
        try:
            checker = ChipChecker(builder, meter, find_python(meter, stop), stop)
            if not check.frames:
                check = checker.compare(recipe, result)
            if check.frames and not check.mismatches:
                check = checker.with_score(check, recipe, result)
        except DeviceError as error:
            check = with_obstacle(check, error)
        except Interrupted:
            raise KeyboardInterrupt from None
        if not check.could_not_run:
            break
    return check
