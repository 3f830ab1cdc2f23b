"""What is known about this compiler: what to rule out, what to repair, and how to start and finish."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from autotune.alls import settings
from autotune.alls.commands import placements
from autotune.alls.syntax import parse
from autotune.diagnosis.explanation import LOW_SNR_DB
from autotune.diagnosis.kinds import kind_named
from autotune.recipe import knobs, repairs
from autotune.recipe.knobs import CAPS, COMPRESSION, CUT, EFFORT, FPS_TARGET, LEVEL, RESOLUTION
from autotune.samplers.gaussian_process import Mask
from autotune.samplers.space import Pool
from autotune.search.forecast import mean_cap
from autotune.search.history import History, is_exhaustive
from autotune.study.goal import rounded_down
from autotune.study.ranking import RankedTrial
from autotune.study.trial import REPAIR, Failure, Proposal, TrialResult

_STRIKES = 3  # a crash may not repeat, so it takes this many to rule out a graph that has never built
_TRIES_OF_A_REPAIR = 2
_BEST_CAP = 0.9
_TIMEOUTS = ("mapping_timeout", "stalled", "timeout")


@dataclass(frozen=True)
class Ban:
    family: Mapping[str, Collection[str]]  # variants with one of these choices for each of these knobs
    why: str

    def covers(self, pool: Pool) -> Mask:
        return np.asarray(np.all([pool.has(knob, labels) for knob, labels in self.family.items()], axis=0))


def _like(record: TrialResult, names: Iterable[str]) -> dict[str, Collection[str]]:
    return {knob: (record.params[knob],) for knob in names}


def _graph_words(record: TrialResult) -> str:
    return "at {}, cut {}".format(*record.graph)


# What to rule out.


def sizes_that_miss_in_float(history: History) -> Iterator[Ban]:
    floor = history.goal.min_agreement
    for size, screen in history.study.float_scores.items():
        if screen.failure:
            yield Ban({RESOLUTION: (size,)}, f"Size {size}: {screen.failure.summary}")
        elif (
            size != history.spec.native
            and screen.agreement is not None
            and floor
            and screen.agreement < floor
        ):
            why = f"agreement is {rounded_down(screen.agreement, 3)} before quantization, under {floor:g}"
            yield Ban({RESOLUTION: (size,)}, f"Size {size}: {why}.")


def families_of_failures(history: History) -> Iterator[Ban]:
    """A timeout or a single crash in compiling bans nothing: it only lowers the odds of its neighbours."""
    strikes = Counter[tuple[object, ...]]()
    for record, failure in (
        (row.result, row.failure) for row in history.failures if row.status == "failed" and row.failure
    ):
        kind, cut = kind_named(failure.kind), record.params[CUT]
        why = f"trial {record.trial} failed with {failure.kind}."
        strikes[record.graph, failure.kind] += 1
        certain = kind.repeats or strikes[record.graph, failure.kind] >= _STRIKES
        if (
            failure.stage == "parse"
            and kind.repeats
            and all(cut != built for _, built in history.built_graphs)
        ):
            yield Ban(_like(record, [CUT]), f"Cut {cut}: {why}")
        elif failure.stage == "parse" or (
            kind.depends_on == "graph" and certain and record.graph not in history.built_graphs
        ):
            yield Ban(_like(record, knobs.GRAPH), f"Everything {_graph_words(record)}: {why}")
        elif record.stage("compile"):
            if kind.repeats:
                yield Ban(
                    _like(record, set(history.spec.space) - {LEVEL}),
                    f"The same compile at other levels: {why}",
                )
        elif not history.has_own_tuning(record) and (
            certain or failure.limit or strikes[record.graph, failure.kind] > 1
        ):
            levels = f"Level {record.params[LEVEL]} with compression {record.params[COMPRESSION]}"
            yield Ban(_like(record, history.quantization_knobs), f"{levels} {_graph_words(record)}: {why}")


def scripts_that_are_refused(history: History) -> Iterator[Ban]:
    """Refused twice, under different knobs, and never accepted: the fault is in the user's own lines."""
    extras = [knob for knob in history.spec.space if knob.startswith(knobs.EXTRA)]
    refused: dict[tuple[str, ...], list[TrialResult]] = {}
    for row in history.failures:
        if row.failure and row.failure.kind == "script_syntax":
            refused.setdefault(tuple(row.result.params[knob] for knob in extras), []).append(row.result)
    for row in history.built:
        refused.pop(tuple(row.result.params[knob] for knob in extras), None)
    for first, *again in refused.values():
        if again:
            why = f"Every variant with the lines of trial {first.trial}: the compiler refuses one of them."
            yield Ban({**_like(first, extras), CUT: history.space.labels[CUT]}, why)


