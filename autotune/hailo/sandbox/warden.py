"""A small process between autotune and a stage, which outlives autotune just long enough to clean up.

It adopts every orphan of the stage, enforces the deadline and the memory limit, and kills the whole tree
when its standard input closes, which also happens when autotune is killed.

Wardens are forked from one server. It keeps the modules of autotune's own stages loaded, since importing
them takes longer than most stages do.
"""

import ctypes
import gc
import json
import multiprocessing
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_WAKING = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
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


def _watch(poll: Callable[[], int | None], seconds: float, cap: int, wake: int) -> tuple[str, int]:
    deadline, peak = time.monotonic() + seconds, 0
    while poll() is None:
        ready = select.select([0, wake], [], [], _POLL_SECONDS)[0]
        if 0 in ready or (ready and set(os.read(wake, 4096)) != {signal.SIGCHLD}):
            return "stopped", peak
        if time.monotonic() > deadline and poll() is None:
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


def _call(function: str, env: dict[str, str], verdict: int) -> None:
    """Make this fork like a new process, and run `module:function` in it."""
    _prepare_stage()
    os.close(verdict)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.set_wakeup_fd(-1)
    for number in _WAKING:
        signal.signal(number, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(env)
    gc.enable()
    pkgutil.resolve_name(function)()


def _start(command: list[str] | str, env: dict[str, str], verdict: int) -> Callable[[], int | None]:
    """Return a function that gives the stage's exit code, once it has one."""
    if isinstance(command, list):
        return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, preexec_fn=_prepare_stage).poll
    child = multiprocessing.get_context("fork").Process(target=_call, args=(command, env, verdict))
    child.start()
    return lambda: child.exitcode


def _guard(verdict: int) -> dict[str, object]:
    """Report this process's id, read the job from standard input, and run it."""
    os.write(verdict, b"%d\n" % os.getpid())
    job = json.loads(sys.stdin.readline())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    for number in _WAKING:
        signal.signal(number, lambda *_: None)
    try:
        os.chdir(job["folder"])
        poll = _start(job["command"], job["env"], verdict)
    except OSError as error:
        os.write(2, f"Could not start {error.filename}: {error.strerror}\n".encode(errors="replace"))
        return {"ending": "unstartable", "code": None, "peak_bytes": 0}
    try:
        ending, peak = _watch(poll, job["seconds"], job["memory"], wake)
        return {"ending": ending, "code": poll() if ending == "exited" else None, "peak_bytes": peak}
    finally:
        _kill_tree()


def serve() -> None:
    """Fork a warden for each message on standard input, until autotune's end of it closes."""
    server = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended wardens need no waiting
    gc.disable()  # collecting among the imported modules would take a third of a short stage
    while (message := socket.recv_fds(server, 4096, 3))[1]:
        modules, (job, log, verdict) = message[:2]
        with suppress(Exception):  # the stage meets the same error, and has a log for it
            for name in json.loads(modules):
                pkgutil.resolve_name(name)
        gc.freeze()
        if os.fork() == 0:
            try:
                server.close()
                os.setsid()
                for target, source in enumerate((job, log, log)):
                    os.dup2(source, target)
                os.write(verdict, json.dumps(_guard(verdict)).encode())
            finally:
                os._exit(0)
        for descriptor in (job, log, verdict):
            os.close(descriptor)
