"""The variants that the trials so far rule out."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import (
    COMPRESSION_LEVEL,
    END_NODES,
    FPS_TARGET,
    OPTIMIZATION_LEVEL,
    RESOLUTION,
)
from autotune.builder.recipe.repairs import host_nodes
from autotune.hailo.alls.layer_names import names_in
from autotune.hailo.alls.syntax import parse
from autotune.hailo.diagnosis.causes import INNER_LAYER, INNER_NMS_LAYER, UNKNOWN_LAYER, UNKNOWN_NMS_LAYER
from autotune.samplers.gaussian_process import Mask
from autotune.samplers.space import Points
from autotune.search.results.ranking import quantization_loss, why_screened_out
from autotune.search.rules.history import History
from autotune.search.study.trial import OWN_TUNING, TrialResult

_NO_OUTPUT = (INNER_LAYER, INNER_NMS_LAYER)  # with other end nodes, it may be one
_WRONG_NAMES = (UNKNOWN_LAYER, UNKNOWN_NMS_LAYER, *_NO_OUTPUT)
_STRIKES = 3  # a crash may not repeat, so it takes this many to rule anything out
_CLEARLY_MORE = 1.5


@dataclass(frozen=True)
class Exclusion:
    family: Mapping[str, Collection[str]]  # variants with one of these choices for each of these knobs
    why: str

    def covers(self, pool: Points) -> Mask:
        covered = np.ones(len(pool), bool)
        for knob, labels in self.family.items():
            covered &= pool.has(knob, labels)
        return covered


def _like(result: TrialResult, names: Iterable[str]) -> dict[str, Collection[str]]:
    return {knob: (result.params[knob],) for knob in names}


def _extras(history: History) -> list[str]:
    return [knob for knob in history.spec.space if knob.startswith(knobs.EXTRA)]


def _graph_words(result: TrialResult) -> str:
    return "at resolution {} with end_nodes {}".format(*result.graph)


def resolutions_that_miss_in_float(history: History) -> Iterator[Exclusion]:
    for resolution in history.space.labels[RESOLUTION]:
        if why := why_screened_out(history.study, resolution):
            yield Exclusion({RESOLUTION: (resolution,)}, f"Resolution {resolution}: {why}")


def families_of_failures(history: History) -> Iterator[Exclusion]:
    """Only a failure that must repeat, or that has kept repeating, rules out other variants."""
    strikes = Counter[tuple[object, ...]]()
    for result, failure in (
        (row.result, row.failure) for row in history.failures if row.status == "failed" and row.failure
    ):
        if failure.cause in _WRONG_NAMES:
            continue  # the line is at fault, and not the knobs that it was tried with
        meaning, cut = failure.meaning, result.params[END_NODES]
        if failure.node in host_nodes(history.inherited_repairs[result.graph]):
            continue  # later variants are split around it
        why = f"trial {result.trial} failed with {failure.kind}."
        of_graph = failure.stage == "parse" or (
            meaning.depends_on == "graph" and result.graph not in history.built_graphs
        )
        family = _like(result, knobs.GRAPH if of_graph else history.quantization_knobs)
        if of_graph and failure.stage != "parse":  # the user's own lines may be the cause, or the cure
            family |= _like(result, _extras(history))
        strikes[key := (str(family), failure.kind)] += 1
        # The same work meets the same limit again, until `resume` raises it.
        if not (
            meaning.repeats or strikes[key] >= _STRIKES or (failure.limit and not result.stage("compile"))
        ):
            continue
        if (
            failure.stage == "parse"
            and meaning.repeats
            and all(cut != built for _, built in history.built_graphs)
        ):
            yield Exclusion(_like(result, [END_NODES]), f"end_nodes {cut}: {why}")
        elif of_graph:
            lines = " and the same extra lines" * (len(family) > len(knobs.GRAPH))
            yield Exclusion(family, f"Everything {_graph_words(result)}{lines}: {why}")
        elif result.stage("compile"):
            if meaning.repeats:
                same = _like(result, set(history.spec.space) - {OPTIMIZATION_LEVEL})
                yield Exclusion(same, f"The same compile at other levels: {why}")
        elif OWN_TUNING not in result.params:
            level, compression = result.params[OPTIMIZATION_LEVEL], result.params[COMPRESSION_LEVEL]
            yield Exclusion(
                family, f"Level {level} with compression {compression} {_graph_words(result)}: {why}"
            )


def scripts_that_are_refused(history: History) -> Iterator[Exclusion]:
    """Refused twice, under different knobs, and never accepted: the fault is in the user's own lines."""
    extras = _extras(history)
    refused: dict[tuple[str, ...], list[TrialResult]] = {}
    for row in history.failures:
        if row.failure and row.failure.kind == "script_syntax":
            refused.setdefault(tuple(row.result.params[knob] for knob in extras), []).append(row.result)
    for row in history.built:
        refused.pop(tuple(row.result.params[knob] for knob in extras), None)
    for first, *again in refused.values():
        if again:
            why = f"Every variant with the lines of trial {first.trial}: the compiler refuses one of them."
            yield Exclusion({**_like(first, extras), END_NODES: history.space.labels[END_NODES]}, why)


