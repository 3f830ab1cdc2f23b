"""A small process between autotune and a stage, which outlives autotune just long enough to clean up.

It adopts every orphan of the stage, enforces the deadline and the memory limit, and kills the whole tree
when its standard input closes, which also happens when autotune is killed.

Usage: warden.py VERDICT_DESCRIPTOR SECONDS BYTES COMMAND...

The stage's variables arrive under STAGE_PREFIX, so that its PYTHONPATH or libraries cannot break the warden.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

STAGE_PREFIX = "AUTOTUNE_STAGE_ENV_"
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.1
_KILL_SECONDS = 60  # a process stuck inside a driver dies only once the driver lets go


def _used(tree: list[psutil.Process], file: str, prefixes: tuple[str, ...]) -> int:
    total = 0
    for process in tree:
        with suppress(OSError):
            lines = Path("/proc", str(process.pid), file).read_text().splitlines()
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(prefixes))
    return total


def _over_cap(tree: list[psutil.Process], cap: int) -> tuple[bool, int]:
    """Only anonymous and shared memory count. The kernel can drop the pages of a mapped file."""
    used = _used(tree, "status", ("RssAnon:", "RssShmem:"))
    if used > cap:  # forks share pages, which RSS counts once each; PSS is slower but right
        used = _used(tree, "smaps_rollup", ("Pss_Anon:", "Pss_Shmem:")) or used  # which Linux has from 5.3
    return used > cap, used


def _kill_tree() -> None:
    deadline = time.monotonic() + _KILL_SECONDS
    while (tree := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in tree:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.005)


def _watch(child: subprocess.Popen[bytes], seconds: float, cap: int, wake: int) -> tuple[str, int]:
    deadline, peak = time.monotonic() + seconds, 0
    while child.poll() is None:
        ready = select.select([0, wake], [], [], _POLL_SECONDS)[0]
        if 0 in ready or (ready and set(os.read(wake, 4096)) != {signal.SIGCHLD}):
            return "stopped", peak
        if time.monotonic() > deadline and child.poll() is None:
            return "timeout", peak
        over, used = _over_cap(psutil.Process().children(recursive=True), cap)
        peak = max(peak, used)
        if over:
            return "memory", peak
    return "exited", peak


def _prepare_stage() -> None:
    os.setpgid(0, 0)  # a stage that signals its own group must not hit the warden
    with suppress(OSError):  # point the kernel at the stage, not at autotune, when memory runs out
        Path("/proc/self/oom_score_adj").write_text("1000")


def _report(verdict: str, ending: str, code: int | None, peak: int) -> None:
    with suppress(BrokenPipeError):  # autotune was killed
        os.write(int(verdict), json.dumps({"ending": ending, "code": code, "peak_bytes": peak}).encode())


def main(verdict: str, seconds: str, cap: str, *command: str) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    env = {k.removeprefix(STAGE_PREFIX): v for k, v in os.environ.items() if k.startswith(STAGE_PREFIX)}
    try:
        child = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, preexec_fn=_prepare_stage)
    except OSError as error:
        print(f"Could not start {command[0]}: {error.strerror}", file=sys.stderr)  # noqa: T201
        _report(verdict, "unstartable", None, 0)
        return
    try:
        ending, peak = _watch(child, float(seconds), int(cap), wake)
    finally:
        _kill_tree()
    _report(verdict, ending, child.returncode if ending == "exited" else None, peak)


if __name__ == "__main__":
    main(*sys.argv[1:])
