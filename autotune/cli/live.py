"""A running search on the screen: redrawn in a terminal, and as timestamped lines anywhere else."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from autotune.cli import printing
from autotune.findings import Finding
from autotune.render.lines import Verbatim
from autotune.render.status import progress_lines
from autotune.search.session import Listener
from autotune.study.progress import Progress

_PLAIN_EVERY = 300  # seconds between progress lines in a log


@contextmanager
def following() -> Iterator[Listener]:
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb" or _in_background():
        yield plain_listener()
        return
    console = Console(highlight=False, color_system=None if os.environ.get("NO_COLOR") else "auto")
    live = Live(console=console, auto_refresh=False, transient=True)

    def notify(finding: Finding) -> None:
        style = "yellow" if finding.severity == "warning" else ""
        stamp = time.strftime("%H:%M")
        lines = printing.printable(f"{stamp} {finding}").split("\n")
        text = Text("\n".join(part for line in lines for part in printing.wrapped(line)), style)
        text.stylize("dim", 0, len(stamp))
        with suppress(OSError):
            console.print(text, soft_wrap=True)  # Rich would break a long path in two

    def show(progress: Progress) -> None:
        with suppress(OSError):
            live.update(Group() if _in_background() else _view(progress), refresh=True)

    live.start()
    try:
        yield Listener(notify, show)
    finally:
        with suppress(OSError):
            live.stop()


def _in_background() -> bool:
    """Redrawing after `&` would write over the shell's prompt."""
    with suppress(OSError):
        return os.tcgetpgrp(sys.stdout.fileno()) != os.getpgrp()
    return False


def _view(progress: Progress) -> Group:
    heading, best, *activities = progress_lines(progress)
    lines = [
        Text(),
        Text(printing.printable(heading), "bold"),
        Text(printing.printable(best), "green" if progress.best else ""),
    ]
    for line in activities:
        is_detail, line = isinstance(line, Verbatim), printing.printable(line)
        lines.append(Text(line, "dim", no_wrap=True, overflow="ellipsis") if is_detail else Text(line))
    return Group(*lines)


def plain_listener(stream: TextIO | None = None) -> Listener:
    shown = time.monotonic()

    def notify(finding: Finding) -> None:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        printing.say([f"{stamp} {line}" for line in str(finding).split("\n")], stream, wrap=False)

    def show(progress: Progress) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _PLAIN_EVERY:
            shown = time.monotonic()
            notify(Finding("note", "\n".join(progress_lines(progress))))

    return Listener(notify, show)
