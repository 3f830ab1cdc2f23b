"""The report's charts, as Plotly figures in plain JSON."""

import html
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from plotly.colors import qualitative

from autotune.builder.stages.stage import STAGE_KINDS, StageRun
from autotune.model.quantization.layers import Suspect
from autotune.output.text import comparison as words
from autotune.output.text import wording
from autotune.search.results.comparison import Comparison, Contestant, Row
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study
from autotune.values import format_seconds

Figure = dict[str, Any]
Point = tuple[Any, RankedTrial]  # its place on the x axis, and the trial
_BLUE, _GREY, _RED, _GOLD, _GREEN, _INK = "#1f6feb", "#8b949e", "#cf222e", "#bf8700", "#1a7f37", "#1f2328"
_STAGE_COLOURS = {
    "prepare": _GREY,
    "parse": "#8250df",
    "optimize": _GOLD,
    "score": _GREEN,
    "compile": _BLUE,
    "failed": _RED,
}
LAYOUT = {
    "margin": {"l": 60, "r": 16, "t": 20, "b": 48},
    "legend": {"orientation": "h", "y": -0.24, "font": {"size": 11}},
    "showlegend": True,
    "font": {"family": "system-ui, sans-serif", "color": _INK},
    "hovermode": "closest",
}
_POINT_SIZE = 10
_FAR_UNDER = 0.15  # agreement under the minimum
_LONGEST_PAUSE = 600  # seconds; a longer one lies between two runs


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 8}, "gridcolor": "#eaeef2", "zeroline": False, **more}


def trade_off(
    study: Study, ranking: Ranking, metric: str, title: str, minimum: float | None
) -> Figure | None:
    """FPS against one accuracy metric. Measurements are filled, and estimates hollow."""
    rows = [row for row in ranking.built if row.fps and row.score.value(metric) is not None]
    if not rows:
        return None
    traces = [
        {
            **scatter([(row.score.value(metric), row) for row in some]),
            "name": name,
            "text": [hover_text(study, row) for row in some],
            "marker": style,
            **(_intervals(some, style) if metric == "accuracy_kept" else {}),
        }
        for name, some, style in _series(ranking, rows)
        if some
    ]
    x_axis = axis(title)
    if metric != "snr_db" and minimum is not None:
        ends = [
            row.score.accuracy.interval if metric == "accuracy_kept" and row.score.accuracy else None
            for row in rows
        ]
        x_axis = _accuracy_axis(title, minimum, [row.score.value(metric) or 0 for row in rows], ends)
    return against_fps(traces, x_axis, minimum, {ranking.goal.min_fps})


def scatter(points: list[Point]) -> dict[str, Any]:
    places = {"x": [x for x, _ in points], "y": [trial.fps for _, trial in points]}
    return {"type": "scatter", "mode": "markers", "cliponaxis": False, "hoverinfo": "text", **places}


def against_fps(
    traces: list[dict[str, Any]], x_axis: dict[str, Any], least_x: float | None, least_fps: set[float | None]
) -> Figure:
    """Each minimum gets a line. Its label is an annotation, since a shape's own is clipped in the margin."""
    across = [{"y0": fps, "y1": fps, "xref": "paper", "x0": 0, "x1": 1} for fps in least_fps if fps]
    upright = [] if least_x is None else [{"x0": least_x, "x1": least_x, "yref": "paper", "y0": 0, "y1": 1}]
    style = {"type": "line", "line": {"color": _RED, "dash": "dash", "width": 1}}
    layout = {
        "xaxis": x_axis,
        "yaxis": axis("FPS", rangemode="tozero"),
        "shapes": [style | ends for ends in (*upright, *across)],
        "annotations": [_minimum_label(ends) for ends in (*upright, *across)],
    }
    return {"data": traces, "layout": LAYOUT | layout}


def _intervals(rows: list[RankedTrial], style: dict[str, Any]) -> dict[str, Any]:
    """Error bars for the trials' own points, and not for the rings around them."""
    if style["size"] > _POINT_SIZE:
        return {}
    ends = [(each.kept, *(each.interval or (each.kept,) * 2)) for row in rows if (each := row.score.accuracy)]
    reach = {
        "array": [high - kept for kept, _, high in ends],
        "arrayminus": [kept - low for kept, low, _ in ends],
    }
    return {"error_x": {"type": "data", "symmetric": False, "color": style["color"], "thickness": 1, **reach}}


