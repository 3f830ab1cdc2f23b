"""Failures grouped by cause, and what to say of a search without a winner."""

import math
from collections import defaultdict
from dataclasses import dataclass

from autotune.builder.config.schema import Goal
from autotune.builder.recipe import knobs
from autotune.builder.stages.stage import Failure
from autotune.hailo.alls import settings
from autotune.hailo.diagnosis.explanation import LOW_SNR_DB
from autotune.hailo.diagnosis.kinds import Change, Fix
from autotune.hailo.sandbox.process import memory_bytes
from autotune.output.text import commands, on_chip, wording
from autotune.output.text.remedies import left_to_try, remedy_lines, suspects
from autotune.search.results.goal import UNCHECKED
from autotune.search.results.goal import minimums as goal_minimums
from autotune.search.results.ranking import RankedTrial, Ranking, check_trial
from autotune.search.study.reader import Study

_MOST_RULED_OUT = 8
_BROKEN = 0.2  # an agreement that calls for a look at the causes, not for a wider search
_LAST_RESORT = Fix(
    "no usual fix is left. Change the graph: another resolution, other end nodes or another model."
)


@dataclass(frozen=True)
class FailureGroup:
    kind: str
    cases: dict[int, Failure]  # by trial; those that really ran come first

    @property
    def example(self) -> int:
        return next(iter(self.cases))

    @property
    def failure(self) -> Failure:
        return self.cases[self.example]

    def is_screen(self, study: Study) -> bool:
        """Whether it only ruled out resolutions, which the stop reason lists too."""
        return all(study.trials[trial].role == "screen" for trial in self.cases)

    @property
    def advice(self) -> list[str]:
        return advice_for(self.failure)

    @property
    def trials_by_summary(self) -> dict[str, list[int]]:
        """One kind may strike at several layers or sizes."""
        found = defaultdict(list)
        for trial, failure in self.cases.items():
            found[failure.summary].append(trial)
        return found


def advice_for(failure: Failure) -> list[str]:
    raised = (
        [f"Raise the limit: `autotune resume STUDY --limit {raised_limit(failure)}`."]
        if failure.limit
        else []
    )
    return [*raised, *failure.meaning.advice]


def raised_limit(failure: Failure) -> str:
    """Twice the limit that stopped it, as --limit takes it."""
    assert failure.limit
    name, value = failure.limit
    if name == "memory":
        whole = memory_bytes("100%")  # a limit beyond that would protect nothing
        return f"{name}={math.ceil((whole if value < whole < 2 * value else 2 * value) / 2**20)}MB"
    return (
        f"{name}={math.ceil(2 * value / 3600)}h" if value > 1800 else f"{name}={math.ceil(2 * value / 60)}m"
    )


def causes(ranking: Ranking) -> list[FailureGroup]:
    """Real failures before rules, and the commonest first."""
    by_kind: dict[str, dict[int, Failure]] = defaultdict(dict)
    for row in sorted(ranking.rows, key=lambda row: (row.status != "failed", row.result.trial)):
        if row.failure and not row.result.is_miss:
            by_kind[row.failure.kind][row.result.trial] = row.failure
    found = [FailureGroup(kind, cases) for kind, cases in by_kind.items()]
    return sorted(found, key=lambda cause: (cause.kind == "below_floor", -len(cause.cases)))


def closest(ranking: Ranking) -> RankedTrial | None:
    """Of the trials that built, the one that comes nearest to the goal. A slow one beats a wrong one."""

    def distance(row: RankedTrial) -> tuple[bool, int, float]:
        nearness = row.score.main_accuracy if row.accuracy_misses else row.fps
        return bool(row.accuracy_misses), len(row.misses), -(nearness or 0)

    return min(ranking.built, key=distance, default=None)


def _rejected(ranking: Ranking) -> int:
    """How many HEFs built, and failed only on the device."""
    return sum(row.status == "failed" and row.result.status == "ok" and not row.chip for row in ranking.rows)


