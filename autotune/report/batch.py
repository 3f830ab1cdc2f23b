"""One HTML file that compares a batch's models on each chip, and works offline."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

from autotune.render import comparison as words
from autotune.render import wording
from autotune.report import charts
from autotune.report.html import REPORT_FILE, own_name, report_path, template, write_page
from autotune.study.comparison import Comparison, Contestant, Row
from autotune.study.ranking import RankedTrial

_Point = tuple[Any, RankedTrial]  # its place on the x axis, and the trial


def write_batch_report(folder: Path, comparisons: list[Comparison], path: Path | None = None) -> Path:
    path = path or own_name(folder / REPORT_FILE)
    figures = {each.arch: figure for each in comparisons if (figure := _chart(each))}

    def link(model: Contestant) -> str | None:
        own = report_path(model.study)
        relative = os.path.relpath(os.path.realpath(own), os.path.realpath(path.absolute().parent))
        return quote(os.fsencode(relative)) if own.exists() else None

    page = template("batch.html.j2").render(
        folder=folder,
        comparisons=comparisons,
        words=words,
        link=link,
        figures=figures,
        plotly=get_plotlyjs() if figures else "",
    )
    return write_page(path, page)


def _chart(comparison: Comparison) -> charts.Figure | None:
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
        traces += _series(model, own, qualitative.D3[number % len(qualitative.D3)], with_front=bool(metric))
    best = [point for _, point in placed if comparison.winner and point[1] is comparison.winner.trial]
    traces += [{**_scatter(best), "name": "winner", "marker": charts.WINNER, "hoverinfo": "skip"}] * len(best)
    title = f"{metric} on {comparison.samples} samples"
    x_axis = charts.axis(title) if metric else charts.axis("accuracy does not compare", type="category")
    floors = {model.ranking.goal.min_fps for model in comparison.models}
    lines = [charts.minimum_line(y0=fps, y1=fps, xref="paper", x0=0, x1=1) for fps in floors if fps]
    marks = {"shapes": lines, "annotations": [charts.minimum_label(line) for line in lines]}
    y_axis = charts.axis("FPS", rangemode="tozero")
    return {"data": traces, "layout": {**charts.LAYOUT, "xaxis": x_axis, "yaxis": y_axis, **marks}}


def _series(
    model: Contestant, points: list[_Point], colour: str, *, with_front: bool
) -> Iterator[dict[str, Any]]:
    """A front never joins a measurement to an estimate."""
    for source, name in wording.SOURCES.items():
        if not (own := [point for point in points if wording.fps_basis(point[1]) == source]):
            continue
        label, is_measured = f"{_text(model.name)}, {name}", source == "device"
        marker = charts.marker(charts.symbol_for(source), 10, colour)
        yield {
            **_scatter(own),
            "name": label,
            "legendgroup": label,
            "marker": {**marker, "opacity": [1 if trial.meets_goal else 0.4 for _, trial in own]},
            "text": [f"{_text(model.name)}<br>{charts.hover_text(model.study, trial)}" for _, trial in own],
            "hoverinfo": "text",
        }
        if with_front:
            line = {"color": colour, "width": 2, "shape": "hv", "dash": "solid" if is_measured else "dot"}
            style = {"mode": "lines", "line": line, "showlegend": False, "hoverinfo": "skip"}
            yield {**_scatter(_front(own)), **style, "name": f"{label}, front", "legendgroup": label}


def _front(points: list[_Point]) -> list[_Point]:
    """The points that no other beats in both accuracy and FPS, the most accurate first."""
    front: list[_Point] = []
    for point in sorted(points, key=lambda point: (point[0], point[1].fps), reverse=True):
        if not front or (point[1].fps or 0) > (front[-1][1].fps or 0):
            front.append(point)
    return front


def _scatter(points: list[_Point]) -> dict[str, Any]:
    places = {"x": [x for x, _ in points], "y": [trial.fps for _, trial in points]}
    return {"type": "scatter", "mode": "markers", "cliponaxis": False, **places}


def _text(name: str) -> str:
    return html.escape(name, quote=False)  # Plotly reads some HTML
