"""Following a live stage's logs, and stopping a compile that makes no progress."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from autotune.hailo.diagnosis.explanation import Explanation, explain
from autotune.hailo.diagnosis.reader import LogReader
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG
from autotune.values import format_seconds

CORE_LOG = "hailo_sdk.core.log"
_IDLE_CPU_SHARE = 0.01  # an idle Python process with timers stays below this


class Watchdog:
    def __init__(self, folder: Path, stall_seconds: float, now: float) -> None:
        self.folder, self.limit = folder, stall_seconds
        self.readers = {name: LogReader(stall_seconds) for name in (CONSOLE_LOG, CORE_LOG)}
        self.last_life = self.last_growth = now
        self._cpu_at_last_life = 0.0
        self._sizes: dict[str, int] = {}
        self._places: dict[str, tuple[int, int]] = {}  # each log's inode, and how much of it is read

    @property
    def progress(self) -> str | None:
        console, core = self.readers.values()
        return core.run.progress or console.run.progress or next(reversed(console.last_lines), None)

    def reason_to_stop(self, now: float, cpu_seconds: float) -> str | None:
        self._read_new_lines(now)
        sizes = {}
        for log in self.folder.glob("*.log"):
            with suppress(OSError):
                sizes[log.name] = log.stat().st_size
        worked = abs(cpu_seconds - self._cpu_at_last_life) > max(0.05, _IDLE_CPU_SHARE * self.limit)
        if sizes != self._sizes:
            self.last_growth = now
        if sizes != self._sizes or worked:
            self._sizes, self._cpu_at_last_life, self.last_life = sizes, cpu_seconds, now
        stalls = [reader.run.stall for reader in self.readers.values()]
        if any(s.fired_at is not None for s in stalls) and not any(s.found_valid for s in stalls):
            return f"every partition failed for {format_seconds(self.limit)}"
        if now - self.last_life > self.limit:
            return f"no log growth and no CPU use for {format_seconds(self.limit)}"
        return None

    def explanations(self, now: float, *, failed: bool) -> list[Explanation]:
        """The console's and the core log's, once the stage has ended."""
        self._read_new_lines(now)
        for reader in self.readers.values():
            reader.feed(b"", now=now, final=True)
        return [explain(reader, known_to_have_failed=failed) for reader in self.readers.values()]

    def _read_new_lines(self, now: float) -> None:
        for name in self.readers:
            with suppress(FileNotFoundError), (self.folder / name).open("rb") as log:
                status = os.fstat(log.fileno())
                inode, offset = self._places.get(name, (status.st_ino, 0))
                if inode != status.st_ino or status.st_size < offset:
                    self._finish_rotated(name, now)
                    offset = 0
                self._places[name] = status.st_ino, self._feed(name, log, offset, now)

    def _finish_rotated(self, name: str, now: float) -> None:
        """The old file's last lines may hold the one valid partition."""
        inode, offset = self._places[name]
        for path in self.folder.glob(f"{Path(name).stem}*"):
            with suppress(OSError), path.open("rb") as log:
                if path.name != name and os.fstat(log.fileno()).st_ino == inode:
                    self._feed(name, log, offset, now)
                    return
        stall = self.readers[name].run.stall
        if stall.since is not None:  # lines were lost, so the evidence starts again
            stall.observe("neutral", now)

    def _feed(self, name: str, log: BinaryIO, offset: int, now: float) -> int:
        log.seek(offset)
        while block := log.read(1 << 18):
            self.readers[name].feed(block, now=now)
        return log.tell()
