"""Where a search stands, for the live view and for `status`."""

from __future__ import annotations

import time
from collections import Counter

from autotune.render import commands, summary, wording
from autotune.render.lines import Verbatim
from autotune.study.lock import holder
from autotune.study.progress import Progress, read_progress
from autotune.study.ranking import Ranking
from autotune.study.reader import Study
from autotune.values import format_seconds


def progress_lines(progress: Progress) -> list[str]:
    now = time.time()

    def since(moment: float) -> str:
        return format_seconds(max(0, now - moment))

    total = f" of {progress.trials}" if progress.trials else ""
    left = format_seconds(max(0, progress.deadline - now))
    lines = [
        f"Model {progress.name}: {progress.done}{total} trials done, "
        f"{'at most ' if total else ''}{left} left",
        f"Best: {progress.best or 'nothing meets the goal yet'}",
    ]
    for activity in progress.activities:
        who = "scoring in float" if activity.trial is None else f"trial {activity.trial}"
        lines.append(
            f"  {who}: {activity.stage} for {since(activity.since)}, "
            f"last sign of life {since(activity.last_life)} ago"
        )
        lines.append(Verbatim(f"    {activity.variant}"))
        if activity.progress:
            lines.append(Verbatim(f"    > {activity.progress}"))
    return lines


def status_lines(study: Study, ranking: Ranking) -> list[str]:
    process, progress = holder(study.path), read_progress(study.path)
    counts = ", ".join(
        f"{count} {name}" for name, count in Counter(row.status for row in ranking.rows).items()
    )
    trials = f"Trials: {counts or 'none has finished'}."
    best = f"Best: {wording.best_so_far(ranking) or 'nothing meets the goal'}"
    if process and study.stop_reason:
        held = f"Process {process} is alive, and holds this study without searching it."
        return [f"{held} {study.stop_reason.message}", trials, best]
    if process:
        alive = f"The search is alive, running as process {process}."
        return [alive, trials, *(progress_lines(progress) if progress else [best])]
    why = study.why_stopped or "It was killed, or its machine went down."
    lines = [f"The search is not running. {why}", trials, best]
    if cut_off := [result.trial for result in study.trials.values() if result.status == "running"]:
        lines.append(f"Cut off: {wording.trials(cut_off)}. Finished stages are kept.")
    if summary.is_cut_short(study):
        lines += ["To continue:", commands.resume(study)]
    return lines
