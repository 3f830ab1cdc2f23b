"""One trial in full, as `show` prints it."""

import statistics
from collections.abc import Iterator

from autotune.builder.recipe import knobs
from autotune.builder.stages.stage import StageRun
from autotune.output.text import on_chip, wording
from autotune.output.text.advice import advice_for
from autotune.output.text.lines import section
from autotune.output.text.table import share
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study
from autotune.search.study.spec import Measurement
from autotune.search.study.trial import REMEDY, TrialResult, name_of, nodes_of
from autotune.values import format_seconds

_EXTRAS = {
    "latency_ms": "Latency: {:.2f} ms",
    "power_w": "Power: {:.2f} W",
    "temperature_c": "Temperature: {:.0f} C",
}


def trial_lines(study: Study, ranking: Ranking, trial: int) -> list[str]:
    row = ranking.row(trial)
    result = row.result if row else study.trial(trial)
    shown = [knobs.RESOLUTION] if result.role == "screen" else [key for key in result.params if key != REMEDY]
    lines = [f"Trial {trial} ({_origin(result)}): {wording.outcome(row) if row else result.status}"]
    lines += section(
        "Variant (resolution is height x width)",
        [f"{knob}: {result.params[knob] or '(none)'}" for knob in shown],
    )
    lines += section(
        "Remedies",
        [" ".join([f"{wording.REASONS[name_of(each)]}", *nodes_of(each)]) for each in result.remedies],
    )
    if row:
        lines += section("Result", [*_speed(row), *_accuracy(study, result), *_build(study, result)])
    if row and result.hef:
        lines += section("On the chip", [on_chip.checked(row)])
    if row and row.failure:
        lines += section("Advice", advice_for(row.failure))
        lines += section("Decisive log lines", row.failure.lines, verbatim=True)
    if result.score.accuracy and study.spec.accuracy:
        title = f"{study.spec.accuracy.metric} by class, and the float model's; the largest loss first"
        by_class = wording.by_class(study.spec, result.score.accuracy)
        rows = [
            f"{ours:.3f}  {theirs:.3f}  {samples or '':7}  {name}" for name, ours, theirs, samples in by_class
        ]
        lines += section(title, ["trial  float  samples  class", *rows] if rows else [])
    lines += section("Notes", wording.notes(result))
    title = "Measurements, computed from those of the parts" if result.parts else "Measurements"
    lines += section(title, [_reading(m) for m in study.measurements if m.trial == trial])
    stages = [_stage(study, run) for run in sorted(result.stages, key=lambda run: run.started)]
    lines += section("Stages and their logs", stages, verbatim=True)
    return lines + section("Script", result.script.splitlines(), verbatim=True)


def _origin(result: TrialResult) -> str:
    parent = "" if result.parent is None else f", of trial {result.parent}"
    return result.role + parent + (f": {wording.REASONS[result.reason]}" if result.reason else "")


def _speed(row: RankedTrial) -> Iterator[str]:
    if row.rank:
        verdict = "meets the goal" if row.meets_goal else f"misses the goal: {' and '.join(row.misses)}"
        yield f"Rank {row.rank}; {verdict}"
    if speed := row.speed:
        how = "FPS" if row.result.parts else "Measured FPS"
        yield f"{how}: {speed.fps:.1f}, with a spread of {speed.spread:.1f} over {speed.runs} runs"
        if note := wording.fps_note(row):
            yield f"{note} The same holds for the latency."
        yield from (text.format(speed.extras[name]) for name, text in _EXTRAS.items() if name in speed.extras)
        yield from (f"Warning: {why}" for why in wording.disturbances(row))
        if row.result.estimated_fps:
            yield f"The compiler's estimate: {row.result.estimated_fps:.1f} FPS"


def _accuracy(study: Study, result: TrialResult) -> Iterator[str]:
    if accuracy := result.score.accuracy:
        yield f"{str(accuracy).capitalize()} ({result.score.source})"
        yield study.spec.accuracy_measure
        yield from (
            f"{name}: {ours:.3f} (float: {theirs:.3f})" for name, (ours, theirs) in accuracy.metrics.items()
        )
    for name, value in result.score.metrics.items():
        yield f"{name}: {share(value)} ({study.spec.metric_meaning(name)}; {result.score.source})"
    for output, decibels in result.score.snr_by_output.items():
        yield f"SNR of {output}: {decibels:.1f} dB ({result.score.snr_source})"


def _build(study: Study, result: TrialResult) -> Iterator[str]:
    if result.applied_level is not None:
        yield f"Optimization level applied: {result.applied_level}"
    if result.share_4bit is not None:
        yield f"Weights in 4 bits: {result.share_4bit:.0%}"
    if result.contexts:
        yield f"Contexts: {result.contexts}"
    for hef in result.hefs:
        yield f"HEF: {study.files / hef}"


def _stage(study: Study, run: StageRun) -> str:
    took = "cached" if run.cached else format_seconds(run.seconds)
    return f"{run.name:<9}{took:>8}  {study.files / run.folder}"


def _reading(measurement: Measurement) -> str:
    runs = measurement.fps
    found = f"{statistics.median(runs):.1f} FPS" if runs else str(measurement.rejection)
    count = f" over {len(runs)} runs" if len(runs) > 1 else ""
    return f"{measurement.host}, batch {measurement.batch_size}, {measurement.purpose}: {found}{count}"
