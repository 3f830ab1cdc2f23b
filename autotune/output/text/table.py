"""A ranking as JSON rows, a DataFrame or CSV."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from autotune.builder.recipe import knobs
from autotune.builder.scoring.score import Score
from autotune.builder.spec import BuildSpec
from autotune.output.text import wording
from autotune.runtime.tasks.detection import MAP_50_95
from autotune.search.results.comparison import Comparison
from autotune.search.results.goal import Verdict
from autotune.search.results.ranking import RankedTrial
from autotune.search.study.reader import Study
from autotune.values import rounded_down

if TYPE_CHECKING:
    import pandas as pd

# The keys of a JSON row, with the types that keep a DataFrame's columns usable when values are missing.
COLUMNS = {
    "trial": "int64",
    "rank": "Int64",
    "status": "object",
    "meets_goal": "bool",
    "pareto": "bool",
    "params": "object",
    "fps": "float64",
    "fps_source": "object",
    "snr_db": "float64",
    "agreement": "float64",
    "contexts": "Int64",
    "seconds": "float64",
    "hef": "object",
    "failure": "object",
    "role": "object",
    "fps_spread": "float64",
    "latency_ms": "float64",
    "map_50_95": "float64",
    "snr_source": "object",
    "measured_on": "object",
    "batch_size": "Int64",
    "disturbed": "object",
    "accuracy_kept": "float64",
    "accuracy_interval": "object",
    "accuracy_basis": "object",
    "accuracy_source": "object",
    "metric": "object",
    "metric_value": "float64",
    "metric_float": "float64",
    "hefs": "object",
    "chip_check": "object",
    "model": "object",
    "arch": "object",
    "fps_note": "object",
    "samples": "Int64",
    "accuracy_proven": "boolean",
    "app_fps": "float64",
    "app_latency_ms": "float64",
    "bottleneck": "object",
    "by_batch": "object",
    "fps_range": "object",
}
_FORMULA_STARTS = ("=", "+", "-", "@")


def json_row(study: Study, row: RankedTrial) -> dict[str, Any]:
    result = row.result
    keys = {
        **json_values(study.spec, row),
        "trial": result.trial,
        "rank": row.rank,
        "pareto": row.pareto,
        "params": knobs.as_written(result.params),
        "hef": str(study.files.absolute() / result.hef) if result.hef else None,
        "hefs": [str(study.files.absolute() / hef) for hef in result.hefs],
        "role": result.role,
        "model": study.spec.name,
        "arch": study.spec.arch,
    }
    return {key: keys[key] for key in COLUMNS}


def json_rows(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    return [
        json_row(row.model.study, row.trial) | {"rank": place, "model": row.model.name}
        for comparison in comparisons
        for place, row in comparison.ranked
    ]


def json_values(spec: BuildSpec, row: Verdict) -> dict[str, Any]:
    """The keys that a build has without a study."""
    result = row.result
    return {
        "status": row.status,
        "meets_goal": row.meets_goal,
        "fps": row.fps,
        "fps_source": row.fps_source,
        "fps_range": list(ends) if (ends := wording.fps_range(row)) else None,
        "fps_note": wording.fps_note(row),
        "snr_db": result.score.snr_db,
        "agreement": result.score.agreement,
        "contexts": result.contexts,
        "seconds": round(result.seconds, 3),
        "failure": row.failure.model_dump(include={"stage", "kind", "summary"}) if row.failure else None,
        "fps_spread": row.speed.spread if row.speed else None,
        "latency_ms": row.latency_ms,
        "map_50_95": result.score.metrics.get(MAP_50_95),
        "snr_source": result.score.snr_source,
        "measured_on": row.speed.latest.host if row.speed else None,
        "batch_size": row.speed.latest.batch_size if row.speed else None,
        "disturbed": "; ".join(wording.disturbances(row)) or None,
        **accuracy_values(spec, row.score),
        "accuracy_proven": row.is_proven,
        "chip_check": row.chip_check,
        "app_fps": row.app and row.app.fps,
        "app_latency_ms": row.app and row.app.latency_ms,
        "bottleneck": row.app and row.app.bottleneck,
        "by_batch": list(map(asdict, row.profile.by_batch)) if row.profile and row.profile.by_batch else None,
    }


def accuracy_values(spec: BuildSpec, score: Score) -> dict[str, Any]:
    accuracy = score.accuracy
    metrics = accuracy.metrics if accuracy else {}
    metric, (value, of_float) = next(iter(metrics.items()), (None, (None, None)))
    return {
        "accuracy_kept": accuracy.kept if accuracy else None,
        "accuracy_interval": list(accuracy.interval) if accuracy and accuracy.interval else None,
        "accuracy_basis": spec.accuracy.basis if spec.accuracy and accuracy else None,
        "accuracy_source": score.source if accuracy or score.source == "device" else None,
        "metric": metric,
        "metric_value": value,
        "metric_float": of_float,
        "samples": accuracy.samples if accuracy else None,
    }


def frame(comparisons: Sequence[Comparison]) -> pd.DataFrame:
    import pandas as pd

    table = pd.DataFrame(json_rows(comparisons), columns=list(COLUMNS), dtype=object).astype(COLUMNS)
    spaces = (model.study.spec.space for comparison in comparisons for model in comparison.models)
    params = [row.trial.result.params for comparison in comparisons for _, row in comparison.ranked]
    for knob in dict.fromkeys(knob for space in spaces for knob in space):
        is_level = knob in (knobs.OPTIMIZATION_LEVEL, knobs.COMPRESSION_LEVEL)
        table[knob] = [int(each[knob]) if is_level else each.get(knob) for each in params]
    return table


def csv(comparisons: Sequence[Comparison]) -> str:
    table = frame(comparisons).rename(columns=_inert)
    for column in table.select_dtypes(exclude=["number", "bool", "boolean"]):
        table[column] = table[column].map(_inert)
    return table.to_csv(index=False, lineterminator="\n")


def _inert(cell: Any) -> Any:
    """A spreadsheet takes text that starts like a formula for one, even after blanks."""
    if isinstance(cell, dict | list):
        return json.dumps(cell, ensure_ascii=False)
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\r\n", "\n").replace("\r", "\n")  # an unquoted return would start a row
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def varied_knobs(study: Study, rows: Sequence[RankedTrial]) -> list[str]:
    """The knobs that differ among the rows. A screen tries only a resolution."""
    trials = [row for row in rows if row.result.role != "screen"]
    return [
        knob
        for knob in wording.searched_knobs(study.spec)
        if len({row.result.params[knob] for row in (rows if knob == knobs.RESOLUTION else trials)}) > 1
    ]


def share(value: float | None) -> str:
    """Format an agreement or an accuracy kept. It is rounded down, as in every sentence."""
    return "?" if value is None else rounded_down(value, 3)


def number(value: float | None, digits: int) -> str:
    return "?" if value is None else f"{value:.{digits}f}"
