"""A ranking, or the scores of `autotune eval`, as a table that fits a terminal."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from autotune.builder.recipe import knobs
from autotune.builder.scoring.score import Score
from autotune.builder.spec import BuildSpec
from autotune.output.text import wording
from autotune.output.text.table import accuracy_values, number, share, varied_knobs
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study
from autotune.search.study.spec import StudySpec
from autotune.values import rounded_down

Columns = list[tuple[str, list[str]]]  # headings with their cells
SOURCE_MARKS = {"device": "meas", "parts": "calc", "compiler": "est", "preview": "rough", None: ""}
_ESTIMATE = "an estimate of the share of the float model's accuracy"
_MARKS = {
    "*": "Pareto front",
    "x": "misses the goal",
    "~": "its interval reaches under the minimum",
    "u": "unverified: it has no score",
    "b": "baseline",
    "r": "repaired or remedied",
    "!": "disturbed measurement",
}
Scores = Mapping[str, Score]  # by resolution


def ranking_lines(study: Study, ranking: Ranking, width: int) -> list[str]:
    """The trials that built, then a line for each that did not."""
    lines = built_lines(study, ranking, ranking.built, width) if ranking.built else []
    unbuilt = [row for row in ranking.rows if row.status != "ok"]
    if unbuilt:
        on_device = any(row.result.status == "ok" for row in unbuilt)
        title = "Not built, or failed on the device:" if on_device else "Not built:"
        lines += ["", title] if lines else [title]
    varied = varied_knobs(study, ranking.rows) or [knobs.RESOLUTION]
    for row in unbuilt:
        shown = [knobs.RESOLUTION] if row.result.role == "screen" else varied
        outcome = f"{row.status}, {row.failure.kind}" if row.failure else row.status
        outcome = outcome.replace("pruned, below_floor", "too inaccurate")
        outcome = "does not fit one context" if row.result.is_miss else outcome
        line = f"trial {row.result.trial} {outcome}: {wording.variant(study.spec, row.result.params, shown)}"
        lines += textwrap.wrap(line, width, initial_indent="  ", subsequent_indent="      ")
    return lines


def built_lines(study: Study, ranking: Ranking, rows: Sequence[RankedTrial], width: int) -> list[str]:
    """A column for each knob if they fit, and otherwise one that says what differs from the baseline."""
    spec, varied, values = study.spec, varied_knobs(study, rows), _value_columns(ranking, rows)
    console = _console(width)
    by_knob = [
        (knob, [wording.choice(spec, knob, row.result.params[knob]) for row in rows]) for knob in varied
    ]
    table = _table(values + [(knob.replace("_", "\n"), cells) for knob, cells in by_knob])
    if console.measure(table, options=console.options.update_width(width + 1)).maximum > width:
        table = _table([*values, ("against the baseline", [_differences(study, row) for row in rows])])
        table.columns[-1].justify = "left"
        table.columns[-1].no_wrap = False
        table.columns[-1].overflow = "fold"
    return _lines(table, console) + textwrap.wrap(_legend(spec, values, varied), width)


def table_lines(columns: Columns, width: int) -> list[str]:
    return _lines(_table(columns), _console(width))


def _console(width: int) -> Console:
    return Console(width=width, file=io.StringIO(), color_system=None, markup=False, emoji=False)


def _lines(table: Table, console: Console) -> list[str]:
    return ["".join(part.text for part in line).rstrip() for line in console.render_lines(table)]


def _table(columns: Columns) -> Table:
    headings = (Column(heading, justify="right", no_wrap=True) for heading, _ in columns)
    table = Table(*headings, box=None, padding=(0, 1), collapse_padding=True, pad_edge=False)
    for cells in zip(*(cells for _, cells in columns), strict=True):
        table.add_row(*cells)
    return table


def _differences(study: Study, row: RankedTrial) -> str:
    spec, params = study.spec, row.result.params
    changed = wording.changed_knobs(spec, params)
    return " ".join(f"{knob}={wording.choice(spec, knob, params[knob])}" for knob in changed) or "the same"


def _marks(row: RankedTrial, baseline: RankedTrial | None) -> str:
    applies = {
        "*": row.pareto,
        "x": not row.meets_goal,
        "~": row.doubt,
        "u": not row.is_verified,
        "b": row is baseline,
        "r": row.result.repairs or row.result.remedies,
        "!": row.speed and row.speed.disturbances,
    }
    return "".join(mark for mark in _MARKS if applies[mark])


def _value_columns(ranking: Ranking, rows: Sequence[RankedTrial]) -> Columns:
    baseline = ranking.baseline
    fps_digits = 0 if all(row.fps is None or row.fps >= 1000 for row in rows) else 1
    columns = [
        ("#", [str(row.rank) for row in rows]),
        ("trial", [str(row.result.trial) for row in rows]),
        ("", [_marks(row, baseline) for row in rows]),
        (
            "FPS",
            [
                wording.fps_figure(row) if wording.fps_range(row) else number(row.fps, fps_digits)
                for row in rows
            ],
        ),
        ("from", [SOURCE_MARKS[wording.fps_basis(row)] for row in rows]),
        ("SNR", [number(row.score.snr_db, 1) for row in rows]),
    ]
    if any(row.score.accuracy for row in rows):
        columns.append(("kept", [share(row.score.accuracy_kept) for row in rows]))
    counts = [row.score.accuracy.samples if row.score.accuracy else None for row in rows]
    if len(set(counts) - {None}) > 1:
        columns.append(("samples", [number(count, 0) for count in counts]))
    if ranking.goal.min_agreement is not None or not any(row.score.accuracy for row in rows):
        columns.append(("agree", [share(row.score.agreement) for row in rows]))
    if any(row.result.contexts for row in rows):
        columns.append(("ctx", [number(row.result.contexts, 0) for row in rows]))
    return columns


def _legend(spec: StudySpec, values: Columns, varied: list[str]) -> str:
    cells = dict(values)
    parts = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in "".join(cells[""])]
    for source, name in wording.SOURCES.items():
        if SOURCE_MARKS[source] in cells["from"]:
            parts.append(f"{SOURCE_MARKS[source]}: {name}")
    if any("?" in column for column in cells.values()):
        parts.append("? unknown")
    if "kept" in cells and spec.accuracy:
        share = f"the share of the float model's {spec.accuracy.metric}"
        parts.append(f"kept: {_ESTIMATE if spec.accuracy.basis == 'estimate' else share}")
    if "ctx" in cells:
        parts.append("ctx: contexts")
    parts.append("SNR is in dB")
    if knobs.RESOLUTION in varied:
        parts.append("resolution is height x width")
    return "; ".join(parts) + "."


def json_rows(spec: BuildSpec, scores: Scores) -> list[dict[str, Any]]:
    return [
        {"resolution": resolution, **accuracy_values(spec, score), "agreement": score.agreement}
        for resolution, score in scores.items()
    ]


def score_lines(spec: BuildSpec, scores: Scores, width: int) -> list[str]:
    columns: Columns = [
        ("resolution", list(scores)),
        ("pixels", [f"{spec.pixel_share(resolution):.0%}" for resolution in scores]),
    ]
    accuracies = [score.accuracy for score in scores.values() if score.accuracy]
    if len(accuracies) < len(scores):
        shown = [rounded_down(each.agreement, 3) if each.agreement else "-" for each in scores.values()]
        return table_lines([*columns, ("agreement", shown)], width)
    is_estimate = spec.accuracy and spec.accuracy.basis == "estimate"
    columns.append(
        ("estimate\nof kept" if is_estimate else "kept", [rounded_down(a.kept, 3) for a in accuracies])
    )
    if intervals := [each.interval for each in accuracies if each.interval]:
        spans = [f"{low:.3f} to {high:.3f}" for low, high in intervals]
        is_reference = [size == spec.native and score.source == "float" for size, score in scores.items()]
        columns.append(
            ("90% interval", ["-" if same else span for span, same in zip(spans, is_reference, strict=False)])
        )
    floats = accuracies[0].metrics
    columns += [(name, [f"{each.metrics[name][0]:.3f}" for each in accuracies]) for name in floats]
    native = ", ".join(f"{name} {value:.3f}" for name, (_, value) in floats.items())
    whose = "The float model at" if any(each.source == "device" for each in scores.values()) else "At"
    return [*table_lines(columns, width), *([f"{whose} {spec.native}: {native}."] if floats else [])]
