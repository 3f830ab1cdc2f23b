"""What is printed when a search ends, and the exit status that goes with it."""

from __future__ import annotations

from collections.abc import Callable

from autotune.api.batch import Batch, BatchMember
from autotune.cli import exits, printing
from autotune.cli.commands.rank import print_comparison
from autotune.cli.live import following
from autotune.render import commands, summary, terminal_table, wording
from autotune.render.comparison import export_lines
from autotune.render.on_chip import lacking_a_check
from autotune.report.html import REPORT_FILE, own_name, photo_note, report_path
from autotune.study.comparability import rival_groups
from autotune.study.comparison import compare
from autotune.study.paths import studies_in
from autotune.study.ranking import Ranking, rank
from autotune.study.reader import Study

_MOST_ROWS = 15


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
    return exits.INTERRUPTED if batch.listener.stop.is_set() else max(*codes, exits.NO_WINNER * is_lost)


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
        return exits.BAD_INPUT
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
        return exits.BAD_INPUT
    return exits.NO_WINNER if lacking_a_check(study, ranking) else 0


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
        lines += [
            "To continue the whole batch:",
            commands.line("resume", *paths, *more),
        ]
    # Limits suit one model, so each study gets a command of its own.
    if held_back := [study for study in studies if study.stop_reason and study.stop_reason.limits_needed]:
        lines += ["To try the variants that need longer limits:", *map(commands.resume, held_back)]
    return lines