def _accuracy_axis(
    title: str, minimum: float, values: list[float], intervals: list[tuple[float, float] | None]
) -> dict[str, Any]:
    """One ruined trial must not squeeze all the contenders into a line."""
    near = [value for value in values if value >= minimum - _FAR_UNDER]
    if not 0 < len(near) < len(values):
        return axis(title)
    ends = [
        end for value, each in zip(values, intervals, strict=True) if value in near for end in each or [value]
    ]
    least, most = min(minimum, *ends), max(minimum, *ends)
    margin = 0.08 * (most - least) or 0.01
    hint = f"{len(values) - len(near)} far to the left: double-click to see all"
    return axis(f"{title}<br><sub>{hint}</sub>", range=[least - margin, most + margin])


def _series(
    ranking: Ranking, rows: list[RankedTrial]
) -> Iterator[tuple[str, list[RankedTrial], dict[str, Any]]]:
    """Each with its name and marker. The last three are drawn around the points of the others."""
    for source, name in wording.SOURCES.items():
        own = [row for row in rows if wording.fps_basis(row) == source]
        symbol = symbol_for(source)
        yield name, [row for row in own if row.meets_goal], marker(symbol, _POINT_SIZE, _BLUE)
        missing = [row for row in own if not row.meets_goal]
        yield f"{name}, misses the goal", missing, marker(symbol, _POINT_SIZE, _GREY)
    baseline, winner = ranking.baseline, ranking.winner
    yield "Pareto front", [row for row in rows if row.pareto], marker("diamond-open", 18, _GREEN, line=1)
    yield "baseline", [row for row in rows if row is baseline], marker("square-open", 22, _INK, line=1)
    yield "winner", [row for row in rows if row is winner], WINNER


def symbol_for(fps_basis: str) -> str:
    return {"device": "circle", "parts": "circle-open-dot"}.get(fps_basis, "circle-open")


def marker(symbol: str, size: int, colour: str, line: int = 2) -> dict[str, Any]:
    return {"symbol": symbol, "size": size, "color": colour, "line": {"width": line, "color": colour}}


WINNER = marker("circle-open", 30, _GOLD, line=3)


def hover_text(study: Study, row: RankedTrial) -> str:
    lines = (
        f"Trial {row.result.trial}: {wording.speed(row)}",
        wording.accuracy(row),
        wording.variant(study.spec, row.result.params),
    )
    return "<br>".join(_text(line) for line in lines)


def _minimum_label(line: dict[str, Any]) -> dict[str, Any]:
    place = {key: line[key] for key in ("xref", "yref") if key in line} | {"x": line["x1"], "y": line["y1"]}
    anchors = {"xanchor": "right" if "xref" in line else "center", "yanchor": "bottom"}
    return {"text": "minimum", "font": {"color": _RED}, "showarrow": False, **place, **anchors}


def layer_errors(suspects: list[Suspect]) -> Figure | None:
    if not suspects:
        return None
    names = [_text(layer.node) for layer in suspects]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": names,
        "x": [layer.error for layer in suspects],
        "hovertext": [
            f"{name}: 16 bits add {each.cost:.1%} compute" for name, each in zip(names, suspects, strict=True)
        ],
        "hoverinfo": "x+text",
        "marker": {"color": _BLUE},
    }
    axes = {
        "xaxis": axis("share of the error in autotune's quantizer", tickformat=".0%"),
        "yaxis": axis("", type="category", autorange="reversed", automargin=True, showgrid=False),
    }
    return {"data": [bars], "layout": {**LAYOUT, **axes, "showlegend": False}}


