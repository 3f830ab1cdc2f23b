"""The last lines of a search: at most 8, of 80 columns. `rank` and the report have the rest."""

import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path

from autotune.builder.config.schema import Goal
from autotune.builder.spec import BuildSpec
from autotune.output.text import advice, commands, on_chip, summary, wording
from autotune.output.text.lines import Command, Verbatim
from autotune.output.text.table import share
from autotune.runtime.tasks.detection import Detection
from autotune.runtime.tasks.registry import task_name
from autotune.search.results.goal import Verdict
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study, newest_study
from autotune.search.study.spec import OUT_OF_REACH

_WIDTH, _LABEL = 80, 10
_MOST_NOTES, _WORTH_A_NOTE = 2, 1.05
_ENDINGS = {
    "interrupted": " The search was stopped.",
    "fault": " The search stopped on an error.",
}


def _entry(label: str, text: str, lines: int = 1) -> list[str]:
    """A label and its text, which is cut short at `lines`."""
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=label.ljust(_LABEL),
        subsequent_indent=" " * _LABEL,
        max_lines=lines,
        placeholder=" ...",
        break_on_hyphens=False,
    )


def closing_lines(
    study: Study,
    ranking: Ranking,
    report: Path | None = None,
    note: str | None = None,
    command: str | None = None,
) -> list[str]:
    """A caller may put its own `note` first, and name another `command` to run next."""
    if winner := ranking.winner:
        notes = [*filter(None, [note]), *_notes(study, ranking, winner)][:_MOST_NOTES]
        notes = notes[:1] if max(map(len, notes), default=0) > _WIDTH - _LABEL else notes  # none is cut
        lines = [
            verdict(study, ranking, winner),
            *figures(study.spec, ranking.goal, winner, _rival(study, ranking, winner)),
        ]
        lines += _entry("Changes", _changes(study, winner))
        lines += [line for each in notes for line in _entry("Note", each, 1 + (len(notes) == 1))]
        command = command or _next_command(study, ranking)
    else:
        lines, command = _without_winner(study, ranking)
    lines += [Verbatim(f"{'Next':<{_LABEL}}{_shortened(command, study)}")] if command else []
    return lines + ([Verbatim(f"{'Report':<{_LABEL}}{report}")] if report else [])


def _shortened(command: str, study: Study) -> str:
    """A line that is too long leaves the study out, if it would be found anyway."""
    command = command.strip()
    if len(command) > _WIDTH - _LABEL and newest_study() == study.path.parent:
        return command.replace(f" {shlex.quote(str(study.path))}", "")
    return command


def verdict(study: Study, ranking: Ranking, winner: RankedTrial) -> str:
    trial = f"trial {winner.result.trial}"
    if winner.result.hef is None:
        line = f"Winner of the preview: {trial}. No HEF was built."
    elif on_chip.is_winner_in_doubt(study, ranking):
        line = f"Unverified winner: {trial}. It may be wrong on the chip."
    elif ranking.unmeasured_rivals:
        which = "Some HEFs are" if winner.is_measured else "Its FPS is"
        line = f"Provisional winner: {trial}. {which} not yet measured."
    else:
        line = f"Winner: {trial}.{' Its answers are right on the chip.' * (winner.chip_check == 'passed')}"
    ending = _ENDINGS.get(study.stop_reason.code, "") if study.stop_reason else ""
    return line + ending if len(line + ending) <= _WIDTH else line


def _rival(study: Study, ranking: Ranking, winner: RankedTrial) -> str:
    if winner.profile and winner.profile.against and study.spec.against:
        ours, theirs = winner.profile.against
        return f", {ours / theirs:.2f}x the {theirs:.1f} of your {Path(study.spec.against.origin).name}"
    if (
        (baseline := ranking.baseline)
        and baseline is not winner
        and (ratio := wording.gain(winner, baseline))
    ):
        return f", {ratio:.2f}x the baseline" + f"'s {wording.fps_figure(baseline)}" * bool(winner.result.hef)
    return "" if baseline is winner else "; no baseline to compare"


def figures(spec: BuildSpec, goal: Goal, row: Verdict, against: str = "") -> list[str]:
    """The two numbers."""
    speed = wording.speed(row).replace("; host steps timed on the build machine", "")
    if row.latency_ms and (goal.maximize == "latency" or goal.max_latency_ms):
        speed = f"{row.latency_ms:.3g} ms, {speed}"
    return [*_entry("Speed", speed + against), *_entry("Accuracy", accuracy(spec, goal, row))]


