"""Checking one HEF's answers on the chip. It needs neither the compiler nor a study."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from autotune.alls import nms
from autotune.alls.conversions import PACKED, conversions_in
from autotune.alls.settings import has_nms, outer_size
from autotune.alls.syntax import Script, parse
from autotune.builder.job import Job, Round
from autotune.builder.result import BuildResult, Quantized
from autotune.builder.spec import BuildSpec, Stops
from autotune.compilers.dfc.on_chip import ChipReply, Compare, OnChip, ScoreOnChip
from autotune.compilers.dfc.parts_on_chip import ScorePartsOnChip, hef_of_part
from autotune.compilers.dfc.stages import Parsed
from autotune.config.schema import Limits
from autotune.device.chip_runner import find_python
from autotune.device.faults import FAULTS, DeviceError
from autotune.device.hailortcli import HEF_NAME
from autotune.device.meter import Meter
from autotune.errors import AutotuneError
from autotune.evaluation.chip_sample import CHIP_SAMPLE, file_of_part
from autotune.executors.local import LocalExecutor
from autotune.recipe.recipe import Recipe
from autotune.stages.cache import StageCache
from autotune.stages.chain import Chain, Finished, Inputs
from autotune.stages.runner import StageRunner
from autotune.stages.stage import EnvironmentFault, Input, Interrupted, Outcome, StageFailed, StageProgress
from autotune.study.state import ChipCheck
from autotune.tasks.registry import detects

TRIES = 3  # of a check that meets a mishap
_PAUSE_SECONDS = 2  # before the second try, and twice that before the third


class CheckError(AutotuneError):
    """autotune cannot tell whether this HEF is right. The message is a reason, with no full stop."""


class NeverChecked(CheckError):
    """That is so for every such HEF or device, so another try would not help."""


def with_obstacle(check: ChipCheck, error: Exception, part: str = "") -> ChipCheck:
    is_usual = isinstance(error, NeverChecked)
    is_usual |= isinstance(error, DeviceError) and error.fault.name == "no_binding"
    return check.model_copy(update={"obstacle": part + str(error).rstrip("."), "could_not_run": not is_usual})


def new_check(meter: Meter, result: BuildResult, trial: int = 0) -> ChipCheck:
    return ChipCheck(
        trial=trial,
        hef_sha256=result.hef_sha256,
        later_hefs=result.hef_hashes[1:],
        host=meter.host,
        setup=(meter.identity, meter.runtime),
    )


@dataclass(frozen=True)
class ChipChecker:
    spec: BuildSpec
    files: Path  # holds the inputs and stages
    limits: Limits
    meter: Meter
    python: list[str]
    stop: threading.Event

    def compare(self, recipe: Recipe, result: BuildResult, trial: int = 0) -> ChipCheck:
        """Compare each HEF with the emulator on a few frames. Raises DeviceError if a fault may pass."""
        check, replies, undecided = new_check(self.meter, result, trial), [], []
        for index in range(len(result.hefs)):
            try:
                replies.append(self._guarded(result.stops, partial(self._compare, recipe, result, index)))
            except CheckError as error:
                undecided.append(
                    with_obstacle(check, error, f"in part {index + 1}, " if result.parts else "")
                )
        mismatches = [mismatch for reply in replies for mismatch in reply.mismatches]
        if undecided and not mismatches:  # one wrong part is enough to fail, but all must match to pass
            return max(undecided, key=lambda each: each.could_not_run)
        frames, is_unsteady = min(each.frames for each in replies), any(each.is_unsteady for each in replies)
        return check.model_copy(
            update={"frames": frames, "mismatches": mismatches, "is_unsteady": is_unsteady}
        )

    def with_score(self, check: ChipCheck, recipe: Recipe, result: BuildResult) -> ChipCheck:
        """Add the accuracy on all the validation data, in the rounds that the emulator had."""
        stops = sorted({*result.stops, self.spec.held_out_count})
        hefs = [_hef_of(result, index) for index in range(len(result.hefs))]
        as_built = recipe.model_copy(update={"parts": [each.part for each in result.parts]})
        try:
            layers = {} if result.parts else self._input_layers(result, 0)
            score = self.score(as_built, parse(result.script), hefs, stops, layers)
        except CheckError as error:
            return with_obstacle(check, error)
        update = {"score": score, "stops": stops, "score_files": self.spec.score_files}
        return check.model_copy(update={**update, "obstacle": None, "could_not_run": False})

    def score(
        self, recipe: Recipe, script: Script, hefs: list[Input], stops: Stops, input_layers: dict[str, str]
    ) -> Quantized:
        if has_nms(script) and not (self.spec.is_tflite or detects(self.spec.task)):
            raise NeverChecked("the float model has no boxes to compare with")
        if self.spec.is_tflite:
            raise NeverChecked("only the DFC can run a TFLite model, so there are no float answers")

        def rounds(job: Job) -> ChipReply:
            def score(samples: Round, earlier: Inputs) -> Finished[ChipReply]:
                scoring, inputs = job.scoring(recipe, samples)
                settings, inputs = self._settings(job, recipe, script) | dict(scoring), inputs | earlier
                settings["input_layers"] = input_layers
                if not recipe.parts:
                    return self._run(job, ScoreOnChip(**settings), inputs | {HEF_NAME: hefs[0]})
                inputs |= {hef_of_part(number): hef for number, hef in enumerate(hefs, 1)}
                return self._run(job, ScorePartsOnChip(**settings, parts=recipe.parts), inputs)

            return job.with_accuracy(job.in_rounds(score))

        scored = self._guarded(stops, rounds)
        if not scored.metrics:
            raise CheckError(" ".join(scored.notes).rstrip("."))
        return Quantized.scored(scored, "device")

    def _compare(self, recipe: Recipe, result: BuildResult, index: int, job: Job) -> ChipReply:
        """`index` is the HEF's place among the build's."""
        stage, file = ("score_parts", file_of_part(index + 1)) if result.parts else ("score", CHIP_SAMPLE)
        scores = [each for each in self._outcomes(result, stage) if file in each.files]
        if not scores and result.stops and not result.has_intact_scores(self.files):
            raise CheckError("the emulator's outputs for it are lost. `autotune resume` makes them again")
        if not scores:
            raise NeverChecked("the study holds none of the emulator's outputs for it")
        sample = scores[-1].file(file)
        parses, script = self._outcomes(result, "parse"), parse(result.script)
        if result.parts:
            parses = [parses[index]] if len(parses) == len(result.parts) else []
        parsed = Parsed.model_validate(parses[-1].reply) if parses else Parsed(layers={}, outputs=[])
        stated = nms.settings_in(script, result.nms_config).get("nms_scores_th")
        request = Compare(
            **self._settings(job, recipe, script),
            input_layers=self._input_layers(result, index),
            layers=parsed.outputs,
            nodes=[parsed.layers[name].nodes if name in parsed.layers else [] for name in parsed.outputs],
            threshold=self.spec.task.least_score if stated is None else stated,
        )
        model = job.model(recipe.resolution) if self.spec.has_front and not result.parts else {}
        reply = self._run(
            job, request, {**model, CHIP_SAMPLE: sample, HEF_NAME: _hef_of(result, index)}
        ).reply
        if reply.finds_no_boxes:
            raise NeverChecked("neither the chip nor the emulator finds a sure box to compare")
        return reply

    def _input_layers(self, result: BuildResult, index: int) -> dict[str, str]:
        """The layer that each tensor was fed to in the emulator."""
        if result.parts:
            streams = result.parts[index].streams
            return {tensor: each.name.rpartition("/")[2] for tensor, each in streams.items() if each.name}
        parses, tensors = self._outcomes(result, "parse"), self.spec.chip_inputs
        layers = Parsed.model_validate(parses[-1].reply).input_layers(tensors) if parses else []
        return dict(zip(tensors, layers, strict=False))

    def _outcomes(self, result: BuildResult, stage: str) -> list[Outcome]:
        found = (
            StageCache(self.files).find(Path(run.folder).name) for run in result.stages if run.name == stage
        )
        return [each for each in found if each and not each.failure]

    def _settings(self, job: Job, recipe: Recipe, script: Script) -> dict[str, Any]:
        if PACKED.keys() & conversions_in(script):
            raise NeverChecked("autotune does not know how HailoRT takes a packed input")
        if outer_size(script):
            raise NeverChecked("the emulator did not get the frames that the script resizes")
        feed = job.data_request(recipe, script, (0, self.spec.held_out_count), [])
        on_device = {"meter": self.meter, "python": self.python}
        return {"inputs": feed.inputs, "feed": feed, "chip_inputs": self.spec.chip_inputs, **on_device}

    def _run(self, job: Job, request: OnChip, inputs: Inputs) -> Finished[ChipReply]:
        # A device changes, so no earlier answer is used again.
        finished = job.on_host(request, ChipReply, inputs, identity=(time.time(),))
        if fault := finished.reply.fault:
            if fault[0] == "no_answer":  # hailortcli has just run this HEF, so waiting would not help
                fault = "binding_failed", "it did not finish in time"
            error = DeviceError(FAULTS[fault[0]], self.meter.host, fault[1])
            raise error if error.fault.blame == "passing" else CheckError(str(error).rstrip("."))
        if finished.reply.obstacle:
            raise CheckError(finished.reply.obstacle)
        return finished

    def _guarded(self, stops: Stops, steps: Callable[[Job], ChipReply]) -> ChipReply:
        # An executor of its own, since the search's may be in a compile of an hour.
        runner = StageRunner(StageCache(self.files), LocalExecutor(1, self.limits, None), self.limits.disk)
        job = Job(self.spec, Chain(runner, StageProgress(self.stop.is_set)), stops)
        try:
            return job.chain.until_done(lambda: steps(job))
        except StageFailed as failed:
            raise CheckError(failed.failure.summary.rstrip(".")) from None
        except EnvironmentFault as fault:
            raise CheckError(str(fault).rstrip(".")) from None


def check_build(
    spec: BuildSpec,
    files: Path,
    limits: Limits,
    meter: Meter,
    recipe: Recipe,
    result: BuildResult,
    stop: threading.Event,
) -> ChipCheck:
    """Compare a HEF with the emulator and score it. A mishap gets a few more tries."""
    check = new_check(meter, result)
    for attempt in range(TRIES):
        stop.wait(_PAUSE_SECONDS * attempt)
        try:
            checker = ChipChecker(spec, files.absolute(), limits, meter, find_python(meter, stop), stop)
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


def _hef_of(result: BuildResult, index: int) -> Input:
    sha256 = result.hef_hashes[index]
    assert sha256
    return Input(result.hefs[index], sha256)