def no_winner_lines(study: Study, ranking: Ranking) -> list[str]:
    if unverified := on_chip.all_mismatch(study, ranking):
        return unverified
    lines, found = what_happened(study, ranking), causes(ranking)
    ruled_out = study.stop_reason.ruled_out if study.stop_reason else []
    if listed := [each for each in found if not (ruled_out and each.is_screen(study))]:
        lines.append("Causes:")
        lines += [f"  {each.kind} ({wording.trials(each.cases)}): {each.failure.summary}" for each in listed]
    if ruled_out:
        lines += ["Ruled out:", *(f"  {why}" for why in ruled_out[:_MOST_RULED_OUT])]
    if len(ruled_out) > _MOST_RULED_OUT:
        lines.append(f"  and {len(ruled_out) - _MOST_RULED_OUT} more.")
    return [
        *lines,
        *remedy_lines(study, ranking),
        *on_chip.untried_repair(study, ranking),
        *next_step(study, ranking),
    ]


def what_happened(study: Study, ranking: Ranking) -> list[str]:
    if nearest := closest(ranking):
        return [
            "No trial meets the goal.",
            f"{len(ranking.built)} built. The closest is trial {nearest.result.trial}: "
            f"{' and '.join(nearest.misses)}.",
        ]
    if rejected := _rejected(ranking):
        size = study.measurements[-1].batch_size
        return [f"No trial meets the goal: {rejected} built, but the device ran none at batch size {size}."]
    return ["No trial meets the goal: nothing built." if causes(ranking) else "No trial has finished."]


def next_step(study: Study, ranking: Ranking) -> list[str]:
    """For a search without a winner: a sentence, and then any commands."""
    if study.stop_reason and study.stop_reason.limits_needed:
        return ["Next step: raise the limit, to try the slower variants:", commands.resume(study)]
    if nearest := closest(ranking):
        return _step_from_a_miss(study, ranking, nearest)
    return _step_from_failure(study, ranking, causes(ranking))


def _step_from_a_miss(study: Study, ranking: Ranking, nearest: RankedTrial) -> list[str]:
    goal = ranking.goal
    if not nearest.is_verified:
        return [
            "Next step: find why scoring failed. Or export an unverified HEF, and check it yourself:",
            commands.command("show", study, nearest.result.trial),
            commands.command("export", study, "-o", "unverified", "--trial", nearest.result.trial),
        ]
    if nearest.misses == [UNCHECKED]:
        return [
            f"{on_chip.checked(nearest)} Next step: check it again, or export it unverified:",
            commands.measure(study),
            commands.command("export", study, "-o", "unverified", "--trial", nearest.result.trial),
        ]
    lacks_value = nearest.fps is None or goal.max_latency_ms is not None
    if lacks_value and any(row is nearest for row in ranking.unmeasured_rivals):
        return [
            "Next step: measure on a device, which gives the value that the goal needs.",
            commands.measure(study),
        ]
    if (
        nearest.score.agreement is not None
        and nearest.score.agreement < _BROKEN
        and not (goal.score_command or suspects(study))
    ):
        return _step_from_no_agreement(study, nearest)
    is_only_inaccurate = len(nearest.accuracy_misses) == len(nearest.misses)
    if is_only_inaccurate and study.spec.remedies and study.stop_reason and study.stop_reason.code != "space":
        return ["Next step: more trials try remedies for the accuracy:", commands.resume(study)]
    if is_only_inaccurate:
        fix = left_to_try(study, ranking) or "More real photos, a higher level or a larger resolution help."
    else:
        fix = "A smaller resolution or more compression gives more speed."
    lowered = _lowered_to(goal, nearest)
    if not check_trial(study.spec, lowered, nearest.result, nearest.speed).meets_goal:
        # No flag changes a ceiling on latency or contexts.
        accept = commands.command("export", study, "-o", "closest", "--trial", nearest.result.trial)
    else:
        accept = commands.command("rank", study, *commands.goal_flags(study, lowered))
    return [f"Next step: {fix} Or accept the closest:", accept]


