"""Long work on the screen: bars in a terminal, and otherwise a log."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from autotune.app.cli import printing
from autotune.app.listener import Listener
from autotune.builder.stages.stage import StageProgress
from autotune.findings import Finding
from autotune.output.text.summary import activity_line, progress_lines
from autotune.search.work import Progress
from autotune.values import format_seconds

_PLAIN_EVERY = 300  # seconds between progress lines in a log


_COUNT = re.compile(r"(\d+)/(\d+)")


_BAR_WIDTH = 24


@dataclass(kw_only=True)
class Screen(Listener):
    say: Callable[[str], None]  # prints a line as it is, above any bar


@contextmanager
def following(
    doing: str = "reading the model and the data", stream: TextIO | None = None
) -> Iterator[Screen]:
    """Show long work: with bars in a terminal, and otherwise as a log."""
    stream = stream or sys.stdout
    if not stream.isatty() or os.environ.get("TERM") == "dumb" or _in_background(stream):
        yield _as_log(stream)
        return
    console = Console(
        file=stream, highlight=False, color_system=None if os.environ.get("NO_COLOR") else "auto"
    )
    latest: list[Progress] = []

    def view() -> Group:
        if _in_background(stream):
            return Group()
        own = screen.progress
        return (
            _view(latest[-1])
            if latest
            else Group(_bar(f"{own.stage}, {format_seconds(time.time() - own.since)}", own.detail))
        )

    def write(text: Text) -> None:
        with suppress(OSError):
            console.print(text, soft_wrap=True)  # Rich would break a long path in two

    def notify(finding: Finding) -> None:
        if finding.severity != "detail":
            lines = printing.printable(f"{time.strftime('%H:%M')} {finding}").split("\n")
            style = "yellow" if finding.severity == "warning" else ""
            text = Text("\n".join(part for line in lines for part in printing.wrapped(line)), style)
            text.stylize("dim", 0, len("00:00"))
            write(text)

    def show(progress: Progress) -> None:
        latest[:] = [progress]

    screen = Screen(
        notify, show, StageProgress(stage=doing), say=lambda line: write(Text(printing.printable(line)))
    )
    live = Live(
        console=console, transient=True, get_renderable=view, redirect_stdout=False, redirect_stderr=False
    )
    live.start()
    try:
        yield screen
    finally:
        with suppress(OSError):
            live.stop()


def _in_background(stream: TextIO) -> bool:
    """Redrawing after `&` would write over the shell's prompt."""
    with suppress(OSError):
        return os.tcgetpgrp(stream.fileno()) != os.getpgrp()
    return False


def _bar(label: str, counted: str | None = None, share: float | None = None) -> Table:
    """It pulses unless there is a share, or `counted` holds one such as 12/64."""
    if share is None and (count := _COUNT.search(counted or "")):
        share = int(count[1]) / max(int(count[2]), 1)
    row = Table.grid(Column(width=_BAR_WIDTH), Column(no_wrap=True, overflow="ellipsis"), padding=(0, 1))
    bar = ProgressBar(None if share is None else 1, share or 0, _BAR_WIDTH)
    row.add_row(bar, Text(printing.printable(label)))
    return row


def _view(progress: Progress) -> Group:
    heading, best, *_ = progress_lines(progress)
    by_trials = progress.done / progress.trials if progress.trials else 0
    by_time = (time.time() - progress.started) / max(progress.deadline - progress.started, 1)
    rows: list[Text | Table] = [Text(), _bar(heading, share=max(by_trials, by_time))]
    rows += [_bar(activity_line(each), each.progress) for each in progress.activities]
    return Group(
        *rows,
        Text(printing.printable(best), "green" if progress.best else "", no_wrap=True, overflow="ellipsis"),
    )


def _as_log(stream: TextIO) -> Screen:
    shown = time.monotonic()

    def notify(finding: Finding) -> None:
        if finding.severity != "detail":
            stamp = time.strftime("%H:%M:%S")
            printing.say([f"{stamp} {line}" for line in str(finding).split("\n")], stream, wrap=False)

    def show(progress: Progress) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _PLAIN_EVERY:
            shown, lines = time.monotonic(), map(activity_line, progress.activities)
            notify(Finding("note", "\n".join([progress_lines(progress)[0], *lines])))

    return Screen(notify, show, say=lambda line: printing.say([line], stream, wrap=False))
