"""Running stages from this machine: within the memory at hand, and with one job on each GPU."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from autotune.builder.config.schema import Limits
from autotune.builder.executors.process import StageLost, run_stage
from autotune.builder.stages.cache import empty_workspace
from autotune.builder.stages.stage import EnvironmentFault, Interrupted, Stage, StageProgress, StageResult
from autotune.findings import Finding, Notify
from autotune.hailo.sandbox.beside.survey import NO_GPU
from autotune.hailo.sandbox.process import memory_bytes
from autotune.hailo.sandbox.site import HERE, Site, Unreachable

_UNKNOWN_PEAK = 1 << 30
_TRIES = 3
_MOST_LOSSES = 10  # of the connection during one stage; by then the stage is the likely cause
_PATIENCE, _LONGEST_PAUSE = 1800, 60
_CORES_WITH_GPU, _CORES_WITHOUT_GPU = 4, 8
_HEADROOM = 1.5  # over a stage's peak so far, since a higher level needs more
_LARGE_COMPILE = 7 << 30  # the most memory that a public report gives for a compile


@dataclass(eq=False)
class _Turn:
    """One stage's claim on the machine."""

    memory: int  # the most that a stage of its name has used so far
    alone: bool
    compiles: bool
    site: Site  # whose memory it uses
    gpu: str = NO_GPU
    had_company: bool = False


class LocalExecutor:
    def __init__(
        self,
        jobs: int | None,
        limits: Limits,
        dfc: Site | None,
        notify: Notify = lambda finding: None,
        patience: float = _PATIENCE,
    ) -> None:
        """Without a number of `jobs`, it runs one compile and one stage of another kind.

        `patience` is the seconds for which it waits for a lost machine or engine.
        """
        self._jobs, self._limits, self._dfc, self._site = jobs, limits, dfc, dfc or HERE
        self._notify, self._patience = notify, patience
        self._gpus = list(self._site.hardware.gpus)
        self.keeps_hars = self._site.is_over_ssh
        self._changed = threading.Condition()
        self._peaks: dict[str, int] = {}
        self._waiting: list[_Turn] = []
        self._running: list[_Turn] = []

    def capacity(self) -> int:
        return self._jobs or 1

    def may_overlap(self) -> bool:
        """Whether the machine clearly has room for an optimization beside the compile that is running."""
        least = _CORES_WITH_GPU if self._gpus else _CORES_WITHOUT_GPU
        if self._jobs or "optimize" not in self._peaks or self._site.hardware.cores < least:
            return False
        optimizing = _HEADROOM * max(self._peaks.get(name, 0) for name in ("optimize", "emulate"))
        compiling = max(_HEADROOM * self._peaks.get("compile", 0), _LARGE_COMPILE)
        room = min(memory_bytes(self._limits.memory, self._site), _available(self._site))
        return optimizing + compiling <= room

    def execute(self, stage: Stage, folder: Path, progress: StageProgress) -> StageResult:
        outcome, had_company = self._run(stage, folder, progress, alone=False)
        if had_company and outcome.failure and outcome.failure.kind == "killed_silently":
            outcome, _ = self._run(stage, folder, progress, alone=True)
        if outcome.failure and outcome.failure.kind == "gpu_unusable" and self._gpus:
            note = f"{outcome.failure.summary} The DFC runs on the CPU from here on."
            self._notify(Finding("warning", note))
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
            with self._turn(stage, progress, alone=alone) as turn, suppress(StageLost):
                outcome = self._when_reachable(stage, folder, progress, turn.gpu)
                self._peaks[stage.name] = max(self._peaks.get(stage.name, 0), outcome.peak_bytes)
                return outcome, turn.had_company
        raise EnvironmentFault(
            f"Something outside autotune ended the {stage.name} stage {_TRIES} times. Find what sends "
            "signals to it."
        )

    def _when_reachable(self, stage: Stage, folder: Path, progress: StageProgress, gpu: str) -> StageResult:
        """A lost connection or a stopped engine says nothing about the variant, so it is waited out."""
        losses, waited = 0, 0.0
        while True:
            empty_workspace(stage, folder)
            try:
                return run_stage(stage, folder, self._limits, progress, self._dfc, gpu)
            except Unreachable as fault:
                if progress.should_stop():
                    raise Interrupted from None
                losses, waited = losses + fault.had_started, 0 if fault.had_started else waited
                if not fault.may_pass or losses > _MOST_LOSSES or waited > self._patience:
                    raise EnvironmentFault(str(fault)) from None
                if not waited:
                    self._notify(Finding("warning", f"{fault} autotune waits, and runs the stage again."))
            progress.enter(stage.name, f"waiting for {self._site}")
            pause = min(max(waited / 2, 1), _LONGEST_PAUSE)
            until, waited = time.monotonic() + pause, waited + pause
            while time.monotonic() < until and not progress.should_stop():
                time.sleep(0.1)

    @contextmanager
    def _turn(self, stage: Stage, progress: StageProgress, *, alone: bool) -> Iterator[_Turn]:
        wants_gpu = stage.kind.uses_gpu
        site = self._site if stage.kind.needs_dfc and self._site.is_over_ssh else HERE
        turn = _Turn(self._peaks.get(stage.name, 0), alone, stage.name == "compile", site)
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
        promised = sum(other.memory for other in self._running if other.site is turn.site)
        within_limit = promised + turn.memory <= memory_bytes(self._limits.memory, turn.site)
        return within_limit and _available(turn.site) >= (turn.memory or _UNKNOWN_PEAK)


def _available(site: Site) -> float:
    return math.inf if site.is_over_ssh else psutil.virtual_memory().available
