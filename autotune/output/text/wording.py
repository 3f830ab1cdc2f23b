"""Trials in a few words, the same wherever they are shown."""

import textwrap
from collections.abc import Iterable

from autotune.builder.config.schema import Goal
from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import Params
from autotune.builder.result import USUAL_DOUBT, BuildResult
from autotune.builder.scoring.score import Accuracy
from autotune.builder.spec import BuildSpec
from autotune.hailo.diagnosis.explanation import LOW_SNR_DB
from autotune.model.quantization.layers import is_glob
from autotune.search.results.goal import Verdict
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.spec import StudySpec
from autotune.search.study.trial import REMEDY, REPAIR, name_of, nodes_with, remedies_of, repairs_of
from autotune.values import rounded_down

SOURCES = {  # by `fps_basis`
    "device": "measured",
    "parts": "computed from measured parts",
    "compiler": "compiler's estimate",
    "preview": "rough estimate",
}
_AIMS = {
    "fps": "the highest FPS",
    "app_fps": "the highest FPS in a program",
    "latency": "the lowest latency",
    "accuracy": "the best accuracy",
}
_BOUNDS = {
    "min_accuracy_kept": "at least {:g} of the accuracy kept",
    "min_agreement": "agreement of at least {:g}",
    "min_snr_db": "SNR of at least {:g} dB",
    "min_fps": "at least {:g} FPS",
    "max_latency_ms": "latency of at most {:g} ms",
    "max_contexts": "a context count of at most {}",
}
REASONS = {
    "before_baseline": "see that the graph builds before the costly baseline runs",
    "earlier_winner": "the winner of the earlier search",
    "one_context": "see whether it fits one context; if not, that takes seconds",
    "new_graph": "the first build of its graph",
    "raised_limit": "the limit that stopped it before was raised",
    "lower_goal": "it was not compiled before, and now meets the goal's minimum",
    "best_level": "give the best trial its full accuracy",
    "exhaustive_effort": "compare with the compiler's own exhaustive search",
    "no_placements": "drop the placement lines",
    "next_end_nodes": "try the next end_nodes",
    "on_host": "split the model around the node that the compiler refused",
    "no_noise_analysis": "switch the noise analysis off",
    "proposed_lines": "add the lines that the compiler proposed",
    "small_batch": "use a smaller batch",
    "pool_reduction": "reduce the pool in steps",
    "forced_contexts": "force several contexts",
    "lower_effort": "lower compiler_effort",
    "higher_utilization": "raise max_utilization",
    "16_bits": "give the weakest output 16 bits",
    "deconv_as_conv": "replace each ConvTranspose, which some chips get wrong",
    "carried_over": "the remedies that helped another variant",
    "compilers_layers": "16 bits for the layers that the compiler suspects",
    "rehearsed": "the cheapest remedies that were best in autotune's own quantizer",
    "all_clipped": "clipping for all layers",
    "all_16bit": "16 bits for all layers",
    "higher_level": "a higher optimization level",
    "take_back": "leave out a remedy that may not be needed",
    "16_bit_outputs": "16-bit outputs",
    "layers_16bit": "16 bits",
    "layers_4bit": "4-bit weights",
    "layers_clipped": "clipping",
    "more_calibration": "more calibration",
    "transformer_lines": "the Model Zoo's lines for transformers",
    "longer_tuning": "longer fine-tuning",
    "level_3": "optimization level 3",
    "level_4": "optimization level 4",
}
DISTURBANCES = {
    "smaller_chip": "the HEF is for a Hailo-8L and runs below a Hailo-8's speed",
    "throttling": "the chip was throttling",
    "lowered_clock": "the chip lowered its clock",
    "drifted": "the reference HEF drifted around this measurement",
    "changed_pace": "the device changed speed before or during the final round; check its cooling",
}
_SHORT = {"layers_16bit": "16-bit layers", "layers_4bit": "4-bit layers", "layers_clipped": "clipping"}
_MOST_LISTED, _MOST_NODES = 12, 6
_LINE = 91  # with the time before it, 100 columns