def misses_beyond_repair(history: History) -> Iterator[Ban]:
    """Levels are alternative methods, so a miss says nothing of the others once any of them has passed."""
    choices = history.space.choices
    accurate = history.space.coded(row.result.params for row in history.built if not row.accuracy_misses)
    for record in (row.result for row in history.failures if row.status == "pruned"):
        level, compression = record.params[LEVEL], record.params[COMPRESSION]
        exact = _like(record, history.quantization_knobs)
        wide = exact | {
            LEVEL: [other for other in choices[LEVEL] if int(other) <= int(level)],
            COMPRESSION: [other for other in choices[COMPRESSION] if int(other) >= int(compression)],
        }
        why = f"{_graph_words(record)}: trial {record.trial} missed the floor at level {level}."
        ban = Ban(wide, f"Compression {compression} and up {why}")
        yield (
            Ban(exact, f"Level {level} with compression {compression} {why}")
            if ban.covers(accurate).any()
            else ban
        )


def knobs_that_the_compiler_ignores(history: History) -> Iterator[Ban]:
    choices, built = history.space.choices, [row.result for row in history.built]
    targets = set(choices[FPS_TARGET]) - {
        "none" if "none" in choices[FPS_TARGET] else history.space.usual(FPS_TARGET)
    }
    single = {record.graph for record in built if record.contexts == 1}
    several = {
        record.graph: record for record in built if (record.contexts or 0) > 1 and record.graph not in single
    }
    for record in several.values() if targets else ():
        why = f"FPS targets {_graph_words(record)}: the compiler ignores them on several contexts."
        yield Ban({**_like(record, knobs.GRAPH), FPS_TARGET: targets}, why)
    if {record.share_4bit for record in history.scored if record.params[COMPRESSION] != "0"} - {None} == {0}:
        compressed = sorted(choices[COMPRESSION], key=int)[1:]
        yield Ban({COMPRESSION: compressed}, "Compression: the compiler left every weight at 8 bits.")


BANS = (
    sizes_that_miss_in_float,
    families_of_failures,
    scripts_that_are_refused,
    misses_beyond_repair,
    knobs_that_the_compiler_ignores,
)


# What to repair. A change must stay inside the space, so a knob that the user fixed is never overridden.


def _cure_for(history: History, record: TrialResult, failure: Failure) -> tuple[dict[str, str], str] | None:
    choices, kind = history.space.choices, failure.kind
    if kind in ("compiler_crash", "script_invalid_reference", "unknown") and placements(parse(record.script)):
        return {REPAIR: repairs.NO_PLACEMENTS}, "drop the placement lines"
    if failure.stage == "parse":
        failed = {
            row.result.params[CUT] for row in history.failures if row.failure and row.failure.stage == "parse"
        }
        cut = next((cut for cut in choices[CUT] if cut not in failed), None)
        return ({CUT: cut}, "try the next cut") if cut and not history.built_graphs else None
    unexplained = kind in ("compiler_crash", "unknown", "script_syntax") and not record.stage("emulate")
    if (
        unexplained
        and settings.noise_analysis_policy(parse(record.script)) == "enabled"
        and settings.noise_analysis_policy(parse(history.spec.script)) is None
    ):
        return {REPAIR: repairs.NO_NOISE_ANALYSIS}, "do without the noise analysis"
    if kind == "gpu_out_of_memory":
        return {REPAIR: repairs.SMALL_BATCH}, "use a smaller batch"
    if kind == "quant_shift_delta" and failure.layer and "pool" in failure.layer:
        return {
            REPAIR: f"{repairs.POOL_REDUCTION}:{failure.layer.rpartition('/')[2]}"
        }, "reduce the pool in steps"
    if failure.stage != "compile" or (record.graph in history.built_graphs and record.role != "baseline"):
        return None  # where the graph builds with other settings, this failure is cheaper to avoid
    if kind in _TIMEOUTS and not is_exhaustive(record.params):
        if parse(record.script).setting("context_switch_param", "mode") in (None, "allowed"):
            return {REPAIR: repairs.FORCED_CONTEXTS}, "force several contexts"
        return {EFFORT: "0"}, "lower the compiler's effort"
    higher = [caps for caps in choices[CAPS] if mean_cap(caps) > mean_cap(record.params[CAPS])]
    if kind in ("context_io_overflow", "no_valid_partition") and higher and not is_exhaustive(record.params):
        return {CAPS: min(higher, key=lambda caps: abs(mean_cap(caps) - _BEST_CAP))}, "raise the caps"
    return None


