"""The messages between autotune and a warden: a line of JSON each, and then any bytes of a file."""

from __future__ import annotations

import json
import math
import os
import re
import select
import time
from contextlib import suppress
from typing import Any, Callable

CHUNK_BYTES = 1 << 20
POLL_SECONDS = 0.25
_HEADER = re.compile(rb"@@autotune (\d+) (.*)\n")  # a login script may print before the first one


class Channel:
    def __init__(self, source: int, target: int) -> None:
        self.source, self._target = source, target
        self.waiting: Callable[[], None] = lambda: None  # called during a wait, which it ends by raising
        self._buffer, self._active = bytearray(), time.monotonic()
        os.set_blocking(target, False)

    @property
    def silence(self) -> float:
        """The seconds since any byte moved."""
        return time.monotonic() - self._active

    def send(self, message: dict[str, Any], payload: bytes = b"") -> None:
        self.write(b"@@autotune %d %s\n%s" % (len(payload), json.dumps(message).encode(), payload))

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with suppress(ConnectionError):  # the other side's last words can still be read
            while rest:
                if select.select([], [self._target], [], POLL_SECONDS)[1]:
                    with suppress(BlockingIOError):
                        rest, self._active = rest[os.write(self._target, rest) :], time.monotonic()
                self.waiting()

    def receive(self, seconds: float = math.inf) -> tuple[dict[str, Any], bytes]:
        """An empty message if none came in time. Raises EOFError once the other side has gone."""
        deadline = time.monotonic() + seconds
        while True:
            header = _HEADER.search(self._buffer)
            if header and len(self._buffer) >= (end := header.end() + int(header[1])):
                message = json.loads(header[2]), bytes(self._buffer[header.end() : end])
                self._buffer = self._buffer[end:]
                return message
            left = max(0, deadline - time.monotonic())
            if select.select([self.source], [], [], min(left, POLL_SECONDS))[0]:
                self._read()
            else:
                self.waiting()
                if left <= POLL_SECONDS:
                    return {}, b""

    def _read(self) -> None:
        try:
            data = os.read(self.source, CHUNK_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._buffer += data
        self._active = time.monotonic()
