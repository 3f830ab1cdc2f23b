"""A study's trials, arranged for the rules and the forecasts."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from functools import cache, cached_property

from autotune.alls.commands import stage_of
from autotune.alls.settings import noise_analysis_policy, overriding_lines
from autotune.alls.syntax import parse
from autotune.diagnosis.kinds import kind_named
from autotune.executors.process import limit_value
from autotune.recipe import knobs
from autotune.recipe.knobs import Params
from autotune.recipe.repairs import NO_NOISE_ANALYSIS, NO_TUNING
from autotune.samplers.space import Pool, Space
from autotune.study.ranking import RankedTrial, rank
from autotune.study.reader import Study
from autotune.study.trial import TrialResult

Graph = tuple[str, str]


def is_exhaustive(params: Params) -> bool:
    return params[knobs.EFFORT] in knobs.EXHAUSTIVE_EFFORTS


@cache
def _affects_quantization(lines: str) -> bool:
    return any(stage_of(statement) == "optimize" for statement in parse(lines).statements)


class History:
    def __init__(self, study: Study) -> None:
        self.study, self.spec, self.goal = study, study.spec, study.spec.goal
        self.space, self.ranking = Space(study.spec), rank(study)
        self.pixel_shares = {
            size: self.spec.pixel_share(size) for size in self.space.labels[knobs.RESOLUTION]
        }
        extras = (knob for knob in self.spec.space if knob.startswith(knobs.EXTRA))
        self.quantization_knobs = (
            *knobs.QUANTIZATION,
            *(knob for knob in extras if any(map(_affects_quantization, self.spec.space[knob]))),
        )
        self.built = [row for row in self.ranking.rows if row.status == "ok"]
        self.built_graphs = {row.result.graph for row in self.built}
        self.running = [record for record in study.trials.values() if record.status == "running"]
        self.busy = {record.graph for record in self.running}
        ended = [row for row in self.ranking.rows if row.status != "interrupted" and row.result.counted]
        self.counted = len(ended) + len(self.running)
        self.ended = sorted(
            (row for row in ended if not self._limit_was_raised(row)), key=lambda row: row.result.trial
        )
        self.attempts = [*(row.result for row in self.ended), *self.running]

    def _limit_was_raised(self, row: RankedTrial) -> bool:
        limit = row.failure.limit if row.failure else None
        return limit is not None and limit_value(self.study.settings.limits, limit[0]) > limit[1] * 1.001

    def has_tried(self, params: Params) -> bool:
        """With the same repairs."""
        return any(record.params == params for record in self.attempts)

    @cached_property
    def taken(self) -> Pool:
        return self.space.coded([self.spec.baseline, *(record.params for record in self.attempts)])

    @cached_property
    def proven_pool(self) -> Pool:
        return self.space.coded({row.result.graph: row.result.params for row in self.built}.values())

    @cached_property
    def optimized(self) -> Pool:
        return self.space.coded(record.params for record in (*self.scored, *self.running))

    @cached_property
    def known_log_fps(self) -> dict[int, float]:
        """By trial, best first. Estimates are scaled to the device where it has measured any."""
        timed = [(row, row.fps) for row in self.built if row.fps]
        ratios = [
            fps / row.result.estimated_fps
            for row, fps in timed
            if row.is_measured and row.result.estimated_fps
        ]
        scale = statistics.median(ratios) if ratios else 1.0
        return {row.result.trial: math.log(fps if row.is_measured else fps * scale) for row, fps in timed}

    @cached_property
    def leader(self) -> RankedTrial | None:
        """The likely winner, which may still be waiting for the device."""
        winner = self.ranking.winner
        if winner is None or self.goal.maximize != "fps":
            return winner
        unmeasured = [row for row in self.built if row.meets_goal and not row.is_measured]
        return max(
            [winner, *unmeasured[:1]], key=lambda row: self.known_log_fps.get(row.result.trial, -math.inf)
        )

    @cached_property
    def unfinished(self) -> list[TrialResult]:
        """Trials that were cut short by something that no longer applies."""
        rows = (
            row for row in self.ranking.rows if row.status == "interrupted" or self._limit_was_raised(row)
        )
        return [
            row.result
            for row in rows
            if row.result.role != "screen" and not self.has_tried(row.result.params)
        ]

    def repair_helped(self, row: RankedTrial) -> bool:
        """It built where its parent failed, or met the floors that its parent missed."""
        parent = next((other for other in self.ended if other.result.trial == row.result.parent), None)
        if parent is None or row.status == "failed":
            return False
        return parent.status == "failed" or (
            row.status == "ok"
            and not row.accuracy_misses
            and (parent.status == "pruned" or bool(parent.accuracy_misses))
        )

    @cached_property
    def inherited_repairs(self) -> dict[Graph, list[str]]:
        """The repairs that helped, which later variants inherit. Most apply only to their own graph."""
        helped = [
            row.result
            for row in self.ended
            if row.result.repairs and row.result.parent is not None and self.repair_helped(row)
        ]
        everywhere = [NO_NOISE_ANALYSIS] if self._noise_analysis_is_to_blame(helped) else []
        cured: dict[Graph, list[str]] = defaultdict(everywhere.copy)
        for record in helped:
            left_out = (*cured[record.graph], NO_TUNING, NO_NOISE_ANALYSIS)
            cured[record.graph] += [repair for repair in record.repairs if repair not in left_out]
        return cured

    def _noise_analysis_is_to_blame(self, helped: list[TrialResult]) -> bool:
        """Any second try cures a chance crash, and SNR is too much to give up for one."""
        records = self.study.trials
        parents = [
            records[r.parent] for r in helped if r.parent is not None and NO_NOISE_ANALYSIS in r.repairs
        ]
        cured = [p.failure for p in parents if p.failure and NO_NOISE_ANALYSIS not in p.repairs]
        if any(kind_named(failure.kind).repeats for failure in cured):
            return True
        emulated = (parse(r.script) for r in records.values() if r.stage("emulate"))
        return len(cured) > 1 and "enabled" not in map(noise_analysis_policy, emulated)

    def has_own_tuning(self, record: TrialResult) -> bool:
        """Whether it kept lines that override its level, so that its time or failure may be theirs."""
        kept = record.is_baseline_or_its_repair and len(self.spec.space[knobs.LEVEL]) > 1
        return kept and bool(overriding_lines(parse(self.spec.script), record.params[knobs.LEVEL]))

    def is_current(self, record: TrialResult) -> bool:
        """Whether it has its graph's cures, and so still says what later variants will do."""
        return all(cure in record.repairs for cure in self.inherited_repairs[record.graph])

    @cached_property
    def failures(self) -> list[RankedTrial]:
        return [row for row in self.ended if row.failure and self.is_current(row.result)]

    @cached_property
    def scored(self) -> list[TrialResult]:
        """One for each quantization, which alone decides accuracy. The latest come first."""
        by_quantization: dict[tuple[str, ...], TrialResult] = {}
        for record in (row.result for row in reversed(self.ended)):
            if (record.agreement is not None or record.snr_by_output) and self.is_current(record):
                by_quantization.setdefault(
                    tuple(record.params[knob] for knob in self.quantization_knobs), record
                )
        return list(by_quantization.values())
