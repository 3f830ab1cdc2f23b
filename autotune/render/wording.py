"""Trials in a few words, the same wherever they are shown."""

from __future__ import annotations

from collections.abc import Iterable

from autotune.config.schema import Goal
from autotune.recipe import knobs
from autotune.recipe.knobs import Params
from autotune.study.ranking import RankedTrial, Ranking
from autotune.study.spec import StudySpec
from autotune.study.trial import REPAIR

SHORT_NAMES = {
    knobs.RESOLUTION: "size",
    knobs.CUT: "cut",
    knobs.LEVEL: "level",
    knobs.COMPRESSION: "comp",
    knobs.CAPS: "caps",
    knobs.EFFORT: "effort",
    knobs.FPS_TARGET: "target",
}
SOURCES = {"device": "measured", "compiler": "compiler's estimate", "preview": "rough estimate"}
_BOUNDS = {
    "min_agreement": "agreement of at least {:g}",
    "min_snr_db": "SNR of at least {:g} dB",
    "min_fps": "at least {:g} FPS",
    "max_latency_ms": "latency of at most {:g} ms",
    "max_contexts": "a context count of at most {}",
}
_MOST_LISTED = 12


def short_name(knob: str) -> str:
    return SHORT_NAMES.get(knob, knob.removeprefix(knobs.EXTRA))


def choice(spec: StudySpec, knob: str, label: str) -> str:
    """An extra is a whole script line, so it is shown by its place in the list."""
    if knob.startswith(knobs.EXTRA):
        return f"#{spec.space[knob].index(label) + 1}" if label and label in spec.space[knob] else "none"
    return label


def searched_knobs(spec: StudySpec) -> list[str]:
    order = [*SHORT_NAMES, *spec.space]
    return [
        knob
        for knob in dict.fromkeys(order)
        if {*spec.space[knob], spec.baseline[knob]} != {spec.baseline[knob]}
    ]


def variant(spec: StudySpec, params: Params, among: Iterable[str] | None = None) -> str:
    shown = among or searched_knobs(spec) or [knobs.RESOLUTION]
    words = [f"{short_name(knob)} {choice(spec, knob, params[knob])}" for knob in shown]
    return ", ".join(words + _repairs(params))


def changes(spec: StudySpec, params: Params) -> list[str]:
    """What sets a variant apart from the baseline."""
    words = [
        f"{short_name(knob)} {choice(spec, knob, spec.baseline[knob])} -> {choice(spec, knob, params[knob])}"
        for knob in searched_knobs(spec)
        if params[knob] != spec.baseline[knob]
    ]
    return words + _repairs(params)


def _repairs(params: Params) -> list[str]:
    return [f"repair {params[REPAIR]}"] if REPAIR in params else []


def trials(numbers: Iterable[int]) -> str:
    texts = [str(number) for number in sorted(numbers)]
    rest = f" and {len(texts) - _MOST_LISTED} more" if len(texts) > _MOST_LISTED else ""
    return f"{'trial' if len(texts) == 1 else 'trials'} {', '.join(texts[:_MOST_LISTED])}{rest}"


def goal(wanted: Goal) -> str:
    bounds = [
        text.format(value) for name, text in _BOUNDS.items() if (value := getattr(wanted, name)) is not None
    ]
    aim = "the highest FPS" if wanted.maximize == "fps" else "the best accuracy"
    return f"{aim} with {', '.join(bounds)}" if bounds else aim


def agreement_measure(spec: StudySpec) -> str:
    return "your score_command" if spec.goal.score_command else spec.judge.layout.measure


def speed(row: RankedTrial) -> str:
    if row.fps is None or row.fps_source is None:
        return "FPS unknown"
    return f"{row.fps:.1f} FPS ({SOURCES[row.fps_source]})"


def accuracy(row: RankedTrial) -> str:
    agreement, snr = row.result.agreement, row.result.snr_db
    agreement_text = "unknown" if agreement is None else f"{agreement:.3f}"
    snr_text = "unknown" if snr is None else f"{snr:.1f} dB"
    return f"agreement {agreement_text}, SNR {snr_text}"


def result(row: RankedTrial) -> str:
    if row.failure:
        return f"{row.status} at {row.failure.stage} ({row.failure.kind}): {row.failure.summary}"
    if row.status != "ok":
        return "interrupted, which is not held against it"
    return f"{speed(row)}, {accuracy(row)}" + (f"; misses the goal: {row.misses[0]}" if row.misses else "")


def gain(row: RankedTrial, other: RankedTrial | None) -> float | None:
    """A measurement is never divided by an estimate."""
    if other and row.fps and other.fps and row.fps_source == other.fps_source:
        return row.fps / other.fps
    return None


def best_so_far(ranking: Ranking) -> str | None:
    winner = ranking.winner
    if winner is None:
        return None
    against = ""
    if winner is ranking.baseline:
        against = " (the baseline)"
    elif ratio := gain(winner, ranking.baseline):
        against = f", {ratio:.2f}x the baseline"
    return f"trial {winner.result.trial}{against}: {speed(winner)}, {accuracy(winner)}"
