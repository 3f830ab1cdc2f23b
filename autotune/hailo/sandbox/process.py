"""Running one command under the warden, in bubblewrap if asked, and ending what a kill left."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal

import psutil

from autotune import values
from autotune.files import write_text

CONSOLE_LOG = "console.log"
_SERVER = (
    f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); "
    "from autotune.hailo.sandbox.warden import serve; serve()"
)
_asking = threading.Lock()
_TOKEN = "AUTOTUNE_SANDBOX"
_POLL_SECONDS = 0.25
_LONGEST_POLL = 5.0  # after a longer one, this process was stopped too
Ending = Literal["exited", "timeout", "memory", "stopped", "unstartable", "lost"]
PROCESSES = "processes.json"


@dataclass(frozen=True)
class Exit:
    ending: Ending
    code: int | None  # negative for a signal
    seconds: float
    peak_bytes: int
    suspended_seconds: float = 0  # for which something outside had stopped it


def memory_bytes(limit: str) -> int:
    """A limit such as 80% or 24GB on this machine, whose container may have less than its host."""
    if not limit.endswith("%"):
        return values.byte_count(limit)
    total = psutil.virtual_memory().total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
    return int(total * values.fraction(limit))


@cache
def _server(process_id: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """A fork of this process gets its own."""
    ours, theirs = socket.socketpair()
    with theirs:
        streams: dict[str, Any] = {
            "stdin": theirs,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        return ours, subprocess.Popen(
            [sys.executable, "-c", _SERVER], cwd="/", start_new_session=True, **streams
        )


def _ask_for_warden(modules: Sequence[str], descriptors: list[int]) -> None:
    with _asking:
        if _server(os.getpid())[1].poll() is not None:
            _server.cache_clear()
        with suppress(OSError):  # the caller finds that no warden reports
            socket.send_fds(_server(os.getpid())[0], [json.dumps(modules).encode()], descriptors)


def run_sandboxed(
    command: Sequence[str] | str,
    folder: Path,
    *,
    env: Mapping[str, str],
    seconds: float,
    memory: int,
    modules: Sequence[str] = (),
    keep_going: Callable[[float], bool] = lambda cpu_seconds: True,
) -> Exit:
    """Run `command` in `folder`, with its output in CONSOLE_LOG. No process of it outlives the call.

    A command of the form `module:function` is one of autotune's, and `modules` are kept loaded for it.
    `keep_going` is asked several times a second, with the CPU time that the tree has used.
    """
    token, started = uuid.uuid4().hex, time.monotonic()
    job = {"command": command, "env": {**env, _TOKEN: token}, "seconds": seconds, "memory": memory}
    # Unlike a file, a pipe still carries the verdict when the disk is full.
    (verdict_out, verdict_in), (job_out, job_in) = os.pipe(), os.pipe()
    with open(verdict_out, "rb", buffering=0) as verdicts, open(job_in, "wb", buffering=0) as lifeline:
        with open(verdict_in, "wb"), open(job_out, "rb"), (folder / CONSOLE_LOG).open("ab") as log:
            _ask_for_warden(modules, [job_out, log.fileno(), verdict_in])
        if not (warden := int(verdicts.readline() or 0)):
            return Exit("lost", None, time.monotonic() - started, 0)
        try:
            with suppress(BrokenPipeError):
                lifeline.write(json.dumps({**job, "folder": str(folder.absolute())}).encode() + b"\n")
            suspended = _follow(warden, verdicts, ProcessList(folder), keep_going)
        finally:
            lifeline.close()
            if not select.select([verdicts], [], [], 0)[0]:
                with suppress(ProcessLookupError):
                    os.kill(warden, signal.SIGCONT)  # a stopped warden would never see that
            if not (report := verdicts.read()):
                _kill_orphans(warden, token)
    elapsed = time.monotonic() - started
    if not report:
        return Exit("lost", None, elapsed, 0)
    verdict = json.loads(report)
    if command[0] == "bwrap" and 128 < (verdict["code"] or 0) < 128 + signal.NSIG:
        verdict["code"] = 128 - verdict["code"]  # bubblewrap reports a signal as a shell does
    return Exit(seconds=elapsed, suspended_seconds=suspended, **verdict)


def _follow(
    warden: int, verdicts: IO[bytes], listed: "ProcessList", keep_going: Callable[[float], bool]
) -> float:
    """Wait for the verdict. Return the seconds for which something outside had stopped the stage."""
    suspended, polled = 0.0, time.monotonic()
    while True:
        has_ended = select.select([verdicts], [], [], _POLL_SECONDS)[0]
        tree = [] if has_ended else _tree(warden)
        gap, polled = time.monotonic() - polled, time.monotonic()
        suspended += gap if gap > _LONGEST_POLL or any(map(_is_stopped, tree)) else 0
        if has_ended:
            return suspended
        listed.update(tree)
        if not keep_going(sum(map(_cpu_seconds, tree[1:]))):
            return suspended


def _tree(warden: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(warden)
        return [root, *root.children(recursive=True)]
    return []


def _is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def _cpu_seconds(process: psutil.Process) -> float:
    with suppress(psutil.Error):
        return float(sum(process.cpu_times()[:4]))
    return 0.0


def _kill_orphans(session: int, token: str) -> None:
    """The warden itself was killed. Its tree is known by its session, and daemons by the token."""
    for _ in range(200):
        orphans = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                ours = os.getsid(process.pid) == session or process.environ().get(_TOKEN) == token
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    orphans.append(process)
        if not orphans:
            return
        time.sleep(0.01)


def isolated(command: Sequence[str], writable: Iterable[Path]) -> list[str]:
    """`command` with only loopback for a network, and everything but `writable` read-only."""
    # The command runs in another folder, and bubblewrap cannot mount on a symbolic link.
    real = [str(path.resolve()) for path in writable]
    binds = [part for path in real for part in ("--bind-try", path, path)]
    mounts = ["--ro-bind", "/", "/", "--dev-bind", "/dev", "/dev", "--proc", "/proc"]
    return ["bwrap", *mounts, *binds, "--unshare-net", "--unshare-pid", "--die-with-parent", "--", *command]


def why_no_isolation() -> str | None:
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed (apt install bubblewrap)"
    trial = subprocess.run(isolated(["true"], []), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return f"bubblewrap cannot start here ({trial.stderr.strip()})" if trial.returncode else None


class ProcessList:
    """The processes of a running stage, kept in its folder. An id with its start time is never reused."""

    def __init__(self, folder: Path) -> None:
        self._path, self._started = folder / PROCESSES, dict[int, float]()

    def update(self, tree: Iterable[psutil.Process]) -> None:
        with suppress(psutil.Error, OSError):  # a full disk is reported by the stage
            started = {process.pid: process.create_time() for process in tree}
            if started != self._started:
                owner = psutil.Process()
                listed = {"owner": [owner.pid, owner.create_time()], "stage": list(started.items())}
                write_text(self._path, json.dumps(listed), durable=False)
                self._started = started


def end_left_over(folder: Path) -> None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((folder / PROCESSES).read_bytes())
        if _alive(*listed["owner"]):  # this is a copy of a study whose search still runs
            return
        tree = [process for pid, started in listed["stage"] for process in _alive(pid, started)]
        for process in list(tree):
            with suppress(psutil.Error):
                tree += process.children(recursive=True)
        for process in tree:
            with suppress(psutil.Error):
                process.kill()


def _alive(pid: int, started: float) -> list[psutil.Process]:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        # The start time is derived from the time of boot, which a time server can move slightly.
        if abs(process.create_time() - started) <= 1 and process.status() != psutil.STATUS_ZOMBIE:
            return [process]
    return []
