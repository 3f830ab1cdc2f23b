"""Running one stage in the sandbox on this machine, and reading its verdict."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autotune.compilers.dfc import installation
from autotune.compilers.dfc.worker import EXIT_BUG, EXIT_NO_SPACE, REPLY, REQUEST
from autotune.config.schema import Limits
from autotune.diagnosis.explanation import Explanation
from autotune.diagnosis.kinds import KINDS
from autotune.diagnosis.watchdog import Watchdog
from autotune.sandbox.isolation import isolated
from autotune.sandbox.process import CONSOLE_LOG, Exit, memory_bytes, run_sandboxed
from autotune.stages.stage import DFC_STAGES, EnvironmentFault, Interrupted, Outcome, Stage, StageProgress
from autotune.study.trial import Failure
from autotune.values import format_seconds

_PACKAGE_PARENT = str(Path(__file__).parents[2])
_HOST_WORKER = (
    f"import sys; sys.path.append({_PACKAGE_PARENT!r}); "
    "from autotune.executors.host_worker import main; main()"
)
_NEARLY_FULL = 32 << 20
_REPORTED_STAGE = {"emulate": "score", "preview": "optimize", "ranges": "optimize", "data": "prepare"}


class StageLost(Exception):
    """Something outside ended the sandbox, so the stage is worth another try."""


def limit_name(stage: str) -> str:
    """Steps without a limit of their own get optimization's, since they also scale with the data."""
    return stage if stage in ("parse", "compile") else "optimize"


def limit_value(limits: Limits, name: str) -> float:
    return memory_bytes(limits.memory) if name == "memory" else float(getattr(limits, name))


def run_stage(
    stage: Stage, folder: Path, limits: Limits, watch: StageProgress, python: str | None, gpu: str
) -> Outcome:
    for name, text in {**stage.texts, REQUEST: json.dumps({"stage": stage.name, **stage.request})}.items():
        (folder / name).write_bytes(text.encode(errors="replace"))
    watchdog, stalls = Watchdog(folder, limits.stall, time.monotonic()), list[str]()

    def keep_going(cpu_seconds: float) -> bool:
        now = time.monotonic()
        reason = watchdog.reason_to_stop(now, cpu_seconds)
        watch.progress, watch.last_life = watchdog.progress, time.time() - (now - watchdog.last_life)
        if reason and stage.name in DFC_STAGES:
            stalls.append(reason)
        return not stalls and not watch.should_stop()

    seconds, memory = limit_value(limits, limit_name(stage.name)), memory_bytes(limits.memory)
    with _launch(stage, folder, limits, python, gpu) as (command, env):
        ended = run_sandboxed(command, folder, env=env, seconds=seconds, memory=memory, keep_going=keep_going)
    reply = _reply(folder)
    logs = watchdog.explanations(time.monotonic(), failed=reply is None)
    for scratch in folder.glob("*.scratch"):
        scratch.unlink()
    outcome = Outcome(seconds=ended.seconds, peak_bytes=ended.peak_bytes)
    if reply is not None:
        if "refusal" in reply:
            raise EnvironmentFault(reply["refusal"])
        outcome.reply = {**reply, "log": _facts(logs)}
    elif watch.should_stop():
        raise Interrupted
    elif stopped := _stopped_by_a_limit(stage, ended, stalls, limits):
        outcome.failure = stopped.model_copy(update={"lines": logs[0].decisive_lines})
    else:
        outcome.failure = _failure(stage, folder, ended, logs)
    return outcome


@contextmanager
def _launch(
    stage: Stage, folder: Path, limits: Limits, python: str | None, gpu: str
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The stage's command and environment."""
    if stage.name not in DFC_STAGES or python is None:
        yield [sys.executable, "-c", _HOST_WORKER], dict(os.environ)
    elif not limits.isolate:
        yield [python, str(installation.WORKER)], installation.environment(python, gpu)
    else:
        # Not inside the study, whose path may be too long for the compiler's socket.
        with tempfile.TemporaryDirectory(prefix="autotune-", ignore_cleanup_errors=True) as scratch:
            writable = [
                folder.absolute(),
                Path(scratch),
                installation.environment_root(python) / "etc" / "hailo",
            ]
            yield (
                isolated([python, str(installation.WORKER)], writable),
                {**installation.environment(python, gpu), "TMPDIR": scratch},
            )


def _reply(folder: Path) -> dict[str, Any] | None:
    """A worker writes its reply last, once its products are whole."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads((folder / REPLY).read_text()))
    return None


def _facts(logs: list[Explanation]) -> dict[str, Any]:
    names = ("contexts", "estimated_fps", "snr_db", "optimization_level", "warnings")
    known = {
        name: [value for log in logs if (value := getattr(log, name)) not in (None, [], {})] for name in names
    }
    return {name: values[0] for name, values in known.items() if values}


def _stopped_by_a_limit(stage: Stage, ended: Exit, stalls: list[str], limits: Limits) -> Failure | None:
    name, saved = limit_name(stage.name), 0.0
    if stalls:
        saved = limit_value(limits, name) - ended.seconds
        kind, name, summary = "stalled", "stall", f"The watchdog stopped the {stage.name} stage: {stalls[0]}."
    elif ended.ending == "timeout":
        kind, summary = (
            "timeout",
            f"The {stage.name} stage was stopped at limits.{name}, "
            f"{format_seconds(limit_value(limits, name))}.",
        )
    elif ended.ending == "memory":
        kind, name, summary = (
            "killed_silently",
            "memory",
            f"The {stage.name} stage was killed for using more than limits.memory, {limits.memory}.",
        )
    else:
        return None
    limit = (name, limit_value(limits, name))
    return Failure(
        stage=_REPORTED_STAGE.get(stage.name, stage.name),
        kind=kind,
        summary=summary,
        limit=limit,
        seconds_saved=saved,
    )


def _failure(stage: Stage, folder: Path, ended: Exit, logs: list[Explanation]) -> Failure:
    log = next((log for log in logs if log.kind != "unknown"), logs[0])
    kind, summary = log.kind, log.summary
    if ended.code == EXIT_NO_SPACE or shutil.disk_usage(folder).free < _NEARLY_FULL:
        raise EnvironmentFault(
            f"The disk of {folder.parent.parent} is full. Free some space; `autotune clean` helps."
        )
    if ended.ending in ("lost", "stopped") or kind == "interrupted":
        raise StageLost
    if ended.ending == "unstartable":
        raise EnvironmentFault(f"{_last_words(folder)}. Check the DFC's environment, or pass --dfc-python.")
    if KINDS[kind].depends_on == "environment":
        raise EnvironmentFault("\n  ".join([summary, *KINDS[kind].advice]))
    if ended.code == EXIT_BUG:
        raise RuntimeError(
            f"A bug in autotune stopped the {stage.name} stage. No trial is "
            f"blamed.\n{_last_words(folder, 40)}"
        )
    number = -(ended.code or 0)
    if kind == "unknown" and number in set(signal.Signals):
        kind = "killed_silently" if number == signal.SIGKILL else "compiler_crash"
        summary = f"{KINDS[kind].summary} ({signal.Signals(number).name})."
    reported = "script" if log.stage == "script" else _REPORTED_STAGE.get(stage.name, stage.name)
    return Failure(
        stage=reported, kind=kind, summary=summary, layer=log.failing_layer, lines=log.decisive_lines
    )


def _last_words(folder: Path, lines: int = 1) -> str:
    return "\n".join((folder / CONSOLE_LOG).read_text(errors="replace").strip().splitlines()[-lines:])
