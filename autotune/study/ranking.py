"""The order of a study's trials under a goal."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autotune.config.loader import override
from autotune.config.schema import Goal
from autotune.recipe import knobs
from autotune.study.goal import accuracy_misses
from autotune.study.reader import Study, read_study
from autotune.study.spec import StudySpec
from autotune.study.speed import Speed, speeds
from autotune.study.trial import Failure, TrialResult

NEAR_TIE = 0.005  # of an estimated FPS; a measured one has its own spread
_SAME_AGREEMENT = 0.001
_STATUS_ORDER = ("ok", "failed", "pruned", "interrupted")


@dataclass
class RankedTrial:
    result: TrialResult
    status: str
    failure: Failure | None
    fps: float | None = None
    fps_source: str | None = None
    speed: Speed | None = None
    accuracy_misses: list[str] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)
    rank: int | None = None
    pareto: bool = False

    @property
    def meets_goal(self) -> bool:
        return self.status == "ok" and not self.misses

    @property
    def is_measured(self) -> bool:
        return self.fps_source == "device"

    @property
    def latency_ms(self) -> float | None:
        return self.speed.extras.get("latency_ms") if self.speed else None

    def ties_with(self, other: RankedTrial) -> bool:
        """Whether the two are equally fast, for all that can be told."""
        if self.fps is None or other.fps is None or self.fps_source != other.fps_source:
            return self.fps is None and other.fps is None
        if self.speed and other.speed:
            return abs(self.fps - other.fps) <= max(self.speed.spread, other.speed.spread)
        return abs(self.fps - other.fps) <= NEAR_TIE * max(self.fps, other.fps)


@dataclass(frozen=True)
class Ranking:
    goal: Goal
    rows: list[RankedTrial]

    @property
    def winner(self) -> RankedTrial | None:
        return self.rows[0] if self.rows and self.rows[0].meets_goal else None

    @property
    def baseline(self) -> RankedTrial | None:
        return next((row for row in self.rows if row.result.role == "baseline"), None)

    @property
    def built(self) -> list[RankedTrial]:
        return [row for row in self.rows if row.status == "ok"]

    @property
    def unmeasured_rivals(self) -> list[RankedTrial]:
        """HEFs that could still win, because nobody knows how far an estimate is off."""
        unmeasured = [row for row in self.built if row.result.hef and not row.is_measured]
        rivals = [
            row for row in unmeasured if not (row.accuracy_misses or _context_misses(self.goal, row.result))
        ]
        if self.goal.maximize == "accuracy" and self.winner:
            least = (self.winner.result.agreement or 0) - _SAME_AGREEMENT
            return [row for row in rivals if (row.result.agreement or 0) >= least]
        return rivals

    def row(self, trial: int) -> RankedTrial | None:
        return next((row for row in self.rows if row.result.trial == trial), None)


def judge(spec: StudySpec, goal: Goal, record: TrialResult, speed: Speed | None = None) -> RankedTrial:
    if speed and speed.rejection:
        failure = Failure(stage="measure", kind="device_rejected", summary=speed.rejection)
        return RankedTrial(record, "failed", failure)
    row = RankedTrial(record, record.status, record.failure)
    if row.status != "ok":
        return row
    if speed:
        row.fps, row.fps_source, row.speed = speed.fps, "device", speed
    elif record.estimated_fps is not None:
        row.fps = record.estimated_fps
        row.fps_source = "preview" if spec.compiler == "preview" else "compiler"
    native = record.params[knobs.RESOLUTION] == spec.native
    row.accuracy_misses = accuracy_misses(goal, record.agreement, record.snr_db, native=native)
    row.misses = [*row.accuracy_misses, *_miss("FPS", row.fps, goal.min_fps, "under")]
    if spec.compiler != "preview":
        row.misses += _miss("latency", row.latency_ms, goal.max_latency_ms, "over")
        row.misses += _context_misses(goal, record)
    return row


def _context_misses(goal: Goal, record: TrialResult) -> list[str]:
    return _miss("the context count", record.contexts, goal.max_contexts, "over")


def _miss(name: str, value: float | None, bound: float | None, side: str) -> list[str]:
    if bound is None:
        return []
    if value is None:
        return [f"{name} is unknown"]
    if value >= bound if side == "under" else value <= bound:
        return []
    shown = round(value, 1) if round(value, 1) != round(bound, 1) else round(value, 6)
    return [f"{name} {shown:.10g} is {side} {bound:g}"]


def rank(study: Study, goal: Goal | None = None) -> Ranking:
    goal, measured = goal or study.spec.goal, speeds(study.measurements)
    finished = (record for record in study.trials.values() if record.status in _STATUS_ORDER)
    rows = [judge(study.spec, goal, record, measured.get(record.trial)) for record in finished]
    built = [row for row in rows if row.status == "ok"]
    ordered: list[RankedTrial] = []
    for meets in (True, False):
        for is_measured in (True, False):
            ordered += _in_order(
                [r for r in built if (r.meets_goal, r.is_measured) == (meets, is_measured)], goal
            )
    for place, row in enumerate(ordered, 1):
        row.rank = place
    # A row of unknown FPS can be on a front only when no row's is known.
    for source in {row.fps_source for row in built} - {None} or {None}:
        _mark_front([row for row in built if row.fps_source == source])
    rest = sorted(
        (row for row in rows if row.status != "ok"), key=lambda row: _STATUS_ORDER.index(row.status)
    )
    return Ranking(goal, ordered + rest)


def _known(value: float | None) -> float:
    return -math.inf if value is None else value


def _in_order(rows: list[RankedTrial], goal: Goal) -> list[RankedTrial]:
    rows = sorted(rows, key=lambda row: -_known(row.fps))
    if goal.maximize == "accuracy":
        return _by_accuracy(rows)
    groups: list[list[RankedTrial]] = []
    for row in rows:
        if not groups or not groups[-1][0].ties_with(row):
            groups.append([])
        groups[-1].append(row)
    return [row for group in groups for row in _by_accuracy(group)]


def _by_accuracy(rows: list[RankedTrial]) -> list[RankedTrial]:
    """SNR compares only within one size and cut, so it reorders a graph's rows among their own places."""
    groups: list[list[RankedTrial]] = []
    for row in sorted(rows, key=lambda row: -_known(row.result.agreement)):
        if not groups or not _agree_equally(groups[-1][0].result.agreement, row.result.agreement):
            groups.append([])
        groups[-1].append(row)
    ordered = []
    for group in groups:
        by_graph: dict[tuple[str, str], list[RankedTrial]] = {}
        for row in sorted(group, key=lambda row: -_known(row.result.snr_db)):
            by_graph.setdefault(row.result.graph, []).append(row)
        ordered += [by_graph[row.result.graph].pop(0) for row in group]
    return ordered


def _agree_equally(ours: float | None, theirs: float | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    return abs(ours - theirs) <= _SAME_AGREEMENT


def _mark_front(rows: list[RankedTrial]) -> None:
    """Among rows of one FPS source. A row is beaten only by one that has every figure that it has."""
    points = np.array([[row.fps, row.result.snr_db, row.result.agreement] for row in rows], float)
    for row, point in zip(rows, points, strict=True):
        known = ~np.isnan(point)
        others, own = points[:, known], point[known]
        row.pareto = not ((others >= own).all(axis=1) & (others > own).any(axis=1)).any()


def read_ranking(path: str | os.PathLike[str], flags: Mapping[str, Any]) -> tuple[Study, Ranking]:
    """A stored study, ranked under its own goal with any goal flags applied."""
    study = read_study(path)
    return study, rank(study, override(study.spec.goal, "goal", flags))
