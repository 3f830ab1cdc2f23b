"""Running one stage in the sandbox on this machine."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune.compilers.dfc import installation
from autotune.config.schema import Limits
from autotune.executors.monitor import StageMonitor
from autotune.sandbox.isolation import isolated
from autotune.sandbox.process import memory_bytes, run_sandboxed
from autotune.stages.stage import (
    Outcome,
    Stage,
    StageProgress,
)

_PACKAGE_PARENT = str(Path(__file__).parents[2])
_HOST_WORKER = (
    f"import gc, sys; gc.disable(); sys.path.append({_PACKAGE_PARENT!r}); "
    "from autotune.executors.host_worker import main; main()"
)


def run_stage(
    stage: Stage,
    folder: Path,
    limits: Limits,
    progress: StageProgress,
    python: str | None,
    gpu: str,
    unset: Collection[str] = (),
) -> Outcome:
    """`unset` names the variables that the stage must not inherit."""
    monitor = StageMonitor(stage, folder, limits, progress)
    seconds, memory = monitor.hard_limit, memory_bytes(limits.memory)
    with _launch(stage, folder, limits, python, gpu) as (command, env):
        env = {name: value for name, value in env.items() if name not in unset}
        ended = run_sandboxed(
            command, folder, env=env, seconds=seconds, memory=memory, keep_going=monitor.keep_going
        )
    return monitor.outcome(ended)


@contextmanager
def _launch(
    stage: Stage, folder: Path, limits: Limits, python: str | None, gpu: str
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The stage's command and environment."""
    if not stage.kind.needs_dfc or python is None:
        yield [sys.executable, "-c", _HOST_WORKER], dict(os.environ)
    elif not limits.isolate:
        yield [python, str(installation.WORKER)], installation.stage_environment(python, gpu, folder)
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
                {**installation.stage_environment(python, gpu, folder), "TMPDIR": scratch},
            )
