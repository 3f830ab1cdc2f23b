"""A small process between autotune and a stage, which outlives autotune just long enough to clean up.

It adopts every orphan of the stage, enforces the deadline and the memory limit, and kills the whole tree
when its standard input closes, which also happens when autotune is killed.

On autotune's own machine, wardens are forked from one server. It keeps the modules of autotune's own
stages loaded, since importing them takes longer than most stages do.
"""

from __future__ import annotations

import ctypes
import gc
import json
import multiprocessing
import os
import pkgutil
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

from autotune.hailo.sandbox.beside.channel import Channel
from autotune.hailo.sandbox.beside.tree import TOKEN, descendants, kill_all, memory_used, record

CONSOLE_LOG = "console.log"
_PR_SET_CHILD_SUBREAPER = 36
_WAKING = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_POLL_SECONDS = 0.1
_LONGEST_POLL = 5.0  # after a longer one, this process was stopped too


def isolated(command: Sequence[str], writable: Iterable[str | Path]) -> list[str]:
    """`command` with only loopback for a network, and everything but `writable` read-only."""
    # The command runs in another folder, and bubblewrap cannot mount on a symbolic link.
    binds = [part for path in map(os.path.realpath, writable) for part in ("--bind-try", path, path)]
    mounts = ["--ro-bind", "/", "/", "--dev-bind", "/dev", "/dev", "--proc", "/proc"]
    return ["bwrap", *mounts, *binds, "--unshare-net", "--unshare-pid", "--die-with-parent", "--", *command]


def _prepare_stage() -> None:
    os.setpgid(0, 0)  # a stage that signals its own group must not hit the warden
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(CONSOLE_LOG, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    with suppress(OSError):  # point the kernel at the stage, not at autotune, when memory runs out
        Path("/proc/self/oom_score_adj").write_text("1000")


def _call(function: str, env: dict[str, str]) -> None:
    """Make this fork like a new process, and run `module:function` in it."""
    _prepare_stage()
    signal.set_wakeup_fd(-1)
    for number in _WAKING:
        signal.signal(number, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(env)
    gc.enable()
    pkgutil.resolve_name(function)()


def _start(job: dict[str, Any], ending: ExitStack) -> tuple[int, Callable[[], int | None]]:
    """Return the stage's id, and a function that gives its exit code once it has one."""
    command, given = job["command"], {**(os.environ if job["inherits"] else {}), **job["env"]}
    env = {name: value for name, value in given.items() if value is not None}
    if isinstance(command, str):
        fork = multiprocessing.get_context("fork").Process(target=_call, args=(command, env))
        fork.start()
        assert fork.pid
        return fork.pid, lambda: fork.exitcode
    if job["writable"] is not None:
        # Not inside the study, whose path may be too long for the compiler's socket.
        env["TMPDIR"] = tempfile.mkdtemp(prefix="autotune-")
        ending.callback(shutil.rmtree, env["TMPDIR"], ignore_errors=True)
        command = isolated(command, [".", env["TMPDIR"], *job["writable"]])
    child = subprocess.Popen(command, env=env, preexec_fn=_prepare_stage)

    def code() -> int | None:
        status = child.poll()
        is_signal = command[0] == "bwrap" and 128 < (status or 0) < 128 + signal.NSIG  # as a shell says it
        return 128 - status if status and is_signal else status

    return child.pid, code


def _watch(
    channel: Channel,
    job: dict[str, Any],
    code: Callable[[], int | None],
    wake: int,
    polled: Callable[[], None],
) -> dict[str, Any]:
    """Answer each of autotune's polls until the stage has ended, or must end."""
    verdict: dict[str, Any] = {"ending": "exited", "code": None, "peak_bytes": 0, "suspended_seconds": 0}
    started = last = time.monotonic()
    listed: list[str] = []
    while code() is None:
        tree = descendants([os.getpid()])
        if listed != (listed := [each.identity for each in tree]):
            record(job["env"][TOKEN], listed)
        used = memory_used(tree, job["memory"])
        verdict["peak_bytes"] = max(verdict["peak_bytes"], used)
        if used > job["memory"]:
            return {**verdict, "ending": "memory"}
        ready = select.select([channel.source, wake], [], [], _POLL_SECONDS)[0]
        gap, last = time.monotonic() - last, time.monotonic()
        if gap > _LONGEST_POLL or any(each.state == "T" for each in tree):
            verdict["suspended_seconds"] += gap
        try:
            if wake in ready and set(os.read(wake, 4096)) != {signal.SIGCHLD}:
                raise EOFError
            if channel.receive(0)[0]:
                polled()
                channel.send({"cpu_seconds": sum(each.cpu_seconds for each in tree)})
        except EOFError:
            return {**verdict, "ending": "stopped"}
        if last - started > job["seconds"] and code() is None:
            return {**verdict, "ending": "timeout"}
    return {**verdict, "code": code()}


def guard(channel: Channel, job: dict[str, Any], polled: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """Run the job in the working folder, and return the verdict."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    for number in _WAKING:
        signal.signal(number, lambda *_: None)
    started = time.monotonic()
    with ExitStack() as ending:
        try:
            Path(CONSOLE_LOG).touch()
            pid, code = _start(job, ending)
        except OSError as error:
            return {"ending": "unstartable", "problem": f"Could not start {error.filename}: {error.strerror}"}
        try:
            verdict = _watch(channel, job, code, wake, polled)
        finally:
            with suppress(OSError):  # which is all that a system without /proc allows
                os.killpg(pid, signal.SIGKILL)
            kill_all(lambda: descendants([os.getpid()]))
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
    with suppress(OSError):
        verdict["free_bytes"] = shutil.disk_usage(".").free
        verdict["cache_bytes"] = sum(path.lstat().st_size for path in Path().glob("*/**/*"))
    return {**verdict, "seconds": time.monotonic() - started}


def in_place(channel: Channel, job: dict[str, Any]) -> dict[str, Any]:
    """Guard a stage whose folder is the same for autotune."""
    os.chdir(job["folder"])
    return guard(channel, job)


def answer() -> None:
    """Read a request from standard input, and call the function that it names."""
    channel = Channel(0, 1)
    with suppress(EOFError):
        channel.send({"warden": os.getpid()})
        request = channel.receive()[0]
        module, name = request["call"]
        reply = getattr(sys.modules[module], name)(channel, request)
        os.chdir("/")
        channel.send({"reply": reply})


def serve() -> None:
    """Fork a warden for each message on standard input, until autotune's end of it closes."""
    server = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended wardens need no waiting
    gc.disable()  # collecting among the imported modules would take a third of a short stage
    while (message := socket.recv_fds(server, 4096, 2))[1]:
        modules, descriptors = message[:2]
        with suppress(Exception):  # the stage meets the same error, and has a log for it
            for name in json.loads(modules):
                pkgutil.resolve_name(name)
        gc.freeze()
        if os.fork() == 0:
            try:
                server.close()
                os.setsid()
                for target, source in enumerate(descriptors):
                    os.dup2(source, target)
                    os.close(source)
                answer()
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