def _step_from_no_agreement(study: Study, nearest: RankedTrial) -> list[str]:
    """SNR compares the quantized network with the same network in float, so a wrong input leaves it high."""
    snr_db = nearest.score.snr_db
    if snr_db is not None and snr_db < LOW_SNR_DB:
        why = f"8 bits wreck this model (SNR {snr_db:.1f} dB). More trials try 16 bits and higher levels"
        return [f"Next step: {why}:", commands.resume(study)]
    return [
        "Next step: the input or the decoding is probably wrong. Check the script's normalization, "
        "input_conversion, output activations and NMS file:",
        commands.command("show", study, nearest.result.trial),
    ]


def _lowered_to(goal: Goal, row: RankedTrial) -> Goal:
    """The goal with each minimum that the row misses brought down to it."""

    def lowered(minimum: float | None, value: float | None, steps: int) -> float | None:
        if minimum is None or value is None:
            return None
        return minimum if value >= minimum else math.floor(value * steps) / steps

    minimums = {
        "min_accuracy_kept": lowered(goal.min_accuracy_kept, row.score.accuracy_kept, 1000),
        "min_agreement": lowered(goal.min_agreement, row.score.agreement, 1000),
        "min_snr_db": lowered(goal.min_snr_db, row.score.snr_db, 10),
        "min_fps": lowered(goal.min_fps, row.fps, 10),
    }
    return goal.model_copy(update=minimums)


def _untried_fix(study: Study, cause: FailureGroup) -> Fix:
    """The first fix that the failed trials have not already tried."""
    tried = [study.trials[trial].params for trial in cause.cases]
    caps = [cap for params in tried for cap in knobs.utilization_of(params[knobs.MAX_UTILIZATION]).values()]
    was_tried: dict[Change | None, bool] = {
        "end_at_heads": any(params[knobs.END_NODES] == "heads" for params in tried),
        "no_exhaustive_effort": any(
            params[knobs.COMPILER_EFFORT] not in settings.EXHAUSTIVE_EFFORTS for params in tried
        ),
        "raise_max_utilization": max(caps, default=0) >= 0.9,
    }
    return next((fix for fix in cause.failure.meaning.fixes if not was_tried.get(fix.change)), _LAST_RESORT)


def _step_from_failure(study: Study, ranking: Ranking, found: list[FailureGroup]) -> list[str]:
    if study.stop_reason and study.stop_reason.code == "fault":
        return []  # the fault's own message holds the fix
    if _rejected(ranking):
        worked = next((m.batch_size for m in reversed(study.measurements) if m.fps), 1)
        again = commands.measure(study, "--batch-size", worked)
        return ["Next step: follow the device's advice above, and measure again:", again]
    if found and found[0].failure.limit:
        return [
            "Next step: raise the limit that stopped it:",
            commands.resume(study, "--limit", raised_limit(found[0].failure)),
        ]
    if found and found[0].kind != "below_floor":
        fix = _untried_fix(study, found[0])
        return [
            f"Next step: {fix.text} ({'A confirmed fix.' if fix.confirmed else 'Not confirmed.'})",
            "For the log lines and all the advice:",
            commands.command("show", study, found[0].example),
        ]
    if study.stop_reason is None or study.stop_reason.code == "interrupted":
        return []
    if found:
        flags = []
        for metric, minimum in goal_minimums(ranking.goal).items():
            best = max((row.score.value(metric) or 0 for row in ranking.rows), default=0)
            flags.append(f"--min-{metric.replace('_', '-')}={min(minimum, math.floor(best * 100) / 100):g}")
        lower = commands.resume(study, *flags)
        return [
            "Next step: search larger resolutions or higher optimization levels, or lower the goal:",
            lower,
        ]
    return ["Next step: give the search more time.", commands.resume(study)]
