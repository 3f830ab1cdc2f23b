"""Running one stage in the sandbox on this machine."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune.compilers.dfc import installation
from autotune.compilers.dfc.worker import EXIT_COMPILER_FAILED
from autotune.config.schema import Limits
from autotune.executors.monitor import StageMonitor
from autotune.sandbox.isolation import isolated
from autotune.sandbox.process import CONSOLE_LOG, Exit, memory_bytes, run_sandboxed
from autotune.stages.cache import empty_workspace
from autotune.stages.stage import (
    REPLY,
    Stage,
    StageProgress,
    StageResult,
)

_PACKAGE_PARENT = str(Path(__file__).parents[2])
_HOST_WORKER = (
    f"import gc, sys; gc.disable(); sys.path.append({_PACKAGE_PARENT!r}); "
    "from autotune.executors.host_worker import main; main()"
)


_QUICK_SECONDS = 120  # a DFC that lacks its own files fails at once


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
        with _launch(stage, folder, limits, python, gpu, is_private=is_private) as (command, env):
            env = {name: value for name, value in env.items() if name not in unset}
            return monitor, run_sandboxed(
                command, folder, env=env, seconds=seconds, memory=memory, keep_going=monitor.keep_going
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
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The stage's command and environment."""
    if not stage.kind.needs_dfc or python is None:
        yield [sys.executable, "-c", _HOST_WORKER], dict(os.environ)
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
