"""Where the report's points and bars lie. The templates draw them, so the page needs no library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.builder.stages.stage import STAGE_KINDS
from autotune.output.text import comparison as words
from autotune.output.text import wording
from autotune.search.results.comparison import Comparison
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study
from autotune.values import format_seconds

_FAR_UNDER = 0.15  # the minimum; one ruined trial must not squeeze all the contenders into a line
_LONGEST_PAUSE = 600  # seconds; a longer one lies between two runs
_COLOURS = 6


class Point(NamedTuple):
    x: float
    trial: RankedTrial
    title: str
    interval: tuple[float, float] | None = None
    series: int = 0
    label: str = ""


class Axis(NamedTuple):
    low: float
    high: float

    def share(self, value: float) -> float:
        return min(max((value - self.low) / (self.high - self.low), 0), 1)

    @property
    def ticks(self) -> list[float]:
        rough = (self.high - self.low) / 5
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough)
        return [
            round(n * step, 9) for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]


@dataclass(frozen=True)
class Scatter:
    """FPS against accuracy."""

    title: str
    points: list[Point]
    least_x: float | None = None
    least_fps: float | None = None
    series: Sequence[str] = field(default_factory=list)

    @property
    def x(self) -> Axis:
        near = [each for each in self.points if self.least_x is None or each.x >= self.least_x - _FAR_UNDER]
        ends = [end for each in near or self.points for end in each.interval or [each.x]]
        ends += [] if self.least_x is None else [self.least_x]
        margin = 0.08 * (max(ends) - min(ends)) or 0.01
        return Axis(min(ends) - margin, max(ends) + margin)

    @property
    def y(self) -> Axis:
        return Axis(0, 1.12 * max(self.least_fps or 0, *(each.trial.fps or 0 for each in self.points)))


def _title(study: Study, row: RankedTrial) -> str:
    variant = wording.variant(study.spec, row.result.params)
    return f"Trial {row.result.trial}: {wording.speed(row)}\n{wording.accuracy(row)}\n{variant}"


def trade_off(
    study: Study, ranking: Ranking, metric: str, title: str, minimum: float | None
) -> Scatter | None:
    points = []
    for row in ranking.built:
        if row.fps and (value := row.score.value(metric)) is not None:
            interval = (
                row.score.accuracy.interval if row.score.accuracy and metric == "accuracy_kept" else None
            )
            label = "winner" if row is ranking.winner else "baseline" if row is ranking.baseline else ""
            points.append(Point(value, row, _title(study, row), interval, label=label))
    return Scatter(title, points, minimum, ranking.goal.min_fps) if points else None


def of_models(comparison: Comparison) -> Scatter | None:
    """Only where accuracy compares."""
    points = [
        Point(
            value,
            row.trial,
            f"{row.model.name}\n{_title(row.model.study, row.trial)}",
            series=[model is row.model for model in comparison.models].index(True) % _COLOURS,
            label="winner" * (row is comparison.winner),
        )
        for row in comparison.built
        if row.trial.fps and (value := comparison.value(row.model, row.trial.score.accuracy)) is not None
    ]
    if not (points and (metric := words.metric(comparison))):
        return None
    return Scatter(
        f"{metric} on {comparison.samples} samples", points, series=[each.name for each in comparison.models]
    )


class Bar(NamedTuple):
    start: float
    seconds: float
    step: str
    title: str


def timeline(study: Study) -> dict[int, list[Bar]]:
    """By trial, the stages that ran, without the pauses between two runs."""
    runs = [(result, run) for result in study.trials.values() for run in result.stages if not run.cached]
    runs.sort(key=lambda pair: pair[1].started)
    bars: dict[int, list[Bar]] = {}
    origin = busy_until = runs[0][1].started if runs else 0
    for result, run in runs:
        if run.started - busy_until > _LONGEST_PAUSE:
            origin += run.started - busy_until
        busy_until = max(busy_until, run.started + run.seconds)
        has_failed = result.status == "failed" and run is result.stages[-1]
        step = "failed" if has_failed else STAGE_KINDS.get(run.name, STAGE_KINDS["score"]).step
        title = f"{run.name}, {format_seconds(run.seconds)}"
        bars.setdefault(result.trial, []).append(Bar(run.started - origin, run.seconds, step, title))
    return bars
