"""Running one stage in the sandbox: following its logs, and reading its result."""

import json
import math
import os
import re
import signal
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.builder.compilers.dfc import installation
from autotune.builder.compilers.dfc.worker import (
    ETC,
    EXIT_BUG,
    EXIT_COMPILER_FAILED,
    EXIT_NO_SPACE,
    PRIVATE_ENVIRONMENT,
)
from autotune.builder.config.schema import Limits
from autotune.builder.stages.cache import Evicted, empty_workspace, remove_subfolders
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
from autotune.hailo.device.faults import FAULTS, DeviceError
from autotune.hailo.diagnosis.causes import NOISE_ANALYSIS
from autotune.hailo.diagnosis.explanation import Explanation
from autotune.hailo.diagnosis.kinds import KINDS
from autotune.hailo.diagnosis.watchdog import Watchdog
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG
from autotune.hailo.sandbox.process import Exit, LostThere, memory_bytes, run_sandboxed
from autotune.hailo.sandbox.site import HERE, Site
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
    dfc: Site | None,
    gpu: str,
    unset: Collection[str] = (),
) -> StageResult:
    """`unset` names the variables that the stage must not inherit. Raises Unreachable."""
    site = dfc if dfc and stage.kind.needs_dfc else HERE

    def run(*, is_private: bool) -> tuple[StageMonitor, Exit]:
        monitor = StageMonitor(stage, folder, limits, progress, site=site)
        start = _on_host(stage, unset) if site is HERE else _in_dfc(site, limits, gpu, unset, is_private)
        try:
            return monitor, start(
                folder=folder,
                seconds=monitor.hard_limit,
                memory=memory_bytes(limits.memory, site),
                inputs={name: file.sha256 for name, file in stage.inputs.items()},
                disk=limits.disk,
                keep_going=monitor.keep_going,
                should_stop=progress.should_stop,
            )
        except LostThere as lost:
            raise Evicted(Path(stage.inputs[lost.name].path).parent.name) from None

    is_private = site is not HERE and installation.has_private_environment(site)
    monitor, ended = run(is_private=is_private)
    if is_private and _blames_private_environment(folder, ended):
        empty_workspace(stage, folder)
        monitor, ended = run(is_private=False)
        if (folder / REPLY).exists():
            installation.drop_private_environment(site)
    return monitor.outcome(ended)


def _blames_private_environment(folder: Path, ended: Exit) -> bool:
    if (folder / REPLY).exists() or ended.code != EXIT_COMPILER_FAILED or ended.seconds > _QUICK_SECONDS:
        return False
    said = (folder / CONSOLE_LOG).read_text(errors="replace")
    return bool(re.search(rf"[-.][\da-f-]+/{PRIVATE_ENVIRONMENT}\b", said))  # behind the stage's folder


def _on_host(stage: Stage, unset: Collection[str]) -> Callable[..., Exit]:
    env, modules = {**os.environ, **dict.fromkeys(unset)}, [_HOST_WORKER, str(stage.kind.request)]
    return partial(run_sandboxed, _HOST_WORKER, env=env, modules=modules)


def _in_dfc(
    site: Site, limits: Limits, gpu: str, unset: Collection[str], is_private: bool
) -> Callable[..., Exit]:
    writable = [str(Path(str(site.python)).parent.parent / ETC)] if limits.isolate else None
    return partial(
        installation.run_worker, site, gpu=gpu, is_private=is_private, unset=unset, writable=writable
    )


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
        site: Site = HERE,
    ) -> None:
        """Writes the stage's request and its small files to `folder`."""
        self._stage, self._folder, self._limits, self._progress = stage, folder, limits, progress
        self._clock, self._watchdog = clock, Watchdog(folder, limits.stall, clock())
        self._stall: str | None = None
        self._disk = site.address if site.is_over_ssh else str(folder.parent.parent)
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
            outcome.files = {name: (content, size) for name, (content, size) in ended.kept.items()}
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
            outcome.failure = failure or _failure(self._stage, self._folder, self._disk, ended, logs)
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


def _failure(stage: Stage, folder: Path, disk: str, ended: Exit, logs: list[Explanation]) -> Failure:
    log = next((log for log in logs if log.kind != "unknown"), logs[0])
    kind, summary = log.kind, log.summary
    if ended.code == EXIT_NO_SPACE or ended.free_bytes < _NEARLY_FULL:
        remove_subfolders(folder)  # which the DFC made, such as the cache of bias correction
        if (own := ended.cache_bytes) > _OWN_FAULT:
            summary = f"The {stage.name} stage filled the disk with {own >> 20} MB of its own files."
            return Failure(stage=stage.kind.step, kind="disk_filled", summary=summary)
        raise EnvironmentFault(f"The disk of {disk} is full. Free some space; `autotune clean` helps.")
    if ended.ending in ("lost", "stopped") or kind == "interrupted" or -(ended.code or 0) in _STOP_SIGNALS:
        raise StageLost
    if ended.ending == "unstartable":
        raise EnvironmentFault(f"The {stage.name} stage cannot start on {disk}. {ended.problem}.")
    if log.depends_on == "environment":
        raise EnvironmentFault("\n  ".join([summary, *log.advice]))
    if ended.code == EXIT_BUG:
        raise RuntimeError(
            f"A bug in autotune stopped the {stage.name} stage. No trial is blamed.\n{_last_words(folder)}"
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
        lacking={name: each["needed"] / max(each["available"], 1) for name, each in log.resources.items()},
    )


def _last_words(folder: Path) -> str:
    return "\n".join((folder / CONSOLE_LOG).read_text(errors="replace").strip().splitlines()[-40:])
