"""One trial in full, as `show` prints it."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from autotune.recipe import knobs
from autotune.render import wording
from autotune.render.advice import advice_for
from autotune.render.details import VERBATIM, section
from autotune.study.ranking import RankedTrial, Ranking
from autotune.study.reader import Study
from autotune.study.state import Measurement
from autotune.study.trial import StageRun, TrialResult
from autotune.values import format_seconds

_EXTRAS = {
    "latency_ms": "Latency: {:.2f} ms",
    "power_w": "Power: {:.2f} W",
    "temperature_c": "Temperature: {:.0f} C",
}


def trial_lines(study: Study, ranking: Ranking, trial: int) -> list[str]:
    record, row = study.record(trial), ranking.row(trial)
    shown = [knobs.RESOLUTION] if record.role == "screen" else list(record.params)
    lines = [f"Trial {trial} ({_origin(record)}): {wording.result(row) if row else record.status}"]
    lines += section(
        "Variant (resolution is height x width)",
        [f"{knob}: {record.params[knob] or '(none)'}" for knob in shown],
    )
    if row:
        lines += section("Result", [*_speed(row), *_accuracy(study, record), *_build(study, record)])
    if row and row.failure:
        lines += section("Advice", advice_for(row.failure))
        lines += section("Decisive log lines", row.failure.lines, VERBATIM)
    lines += section("Notes", record.notes)
    lines += section("Measurements", [_reading(m) for m in study.measurements if m.trial == trial])
    stages = [_stage(study, run) for run in sorted(record.stages, key=lambda run: run.started)]
    lines += section("Stages and their logs", stages, VERBATIM)
    return lines + section("Script", record.script.splitlines(), VERBATIM)


def _origin(record: TrialResult) -> str:
    parent = "" if record.parent is None else f", of trial {record.parent}"
    return record.role + parent + (f": {record.why}" if record.why else "")


def _speed(row: RankedTrial) -> Iterator[str]:
    if row.rank:
        verdict = "meets the goal" if row.meets_goal else f"misses the goal: {' and '.join(row.misses)}"
        yield f"Rank {row.rank}; {verdict}"
    if speed := row.speed:
        yield f"Measured FPS: {speed.fps:.1f}, with a spread of {speed.spread:.1f} over {speed.runs} runs"
        yield from (text.format(speed.extras[name]) for name, text in _EXTRAS.items() if name in speed.extras)
        yield from (f"Warning: {spoiler}" for spoiler in speed.disturbances)
        if row.result.estimated_fps:
            yield f"The compiler's estimate: {row.result.estimated_fps:.1f} FPS"


def _accuracy(study: Study, record: TrialResult) -> Iterator[str]:
    if record.agreement is not None:
        yield f"Agreement: {record.agreement:.3f} ({wording.agreement_measure(study.spec)})"
    if record.map_50_95 is not None:
        yield f"mAP50-95 against the float model's boxes: {record.map_50_95:.3f}"
    for output, decibels in record.snr_by_output.items():
        yield f"SNR of {output}: {decibels:.1f} dB ({record.snr_source})"


def _build(study: Study, record: TrialResult) -> Iterator[str]:
    if record.applied_level is not None:
        yield f"Optimization level applied: {record.applied_level}"
    if record.share_4bit is not None:
        yield f"Weights in 4 bits: {record.share_4bit:.0%}"
    if record.contexts:
        yield f"Contexts: {record.contexts}"
    if record.hef:
        yield f"HEF: {study.files / record.hef}"


def _stage(study: Study, run: StageRun) -> str:
    took = "cached" if run.cached else format_seconds(run.seconds)
    return f"{run.name:<9}{took:>8}  {study.files / run.folder}"


def _reading(measurement: Measurement) -> str:
    runs = measurement.fps
    found = f"{statistics.median(runs):.1f} FPS" if runs else str(measurement.rejection)
    count = f" over {len(runs)} runs" if len(runs) > 1 else ""
    return f"{measurement.host}, batch {measurement.batch_size}, {measurement.purpose}: {found}{count}"
