"""Choosing the next variant, from the study alone: a resumed search goes on as an unbroken one would."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from autotune.recipe import knobs
from autotune.recipe.knobs import EFFORT, LEVEL, Params
from autotune.samplers.gaussian_process import Array, Mask
from autotune.samplers.space import Pool
from autotune.search import rules
from autotune.search.acquisition_score import worth
from autotune.search.durations import Durations
from autotune.search.history import History
from autotune.study.reader import Study
from autotune.study.trial import REPAIR, Proposal

_MARGIN = 1.2  # on a duration that must fit in the time left
_FEWEST_TRIALS_TO_FINISH = 6  # a shorter search has none to spare
_FINISHING_MOVES = 2
_JITTER = 0.05  # lets the seed choose among variants of nearly equal worth


class Planner:
    def __init__(self, study: Study, seconds_left: float) -> None:
        self.history = history = History(study)
        self.space, self.seconds_left = history.space, seconds_left
        self.durations, self.bans = Durations(history), self.find_bans()
        self.trials = study.settings.budget.trials or math.inf
        self.trials_left = self.trials - history.counted
        self.short_of_time = False
        self.too_slow: dict[str, float] = {}  # by stage, the longest forecast that is over its limit
        self._baseline_is_due = not any(record.role == "baseline" for record in history.attempts)

    def find_bans(self) -> list[rules.Ban]:
        return [ban for rule in rules.BANS for ban in rule(self.history)]

    def next_variant(self) -> Proposal | None:
        """None when nothing can start now."""
        if self.trials_left <= 0:
            return None
        variant = next((v for v in self.obligations() if self._fits(self.space.coded([v.params]))[0]), None)
        last_trial_is_reserved = self._baseline_is_due and self.trials_left == 1 and self.history.running
        if variant is None and not last_trial_is_reserved:
            variant = self._by_choice()
        if variant and variant.role not in ("baseline", "probe"):
            variant.skip_compile_if_inaccurate = int(variant.params[LEVEL]) >= int(
                self._best_level(variant.params)
            )
        return variant

    def obligations(self) -> Iterator[Proposal]:
        history = self.history
        for record in history.unfinished:
            again = Proposal(**record.model_dump(include=set(Proposal.model_fields)))
            if record.status == "failed" and record.role not in ("baseline", "probe"):
                again.role, again.why = "retry", f"the limit that stopped trial {record.trial} was raised"
            yield again
        baseline = Proposal(params=history.spec.baseline, role="baseline")
        probe = rules.probe_for_baseline(history) if self._baseline_is_due else None
        possible = self._baseline_is_due and not self._banned(self.space.coded([baseline.params]))[0]
        unblocked = self._baseline_is_due and (probe is None or baseline.graph in history.built_graphs)
        if unblocked or (possible and self.trials_left == 1):
            yield baseline
        elif probe and not history.has_tried(probe.params):
            yield probe
        yield from rules.repairs_to_try(history)
        # What failed its probe may still build as the user wrote it, with its placements for example.
        if possible and probe and history.has_tried(probe.params) and baseline.graph not in history.busy:
            yield baseline

    def _banned(self, pool: Pool) -> Mask:
        banned = np.zeros(len(pool), bool)
        for ban in self.bans:
            banned |= ban.covers(pool)
        return banned

    def _fits(self, pool: Pool) -> Mask:
        fits = self.durations.of(pool) * _MARGIN < self.seconds_left
        self.short_of_time |= not fits.all()
        return fits

    def _open(self, pool: Pool) -> Pool:
        pool = pool[~pool.matches(self.history.taken, self.space.choices) & ~self._banned(pool)]
        in_time = np.ones(len(pool), bool)
        for stage, seconds in self.durations.over_limits(pool).items():
            if seconds.any():
                self.too_slow[stage] = max(self.too_slow.get(stage, 0), float(seconds.max()))
                in_time &= seconds == 0
        pool = pool[in_time]
        return pool[self._fits(pool)]

    def _at_best_level(self, pool: Pool) -> Pool:
        """At the highest level that the limits and the time left allow."""
        limit = min(self.history.study.settings.limits.optimize, self.seconds_left / _MARGIN)
        cheapest, *others = map(self.space.labels[LEVEL].index, sorted(self.space.choices[LEVEL], key=int))
        best = np.full(len(pool), cheapest)
        for level in others:
            best[self.durations.of_stage("optimize", pool.changed(LEVEL, level)) < limit] = level
        return pool.changed(LEVEL, best)

    def _best_level(self, params: Params) -> str:
        return self._at_best_level(self.space.coded([params])).params(0)[LEVEL]

    def may_go_first(self, pool: Pool) -> Mask:
        """Which variants are cheap enough to be the first build of their graph."""
        quick_efforts = set(self.space.choices[EFFORT]) - set(knobs.EXHAUSTIVE_EFFORTS)
        return pool.has(LEVEL, [self.space.cheapest_level]) & pool.has(EFFORT, quick_efforts or knobs.EFFORTS)

    def worth(self, pool: Pool, random: np.random.Generator) -> Array:
        upgraded = self._at_best_level(pool) if self.trials_left > 1 else None
        return worth(self.history, self.durations, pool, upgraded) * random.uniform(1 - _JITTER, 1, len(pool))

    def _by_choice(self) -> Proposal | None:
        history = self.history
        random = np.random.default_rng([history.spec.seed, history.counted])
        leaders = [*(row.result.params for row in history.built[:3]), history.spec.baseline]
        pool = next(filter(len, map(self._open, self.space.pools(leaders, random))), None)
        if pool is None:
            return None
        safe = pool[pool.matches(history.proven_pool, knobs.GRAPH) | self.may_go_first(pool)]
        if not len(safe) and history.running:
            return None
        moves = self._finishing_moves()
        pool = self._clear_probes(self._covering(safe if len(safe) else pool))
        choice = Proposal(params=pool.params(int(self.worth(pool, random).argmax())))
        if moves and self._must_finish(moves, choice):
            choice = moves[0]
        elif len(safe) and choice.graph not in history.built_graphs and len(self.space.choices[LEVEL]) > 1:
            choice.role, choice.why = "probe", "the first build of its graph"
        if cures := history.inherited_repairs[choice.graph]:
            choice.params[REPAIR] = "+".join(cures)
        return choice

    def _clear_probes(self, pool: Pool) -> Pool:
        """Where there is a choice, a new graph has one trial at a time, and no FPS target to blame."""
        running = self.space.coded(record.params for record in self.history.running)
        proven = pool.matches(self.history.proven_pool, knobs.GRAPH)
        alone = proven | ~pool.matches(running, knobs.GRAPH)
        untargeted = proven | pool.has(knobs.FPS_TARGET, ["none"])
        for wanted in (alone & untargeted, alone, untargeted):
            if wanted.any():
                return pool[wanted]
        return pool

    def _finishing_moves(self) -> list[Proposal]:
        leader = self.history.leader
        moves = rules.finishing_moves(self.history, self._best_level(leader.result.params)) if leader else ()
        return [move for move in moves if len(self._open(self.space.coded([move.params])))]

    def _must_finish(self, moves: list[Proposal], instead_of: Proposal) -> bool:
        if self.trials >= _FEWEST_TRIALS_TO_FINISH and self.trials_left <= len(moves):
            return True
        seconds = self.durations.of(self.space.coded(variant.params for variant in [*moves, instead_of]))
        return bool(seconds.sum() * _MARGIN**2 > self.seconds_left)

    def _covering(self, pool: Pool) -> Pool:
        """Before the trials run out, every knob in the space is varied at least once."""
        tried = {
            knob: {record.params[knob] for record in self.history.attempts} for knob in self.space.choices
        }
        varying = [~pool.has(knob, labels) for knob, labels in tried.items() if len(labels) == 1]
        varying = [mask for mask in varying if mask.any()]
        pressing = (
            self.trials >= _FEWEST_TRIALS_TO_FINISH and self.trials_left <= len(varying) + _FINISHING_MOVES
        )
        return pool[np.asarray(np.any(varying, axis=0))] if varying and pressing else pool
