"""A search on the screen: its progress, its results, and the exit status that goes with them."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from autotune.app.batch import Batch, BatchMember
from autotune.app.cli import printing
from autotune.app.cli.results import print_comparison
from autotune.app.session import Listener
from autotune.findings import Finding
from autotune.output.report.html import REPORT_FILE, own_name, photo_note, report_path
from autotune.output.text import commands, summary, terminal_table, wording
from autotune.output.text.comparison import export_lines
from autotune.output.text.lines import Verbatim
from autotune.output.text.on_chip import lacking_a_check
from autotune.output.text.summary import progress_lines
from autotune.search.results.comparison import compare, rival_groups
from autotune.search.results.ranking import Ranking, rank
from autotune.search.study.reader import Study, studies_in
from autotune.search.work import Progress

_PLAIN_EVERY = 300  # seconds between progress lines in a log
_MOST_ROWS = 15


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


def search(start: Callable[[Batch], None]) -> int:
    """Run a batch with its progress on the screen, print its results, and return the exit status."""
    with following() as listener:
        start(batch := Batch(listener))
    alone = batch.is_one_study
    codes = [_close(member, alone=alone) for member in batch.members]
    if not alone:
        printing.say(_batch_lines(batch))
        _print_comparisons(batch)
    # One winner among rivals is an answer, whatever became of the others.
    is_lost = any(not any(rank(each).winner for each in group) for group in rival_groups(batch.studies))
    return printing.INTERRUPTED if batch.listener.stop.is_set() else max(*codes, printing.NO_WINNER * is_lost)


def _print_comparisons(batch: Batch) -> None:
    comparisons = compare(batch.studies)
    # `export` on the folder would also consider a study that this run could not open.
    folder = batch.folder if batch.folder and len(studies_in(batch.folder)) == len(batch.studies) else None
    for comparison in comparisons:
        print_comparison(comparison, only_best=True)
        printing.say(export_lines(comparison, folder, name_chip=len(comparisons) > 1))
    if batch.folder and (report := own_name(batch.folder / REPORT_FILE)).exists():
        printing.say(["", f"Report: {report}"], wrap=False)


def _close(member: BatchMember, *, alone: bool) -> int:
    study = member.study
    if study is None:
        return printing.BAD_INPUT
    ranking, stop_reason = rank(study), study.stop_reason
    printing.say([""] if alone else ["", f"== {study.path}"], wrap=False)
    if stop_reason and stop_reason.code != "fault":
        printing.say([stop_reason.message])
    if ranking.built and alone:
        printing.say(["", *_best_rows(study, ranking), ""], wrap=False)
    printing.say(
        summary.closing_lines(study, ranking, "winner" if alone else f"winner-{study.path.parent.name}")
    )
    if report_path(study).exists():
        printing.say([f"Report: {report_path(study)}{photo_note(study)}"], wrap=False)
    if stop_reason and stop_reason.code == "fault":
        printing.complain(f"error: The search stopped: {stop_reason.message}")
        return printing.BAD_INPUT
    return printing.NO_WINNER if lacking_a_check(study, ranking) else 0


def _best_rows(study: Study, ranking: Ranking) -> list[str]:
    built = ranking.built
    lines = terminal_table.built_lines(study, ranking, built[:_MOST_ROWS], printing.width())
    if len(built) > _MOST_ROWS:
        lines.append(f"`autotune rank` lists all {len(built)}.")
    return lines


def _batch_lines(batch: Batch) -> list[str]:
    lines = ["", "Summary:"]
    for member in batch.members:
        if member.study is None:
            lines.append(f"  {member}: did not start. {member.error}")
        else:
            best = wording.best_so_far(rank(member.study)) or "nothing meets the goal"
            lines.append(f"  {member.study.path}: {best}")
    studies = batch.studies
    unfinished = [study for study in studies if not (study.stop_reason and study.stop_reason.code == "space")]
    if unfinished:
        paths = [batch.folder] if batch.folder else [study.path for study in unfinished]
        more = max(map(commands.more_budget, unfinished), key=len)
        lines += ["To continue the whole batch:", commands.line("resume", *paths, *more)]
    # Limits suit one model, so each study gets a command of its own.
    if held_back := [study for study in studies if study.stop_reason and study.stop_reason.limits_needed]:
        lines += ["To try the variants that need longer limits:", *map(commands.resume, held_back)]
    return lines
