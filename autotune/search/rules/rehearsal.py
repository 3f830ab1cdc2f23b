"""Ranking a variant's layers, and trying remedies in autotune's own quantizer, where a try costs seconds."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from autotune.builder.builder import Builder
from autotune.builder.config.schema import Goal
from autotune.builder.recipe.knobs import Params
from autotune.builder.recipe.repairs import WIDE_OUTPUTS
from autotune.builder.stages.stage import Interrupted, StageFailed, StageProgress
from autotune.model.quantization.layers import EVERY_LAYER, Sensitivity
from autotune.search.results.goal import shortfall
from autotune.search.rules.history import LEAST_GAIN
from autotune.search.study.recipes import recipe_for
from autotune.search.study.spec import LayerRanking, StudySpec
from autotune.search.study.trial import ALL_16BIT, LAYERS_16BIT, LAYERS_CLIPPED, remedy_for, with_remedies

ALL_CLIPPED = remedy_for(LAYERS_CLIPPED, [EVERY_LAYER])
_GROUP_COUNTS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Analysis:
    """A ranking of the layers that must be made, on this variant, before the next step."""

    ranking: LayerRanking
    params: Params
    aim: Goal

    def run(self, builder: Builder, spec: StudySpec, progress: StageProgress) -> LayerRanking:
        recipe, ranking = recipe_for(spec, self.params), self.ranking.model_copy()
        if ranking.kind == "compiler":
            ranking.snr_db = builder.ask_compiler(recipe, progress)
            return ranking
        try:
            ranking.sensitivity = builder.rank_layers(recipe, progress, ranking.kind)
        except StageFailed as failed:
            ranking.problem = failed.failure.summary
        if ranking.kind == "activations" and not ranking.problem:
            preview, ranking.rehearsed = builder.as_preview(), {}

            def missing(remedies: list[str]) -> float:
                built = preview.build(recipe_for(spec, with_remedies(self.params, remedies)), progress)
                if built.status == "interrupted":
                    raise Interrupted
                found = shortfall(self.aim, built.score)
                return ranking.rehearsed.setdefault("+".join(remedies), 1 if found is None else found)

            rehearse(missing, ranking.sensitivity, spec.remedies)
        return ranking


def rehearse(missing: Callable[[list[str]], float], found: Sensitivity, allowed: Collection[str]) -> None:
    """Try sets of remedies until the cheapest that suffices is known. `missing` gives a set's shortfall."""
    if (plain := missing([])) <= 0:
        return
    clipping = [ALL_CLIPPED] if LAYERS_CLIPPED in allowed else []
    outputs = [WIDE_OUTPUTS] if WIDE_OUTPUTS in allowed else []
    if (clipped := missing(clipping)) <= 0:
        return
    free = clipping if clipped < plain - LEAST_GAIN else []  # it costs no speed
    if outputs and missing([*free, *outputs]) <= 0:
        return
    if missing([*free, *outputs, ALL_16BIT]) > min(plain, clipped) - LEAST_GAIN:
        return  # 16 bits cannot help
    for count in dict.fromkeys(min(count, len(found.layers)) for count in _GROUP_COUNTS):
        groups = [remedy_for(LAYERS_16BIT, layer.group) for layer in found.layers[:count]]
        if missing([*free, *groups]) <= 0:
            return


def best_rehearsed(ranking: LayerRanking) -> list[str]:
    """The cheapest set that sufficed, or else the one that came nearest. Empty if none helped."""
    tried = ranking.rehearsed
    enough = [remedies for remedies, missing in tried.items() if missing <= 0]
    best = (
        enough[-1]
        if enough
        else min(tried, key=lambda remedies: tried[remedies] + LEAST_GAIN * bool(remedies), default="")
    )
    return best.split("+") if best else []


def can_16_bits_help(ranking: LayerRanking) -> bool:
    """They can, unless the rehearsal has shown otherwise."""
    tried = ranking.rehearsed
    narrow = min((missing for remedies, missing in tried.items() if LAYERS_16BIT not in remedies), default=0)
    return all(missing <= narrow - LEAST_GAIN for remedies, missing in tried.items() if ALL_16BIT in remedies)