def choice(spec: StudySpec, knob: str, label: str) -> str:
    """A choice in a word. An extra is whole script lines, so it is shown by its place in the list."""
    if knob.startswith(knobs.EXTRA):
        return f"#{spec.space[knob].index(label) + 1}" if label and label in spec.space[knob] else "none"
    return label


def searched_knobs(spec: StudySpec) -> list[str]:
    order = [*knobs.GRAPH, *spec.space]
    return [
        knob
        for knob in dict.fromkeys(order)
        if {*spec.space[knob], spec.baseline[knob]} != {spec.baseline[knob]}
    ]


def variant(spec: StudySpec, params: Params, among: Iterable[str] | None = None) -> str:
    shown = among or searched_knobs(spec) or [knobs.RESOLUTION]
    words = [f"{knob} {choice(spec, knob, params[knob])}" for knob in shown]
    return ", ".join(words + _repairs(params))


def changed_knobs(spec: StudySpec, params: Params) -> list[str]:
    return [knob for knob in searched_knobs(spec) if params[knob] != spec.baseline[knob]]


def changes(spec: StudySpec, params: Params) -> list[str]:
    """What sets a variant apart from the baseline."""
    words = [
        f"{knob} {choice(spec, knob, spec.baseline[knob])} -> {choice(spec, knob, params[knob])}"
        for knob in changed_knobs(spec, params)
    ]
    return words + _repairs(params)


def _repairs(params: Params) -> list[str]:
    repairs = [f"repair {params[REPAIR]}"] if REPAIR in params else []
    return repairs + ([remedies(remedies_of(params))] if REMEDY in params else [])


def remedies(chosen: list[str]) -> str:
    words = []
    for name in dict.fromkeys(map(name_of, chosen)):
        nodes = nodes_with(name, chosen)
        named = ", ".join(nodes) if len(nodes) <= _MOST_NODES else f"{len(nodes)} layers"
        named = "all layers" if any(map(is_glob, nodes)) else named
        words.append(f"{REASONS[name]} for {named}" if nodes else REASONS[name])
    return " and ".join(words)


def trials(numbers: Iterable[int]) -> str:
    texts = [str(number) for number in sorted(numbers)]
    rest = f" and {len(texts) - _MOST_LISTED} more" if len(texts) > _MOST_LISTED else ""
    return f"{'trial' if len(texts) == 1 else 'trials'} {', '.join(texts[:_MOST_LISTED])}{rest}"


def goal(wanted: Goal) -> str:
    bounds = [
        text.format(value) for name, text in _BOUNDS.items() if (value := getattr(wanted, name)) is not None
    ]
    aim = _AIMS[wanted.maximize]
    return f"{aim} with {', '.join(bounds)}" if bounds else aim


def disturbances(row: Verdict) -> list[str]:
    return [DISTURBANCES[code] for code in row.speed.disturbances] if row.speed else []


def notes(result: BuildResult) -> list[str]:
    low = f"An output's SNR is under {LOW_SNR_DB:g} dB, the least that Hailo advises."
    is_low = (
        result.score.snr_source != "preview"
        and result.score.snr_db is not None
        and result.score.snr_db < LOW_SNR_DB
    )
    return list(dict.fromkeys([*result.notes, *[low] * is_low]))


def fps_basis(row: Verdict) -> str | None:
    """Like `fps_source`, but a device never ran a split model's whole frame."""
    return "parts" if row.is_measured and row.result.parts else row.fps_source


def fps_note(row: Verdict) -> str | None:
    """How a split model's FPS was obtained."""
    if row.fps is None or not row.result.parts:
        return None
    return (
        f"Computed from the {'measured' if row.is_measured else 'estimated'} FPS of each part, plus "
        f"{1000 * row.result.host_seconds:.2f} ms for the host steps, which were timed on the build machine. "
        "Switching between HEFs is not counted."
    )


def fps_range(row: Verdict) -> tuple[float, float] | None:
    """Of a rough estimate."""
    if row.fps_source != "preview" or not row.fps:
        return None
    doubt = row.result.fps_doubt or USUAL_DOUBT
    return float(f"{row.fps / doubt:.2g}"), float(f"{row.fps * doubt:.2g}")