def accuracy(spec: BuildSpec, goal: Goal, row: Verdict) -> str:
    score, found = row.score, row.score.accuracy
    if found is None:
        whose = "by your score_command" if goal.score_command else "with the float model"
        return (
            "unknown"
            if score.agreement is None
            else f"{wording.kept(row)} {whose}, on {spec.held_out_count} samples"
        )
    if found.is_estimate:
        span = " ({:.2f} to {:.2f})".format(*found.interval) if found.interval else ""
        return f"{wording.kept(row)}{span}; estimated on {found.samples} unlabelled samples"
    name, (ours, _) = next(iter(found.metrics.items()), ("score", (score.agreement or 0, 0)))
    is_partial = name == "mAP50-95" and task_name(spec.task) != Detection.name
    name = f"box-only {name}" if is_partial else name
    sure = {True: "proven ", False: "not proven ", None: ""}[row.is_proven if found.interval else None]
    return f"{name} {ours:.3f}, keeps {share(found.kept)}; {sure}on {found.samples} samples"


def _changes(study: Study, winner: RankedTrial) -> str:
    words = wording.short_changes(study.spec, winner.result.params)
    for shown in range(len(words), 0, -1):
        line = ", ".join(words[:shown]) + f" and {len(words) - shown} more" * (shown < len(words))
        if len(line) <= _WIDTH - _LABEL or shown == 1:
            return line
    return f"none: it is {'your own' if study.spec.script_file else 'the default'} script"


def _notes(study: Study, ranking: Ranking, winner: RankedTrial) -> Iterator[str]:
    """What would mislead if it were left out, the weightiest first."""
    yield from (f"{why[0].upper()}{why[1:]}." for why in wording.disturbances(winner))
    if app := winner.app:
        yield f"A program gets {app.fps:.1f} FPS, {app.latency_ms:.0f} ms. The limit is the {app.bottleneck}."
    elif winner.profile and winner.profile.problem:
        yield f"infer.py fails on the device. {winner.profile.problem}"
    if ranking.baseline and summary.has_nms(ranking.baseline) and not summary.has_nms(winner):
        yield "Unlike the baseline, it leaves NMS to the host."
    if winner.result.parts:
        yield f"It has {len(winner.result.parts)} parts, and switching between them is not timed."
    if wrong := on_chip.mismatched(ranking) + on_chip.inaccurate(ranking):
        yield f"The chip ruled out {wording.trials(row.result.trial for row in wrong)}."
    if (faster := ranking.passed_over) and (ratio := wording.gain(faster, winner) or 0) >= _WORTH_A_NOTE:
        yield f"Trial {faster.result.trial} is {ratio:.2f}x as fast, but less sure to meet the goal."
    if study.stop_reason and (hint := study.stop_reason.one_context) and OUT_OF_REACH not in hint:
        yield hint
    if (kept := winner.score.accuracy) and kept.kept > 1.005:
        yield "Keeping over 1 is luck, or a size that suits these photos better."


def _next_command(study: Study, ranking: Ranking) -> str:
    if summary.is_cut_short(study):
        return commands.resume(study)
    is_open = study.settings.device.host and ranking.unmeasured_rivals
    if is_open or on_chip.lacking_a_check(study, ranking) or on_chip.is_winner_in_doubt(study, ranking):
        return commands.measure(study)
    return commands.export(study, ranking.goal)


def _without_winner(study: Study, ranking: Ranking) -> tuple[list[str], str | None]:
    """The lines, and the one command to run."""
    heading, *cause = advice.what_happened(study, ranking)
    step = on_chip.untried_repair(study, ranking) or advice.next_step(study, ranking)
    if mismatches := on_chip.all_mismatch(study, ranking):
        heading, cause = (
            "No trial meets the goal.",
            ["Every HEF that was checked gives wrong answers on the chip."],
        )
        step = on_chip.untried_repair(study, ranking) or ["Read the known causes:", mismatches[-2]]
    elif not cause and (found := advice.causes(ranking)):
        cause = [f"{found[0].failure.summary} ({found[0].kind}, {wording.trials(found[0].cases)})"]
    if summary.is_cut_short(study):
        is_fault = study.stop_reason and study.stop_reason.code == "fault"
        step = [
            f"{'Mend the error above' if is_fault else 'The search was stopped'}. To go on:",
            commands.resume(study),
        ]
    advised = [line for line in step if not isinstance(line, Command)][:1]
    lines = [
        textwrap.shorten(heading, _WIDTH),
        *(line for each in cause for line in _entry("Cause", each, 2)),
    ]
    for text in advised:
        text = text.removeprefix("Next step").removeprefix(":").strip()
        lines += _entry("Advice", text[:1].upper() + text[1:], 6 - len(lines))
    return lines, next((line for line in step if isinstance(line, Command)), None)
