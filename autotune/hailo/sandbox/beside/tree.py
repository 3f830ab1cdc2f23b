"""A stage's processes, as /proc shows them, and ending those that a killed warden left."""

from __future__ import annotations

import glob
import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable, NamedTuple

PROCESSES = "processes.json"  # in a running stage's folder
TOKEN = "AUTOTUNE_SANDBOX"  # a variable, by which a daemon of the stage is known
_KILL_SECONDS = 60  # a process stuck inside a driver dies only once the driver lets go


class Process(NamedTuple):
    pid: int
    parent: int
    state: str
    cpu_seconds: float  # with those of its ended children
    started: int

    @property
    def identity(self) -> str:
        """An id with its start time is never reused."""
        return f"{self.pid}-{self.started}"


def _read(pid: int | str, name: str) -> str:
    with suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as file:
        return file.read()
    return ""


def processes(pattern: str = "[0-9]*") -> list[Process]:
    found = []
    for path in glob.glob(f"/proc/{pattern}"):
        pid = int(os.path.basename(path))
        if fields := _read(pid, "stat").rpartition(")")[2].split():
            cpu_seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            found.append(Process(pid, int(fields[1]), fields[0], cpu_seconds, int(fields[19])))
    return found


def own_identity() -> str:
    return "".join(each.identity for each in processes(str(os.getpid())))


def is_alive(identity: str) -> bool:
    found = processes(identity.partition("-")[0] or "0")
    return any(each.identity == identity and each.state != "Z" for each in found)


def descendants(roots: Iterable[int]) -> list[Process]:
    table, parents, found = processes(), set(roots), []
    while children := [each for each in table if each.parent in parents]:
        found += children
        parents = {each.pid for each in children}
    return found


def _used(tree: list[Process], file: str, prefixes: tuple[str, ...]) -> int:
    lines = (line for process in tree for line in _read(process.pid, file).splitlines())
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(prefixes))


def memory_used(tree: list[Process], cap: int) -> int:
    """Only anonymous and shared memory count. The kernel can drop the pages of a mapped file."""
    used = _used(tree, "status", ("RssAnon:", "RssShmem:"))
    if used > cap:  # forks share pages, which RSS counts once each; PSS is slower but right
        used = _used(tree, "smaps_rollup", ("Pss_Anon:", "Pss_Shmem:")) or used  # which Linux has from 5.3
    return used


def kill_all(find: Callable[[], list[Process]]) -> None:
    deadline = time.monotonic() + _KILL_SECONDS
    while (alive := [each for each in find() if each.state != "Z"]) and time.monotonic() < deadline:
        for process in alive:
            with suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)
        time.sleep(0.005)


def _namespace() -> str:
    """An id means nothing in another container, or after a restart."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid") + _read("sys", "kernel/random/boot_id")
    return ""


def record(token: str, stage: list[str]) -> None:
    """Note the identities of this warden's stage in the working folder."""
    listed = {"namespace": _namespace(), "warden": own_identity(), "token": token, "stage": stage}
    with suppress(OSError):  # a full disk is reported by the stage
        Path("processes.scratch").write_text(json.dumps(listed))
        os.replace("processes.scratch", PROCESSES)


def names_in_stage(folder: Path) -> list[str]:
    with suppress(FileNotFoundError):
        stage = json.loads((folder / PROCESSES).read_bytes())["stage"]
        return [_read(identity.partition("-")[0], "comm").strip() for identity in stage]
    return []


def end_left_over(folder: Path) -> None:
    def stage() -> list[Process]:
        mark = f"{TOKEN}={listed['token']}\0"
        known = [p for p in processes() if p.identity in listed["stage"] or mark in _read(p.pid, "environ")]
        return known + descendants(each.pid for each in known)

    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((folder / PROCESSES).read_bytes())
        # A copy of a study may hold the record of a stage that still runs.
        if listed["namespace"] == _namespace() and not is_alive(listed["warden"]):
            kill_all(stage)
