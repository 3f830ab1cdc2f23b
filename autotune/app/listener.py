"""How long work reaches whoever started it, and how they stop it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from autotune.builder.stages.stage import StageProgress
from autotune.findings import Notify
from autotune.search.work import Progress


@dataclass
class Listener:
    """How a search reaches whoever started it."""

    notify: Notify = lambda finding: None
    show: Callable[[Progress], None] = lambda progress: None
    progress: StageProgress = field(default_factory=StageProgress)  # of work outside a search
    stop: threading.Event = field(default_factory=threading.Event)
    searching: threading.Event = field(default_factory=threading.Event)  # set once there is a study to keep


@contextmanager
def stopping_on_signals(listener: Listener) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM of a search stops it cleanly. A closed terminal does not stop it at all."""

    def stop(number: int, frame: object) -> None:
        insisting = listener.stop.is_set() and number == signal.SIGINT
        listener.stop.set()
        if insisting or not listener.searching.is_set():
            raise KeyboardInterrupt

    handlers: dict[int, Any] = {signal.SIGINT: stop, signal.SIGTERM: stop, signal.SIGHUP: lambda *_: None}
    if threading.current_thread() is not threading.main_thread():  # which alone may handle signals
        handlers = {}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
