"""Checking a build's answers on the chip: comparing them with the emulator's, and scoring them."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from autotune.builder.builder import Builder
from autotune.builder.chip.reference import FloatAnswers, has_float_answers
from autotune.builder.compilers.dfc.emulator import CHIP_SAMPLE, chip_sample
from autotune.builder.context import BuildContext
from autotune.builder.pipeline import pipeline_of, preprocessing_of
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.result import BuildResult, ChipCheck
from autotune.builder.scoring.samples import HostRequest
from autotune.builder.scoring.score import Score, Stops
from autotune.builder.scoring.stage import Backend
from autotune.builder.stages.runner import Inputs
from autotune.builder.stages.stage import EnvironmentFault, Interrupted, StageFailed, StageProgress, Stored
from autotune.errors import AutotuneError
from autotune.hailo.alls.settings import conversions_in, has_nms, outer_size
from autotune.hailo.alls.syntax import Script, parse
from autotune.hailo.device.faults import FAULTS, DeviceError
from autotune.hailo.device.meter import Meter
from autotune.hailo.device.remote_hef import RemoteHef, find_python
from autotune.model.parts import Step
from autotune.runtime.inputs import PACKED
from autotune.runtime.self_test import Reference, compare
from autotune.runtime.steps import ChipStep, Entry
from autotune.runtime.tasks.base import TaskSpec, Tensors

T = TypeVar("T")
TRIES = 3  # of a check that meets a mishap
_PAUSE_SECONDS = 2  # before the second try, and twice that before the third


class OnChip(Backend):
    """It runs the chip's steps with the code of infer.py."""

    source = "device"
    meter: Meter
    python: list[str]
    steps: list[Entry]
    preprocessing: Entry
    time: float  # a device changes, so no earlier answer is used again

    def step(self, entry: Entry) -> ChipStep:
        return ChipStep(RemoteHef(self.meter, self.python, Path(entry["hef"])), entry, self.preprocessing)

    def run(
        self, stage: HostRequest, number: int, step: Step | None, frames: Iterable[Tensors], score: Score
    ) -> Iterator[Tensors]:
        return self.step(self.steps[number - 1])(frames)


class Compared(Stored):
    frames: int = 0  # none behind NMS, if neither side has a sure box
    mismatches: list[str] = []
    is_unsteady: bool = False


class Compare(HostRequest):
    """Compares the chip with the emulator. Where its outputs are lost, the float model takes its place."""

    stage = "compare"
    chip: OnChip
    task: TaskSpec
    score: Score

    def run(self) -> Compared:
        reference = Reference.load(Path(CHIP_SAMPLE))
        if reference is None:
            answers = FloatAnswers(
                self.graph, self.inputs, self.chip.steps, self.task, self.score, self.dataset
            )
            reference = answers.on_own_samples()
        steps = list(map(self.chip.step, self.chip.steps))
        if not (reference.frames and (found := compare(steps, reference, self.task.least_score))):
            return Compared()
        return Compared(
            frames=len(reference.frames), mismatches=found["mismatches"], is_unsteady=not found["repeatable"]
        )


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
