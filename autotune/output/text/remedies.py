"""Which layers quantization hurts, and what each remedy gained and cost."""

from collections.abc import Iterator

from autotune.builder.recipe.knobs import OPTIMIZATION_LEVEL
from autotune.builder.scoring.score import on_same_samples
from autotune.model.quantization.layers import Suspect
from autotune.output.text import wording
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study
from autotune.search.study.trial import SLOW, name_of, nodes_of, nodes_with, remedy_for
from autotune.values import rounded_down

_MOST_NAMED, _MOST_STEPS = 4, 8
_WORTH_NAMING = 0.02  # of the error


def suspects(study: Study) -> list[Suspect]:
    """The layers at fault by autotune's own ranking, with the largest error first."""
    rankings = (each for each in study.layer_rankings.values() if each.kind == "activations")
    layers = next((each.sensitivity.layers for each in rankings if each.sensitivity.layers), [])
    return sorted(layers, key=lambda layer: -layer.error)


def fault_lines(study: Study) -> Iterator[str]:
    worst = [layer for layer in suspects(study)[:_MOST_NAMED] if layer.error >= _WORTH_NAMING]
    if worst:
        named = ", ".join(f"{layer.node} ({layer.error:.0%})" for layer in worst)
        yield f"8 bits hurt most here, by share of the error in autotune's quantizer: {named}."
    for ranking in study.layer_rankings.values():
        if ranking.snr_db:
            named = ", ".join(
                f"{node} ({snr:.0f} dB)" for node, snr in [*ranking.snr_db.items()][:_MOST_NAMED]
            )
            yield f"The compiler's own analysis suspects: {named}."
        elif ranking.kind == "compiler":
            yield "The compiler's own analysis of the layers failed, or found no suspect."
        elif ranking.problem:
            yield f"The layers could not be ranked. {ranking.problem}"


def steps(ranking: Ranking) -> list[tuple[RankedTrial, RankedTrial]]:
    """Each trial of a remedy, after the trial that it started from."""
    rows = sorted(ranking.rows, key=lambda row: row.result.trial)
    tried = (row for row in rows if row.result.role == "remedy" and row.status != "interrupted")
    return [(before, row) for row in tried if (before := ranking.row(row.result.parent or 0))]


def _beyond(ours: list[str], theirs: list[str]) -> list[str]:
    """Our remedies that the others lack. Two groups of layers may share a node."""
    found = []
    for remedy in (each for each in ours if each not in theirs):
        nodes = [node for node in nodes_of(remedy) if node not in nodes_with(name_of(remedy), theirs)]
        found.append(remedy_for(name_of(remedy), nodes) if nodes else remedy)
    return found


def change(before: RankedTrial, after: RankedTrial) -> str:
    old, new = before.result.remedies, after.result.remedies
    removed = _beyond(old, new)
    if added := _beyond(new, old):
        return wording.remedies(added)
    return f"without {wording.remedies(removed)}" if removed else wording.REASONS[after.result.reason]


def gain(before: RankedTrial, after: RankedTrial) -> str:
    old, new = on_same_samples(before.result.score, after.result.score)
    if old is None or new is None:
        return f"no score ({after.failure.kind})" if after.failure else "no score"
    name = "agreement" if not after.score.accuracy else after.score.accuracy.name
    return f"{name} {rounded_down(old, 3)} -> {rounded_down(new, 3)}" + " on their shared samples" * (
        new != after.score.main_accuracy or old != before.score.main_accuracy
    )


def cost(before: RankedTrial, after: RankedTrial) -> str:
    if after.status != "ok":
        return (
            f"failed ({after.failure.kind})" if after.failure and after.status == "failed" else "not compiled"
        )
    return (
        f"{wording.fps_figure(before)} -> {wording.speed(after)}"
        if wording.gain(after, before)
        else wording.speed(after)
    )


def remedy_lines(study: Study, ranking: Ranking) -> list[str]:
    tried = steps(ranking)
    shown = [
        f"  trial {after.result.trial}, {change(before, after)}: {gain(before, after)}, {cost(before, after)}"
        for before, after in tried[-_MOST_STEPS:]
    ]
    more = [f"  The report lists all {len(tried)}."] * (len(tried) > _MOST_STEPS)
    return [*fault_lines(study), *(["Remedies:", *shown, *more] if shown else [])]


def left_to_try(study: Study, ranking: Ranking) -> str | None:
    """What could still win accuracy back, for a search whose remedies did not reach the minimum."""
    levels = [int(row.result.params[OPTIMIZATION_LEVEL]) for row in ranking.built]
    if not (levels and study.spec.remedies):
        return None
    ideas = ["1,024 calibration photos"] * (study.spec.calibration_count < 1024)
    ideas += ["the DFC's levels 2 to 4"] * (not set(SLOW) & {*study.spec.remedies} and max(levels) < 2)
    return f"Try {', or '.join([*ideas, 'quantization-aware training'])}."