def fps_figure(row: Verdict) -> str:
    if ends := fps_range(row):
        return "{:g}-{:g}".format(*ends)
    return "?" if row.fps is None else f"{row.fps:.1f}"


def speed(row: Verdict) -> str:
    if row.fps is None or (basis := fps_basis(row)) is None:
        return "FPS unknown"
    host = "; host steps timed on the build machine" * bool(row.result.parts)
    return f"{fps_figure(row)} FPS ({SOURCES[basis]}{host})"


def accuracy(row: Verdict) -> str:
    result, snr = row.result, "unknown" if row.score.snr_db is None else f"{row.score.snr_db:.1f} dB"
    agreement = "unknown" if result.score.agreement is None else rounded_down(result.score.agreement, 3)
    if result.score.accuracy is None:
        return f"agreement {agreement}, SNR {snr}"
    main = [
        f"{name} {ours:.3f} (float {theirs:.3f})"
        for name, (ours, theirs) in result.score.accuracy.metrics.items()
    ][:1]
    return ", ".join([str(result.score.accuracy), *main, f"agreement {agreement}", f"SNR {snr}"])


def by_class(spec: BuildSpec, accuracy: Accuracy) -> list[tuple[str, float, float, int | None]]:
    """Each class's name, its value, the float model's and its samples, with the largest loss first."""
    rows = [
        (spec.class_name(number), *pair, accuracy.samples_by_class.get(number))
        for number, pair in accuracy.by_class.items()
    ]
    return sorted(rows, key=lambda row: row[1] - row[2])


def outcome(row: Verdict) -> str:
    if row.failure:
        return f"{row.status} at {row.failure.stage} ({row.failure.kind}): {row.failure.summary}"
    if row.status != "ok":
        return "interrupted, through no fault of its own"
    return f"{speed(row)}, {accuracy(row)}" + (f"; misses the goal: {row.misses[0]}" if row.misses else "")


def kept(row: Verdict) -> str:
    """The one figure of accuracy that the goal goes by."""
    score = row.result.score
    if score.accuracy:
        return f"keeps {'about ' * score.accuracy.is_estimate}{rounded_down(score.accuracy.kept, 3)}"
    return "no score" if score.agreement is None else f"agreement {rounded_down(score.agreement, 3)}"


def short_changes(spec: StudySpec, params: Params) -> list[str]:
    """Only the new values, and no names of layers."""
    words = [
        f"{knob} {choice(spec, knob, params[knob])}".removeprefix("resolution ")
        for knob in changed_knobs(spec, params)
    ]
    names = dict.fromkeys(map(name_of, (*repairs_of(params), *remedies_of(params))))
    return words + [
        _SHORT.get(name, name if name in REASONS else "the compiler's own lines") for name in names
    ]


def trial_line(spec: StudySpec, row: RankedTrial, *, is_again: bool = False) -> str:
    result, failure = row.result, row.failure
    if result.role == "screen":
        why = f"{kept(row)} before quantization" if result.score.metrics else "cannot be made"
        return f"Resolution {result.resolution} {why}, so it is not tried"
    if result.is_miss:
        what = "does not fit one context, and is not counted"
    elif failure and failure.kind == "below_floor":
        what = f"{kept(row)}, too little to compile"
    elif failure:
        what = f"failed at {failure.stage} ({failure.kind})" if result.stages else "is not built"
    elif row.status == "ok":
        speed = f"{fps_figure(row)} FPS ({'estimate' if result.hef else 'rough'})"
        what = f"{speed}, {kept(row)}{', misses the goal' * bool(row.accuracy_misses)}"
    else:
        what = "interrupted"
    about = "scored again" if is_again else ", ".join(short_changes(spec, result.params)) or result.role
    return textwrap.shorten(
        f"Trial {result.trial}: {what}; {about}", _LINE, placeholder=" ...", break_on_hyphens=False
    )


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
    return f"trial {winner.result.trial}{against}: {speed(winner)}, {kept(winner)}"
