"""The answer to the user's question: where the search stands, the winner, and what to type next."""

import difflib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.recipe import knobs
from autotune.builder.scoring.score import FEWEST_ADVISED, FEWEST_FOR_PROOF, Accuracy
from autotune.data.metrics.measures import estimate_error
from autotune.hailo.alls import settings
from autotune.hailo.alls.syntax import parse
from autotune.hailo.device.hailortcli import SMALLER_CHIP
from autotune.output.text import commands, on_chip, wording
from autotune.output.text.advice import no_winner_lines
from autotune.output.text.lines import Verbatim
from autotune.output.text.remedies import remedy_lines
from autotune.output.text.speed import against_lines, profile_lines
from autotune.output.text.table import share
from autotune.runtime.tasks.base import TaskSpec
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study, holder
from autotune.search.study.spec import FORMAT
from autotune.search.work import Activity, Progress, read_progress
from autotune.values import format_seconds

PREVIEW_NOTE = (
    "This is a preview: nothing was compiled. Hailo's quantizer may lose more or less than autotune's, and "
    "the FPS may lie outside its range."
)


def answer_lines(study: Study, ranking: Ranking) -> list[str]:
    winner = ranking.winner
    if winner:
        return winner_lines(study, ranking, winner)
    return no_winner_lines(study, ranking) + [
        line for row in ranking.built[:1] for line in against_lines(study, row)
    ]


def script_diff(study: Study, ranking: Ranking, row: RankedTrial) -> list[str]:
    """Against the baseline's script, or else the user's, with context lines."""
    before = (ranking.baseline and ranking.baseline.result.script) or study.spec.script
    diff = difflib.unified_diff(before.splitlines(), row.result.script.splitlines(), lineterm="", n=2)
    return list(diff)[2:]  # without the file names


def winner_lines(study: Study, ranking: Ranking, winner: RankedTrial) -> list[str]:
    result = winner.result
    title = "Provisional winner" if ranking.unmeasured_rivals else "Winner"
    title = "Unverified winner" if on_chip.is_winner_in_doubt(study, ranking) else title
    speed, goal = wording.speed(winner), ranking.goal
    if winner.latency_ms and (goal.maximize == "latency" or goal.max_latency_ms):
        speed += f", {winner.latency_ms:.3g} ms on the chip"
    lines = [
        f"{title}: trial {result.trial}, {speed}, {wording.accuracy(winner)}.",
        _against_baseline(study, winner, ranking.baseline),
    ]
    with_max = _built_with_max_effort(ranking, winner)
    if with_max is not winner and with_max is not ranking.baseline:
        ratio = wording.gain(winner, with_max)
        lines += [f"{ratio:.2f}x what compiler_effort max gives on the same graph."] if ratio else []
    ties = [
        row
        for row in ranking.rows[1:]
        if row.meets_goal and row.speed and winner.ties_with(row, ranking.goal.maximize)
    ]
    if ties:
        tied = wording.trials(row.result.trial for row in ties)
        lines.append(f"Its speed is a tie with {tied}: the difference is within the spread.")
    if changes := wording.changes(study.spec, result.params):
        lines.append(f"It differs in: {', '.join(changes)}.")
    if ranking.baseline and has_nms(ranking.baseline) and not has_nms(winner):
        lines.append(
            "Unlike the baseline, it leaves decoding and NMS to your code. Its FPS does not count them."
        )
    if study.stop_reason and study.stop_reason.one_context:
        lines.append(study.stop_reason.one_context)
    return [*lines, *profile_lines(study, ranking, winner)]


def has_nms(row: RankedTrial) -> bool:
    return settings.has_nms(parse(row.result.script))


