"""What each knob did, from pairs of trials that differ in that knob alone among the causes of a value."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from autotune.recipe import knobs
from autotune.render import wording
from autotune.render.table import varied_knobs
from autotune.study.ranking import RankedTrial, Ranking
from autotune.study.reader import Study
from autotune.study.spec import StudySpec

_SPEED_ONLY = [name for name, knob in knobs.KNOBS.items() if knob.affects == "compile"]


@dataclass(frozen=True)
class Effect:
    knob: str
    choice: str
    is_reference: bool
    tried: int
    built: int
    best: RankedTrial | None
    fps_ratio: float | None
    accuracy_change: float | None


def effects(study: Study, ranking: Ranking) -> list[Effect]:
    rows = [row for row in ranking.rows if row.result.counted and row.status != "interrupted"]
    return [effect for knob in varied_knobs(study, rows) for effect in _effects_of(study.spec, knob, rows)]


def _effects_of(spec: StudySpec, knob: str, rows: list[RankedTrial]) -> Iterator[Effect]:
    """Each choice against the baseline's, or against the first that was tried."""
    by_choice = defaultdict(list)
    for row in rows:
        by_choice[row.result.params[knob]].append(row)
    labels = [
        label for label in dict.fromkeys([spec.baseline[knob], *spec.space[knob]]) if label in by_choice
    ]
    for label in labels:
        own, reference = by_choice[label], [] if label == labels[0] else by_choice[labels[0]]
        built = [row for row in own if row.status == "ok"]
        fps_ratio = _median_of_pairs(own, reference, {knob, knobs.OPTIMIZATION_LEVEL}, wording.gain)
        change = _median_of_pairs(own, reference, {knob, *_SPEED_ONLY}, _accuracy_change)
        yield Effect(
            knob,
            choice=label or "(none)",
            is_reference=label == labels[0],
            tried=len(own),
            built=len(built),
            best=next(iter(built), None),
            fps_ratio=None if knob == knobs.OPTIMIZATION_LEVEL else fps_ratio,
            accuracy_change=None if knob in _SPEED_ONLY else change,
        )


def _accuracy_change(row: RankedTrial, other: RankedTrial) -> float | None:
    ours, theirs = row.score.main_accuracy, other.result.score.main_accuracy
    return None if ours is None or theirs is None else ours - theirs


def _median_of_pairs(
    rows: list[RankedTrial],
    others: list[RankedTrial],
    free: Collection[str],
    compare: Callable[[RankedTrial, RankedTrial], float | None],
) -> float | None:
    """A pair may differ only in the `free` knobs."""

    def rest(row: RankedTrial) -> frozenset[tuple[str, str]]:
        return frozenset(item for item in row.result.params.items() if item[0] not in free)

    twins = {rest(other): other for other in reversed(others)}
    values = (compare(row, twins[rest(row)]) for row in rows if rest(row) in twins)
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
