"""A ranking as a table that fits a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from autotune.recipe import knobs
from autotune.render import wording
from autotune.render.table import figure, varied_knobs
from autotune.study.ranking import RankedTrial, Ranking
from autotune.study.reader import Study

Columns = list[tuple[str, list[str]]]  # headings with their cells

_SOURCE_MARKS = {"device": "meas", "compiler": "est", "preview": "rough", None: ""}
_BRIEF = {"level": "lvl", "comp": "cmp", "effort": "eff", "target": "tgt", "default": "def"}
_MARKS = {
    "*": "Pareto front",
    "x": "misses the goal",
    "b": "baseline",
    "r": "repaired",
    "!": "disturbed measurement",
}
_LEAST_ROOM = 20  # for a variant in words, beside its figures


def ranking_lines(study: Study, ranking: Ranking, width: int) -> list[str]:
    """The trials that built, then a line for each that did not."""
    lines = built_lines(study, ranking, ranking.built, width) if ranking.built else []
    unbuilt = [row for row in ranking.rows if row.status != "ok"]
    if unbuilt:
        lines += ["", "Not built:"] if lines else ["Not built:"]
    varied = varied_knobs(study, ranking.rows) or [knobs.RESOLUTION]
    for row in unbuilt:
        shown = [knobs.RESOLUTION] if row.result.role == "screen" else varied
        outcome = f"{row.status}, {row.failure.kind}" if row.failure else row.status
        line = f"trial {row.result.trial} {outcome}: {wording.variant(study.spec, row.result.params, shown)}"
        lines += textwrap.wrap(line, width, initial_indent="  ", subsequent_indent="      ")
    return lines


def built_lines(study: Study, ranking: Ranking, rows: Sequence[RankedTrial], width: int) -> list[str]:
    """Tries ever tighter layouts, down to describing each variant in words."""
    figures, varied = _figure_columns(ranking, rows), varied_knobs(study, rows)
    named = [
        (
            wording.short_name(knob),
            [wording.choice(study.spec, knob, row.result.params[knob]) for row in rows],
        )
        for knob in varied
    ]
    brief = [(_BRIEF.get(name, name), [_BRIEF.get(cell, cell) for cell in cells]) for name, cells in named]
    layouts = (_aligned(figures + columns, gap) for columns, gap in ((named, 2), (named, 1), (brief, 1)))
    lines = next((layout for layout in layouts if max(map(len, layout)) <= width), None)
    legend = textwrap.wrap(_legend(figures, varied), width)
    return (lines or _in_words(study, rows, figures, varied, width)) + legend


def _marks(row: RankedTrial, baseline: RankedTrial | None) -> str:
    applies = {
        "*": row.pareto,
        "x": not row.meets_goal,
        "b": row is baseline,
        "r": row.result.repairs,
        "!": row.speed and row.speed.disturbances,
    }
    return "".join(mark for mark in _MARKS if applies[mark])


def _figure_columns(ranking: Ranking, rows: Sequence[RankedTrial]) -> Columns:
    baseline = ranking.baseline
    fps_digits = 0 if all(row.fps is None or row.fps >= 1000 for row in rows) else 1
    columns = [
        ("#", [str(row.rank) for row in rows]),
        ("trial", [str(row.result.trial) for row in rows]),
        ("", [_marks(row, baseline) for row in rows]),
        ("FPS", [figure(row.fps, fps_digits) for row in rows]),
        ("from", [_SOURCE_MARKS[row.fps_source] for row in rows]),
        ("SNR", [figure(row.result.snr_db, 1) for row in rows]),
        ("agree", [figure(row.result.agreement, 3) for row in rows]),
    ]
    if any(row.result.contexts for row in rows):
        columns.append(("ctx", [figure(row.result.contexts, 0) for row in rows]))
    return columns


def _in_words(
    study: Study, rows: Sequence[RankedTrial], figures: Columns, varied: list[str], width: int
) -> list[str]:
    header, *starts = _aligned(figures, 1)
    indent = len(header) + 2
    beside = width - indent >= _LEAST_ROOM
    lines = [f"{header}  against the baseline" if beside else header]
    for start, row in zip(starts, rows, strict=True):
        changed = [knob for knob in varied if row.result.params[knob] != study.spec.baseline[knob]]
        words = wording.variant(study.spec, row.result.params, changed) if changed else "the same"
        if beside:
            lines += textwrap.wrap(
                words, width, initial_indent=start.ljust(indent), subsequent_indent=" " * indent
            )
        else:
            lines += [start, *textwrap.wrap(words, width, initial_indent="    ", subsequent_indent="    ")]
    return lines


def _legend(figures: Columns, varied: list[str]) -> str:
    cells = dict(figures)
    parts = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in "".join(cells[""])]
    for source, name in wording.SOURCES.items():
        if _SOURCE_MARKS[source] in cells["from"]:
            parts.append(f"{_SOURCE_MARKS[source]}: {name}")
    if any("?" in column for column in cells.values()):
        parts.append("? unknown")
    if "ctx" in cells:
        parts.append("ctx: contexts")
    parts.append("SNR is in dB")
    if knobs.RESOLUTION in varied:
        parts.append("size is height x width")
    return "; ".join(parts) + "."


def _aligned(columns: Columns, gap: int) -> list[str]:
    padded = []
    for heading, cells in columns:
        size = max(map(len, [heading, *cells]))
        padded.append([cell.rjust(size) for cell in [heading, *cells]])
    return [(" " * gap).join(cells) for cells in zip(*padded, strict=True)]