def _against_baseline(study: Study, winner: RankedTrial, baseline: RankedTrial | None) -> str:
    if winner is baseline and sum(result.status == "ok" for result in study.trials.values()) == 1:
        return "It is the baseline, and the only trial that built."
    if winner is baseline:
        recipe = "your own script" if study.spec.script_file else "the default script"
        return f"It is the baseline: no variant beat {recipe}."
    if baseline is None or baseline.status != "ok":
        why = f" ({baseline.failure.kind})" if baseline and baseline.failure else ""
        ended = "failed on the device" if baseline and baseline.result.status == "ok" else "was not built"
        return f"There is no gain to report, since the baseline {ended}{why}."
    accuracy = wording.accuracy(baseline) + ("" if baseline.meets_goal else ", and misses the goal")
    if ratio := wording.gain(winner, baseline):
        return f"{ratio:.2f}x the baseline's {wording.fps_figure(baseline)} FPS. The baseline has {accuracy}."
    return f"The speeds do not compare: the baseline has {wording.speed(baseline)}, {accuracy}."


def _built_with_max_effort(ranking: Ranking, winner: RankedTrial) -> RankedTrial | None:
    """What most people would try by hand, so the gain over it matters too."""
    on_graph = (row for row in ranking.built if row.result.graph == winner.result.graph)
    return next(
        (row for row in on_graph if row.result.params[knobs.COMPILER_EFFORT] in settings.EXHAUSTIVE_EFFORTS),
        None,
    )


def caveats(study: Study, ranking: Ranking) -> list[str]:
    lines, chosen = [], ranking.winner
    if study.stop_reason is None and ranking.rows:
        lines.append("The search has not ended, so this may change.")
    lines += _accuracy_notes(ranking)
    lines += _certainty(study, ranking, chosen) if chosen else []
    if not COMPILERS[study.spec.compiler].makes_hef:
        return [*lines, PREVIEW_NOTE] if ranking.built else lines
    lines += [*_measuring_notes(study, ranking), *on_chip.caveats(study, ranking)]
    if rivals := ranking.unmeasured_rivals:
        if any(row.is_measured for row in ranking.built):
            count = "1 unmeasured HEF" if len(rivals) == 1 else f"{len(rivals)} unmeasured HEFs"
            lines.append(f"The ranking is provisional: {count} could still win. To settle it:")
        else:
            lines.append("The ranking rests on the compiler's estimate, so it is provisional. To measure:")
        lines.append(commands.measure(study))
    return lines


def _certainty(study: Study, ranking: Ranking, chosen: RankedTrial) -> Iterator[str]:
    accuracy, minimum = chosen.score.accuracy, ranking.goal.min_accuracy_kept
    if accuracy and accuracy.interval and accuracy.samples < study.spec.held_out_count:
        yield "The winner is not yet scored on all the samples. `autotune resume` does that."
    yield from proof(accuracy, minimum, study.spec.task)
    if minimum and (faster := ranking.passed_over) and (theirs := faster.score.accuracy) and theirs.interval:
        earlier = " An earlier release named it the winner." if study.stored_format < FORMAT else ""
        yield (
            f"Trial {faster.result.trial} is faster, at {wording.speed(faster)}, but may keep only "
            f"{share(theirs.interval[0])}.{earlier} {_to_settle(theirs, minimum)}"
        )


def proof(accuracy: Accuracy | None, minimum: float | None, task: TaskSpec) -> list[str]:
    """How sure it is that an accuracy meets its minimum."""
    if accuracy is None or accuracy.interval is None:
        return []
    if accuracy.is_estimate:
        return [
            f"Not proven: an estimate has an error of its own, about {estimate_error(task)}. "
            "Labels (--val) measure the accuracy."
        ]
    if minimum is None or accuracy.kept < minimum:
        return []
    scenes = accuracy.scenes or accuracy.samples
    of_scenes = f" of {scenes} scenes" * (scenes < 0.9 * accuracy.samples)
    basis = f"{accuracy.samples} labelled samples{of_scenes}"
    if accuracy.is_proven_at(minimum):
        return [f"Proven: on {basis}, the whole 90% interval meets {minimum:g}."]
    if accuracy.interval[0] >= minimum:
        return [f"Not proven: {basis} are too few. Proof needs {FEWEST_FOR_PROOF} different photos."]
    return [
        f"Not proven: {basis} are too few to tell if it keeps {minimum:g}. {_to_settle(accuracy, minimum)}"
    ]


