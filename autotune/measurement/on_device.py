"""What runs a build's HEFs on the device, inside a stage: the chip as a backend, and the comparison."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from autotune.builder.reference import FloatAnswers
from autotune.compilers.dfc.emulator import CHIP_SAMPLE
from autotune.device.chip_runner import RemoteHef
from autotune.device.meter import Meter
from autotune.evaluation.samples import HostRequest
from autotune.evaluation.score import Score
from autotune.evaluation.scoring import Backend
from autotune.inference.self_test import Reference, compare
from autotune.inference.steps import ChipStep, Entry
from autotune.model.parts import Step
from autotune.stages.stage import Stored
from autotune.tasks.base import TaskSpec, Tensors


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
