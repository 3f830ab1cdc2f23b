"""What is printed when a night ends, and the exit status that goes with it."""

from __future__ import annotations

import shlex

from autotune.api.batch import Night, Search
from autotune.cli import exits, printing
from autotune.render import commands, summary, terminal_table, wording
from autotune.report.html import report_path
from autotune.study.ranking import Ranking, rank
from autotune.study.reader import Study

_MOST_ROWS = 15


def close(night: Night) -> int:
    alone = len(night.searches) == 1
    codes = [_close_search(search, alone=alone) for search in night.searches]
    if not alone:
        printing.say(_batch_lines(night))
    return exits.INTERRUPTED if night.listener.stop.is_set() else max(codes)


def _close_search(search: Search, *, alone: bool) -> int:
    study = search.study
    if study is None:
        return exits.BAD_INPUT
    ranking, ending = rank(study), study.ending
    printing.say([""] if alone else ["", f"== {study.path}"], wrap=False)
    if ending and ending.reason != "fault":
        printing.say([ending.message])
    if ranking.built and alone:
        printing.say(["", *_best_rows(study, ranking), ""], wrap=False)
    printing.say(
        summary.closing_lines(study, ranking, "winner" if alone else f"winner-{study.path.parent.name}")
    )
    if report_path(study).exists():
        printing.say([f"Report: {report_path(study)}"], wrap=False)
    if ending and ending.reason == "fault":
        printing.complain(f"error: The search stopped: {ending.message}")
        return exits.BAD_INPUT
    return 0 if ranking.winner else exits.NO_WINNER


def _best_rows(study: Study, ranking: Ranking) -> list[str]:
    built = ranking.built
    lines = terminal_table.built_lines(study, ranking, built[:_MOST_ROWS], printing.width())
    if len(built) > _MOST_ROWS:
        lines.append(f"`autotune rank` lists all {len(built)}.")
    return lines


def _batch_lines(night: Night) -> list[str]:
    lines = ["", "Summary:"]
    for search in night.searches:
        if search.study is None:
            lines.append(f"  {search.source}: did not start. {search.error}")
        else:
            best = wording.best_so_far(rank(search.study)) or "nothing meets the goal"
            lines.append(f"  {search.study.path}: {best}")
    studies = [search.study for search in night.searches if search.study]
    unfinished = [study for study in studies if not (study.ending and study.ending.reason == "space")]
    if unfinished:
        paths = [night.folder] if night.folder else [study.path for study in unfinished]
        more = max(map(commands.more_budget, unfinished), key=len)
        lines += [
            "To carry the whole batch on:",
            f"  autotune resume {shlex.join([*map(str, paths), *more])}",
        ]
    # Limits suit one model, so each study gets a command of its own.
    if held_back := [study for study in studies if study.ending and study.ending.limits_needed]:
        lines += ["To try the variants that need longer limits:", *map(commands.resume, held_back)]
    return lines
