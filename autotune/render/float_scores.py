"""What `autotune eval` shows: the float model's score at each resolution, or an export's on the chip."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autotune.builder.spec import BuildSpec
from autotune.evaluation.score import Score
from autotune.render.table import accuracy_values
from autotune.render.terminal_table import Columns, table_lines
from autotune.values import rounded_down

Scores = Mapping[str, Score]  # by resolution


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
        columns.append(("90% interval", [f"{low:.3f} to {high:.3f}" for low, high in intervals]))
    floats = accuracies[0].metrics
    columns += [(name, [f"{each.metrics[name][0]:.3f}" for each in accuracies]) for name in floats]
    native = ", ".join(f"{name} {value:.3f}" for name, (_, value) in floats.items())
    whose = "The float model at" if any(each.source == "device" for each in scores.values()) else "At"
    return [*table_lines(columns, width), *([f"{whose} {spec.native}: {native}."] if floats else [])]