def _to_settle(accuracy: Accuracy, minimum: float) -> str:
    if (needed := accuracy.samples_to_prove(minimum)) is None:
        return "More labelled photos would narrow the interval, but a value this near may never be proven."
    more = max(needed, FEWEST_ADVISED) if accuracy.is_estimate else max(needed - accuracy.samples, 1)
    return f"About {math.ceil(more / 50) * 50:,} more labelled photos would settle it."


def _accuracy_notes(ranking: Ranking) -> list[str]:
    unverified = [row.result.trial for row in ranking.built if not row.is_verified]
    fix = "`autotune show` says why, and `autotune resume` tries again."
    return [f"Unverified: {wording.trials(unverified)} built, but got no score. {fix}"] if unverified else []


def _measuring_notes(study: Study, ranking: Ranking) -> list[str]:
    if not study.measurements:
        return []
    last = study.measurements[-1]
    verb = "Measured" if any(row.is_measured for row in ranking.built) else "Tried"
    size = (ranking.winner.speed.latest if ranking.winner and ranking.winner.speed else last).batch_size
    lines = [f"{verb} on {last.host} ({last.chip}, HailoRT {last.runtime}) at batch size {size}."]
    if split := [row.result.trial for row in ranking.built if wording.fps_basis(row) == "parts"]:
        lines.append(
            f"The FPS of {wording.trials(split)} is computed: each part was measured alone, and the host "
            "steps were timed on the build machine."
        )
    if any(SMALLER_CHIP in m.disturbances for m in study.measurements if m.setup == last.setup):
        why = wording.DISTURBANCES[SMALLER_CHIP]
        lines.append(f"Note: {why}. A search with --arch {last.chip} would use the whole chip.")
    if any(measurement.setup != last.setup for measurement in study.measurements):
        lines.append(
            "Measurements from other devices or batch sizes are kept apart; `autotune show` lists them."
        )
    disturbed = defaultdict(list)
    for row in ranking.built:
        for why in wording.disturbances(row):
            disturbed[why].append(row.result.trial)
    return lines + [f"Warning: {wording.trials(trials)}: {why}." for why, trials in disturbed.items()]


def full_answer(study: Study, ranking: Ranking) -> list[str]:
    """All that is known of the result, and what can be typed next."""
    winner, lines = ranking.winner, answer_lines(study, ranking)
    lines += [*remedy_lines(study, ranking), *caveats(study, ranking)] if winner else caveats(study, ranking)
    if winner:
        lines += ["Next:", commands.export(study, ranking.goal)]
    if any(line.startswith(commands.resume(study)) for line in lines):
        return lines  # a second one would lack the flags that the first needs
    if is_cut_short(study):
        lines += [] if holder(study.path) else ["To continue:", commands.resume(study)]
    elif study.stop_reason and (study.stop_reason.code != "space" or study.stop_reason.limits_needed):
        lines += ["To search further:", commands.resume(study)]
    return lines


def is_cut_short(study: Study) -> bool:
    return study.stop_reason is None or study.stop_reason.code in ("interrupted", "fault")


def _since(moment: float) -> str:
    return format_seconds(max(0, time.time() - moment))


def activity_line(activity: Activity) -> str:
    who = "scoring in float" if activity.trial is None else f"trial {activity.trial}"
    silence = f", silent for {_since(activity.last_life)}" * (time.time() - activity.last_life > 60)
    return f"{who}: {activity.stage} for {_since(activity.since)}{silence}"


def progress_lines(progress: Progress) -> list[str]:
    total = f" of {progress.trials}" if progress.trials else ""
    left = format_seconds(max(0, progress.deadline - time.time()))
    lines = [
        f"{progress.name}: {progress.done}{total} trials done, {'at most ' if total else ''}{left} left",
        f"Best: {progress.best or 'nothing meets the goal yet'}",
    ]
    for activity in progress.activities:
        lines += [f"  {activity_line(activity)}", Verbatim(f"    {activity.variant}")]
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
    if is_cut_short(study):
        return [*lines, "To continue:", commands.resume(study)]
    return [
        *lines,
        "Next:",
        commands.export(study, ranking.goal) if ranking.winner else commands.command("rank", study),
    ]