def _cure_for_weak_output(history: History, row: RankedTrial) -> tuple[dict[str, str], str] | None:
    record, leader = row.result, history.leader
    weak = record.snr_db is not None and record.snr_db < max(LOW_SNR_DB, history.goal.min_snr_db or 0)
    contends = (
        leader is None or leader is row or (record.estimated_fps or 0) > (leader.result.estimated_fps or 0)
    )
    if weak and contends and record.weakest_layer:
        return {REPAIR: f"{repairs.SIXTEEN_BITS}:{record.weakest_layer}"}, "give the weakest output 16 bits"
    return None


def repairs_to_try(history: History) -> Iterator[Proposal]:
    repaired = {record.parent for record in history.attempts}
    tried = [row for row in history.ended if row.result.role == "repair"]
    in_vain = Counter(row.result.why for row in tried if not history.repair_helped(row))
    for row in history.ended:
        record = row.result
        if record.trial in repaired or not history.is_current(record):
            continue
        cure = (
            _cure_for(history, record, row.failure)
            if row.status == "failed" and row.failure
            else _cure_for_weak_output(history, row)
        )
        if cure and (in_vain[cure[1]] < _TRIES_OF_A_REPAIR or CUT in cure[0]):
            params = history.space.nearest(record.params) | cure[0]
            if applied := dict.fromkeys(filter(None, [*record.repairs, params.get(REPAIR)])):
                params[REPAIR] = "+".join(applied)
            if history.space.holds(params) and not history.has_tried(params):
                yield Proposal(
                    params=params,
                    role="repair",
                    why=cure[1],
                    parent=record.trial,
                    keeps_tuning=record.is_baseline_or_its_repair,
                )


# What to start and to finish with.


def probe_for_baseline(history: History) -> Proposal | None:
    """A cheap build of a costly baseline's graph. It avoids `max`, which would hide a failing layer."""
    spec, space = history.spec, history.space
    params = {**spec.baseline, LEVEL: min(space.cheapest_level, spec.baseline[LEVEL], key=int)}
    if is_exhaustive(params):
        params[EFFORT] = next(
            (effort for effort in ("1", "0") if effort in space.choices[EFFORT]), params[EFFORT]
        )
    if params == spec.baseline:
        tuned = any(line.word("policy") != "disabled" for line in parse(spec.script).find(settings.TUNING))
        if not tuned or len(space.choices[LEVEL]) == 1:
            return None
        params[REPAIR] = repairs.NO_TUNING
    return Proposal(
        params=params, role="probe", why="see that the graph builds before paying for the baseline"
    )


def finishing_moves(history: History, best_level: str) -> Iterator[Proposal]:
    if history.leader is None:
        return
    leader = history.leader.result
    params = history.space.nearest(leader.params)
    if int(best_level) > int(leader.params[LEVEL]):
        yield Proposal(
            params={**params, LEVEL: best_level}, role="polish", why="bring the best up to full accuracy"
        )
    with_max = {**params, EFFORT: "max", CAPS: "default", FPS_TARGET: "none"}
    done = any(
        r.role == "max" or (is_exhaustive(r.params) and r.graph == leader.graph) for r in history.attempts
    )
    if history.space.holds(with_max) and not done:
        yield Proposal(params=with_max, role="max", why="compare with the compiler's own exhaustive search")
