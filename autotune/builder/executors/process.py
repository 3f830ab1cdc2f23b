"""Running one stage in the sandbox on this machine: following its logs, and reading its result."""

import json
import math
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.builder.compilers.dfc import installation
from autotune.builder.compilers.dfc.worker import EXIT_BUG, EXIT_COMPILER_FAILED, EXIT_NO_SPACE
from autotune.builder.config.schema import Limits
from autotune.builder.stages.cache import empty_workspace, remove_subfolders
from autotune.builder.stages.stage import (
    REPLY,
    REQUEST,
    EnvironmentFault,
    Failure,
    Interrupted,
    LogFacts,
    Stage,
    StageProgress,
    StageResult,
)
from autotune.files import bytes_in
from autotune.hailo.device.faults import FAULTS, DeviceError
from autotune.hailo.diagnosis.causes import NOISE_ANALYSIS
from autotune.hailo.diagnosis.explanation import Explanation
from autotune.hailo.diagnosis.kinds import KINDS
from autotune.hailo.diagnosis.watchdog import Watchdog
from autotune.hailo.sandbox.process import CONSOLE_LOG, Exit, isolated, memory_bytes, run_sandboxed
from autotune.values import format_seconds

_HOST_WORKER = "autotune.builder.executors.host_worker:main"
_QUICK_SECONDS = 120  # a DFC that lacks its own files fails at once
_NEARLY_FULL = 32 << 20
_OWN_FAULT = 256 << 20  # a stage that took this much leaves room for the others when it is cleared away
_LONGEST_SILENCE = 3600  # seconds; a good compile has been silent for 48 minutes
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def run_stage(
    stage: Stage,
    folder: Path,
    limits: Limits,
    progress: StageProgress,
    python: str | None,
    gpu: str,
    unset: Collection[str] = (),
) -> StageResult:
    """`unset` names the variables that the stage must not inherit."""

    def run(*, is_private: bool) -> tuple[StageMonitor, Exit]:
        monitor = StageMonitor(stage, folder, limits, progress)
        seconds, memory = monitor.hard_limit, memory_bytes(limits.memory)
        modules = [_HOST_WORKER, stage.kind.request] if stage.kind.request else []
        with _launch(stage, folder, limits, python, gpu, is_private=is_private) as (command, env):
            env = {name: value for name, value in env.items() if name not in unset}
            return monitor, run_sandboxed(
                command,
                folder,
                env=env,
                seconds=seconds,
                memory=memory,
                modules=modules,
                keep_going=monitor.keep_going,
            )

    dfc = python if stage.kind.needs_dfc else None
    is_private = bool(dfc and installation.has_private_environment(dfc))
    monitor, ended = run(is_private=is_private)
    if dfc and is_private and _blames_private_environment(folder, ended):
        empty_workspace(stage, folder)
        monitor, ended = run(is_private=False)
        if (folder / REPLY).exists():
            installation.drop_private_environment(dfc)
    return monitor.outcome(ended)


def _blames_private_environment(folder: Path, ended: Exit) -> bool:
    if (folder / REPLY).exists() or ended.code != EXIT_COMPILER_FAILED or ended.seconds > _QUICK_SECONDS:
        return False
    said = (folder / CONSOLE_LOG).read_text(errors="replace")
    return f"{folder.name}/{installation.PRIVATE_ENVIRONMENT}" in said


@contextmanager
def _launch(
    stage: Stage, folder: Path, limits: Limits, python: str | None, gpu: str, *, is_private: bool
) -> Iterator[tuple[list[str] | str, dict[str, str]]]:
    """The stage's command and environment."""
    if not stage.kind.needs_dfc or python is None:
        yield _HOST_WORKER, dict(os.environ)
        return
    command = [python, str(installation.WORKER)]
    env = installation.stage_environment(python, gpu, folder, is_private=is_private)
    if not limits.isolate:
        yield command, env
        return
    # Not inside the study, whose path may be too long for the compiler's socket.
    with tempfile.TemporaryDirectory(prefix="autotune-", ignore_cleanup_errors=True) as scratch:
        writable = [folder.absolute(), Path(scratch), installation.environment_root(python) / "etc" / "hailo"]
        yield isolated(command, writable), {**env, "TMPDIR": scratch}


class StageLost(Exception):
    """Something outside ended the sandbox, so the stage is worth another try."""


