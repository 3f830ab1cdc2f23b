"""Running stages on this machine: within its memory, and with one job on each GPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import joblib
import psutil

from autotune.builder.compilers.dfc.installation import NO_GPU, gpus
from autotune.builder.config.schema import Limits
from autotune.builder.executors.process import StageLost, run_stage
from autotune.builder.stages.cache import empty_workspace
from autotune.builder.stages.stage import EnvironmentFault, Interrupted, Stage, StageProgress, StageResult
from autotune.hailo.sandbox.process import memory_bytes

_UNKNOWN_PEAK = 1 << 30
_TRIES = 3
_CORES_WITH_GPU, _CORES_WITHOUT_GPU = 4, 8
_HEADROOM = 1.5  # over a stage's peak so far, since a higher level needs more
_LARGE_COMPILE = 7 << 30  # the most memory that a public report gives for a compile


@dataclass(eq=False)
class _Turn:
    """One stage's claim on the machine."""

    memory: int  # the most that a stage of its name has used so far
    alone: bool
    compiles: bool
    gpu: str = NO_GPU
    had_company: bool = False


class LocalExecutor:
    def __init__(self, jobs: int | None, limits: Limits, python: str | None, *, use_gpu: bool = True) -> None:
        """Without a number of `jobs`, it runs one compile and one stage of another kind."""
        self._jobs, self._limits, self._python = jobs, limits, python
        self._gpus = gpus() if python and use_gpu else []
        self._changed = threading.Condition()
        self._peaks: dict[str, int] = {}
        self._waiting: list[_Turn] = []
        self._running: list[_Turn] = []

    def capacity(self) -> int:
        return self._jobs or 1

    def may_overlap(self) -> bool:
        """Whether the machine clearly has room for an optimization beside the compile that is running."""
        least = _CORES_WITH_GPU if self._gpus else _CORES_WITHOUT_GPU
        if self._jobs or "optimize" not in self._peaks or joblib.cpu_count(only_physical_cores=True) < least:
            return False
        optimizing = _HEADROOM * max(self._peaks.get(name, 0) for name in ("optimize", "emulate"))
        compiling = max(_HEADROOM * self._peaks.get("compile", 0), _LARGE_COMPILE)
        room = min(memory_bytes(self._limits.memory), psutil.virtual_memory().available)
        return optimizing + compiling <= room

    def execute(self, stage: Stage, folder: Path, progress: StageProgress) -> StageResult:
        outcome, had_company = self._run(stage, folder, progress, alone=False)
        if had_company and outcome.failure and outcome.failure.kind == "killed_silently":
            outcome, _ = self._run(stage, folder, progress, alone=True)
        if outcome.failure and outcome.failure.kind == "gpu_unusable" and self._gpus:
            note = f"{outcome.failure.summary} The DFC runs on the CPU from here on."
            with self._changed:
                self._gpus = []
            outcome, _ = self._run(stage, folder, progress, alone=False)
            outcome.reply["notes"] = [note, *outcome.reply.get("notes", [])]
        return outcome

    def _run(
        self, stage: Stage, folder: Path, progress: StageProgress, *, alone: bool
    ) -> tuple[StageResult, bool]:
        """The outcome, and whether another stage ran beside it."""
        for _ in range(_TRIES):
            empty_workspace(stage, folder)
            with self._turn(stage, progress, alone=alone) as turn, suppress(StageLost):
                outcome = run_stage(stage, folder, self._limits, progress, self._python, turn.gpu)
                self._peaks[stage.name] = max(self._peaks.get(stage.name, 0), outcome.peak_bytes)
                return outcome, turn.had_company
        raise EnvironmentFault(
            f"Something outside autotune ended the {stage.name} stage {_TRIES} times. Find what sends "
            "signals to it."
        )

    @contextmanager
    def _turn(self, stage: Stage, progress: StageProgress, *, alone: bool) -> Iterator[_Turn]:
        wants_gpu = stage.kind.uses_gpu
        turn = _Turn(self._peaks.get(stage.name, 0), alone, stage.name == "compile")
        with self._changed:
            self._waiting.append(turn)
            try:
                while reason := self._obstacle(turn, wants_gpu=wants_gpu):
                    progress.detail = reason
                    self._changed.wait(0.2)
                    if progress.should_stop():
                        raise Interrupted
            finally:
                self._waiting.remove(turn)
            if wants_gpu and self._gpus:
                turn.gpu = self._free_gpus()[0]
            for other in self._running:
                other.had_company = turn.had_company = True
            self._running.append(turn)
        try:
            progress.enter(stage.name)
            yield turn
        finally:
            with self._changed:
                self._running.remove(turn)
                self._changed.notify_all()

    def _free_gpus(self) -> list[str]:
        taken = {turn.gpu for turn in self._running}
        return [gpu for gpu in self._gpus if gpu not in taken]

    def _obstacle(self, turn: _Turn, *, wants_gpu: bool) -> str | None:
        if turn.alone:
            return "waiting to run alone, after a kill for memory" if self._running else None
        if any(other.alone for other in (*self._running, *self._waiting)):
            return "waiting while another stage runs alone"
        if wants_gpu and self._gpus and not self._free_gpus():
            return "waiting for a GPU"
        rivals = [other for other in self._running if self._jobs or other.compiles == turn.compiles]
        if len(rivals) >= self.capacity():
            return "waiting for its turn"
        if self._running and not self._has_memory_for(turn):
            return "waiting for memory"
        return None

    def _has_memory_for(self, turn: _Turn) -> bool:
        promised = sum(other.memory for other in self._running)
        within_limit = promised + turn.memory <= memory_bytes(self._limits.memory)
        return within_limit and psutil.virtual_memory().available >= (turn.memory or _UNKNOWN_PEAK)
