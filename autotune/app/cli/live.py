"""A search on the screen: its results, and the exit status that goes with them."""

from collections.abc import Callable

from autotune.app.batch import Batch, BatchMember
from autotune.app.cli import printing
from autotune.app.cli.screen import following
from autotune.output.report.html import REPORT_FILE, own_name, report_path
from autotune.output.text import commands
from autotune.output.text import comparison as words
from autotune.output.text.closing import closing_lines
from autotune.output.text.lines import Command
from autotune.output.text.on_chip import lacking_a_check
from autotune.output.text.summary import is_cut_short
from autotune.search.results.comparison import compare, rival_groups
from autotune.search.results.ranking import Ranking, rank
from autotune.search.study.reader import Study, studies_in

AfterWinner = Callable[[Study, Ranking], tuple[str, Command]]  # gives a note, and the next command


def search(start: Callable[[Batch], None], after_winner: AfterWinner | None = None) -> int:
    """Run a batch with its progress on the screen, print its results, and return the exit status."""
    with following() as listener:
        start(batch := Batch(listener))
    codes = [_status_of(member) for member in batch.members]
    if batch.is_one_study:
        [study] = batch.studies
        ranking, report = rank(study), report_path(study)
        note, command = after_winner(study, ranking) if after_winner and ranking.winner else (None, None)
        printing.say(["", *closing_lines(study, ranking, report if report.exists() else None, note, command)])
    else:
        _print_comparisons(batch)
    # One winner among rivals is an answer, whatever became of the others.
    is_lost = any(not any(rank(each).winner for each in group) for group in rival_groups(batch.studies))
    return printing.INTERRUPTED if batch.listener.stop.is_set() else max(*codes, printing.NO_WINNER * is_lost)


def _status_of(member: BatchMember) -> int:
    if (study := member.study) is None:
        return printing.BAD_INPUT
    if study.stop_reason and study.stop_reason.code == "fault":
        printing.complain(f"error: The search of {study.spec.name} stopped: {study.stop_reason.message}")
        return printing.BAD_INPUT
    return printing.NO_WINNER if lacking_a_check(study, rank(study)) else 0


def _print_comparisons(batch: Batch) -> None:
    """For each chip, a table and one recommendation."""
    comparisons = compare(batch.studies)
    # `export` on the folder would also consider a study that this run could not open.
    folder = batch.folder if batch.folder and len(studies_in(batch.folder)) == len(batch.studies) else None
    for comparison in comparisons:
        printing.say(["", *words.table_lines(comparison, printing.width(), only_best=True)], wrap=False)
        printing.say([words.answer_lines(comparison)[0], *words.doubts(comparison)])
        printing.say(words.export_lines(comparison, folder, name_chip=len(comparisons) > 1))
    if left_out := [str(member) for member in batch.members if member.study is None]:
        printing.say([f"These did not start, for the reasons above: {', '.join(left_out)}."])
    if any(map(is_cut_short, batch.studies)):
        paths = [batch.folder] if batch.folder else [study.path for study in batch.studies]
        more = max(map(commands.more_budget, batch.studies), key=len)
        printing.say(["To continue the whole batch:", commands.line("resume", *paths, *more)])
    elif held := [each for each in batch.studies if each.stop_reason and each.stop_reason.limits_needed]:
        printing.say(["To try what a limit held back:", *map(commands.resume, held)])
    if batch.folder and (report := own_name(batch.folder / REPORT_FILE)).exists():
        printing.say([f"Report: {report}"], wrap=False)
