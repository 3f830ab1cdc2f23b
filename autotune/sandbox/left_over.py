"""Ending the processes of a stage whose autotune and warden were both killed."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from autotune.files import write_text

PROCESSES = "processes.json"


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