class StageMonitor:
    def __init__(
        self,
        stage: Stage,
        folder: Path,
        limits: Limits,
        progress: StageProgress,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Writes the stage's request and its small files to `folder`."""
        self._stage, self._folder, self._limits, self._progress = stage, folder, limits, progress
        self._clock, self._watchdog = clock, Watchdog(folder, limits.stall, clock())
        self._stall: str | None = None
        self._started, self._is_overdue = clock(), False
        request = {"stage": stage.name, "compiler_version": stage.compiler_version, **stage.request}
        for name, text in {**stage.texts, REQUEST: json.dumps(request)}.items():
            (folder / name).write_bytes(text.encode(errors="replace"))

    @property
    def hard_limit(self) -> float:
        """The seconds after which the stage is killed, whatever it is doing."""
        name = self._stage.kind.limit
        return math.inf if getattr(self._limits, name) is None else self._limits.value(name)

    def keep_going(self, cpu_seconds: float) -> bool:
        now, watchdog = self._clock(), self._watchdog
        reason = watchdog.reason_to_stop(now, cpu_seconds)
        self._progress.detail = watchdog.progress
        self._progress.last_life = time.time() - (now - watchdog.last_life)
        self._stall = reason if self._stage.kind.needs_dfc else None
        # A limit that the user did not set ends only a stage whose logs have stopped growing.
        is_late = now - self._started > self._limits.value(self._stage.kind.limit)
        self._is_overdue = is_late and now - watchdog.last_growth > _LONGEST_SILENCE
        return not (self._stall or self._is_overdue or self._progress.should_stop())

    def outcome(self, ended: Exit) -> StageResult:
        reply = _reply(self._folder)
        logs = self._watchdog.explanations(self._clock(), failed=reply is None)
        for scratch in self._folder.glob("*.scratch"):
            scratch.unlink()
        outcome = StageResult(seconds=ended.seconds, peak_bytes=ended.peak_bytes)
        if reply is not None:
            if "refusal" in reply:
                raise EnvironmentFault(reply["refusal"])
            if fault := reply.get("device_fault"):
                raise DeviceError(FAULTS[fault[0]], *fault[1:])
            outcome.reply = {**reply, "log": _facts(logs)}
        elif self._progress.should_stop():
            raise Interrupted
        else:
            ended = replace(ended, ending="timeout") if self._is_overdue else ended
            failure = _stopped_by_a_limit(self._stage, ended, self._stall, self._limits)
            if failure and failure.limit and ended.suspended_seconds > failure.limit[1] / 10:
                raise StageLost  # the limit measured a pause, not the work
            if failure:
                failure.lines = logs[0].decisive_lines
            outcome.failure = failure or _failure(self._stage, self._folder, ended, logs)
            if self._stage.name == "optimize" and any(log.step == NOISE_ANALYSIS for log in logs):
                outcome.failure.cause = NOISE_ANALYSIS
        return outcome


def _reply(folder: Path) -> dict[str, Any] | None:
    """A worker writes its reply last, once its products are whole."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads((folder / REPLY).read_text()))
    return None


def _facts(logs: list[Explanation]) -> dict[str, Any]:
    """The first log that states a fact decides it."""
    stated = ((name, getattr(log, name)) for log in reversed(logs) for name in LogFacts.model_fields)
    return {name: value for name, value in stated if value not in (None, [], {})}


def _stopped_by_a_limit(stage: Stage, ended: Exit, stall: str | None, limits: Limits) -> Failure | None:
    name, saved = str(stage.kind.limit), 0.0
    if stall:
        saved = max(0, limits.value(name) - ended.seconds)
        kind, name, what = "stalled", "stall", f"was stopped by the watchdog: {stall}"
    elif ended.ending == "timeout":
        kind, what = "timeout", f"was stopped at limits.{name}, {format_seconds(limits.value(name))}"
    elif ended.ending == "memory":
        kind, name = "killed_silently", "memory"
        what = f"was killed for using more than limits.memory, {limits.memory}"
    else:
        return None
    summary, limit = f"The {stage.name} stage {what}.", (name, limits.value(name))
    return Failure(stage=stage.kind.step, kind=kind, summary=summary, limit=limit, seconds_saved=saved)


def _failure(stage: Stage, folder: Path, ended: Exit, logs: list[Explanation]) -> Failure:
    log = next((log for log in logs if log.kind != "unknown"), logs[0])
    kind, summary = log.kind, log.summary
    if ended.code == EXIT_NO_SPACE or shutil.disk_usage(folder).free < _NEARLY_FULL:
        if (own := _bytes_of_caches(folder)) > _OWN_FAULT:
            summary = f"The {stage.name} stage filled the disk with {own >> 20} MB of its own files."
            return Failure(stage=stage.kind.step, kind="disk_filled", summary=summary)
        raise EnvironmentFault(
            f"The disk of {folder.parent.parent} is full. Free some space; `autotune clean` helps."
        )
    if ended.ending in ("lost", "stopped") or kind == "interrupted" or -(ended.code or 0) in _STOP_SIGNALS:
        raise StageLost
    if ended.ending == "unstartable":
        raise EnvironmentFault(f"{_last_words(folder)}. Check the DFC's environment, or pass --dfc-python.")
    if log.depends_on == "environment":
        raise EnvironmentFault("\n  ".join([summary, *log.advice]))
    if ended.code == EXIT_BUG:
        raise RuntimeError(
            f"A bug in autotune stopped the {stage.name} stage. No trial is "
            f"blamed.\n{_last_words(folder, 40)}"
        )
    number = -(ended.code or 0)
    # A log that ends in a progress bar looks like a kill for memory, whatever the signal was.
    if kind in ("unknown", "killed_silently") and number in set(signal.Signals):
        kind = "killed_silently" if number == signal.SIGKILL else "compiler_crash"
        summary = f"{KINDS[kind].summary} ({signal.Signals(number).name})."
    reported = "script" if log.stage == "script" else stage.kind.step
    return Failure(
        stage=reported,
        kind=kind,
        cause=log.cause,
        summary=summary,
        layer=log.failing_layer,
        lines=log.decisive_lines,
    )


def _last_words(folder: Path, lines: int = 1) -> str:
    return "\n".join((folder / CONSOLE_LOG).read_text(errors="replace").strip().splitlines()[-lines:])


def _bytes_of_caches(folder: Path) -> int:
    """Remove the folders that the DFC made, such as the cache of bias correction, and return their size."""
    size = sum(bytes_in(path) for path in folder.iterdir() if path.is_dir())
    remove_subfolders(folder)
    return size
