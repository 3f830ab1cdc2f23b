"""A study's variants and trials, arranged for the rules and the forecasts."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from operator import itemgetter

import numpy as np

from autotune.builder.config.schema import Goal
from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import END_NODES, OPTIMIZATION_LEVEL, RESOLUTION, Params
from autotune.builder.recipe.repairs import NO_NOISE_ANALYSIS, NO_TUNING, host_nodes
from autotune.builder.scoring.score import Score
from autotune.hailo.alls import settings
from autotune.hailo.alls.settings import noise_analysis_policy
from autotune.hailo.alls.syntax import parse
from autotune.hailo.diagnosis.causes import NOISE_ANALYSIS
from autotune.samplers.gaussian_process import Indices, Mask
from autotune.samplers.space import CodedSpace, Column, Points
from autotune.search.results.goal import SAME_DOUBT, accuracy_misses, safest_first, shortfall
from autotune.search.results.ranking import RankedTrial, rank
from autotune.search.rules.contexts import ContextForecast
from autotune.search.study.reader import Study
from autotune.search.study.spec import StudySpec
from autotune.search.study.trial import LAYERS_4BIT, SLOW, GraphKey, Proposal, TrialResult, name_of

_MOST_LISTED = 4000
_SAMPLED = 2000
_MOST_PARTS = 100  # a larger space is not used up by any search
LEAST_GAIN = 0.005  # of the minimum; a remedy that gains less did not help
TIMEOUTS = ("mapping_timeout", "stalled", "timeout")
LOWER_GOAL = "lower_goal"
_NEARLY_ALL = 0.98


class SearchSpace(CodedSpace):
    def __init__(self, spec: StudySpec) -> None:
        self.choices, self.labels, self._baseline = spec.space, spec.labels, spec.baseline
        super().__init__(Column(knob, labels) for knob, labels in self.labels.items())
        self._codes = {
            knob: {label: code for code, label in enumerate(each)} for knob, each in self.labels.items()
        }
        self.knobs = knobs.knobs_of(spec.space)
        self.cheapest_level = min(self.choices[knobs.OPTIMIZATION_LEVEL], key=int)

    def coded(self, settings: Iterable[Params]) -> Points:
        """A long study codes thousands of trials for each proposal, and here every choice is a string."""
        rows = list(settings)
        codes = [[known.get(row[knob], -1) for row in rows] for knob, known in self._codes.items()]
        return Points(self, np.array(codes, np.intp).T)

    def usual(self, knob: str) -> str:
        return self.nearest(self._baseline)[knob]

    def nearest(self, params: Params) -> dict[str, str]:
        return {
            knob: params[knob] if params[knob] in labels else labels[0]
            for knob, labels in self.choices.items()
        }

    def holds(self, params: Params) -> bool:
        return all(params[knob] in labels for knob, labels in self.choices.items()) and not knobs.conflict(
            params
        )

    def parts(
        self, leaders: Iterable[Params], random: np.random.Generator, fixed: Params
    ) -> Iterator[Points]:
        """Every legal variant with the `fixed` choices, in parts. Of a large space a sample comes first."""
        counts = [1 if knob in fixed else len(labels) for knob, labels in self.choices.items()]
        if math.prod(counts) <= _MOST_LISTED:
            yield self._legal(np.indices(counts).reshape(len(counts), -1).T, fixed)
            return
        near = (
            {**self.nearest(leader), knob: label}
            for leader in leaders
            for knob, labels in self.choices.items()
            for label in labels
        )
        one_away, sample = self.coded(near).codes, random.integers(counts, size=(_SAMPLED, len(counts)))
        two_away = (
            one_away[random.integers(len(one_away), size=_SAMPLED // 4)] if len(one_away) else sample[:0]
        )
        places = np.arange(len(two_away)), random.integers(len(counts), size=len(two_away))
        two_away[places] = sample[places]
        yield self._legal(np.vstack([one_away, two_away, sample]), fixed)
        everything = itertools.islice(itertools.product(*map(range, counts)), _MOST_PARTS * _MOST_LISTED)
        while part := list(itertools.islice(everything, _MOST_LISTED)):
            yield self._legal(np.array(part), fixed)

    def _legal(self, codes: Indices, fixed: Params) -> Points:
        points = Points(self, codes)
        for knob in self.columns.keys() & fixed:
            points = points.changed(knob, self.columns[knob].code(fixed[knob]))
        names, legal = knobs.legal_combinations(self.labels)
        return points[points.matches(self.coded({**self._baseline, **each} for each in legal), names)]


class QuantizationGroup:
    """Trials that are quantized alike, except for their level and their remedies."""

    def __init__(self, aim: Goal, trials: list[TrialResult]) -> None:
        self.aim, self.trials = aim, trials

    @cached_property
    def shortfalls(self) -> dict[int, float]:
        known = (
            (each.trial, shortfall(self.aim, each.score)) for each in self.trials if each.status != "failed"
        )
        return {trial: value for trial, value in known if value is not None}

    @cached_property
    def accurate(self) -> list[TrialResult]:
        return [result for result in self.trials if self.shortfalls.get(result.trial, 1) <= 0]

    @cached_property
    def best(self) -> TrialResult:
        """The most accurate trial, without remedies that did not help. Some trial must have a score."""
        return min(
            (result for result in self.trials if result.trial in self.shortfalls),
            key=lambda result: (
                self.shortfalls[result.trial] + LEAST_GAIN * len({*map(name_of, result.remedies)})
            ),
        )

    def helped(self, result: TrialResult) -> bool:
        ours = self.shortfalls.get(result.trial, math.inf)
        before = self.shortfalls.get(-1 if result.parent is None else result.parent, math.inf)
        return ours <= 0 or ours < before - LEAST_GAIN

    def at_level(self, params: Params) -> list[TrialResult]:
        return [each for each in self.trials if each.params[OPTIMIZATION_LEVEL] == params[OPTIMIZATION_LEVEL]]


class Families:
    def __init__(
        self, aim: Callable[[str], Goal], trials: Iterable[TrialResult], quantization_knobs: list[str]
    ) -> None:
        """`aim` gives the minimums that remedies try to reach at a resolution."""
        self._key = itemgetter(*(knob for knob in quantization_knobs if knob != OPTIMIZATION_LEVEL))
        grouped = defaultdict(list)
        for result in trials:
            grouped[self._key(result.params)].append(result)
        self._families = {key: QuantizationGroup(aim(own[0].resolution), own) for key, own in grouped.items()}

    @cached_property
    def scored(self) -> list[QuantizationGroup]:
        return [family for family in self._families.values() if family.shortfalls]

    def of(self, result: TrialResult) -> QuantizationGroup:
        return self._families[self._key(result.params)]

    def inherited(self, params: Params, teacher: TrialResult) -> list[str]:
        """The remedies that a new variant takes from `teacher`. Slow ones only where that work is cached."""
        is_alike = self._key(teacher.params) == self._key(params)
        same_level = teacher.params[OPTIMIZATION_LEVEL] == params[OPTIMIZATION_LEVEL]
        left_out = (*SLOW * (not (is_alike and same_level)), *[LAYERS_4BIT] * (not is_alike))
        return [remedy for remedy in teacher.remedies if name_of(remedy) not in left_out]


def is_exhaustive(params: Params) -> bool:
    return params[knobs.COMPILER_EFFORT] in settings.EXHAUSTIVE_EFFORTS


class History:
    def __init__(self, study: Study) -> None:
        self.study, self.spec, self.goal = study, study.spec, study.spec.goal
        self.space, self.ranking = SearchSpace(study.spec), rank(study, marks_front=False)
        self.pixel_shares = {
            size: self.spec.pixel_share(size) for size in self.space.labels[knobs.RESOLUTION]
        }
        self.quantization_knobs = [knob.name for knob in self.space.knobs if knob.affects != "compile"]
        self.built = [row for row in self.ranking.rows if row.status == "ok"]
        self.built_graphs = {row.result.graph for row in self.built}
        self.running = [result for result in study.trials.values() if result.status == "running"]
        self.busy = {result.graph for result in self.running}
        ended = [row for row in self.ranking.rows if row.status != "interrupted" and row.result.counted]
        self.counted = len(ended) + len(self.running)
        self.ended = sorted(
            (row for row in ended if not self._why_reopened(row)), key=lambda row: row.result.trial
        )
        self.misses = [result for result in study.trials.values() if result.is_miss]
        self.attempts = [*(row.result for row in self.ended), *self.running]

    def _why_reopened(self, row: RankedTrial) -> str | None:
        """The reason to try a trial again, if what ended it no longer applies."""
        result, limit = row.result, row.failure.limit if row.failure else None
        if limit and self.study.settings.limits.value(limit[0]) > limit[1] * 1.001:
            return "raised_limit"
        skipped = row.failure and row.failure.kind == "below_floor" and result.role != "screen"
        if skipped and not accuracy_misses(self.goal, result.score):
            return LOWER_GOAL
        return None

    def has_tried(self, params: Params) -> bool:
        """Whether a trial has or had these choices and repairs."""
        return any(result.params == params for result in self.attempts)

    def may_retry(self, result: TrialResult) -> bool:
        """Whether it is the only try of its choices, and failed in a way that need not repeat."""
        failure = result.failure if result.status == "failed" else None
        if failure is None or failure.meaning.repeats or failure.limit:
            return False
        return self._tries[itemgetter(*self.space.choices)(result.params)] == 1

    @cached_property
    def _tries(self) -> Counter[tuple[str, ...]]:
        knobs_of = itemgetter(*self.space.choices)
        return Counter(knobs_of(result.params) for result in self.attempts)

    @cached_property
    def taken(self) -> Points:
        """The variants that no sampler may propose."""
        tried = (result.params for result in self.attempts if not self.may_retry(result))
        return self.space.coded([self.spec.baseline, *tried])

    @cached_property
    def built_points(self) -> Points:
        return self.space.coded({row.result.graph: row.result.params for row in self.built}.values())

    def is_proven(self, points: Points) -> Mask:
        """Which variants have end nodes that have built at a size as large as theirs."""
        largest: dict[str, float] = defaultdict(float)
        for size, cut in self.built_graphs:
            largest[cut] = max(largest[cut], self.pixel_shares[size])
        return points.values(RESOLUTION, self.pixel_shares.get) <= points.values(
            END_NODES, largest.__getitem__
        )

    @cached_property
    def contexts(self) -> ContextForecast:
        return ContextForecast(self)

    @cached_property
    def optimized(self) -> Points:
        return self.space.coded(result.params for result in (*self.scored, *self.running, *self.misses))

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
        if winner is None or not self.goal.wants_speed:
            return winner
        meeting = [row for row in self.built if row.meets_goal and row.is_verified == winner.is_verified]
        safest = sorted(safest_first(meeting)[0], key=lambda row: row.rank or 0)
        first_of_each = {row.is_measured: row for row in reversed(safest)}.values()
        return max(
            reversed(first_of_each), key=lambda row: self.known_log_fps.get(row.result.trial, -math.inf)
        )

    @cached_property
    def lower_end_to_win(self) -> float:
        """What an interval must reach, for its trial to compete with the leader on speed."""
        doubt = self.leader.doubt if self.leader else 0
        return (self.goal.min_accuracy_kept or 0) - (doubt and doubt + SAME_DOUBT)

    def kept_to_win(self, resolution: str) -> float:
        """The value that gives such an interval on all the samples. A new size adds to its width."""
        minimum, count, leader = self.goal.min_accuracy_kept or 0, self.spec.held_out_count, self.leader
        if not (leader and (ours := leader.score.accuracy)) or not self.goal.wants_speed:
            return minimum
        if resolution == leader.result.resolution:
            return max(minimum, min(ours.kept, self.lower_end_to_win + ours.margin(count)))
        resized = self.study.float_scores.get(resolution, Score()).accuracy
        return max(
            minimum, self.lower_end_to_win + max(ours.margin(count), resized.margin(count) if resized else 0)
        )

    def unfinished(self) -> Iterator[Proposal]:
        """The trials that were interrupted, or ended by something that no longer applies."""
        for row in self.ranking.rows:
            reason = self._why_reopened(row)
            if (reason or row.status == "interrupted") and not self.has_tried(row.result.params):
                again = row.result.proposal()
                if reason and again.role not in ("baseline", "probe"):
                    again.role, again.reason = "retry", reason
                if again.role != "screen" and not row.result.outdated:
                    yield again

    @cached_property
    def _ended_by_trial(self) -> dict[int | None, RankedTrial]:
        return {row.result.trial: row for row in self.ended}

    def repair_helped(self, row: RankedTrial) -> bool:
        """It built where its parent failed, or met the minimums that its parent missed."""
        if row.result.role == "reused":
            return row.status == "ok"
        parent = self._ended_by_trial.get(row.result.parent)
        if parent is None or row.status == "failed":
            return False
        return parent.status == "failed" or (
            row.status == "ok"
            and not row.accuracy_misses
            and (parent.status == "pruned" or bool(parent.accuracy_misses))
        )

    @cached_property
    def inherited_repairs(self) -> dict[GraphKey, list[str]]:
        """The repairs that helped, which later variants inherit. Most apply only to their own graph."""
        helped = [row.result for row in self.ended if row.result.repairs and self.repair_helped(row)]
        everywhere = [NO_NOISE_ANALYSIS] if self._noise_analysis_is_to_blame(helped) else []
        fixed: dict[GraphKey, list[str]] = defaultdict(everywhere.copy)
        for result in helped:
            left_out = (*fixed[result.graph], NO_TUNING, NO_NOISE_ANALYSIS)
            fixed[result.graph] += [repair for repair in result.repairs if repair not in left_out]
            for size in self.spec.space[RESOLUTION]:  # a refused node is refused at every resolution
                own = fixed[size, result.graph[1]]
                own += [repair for repair in result.repairs if host_nodes([repair]) and repair not in own]
        return fixed

    def _noise_analysis_is_to_blame(self, helped: list[TrialResult]) -> bool:
        """Whether the noise analysis must be switched off everywhere."""
        # Any second try gets past a chance crash, so one is not enough to give up the SNR.
        records = self.study.trials
        parents = [
            records[r.parent] for r in helped if r.parent is not None and NO_NOISE_ANALYSIS in r.repairs
        ]
        fixed = [p.failure for p in parents if p.failure and NO_NOISE_ANALYSIS not in p.repairs]
        if any(failure.meaning.repeats or failure.cause == NOISE_ANALYSIS for failure in fixed):
            return True
        emulated = (parse(r.script) for r in records.values() if r.stage("emulate"))
        return len(fixed) > 1 and "enabled" not in map(noise_analysis_policy, emulated)

    @cached_property
    def families(self) -> Families:
        return Families(cache(self._aim), self.attempts, self.quantization_knobs)

    def float_accuracy(self, resolution: str) -> float:
        """On the scale of `main_accuracy`. It is 1 for a resolution that has no score."""
        score = self.study.float_scores.get(resolution)
        value = (score.accuracy_kept if self.spec.accuracy else score.agreement) if score else None
        return 1 if value is None else value

    def _aim(self, resolution: str) -> Goal:
        """Where accuracy is maximized, meeting the minimum is no reason to stop."""
        if self.goal.wants_speed or self.leader is None:
            return self.goal
        key = "min_accuracy_kept" if self.spec.accuracy else "min_agreement"
        wanted = max(getattr(self.goal, key) or 0, _NEARLY_ALL * self.float_accuracy(resolution))
        return self.goal.model_copy(update={key: wanted})

    @cached_property
    def fastest_accurate(self) -> TrialResult | None:
        """The leader, or else the fastest trial that meets the minimums on accuracy."""
        accurate = (row for row in self.built if not row.accuracy_misses)
        row = self.leader or max(accurate, key=lambda row: row.fps or 0, default=None)
        return row.result if row else None

    @cached_property
    def most_accurate(self) -> QuantizationGroup | None:
        """Of the families with the least compression, the one that comes closest to the minimums."""
        return min(
            self.families.scored,
            key=lambda each: (
                int(each.best.params[knobs.COMPRESSION_LEVEL]),
                each.shortfalls[each.best.trial],
            ),
            default=None,
        )

    def inherited_remedies(self, params: Params) -> list[str]:
        """What one variant has learnt carries over to the others."""
        if not self.spec.remedies:
            return []
        teacher = self.fastest_accurate or (self.most_accurate.best if self.most_accurate else None)
        return self.families.inherited(params, teacher) if teacher and teacher.remedies else []

    def is_current(self, result: TrialResult) -> bool:
        """Whether it has its graph's repairs, and so still says what later variants will do."""
        return all(repair in result.repairs for repair in self.inherited_repairs[result.graph])

    @cached_property
    def failures(self) -> list[RankedTrial]:
        return [
            row for row in self.ended if row.failure and self.is_current(row.result) and self._is_usual(row)
        ]

    @cached_property
    def timeouts(self) -> Counter[GraphKey]:
        return Counter(
            row.result.graph for row in self.failures if row.failure and row.failure.kind in TIMEOUTS
        )

    def _is_usual(self, row: RankedTrial) -> bool:
        """Whether later variants will have its repairs and remedies, where those matter to how it ended."""
        result = row.result
        if result.role == "reused" and not set(result.repairs) <= set(self.inherited_repairs[result.graph]):
            return False  # the earlier model's repairs may be the cause
        own, later = set(result.remedies), set(self.inherited_remedies(result.params))
        return own <= later if row.status == "failed" else own >= later

    @cached_property
    def scored(self) -> list[TrialResult]:
        """One for each quantization, which alone decides accuracy. The latest come first."""
        by_quantization: dict[tuple[str, ...], TrialResult] = {}
        quantization_of = itemgetter(*self.quantization_knobs)
        for result in (*(row.result for row in reversed(self.ended)), *self.misses):
            if (key := quantization_of(result.params)) in by_quantization:
                continue
            is_usual = set(result.remedies) == set(self.inherited_remedies(result.params))
            if (
                (result.score.agreement is not None or result.score.snr_by_output)
                and self.is_current(result)
                and is_usual
            ):
                by_quantization[key] = result
        return list(by_quantization.values())
