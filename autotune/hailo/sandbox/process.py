"""Running one command under a warden, at any site. Only over SSH do files have to travel."""

import math
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from autotune import values
from autotune.hailo.sandbox import containers
from autotune.hailo.sandbox.beside import courier, warden
from autotune.hailo.sandbox.beside.channel import CHUNK_BYTES, POLL_SECONDS
from autotune.hailo.sandbox.beside.survey import total_memory
from autotune.hailo.sandbox.beside.tree import PROCESSES, TOKEN, end_left_over
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG
from autotune.hailo.sandbox.site import HERE, Link, Site, connect

Ending = Literal["exited", "timeout", "memory", "stopped", "unstartable", "lost"]
_LAST_WORDS_SECONDS = 10  # for a warden elsewhere, once its stage is to stop
_sending = threading.Lock()  # or two stages would send one file


@dataclass(frozen=True)
class Exit:
    ending: Ending
    code: int | None = None  # negative for a signal
    seconds: float = 0
    peak_bytes: int = 0
    suspended_seconds: float = 0  # for which something outside had stopped it
    problem: str | None = None  # why it was unstartable
    free_bytes: float = math.inf  # on its disk
    cache_bytes: int = 0  # in the folders that it made
    kept: dict[str, tuple[str, int]] = field(default_factory=dict)  # hashes and sizes of what stays there


class LostThere(Exception):
    """The other side no longer has an input that never came here."""

    def __init__(self, name: str) -> None:
        self.name = name


class _Stop(Exception):
    """The stage did not start. The argument is the verdict."""


def memory_bytes(limit: str, site: Site = HERE) -> int:
    """A limit such as 80% or 24GB."""
    if not limit.endswith("%"):
        return values.byte_count(limit)
    return int((site.hardware.memory or total_memory()) * values.fraction(limit))


def run_sandboxed(
    command: Sequence[str] | str,
    folder: Path,
    *,
    env: Mapping[str, str | None],
    seconds: float,
    memory: int,
    site: Site = HERE,
    writable: Sequence[str] | None = None,
    inputs: Mapping[str, str] | None = None,
    disk: float = math.inf,
    modules: Sequence[str] = (),
    keep_going: Callable[[float], bool] = lambda cpu_seconds: True,
    should_stop: Callable[[], bool] = lambda: False,
) -> Exit:
    """Run `command` in `folder`, with its output in CONSOLE_LOG. No process of it outlives the call.

    A command of the form `module:function` is one of autotune's, and `modules` are kept loaded for it.
    `keep_going` is asked several times a second, with the CPU time that the tree has used, and
    `should_stop` while the command is not yet running.
    Elsewhere, `env` changes the variables there. With `writable`, the command is isolated.
    `inputs` gives the hashes of the large files. Over SSH they are kept there, in at most `disk` bytes.
    """

    def waiting() -> None:
        if should_stop():
            raise _Stop({"ending": "stopped"})

    (folder / CONSOLE_LOG).touch()
    job = {
        "command": command,
        "env": {**env, TOKEN: uuid.uuid4().hex},
        "inherits": bool(site.address),
        "writable": None if site.engine else writable,
        "seconds": seconds,
        "memory": memory,
    }
    flags = containers.folder_flags(folder) + ["--network", "none"] * (writable is not None)
    try:
        with connect(site, flags=flags, modules=modules, waiting=waiting) as link:
            if site.is_over_ssh:
                _send_job(link, {**job, "store": site.store, "disk": disk}, folder, inputs or {})
            else:
                link.call(warden.in_place, folder=os.path.realpath(folder), **job)
            return Exit(**_follow(link, site, _Mirror(folder), keep_going))
    except _Stop as stop:
        return Exit(**stop.args[0])
    except EOFError:
        time.sleep(0.05)  # a killed warden's pipes close just before it has ended
        end_left_over(folder)
        return Exit("lost")
    finally:
        (folder / PROCESSES).unlink(missing_ok=True)


def _send_job(link: Link, job: dict[str, Any], folder: Path, inputs: Mapping[str, str]) -> None:
    small = (path for path in folder.iterdir() if path.name not in (*inputs, CONSOLE_LOG))
    texts = {path.name: path.read_bytes().decode() for path in small}
    with _sending:
        link.call(courier.deliver, inputs=dict(inputs), texts=texts, **job)
        if "missing" not in (answer := link.receive()[0]):
            raise _Stop(answer["reply"])
        for name in answer["missing"]:
            if not (folder / name).exists():
                raise LostThere(name)
            with (folder / name).open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    link.send({}, chunk)
            link.send({})


class _Mirror:
    """The files of a stage on another machine, as they grow and are renamed there."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._paths = folder, dict[int, Path]()

    def update(self, message: dict[str, Any], payload: bytes) -> None:
        if "names" in message:
            paths = {inode: self._folder / Path(name).name for inode, name in message["names"]}
            moved = [inode for inode in self._paths if self._paths[inode] != paths.get(inode)]
            for inode in moved:  # in two steps, since one log takes another's name
                self._paths[inode] = self._paths[inode].replace(self._folder / f"{inode}.scratch")
            for inode, path in paths.items():
                if inode in moved:
                    self._paths[inode].replace(path)
                elif inode not in self._paths:
                    path.unlink(missing_ok=True)
                    path.touch()
            self._paths |= paths
        elif "inode" in message:
            with self._paths[message["inode"]].open("ab") as file:
                file.truncate(message["at"])
                file.write(payload)


def _follow(link: Link, site: Site, mirror: _Mirror, keep_going: Callable[[float], bool]) -> dict[str, Any]:
    """Poll the warden until it gives its verdict, or until the stage is to stop and it has given one."""
    cpu_seconds, is_answered, verdict = 0.0, True, None
    link.waiting = lambda: None

    def verdict_within(seconds: float) -> dict[str, Any] | None:
        nonlocal cpu_seconds, is_answered
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            message, payload = link.receive(left)
            mirror.update(message, payload)
            if "reply" in message:
                return dict(message["reply"])
            if "cpu_seconds" in message:
                cpu_seconds, is_answered = message["cpu_seconds"], True
        return None

    try:
        while not verdict:
            if is_answered:
                link.send({"poll": True})
            is_answered = False
            if not (verdict := verdict_within(POLL_SECONDS)) and not keep_going(cpu_seconds):
                break
    finally:
        link.hang_up()
        if not (verdict or site.address):
            with suppress(ProcessLookupError):
                os.kill(link.warden, signal.SIGCONT)  # a stopped warden would never see that
        while not verdict:
            if not (verdict := verdict_within(1)) and site.address and link.silence > _LAST_WORDS_SECONDS:
                raise EOFError
    return verdict
