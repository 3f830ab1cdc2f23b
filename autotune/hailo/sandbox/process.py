"""Running one command under the warden, in bubblewrap if asked, and ending what a kill left."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from autotune import values
from autotune.files import write_text
from autotune.hailo.sandbox.warden import STAGE_PREFIX

CONSOLE_LOG = "console.log"
_WARDEN = Path(__file__).with_name("warden.py")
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


def run_sandboxed(
    command: Sequence[str],
    folder: Path,
    *,
    env: Mapping[str, str],
    seconds: float,
    memory: int,
    keep_going: Callable[[float], bool] = lambda cpu_seconds: True,
) -> Exit:
    """Run `command` in `folder`, with its output in CONSOLE_LOG. No process of it outlives the call.

    `keep_going` is asked several times a second, with the CPU time that the tree has used.
    """
    token, started = uuid.uuid4().hex, time.monotonic()
    staged = {STAGE_PREFIX + name: value for name, value in {**env, _TOKEN: token}.items()}
    reading, writing = os.pipe()  # unlike a file, a pipe still carries the verdict when the disk is full
    with open(reading, "rb") as pipe:
        with open(writing, "wb"), (folder / CONSOLE_LOG).open("ab") as log:
            warden = subprocess.Popen(
                [sys.executable, str(_WARDEN), str(writing), str(seconds), str(memory), *command],
                cwd=folder,
                env={**os.environ, **staged},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                start_new_session=True,
            )
        assert warden.stdin is not None
        try:
            listed, suspended, polled = ProcessList(folder), 0.0, time.monotonic()
            while True:
                has_ended = _ended_within(warden, _POLL_SECONDS)
                tree = [] if has_ended else _tree(warden.pid)
                gap, polled = time.monotonic() - polled, time.monotonic()
                suspended += gap if gap > _LONGEST_POLL or any(map(_is_stopped, tree)) else 0
                if has_ended:
                    break
                listed.update(tree)
                if not keep_going(sum(map(_cpu_seconds, tree[1:]))):
                    break
        finally:
            warden.stdin.close()
            warden.send_signal(signal.SIGCONT)  # a stopped warden would never see that
            if warden.wait() != 0:
                _kill_orphans(warden.pid, token)
        report = pipe.read()
    elapsed = time.monotonic() - started
    if not report:
        return Exit("lost", warden.returncode, elapsed, 0)
    verdict = json.loads(report)
    if command[0] == "bwrap" and 128 < (verdict["code"] or 0) < 128 + signal.NSIG:
        verdict["code"] = 128 - verdict["code"]  # bubblewrap reports a signal as a shell does
    return Exit(seconds=elapsed, suspended_seconds=suspended, **verdict)


def _ended_within(warden: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        warden.wait(seconds)
    return warden.returncode is not None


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