def lines_with_wrong_names(history: History) -> Iterator[Exclusion]:
    """No other knob can correct a layer name, so every variant with that line is ruled out."""
    for row in history.failures:
        if row.failure and row.failure.cause in _WRONG_NAMES:
            name, params = row.failure.layer or "", row.result.params
            extras = [knob for knob in _extras(history) if name in names_in(parse(params[knob]).statements)]
            why = f"Every variant that names the layer {name}: it does not fit the parsed model."
            cuts = [params[END_NODES]] if row.failure.cause in _NO_OUTPUT else history.space.labels[END_NODES]
            yield Exclusion({**_like(row.result, extras), END_NODES: cuts}, why)


def _higher_level_has_hurt(history: History) -> bool:
    """Whether some trial lost clearly more than one at a lower level with no less compression."""
    losses = [
        (
            each.params[END_NODES],
            int(each.params[OPTIMIZATION_LEVEL]),
            int(each.params[COMPRESSION_LEVEL]),
            loss,
        )
        for each in history.scored
        if (loss := quantization_loss(history.study, each, "agreement")) is not None
    ]
    return any(
        cut == other_cut and level > lower and compression <= more and loss > _CLEARLY_MORE * less
        for cut, level, compression, loss in losses
        for other_cut, lower, more, less in losses
    )


def misses_beyond_repair(history: History) -> Iterator[Exclusion]:
    """Levels are alternative methods, so a miss says nothing of the others once any of them has passed."""
    choices = history.space.choices
    missed = [row.result for row in history.failures if row.status == "pruned"]
    passed = (row.result.params for row in history.built if missed and not row.accuracy_misses)
    accurate = history.space.coded(passed)
    levels_help = bool(missed) and not _higher_level_has_hurt(history)
    for result in missed:
        level, compression = result.params[OPTIMIZATION_LEVEL], result.params[COMPRESSION_LEVEL]
        exact = _like(result, history.quantization_knobs)
        wide = exact | {
            OPTIMIZATION_LEVEL: [
                other
                for other in choices[OPTIMIZATION_LEVEL]
                if other == level or (levels_help and int(other) < int(level))
            ],
            COMPRESSION_LEVEL: [
                other for other in choices[COMPRESSION_LEVEL] if int(other) >= int(compression)
            ],
        }
        why = f"{_graph_words(result)}: trial {result.trial} missed the goal at level {level}."
        exclusion = Exclusion(wide, f"Compression {compression} and up {why}")
        yield (
            Exclusion(exact, f"Level {level} with compression {compression} {why}")
            if exclusion.covers(accurate).any()
            else exclusion
        )


def knobs_that_the_compiler_ignores(history: History) -> Iterator[Exclusion]:
    choices, built = history.space.choices, [row.result for row in history.built]
    targets = set(choices[FPS_TARGET]) - {
        "none" if "none" in choices[FPS_TARGET] else history.space.usual(FPS_TARGET)
    }
    single = {result.graph for result in built if result.contexts == 1}
    several = {
        result.graph: result for result in built if (result.contexts or 0) > 1 and result.graph not in single
    }
    for result in several.values() if targets else ():
        why = f"FPS targets {_graph_words(result)}: the compiler ignores them on several contexts."
        yield Exclusion({**_like(result, knobs.GRAPH), FPS_TARGET: targets}, why)
    if {result.share_4bit for result in history.scored if result.params[COMPRESSION_LEVEL] != "0"} - {
        None
    } == {0}:
        compressed = sorted(choices[COMPRESSION_LEVEL], key=int)[1:]
        yield Exclusion(
            {COMPRESSION_LEVEL: compressed}, "Compression: the compiler left every weight at 8 bits."
        )


def find_exclusions(history: History) -> list[Exclusion]:
    rules = (
        resolutions_that_miss_in_float,
        families_of_failures,
        scripts_that_are_refused,
        lines_with_wrong_names,
        misses_beyond_repair,
        knobs_that_the_compiler_ignores,
    )
    return [exclusion for rule in rules for exclusion in rule(history)]