def timeline(study: Study) -> Figure | None:
    runs = [(result, run) for result in study.trials.values() for run in result.stages if not run.cached]
    if not runs:
        return None
    runs.sort(key=lambda pair: pair[1].started)
    starts = _starts_without_pauses([run for _, run in runs])
    span = max(start + run.seconds for start, (_, run) in zip(starts, runs, strict=True))
    unit, seconds = ("hours", 3600) if span > 7200 else ("minutes", 60) if span > 180 else ("seconds", 1)
    bars: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for start, (result, run) in zip(starts, runs, strict=True):
        failed = result.status == "failed" and run is result.stages[-1]
        group = bars["failed" if failed else STAGE_KINDS.get(run.name, STAGE_KINDS["score"]).step]
        group["y"].append(str(result.trial))
        group["base"].append(start / seconds)
        group["x"].append(run.seconds / seconds)
        group["hovertext"].append(f"Trial {result.trial}: {run.name}, {format_seconds(run.seconds)}")
    shape = {"type": "bar", "orientation": "h", "width": 0.7, "hoverinfo": "text"}
    traces = [
        {**shape, "name": name, "marker": {"color": colour}, **bars[name]}
        for name, colour in _STAGE_COLOURS.items()
        if name in bars
    ]
    order = list(dict.fromkeys(str(result.trial) for result, _ in runs))
    axes = {
        "xaxis": axis(f"{unit} of searching", rangemode="tozero"),
        "yaxis": axis("trial", type="category", categoryarray=order, autorange="reversed", showgrid=False),
    }
    return {"data": traces, "layout": {**LAYOUT, **axes, "barmode": "overlay"}}


def _starts_without_pauses(runs: list[StageRun]) -> list[float]:
    """`runs` are in the order of their starts."""
    origin = busy_until = runs[0].started
    starts = []
    for run in runs:
        if run.started - busy_until > _LONGEST_PAUSE:
            origin += run.started - busy_until
        starts.append(run.started - origin)
        busy_until = max(busy_until, run.started + run.seconds)
    return starts


def of_models(comparison: Comparison) -> Figure | None:
    """FPS against the metric. Where accuracy does not compare, each model gets a column of its own."""
    metric = words.metric(comparison)

    def place(row: Row) -> Any:
        return (
            comparison.value(row.model, row.trial.result.score.accuracy) if metric else _text(row.model.name)
        )

    placed = [
        (row.model, (x, row.trial))
        for row in comparison.built
        if row.trial.fps and (x := place(row)) is not None
    ]
    if not placed:
        return None
    traces: list[dict[str, Any]] = []
    for number, model in enumerate(comparison.models):
        own = [point for owner, point in placed if owner is model]
        traces += _model_series(
            model, own, qualitative.D3[number % len(qualitative.D3)], with_front=bool(metric)
        )
    best = [point for _, point in placed if comparison.winner and point[1] is comparison.winner.trial]
    traces += [{**scatter(best), "name": "winner", "marker": WINNER, "hoverinfo": "skip"}] * len(best)
    title = f"{metric} on {comparison.samples} samples"
    x_axis = axis(title) if metric else axis("accuracy does not compare", type="category")
    return against_fps(traces, x_axis, None, {model.ranking.goal.min_fps for model in comparison.models})


def _model_series(
    model: Contestant, points: list[Point], colour: str, *, with_front: bool
) -> Iterator[dict[str, Any]]:
    """A front never joins a measurement to an estimate."""
    for source, name in wording.SOURCES.items():
        if not (own := [point for point in points if wording.fps_basis(point[1]) == source]):
            continue
        label, is_measured = f"{_text(model.name)}, {name}", source == "device"
        style = marker(symbol_for(source), 10, colour)
        yield {
            **scatter(own),
            "name": label,
            "legendgroup": label,
            "marker": {**style, "opacity": [1 if trial.meets_goal else 0.4 for _, trial in own]},
            "text": [f"{_text(model.name)}<br>{hover_text(model.study, trial)}" for _, trial in own],
        }
        if with_front:
            line = {"color": colour, "width": 2, "shape": "hv", "dash": "solid" if is_measured else "dot"}
            style = {"mode": "lines", "line": line, "showlegend": False, "hoverinfo": "skip"}
            yield {**scatter(_front(own)), **style, "name": f"{label}, front", "legendgroup": label}


def _front(points: list[Point]) -> list[Point]:
    """The points that no other beats in both accuracy and FPS, the most accurate first."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point[0], point[1].fps), reverse=True):
        if not front or (point[1].fps or 0) > (front[-1][1].fps or 0):
            front.append(point)
    return front


def _text(name: str) -> str:
    return html.escape(name, quote=False)  # Plotly reads some HTML
