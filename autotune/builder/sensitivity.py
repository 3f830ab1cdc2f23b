"""The stages of autotune's own quantizer: a recipe's precision, the ranges, and the ranking of layers."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from autotune.builder.context import BuildContext
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import WIDE_OUTPUTS
from autotune.builder.recipe.script import write_script
from autotune.builder.scoring.samples import HostRequest, preprocessed
from autotune.builder.stages.runner import Inputs
from autotune.builder.stages.stage import Failure, StageFailed, Stored
from autotune.errors import AutotuneError
from autotune.hailo.alls import settings
from autotune.hailo.alls.syntax import Script, Statement, Value
from autotune.model.cuts import cut_at
from autotune.model.quantization.layers import PERCENTILES, Network, Precision, Sensitivity
from autotune.model.quantization.probe import ErrorProbe, rank_for_4_bits, rank_for_16_bits
from autotune.model.quantization.quantizer import Quantizer
from autotune.model.quantization.ranges import CALIBRATION_SAMPLES, Statistics, measure
from autotune.runtime.tasks.base import TaskSpec

_BEFORE = "pre_quantization_optimization"
_TYPE_GLOB = re.compile(r"[a-z_]*\*")
RankingKind = Literal["activations", "4bit"]
_SAMPLES_FOR_RANGES, _SAMPLES_TO_CHOOSE_FROM = 32, 8


def precision_of(recipe: Recipe, script: Script) -> tuple[Precision, list[str]]:
    """Read the precision, with a note on the script lines that cannot be followed."""
    named = {"a16_w16": [*recipe.layers_16bit], "a8_w4": [*recipe.layers_4bit], "a8_w8": []}
    clipped, outputs = [*recipe.layers_clipped], set(recipe.end_nodes * (WIDE_OUTPUTS in recipe.repairs))
    ends = {f"output_layer{number}": node for number, node in enumerate(recipe.end_nodes, 1)}
    skipped = []
    if script.setting(settings.CONFIG, "output_16bit", "globals") == "enabled":
        outputs.update(recipe.end_nodes)
    for line in script.find("quantization_param"):
        mode = line.word("precision_mode")
        for name in _names(line.positional[0]) if mode and line.positional else ():
            is_glob = name.startswith("{")
            if mode not in named or not (is_glob or name in ends):
                skipped.append(name)
                continue
            chosen = {node for end, node in ends.items() if name == end or _covers(name, end)}
            outputs = outputs | chosen if mode == "a16_w16" else outputs - chosen
            if is_glob:
                for names in named.values():  # the later line wins
                    names[:] = [old for old in names if not (old[0] == "{" and _covers(name, old[1:]))]
                named[mode].append(name)
    for line in script.find(_BEFORE, "activation_clipping"):
        for name in _names(line.get("layers")):
            (clipped if name.startswith("{") and _clips_as_usual(line) else skipped).append(name)
    level = settings.number(settings.level_in(script)) or 0
    equalization = script.setting(_BEFORE, "policy", "equalization")
    correction = script.setting(settings.TUNING, "policy", "bias_correction")
    precision = Precision(
        layers_16bit=tuple(sorted(set(named["a16_w16"]))),
        layers_4bit=tuple(sorted(set(named["a8_w4"]))),
        share_4bit=0 if recipe.layers_4bit else int(settings.compression_in(script) or 0) / 5,
        layers_clipped=tuple(sorted(set(clipped))),
        outputs_16bit=tuple(sorted(outputs)),
        equalize=equalization != "disabled" and (level >= 0 or equalization == "enabled"),
        correct_bias=correction != "disabled" and (level >= 1 or correction == "enabled"),
    )
    ignored = ", ".join(list(dict.fromkeys(skipped))[:5])
    note = (
        f"A preview ignores the script's precision or clipping of {ignored}. "
        "It follows only output layers and whole types such as {conv*}, in the usual modes."
    )
    return precision, [note] if skipped else []


def _covers(glob: str, name: str) -> bool:
    return glob.startswith("{") and name.startswith(glob[1:-2])


def _names(value: Value | None) -> Iterator[str]:
    """Yield the names without their scope. Only a glob for a whole type keeps its braces."""
    for leaf in value.leaves() if value else ():
        for part in leaf.text.strip("{}").split(","):
            name = part.strip().rpartition("/")[2]
            yield f"{{{name}}}" if _TYPE_GLOB.fullmatch(name) else name


def _clips_as_usual(line: Statement) -> bool:
    limits = line.get("clipping_values")
    numbers = tuple(settings.number(leaf.text) for leaf in limits.leaves()) if limits else ()
    return line.word("mode") == "percentile" and numbers == PERCENTILES


class Ranges(HostRequest):
    stage = "ranges"
    end_nodes: list[str]
    count: int = CALIBRATION_SAMPLES
    layers_clipped: tuple[str, ...] = ()

    def run(self) -> Stored:
        graph, indices = self.graph, self.dataset.calibration[: self.count]
        ends = [output for name in self.end_nodes for output in graph.node(name).output]
        samples = preprocessed(self.dataset, indices, self.inputs)
        measure(graph, ends, samples, len(indices), self.layers_clipped).write()
        return Stored()


class Ranked(Stored):
    sensitivity: Sensitivity = Sensitivity()
    problem: str | None = None


class RankLayers(HostRequest):
    stage = "sensitivity"
    task: TaskSpec
    kind: RankingKind
    start_nodes: list[str]
    end_nodes: list[str]
    precision: Precision
    has_nms: bool

    def run(self) -> Ranked:
        try:
            return Ranked(sensitivity=self._ranking())
        except AutotuneError as error:  # a refusal would stop the study, which can go on without a ranking
            return Ranked(problem=str(error))

    def _ranking(self) -> Sensitivity:
        network = Network(cut_at(self.graph, self.end_nodes, self.start_nodes))
        quantizer = Quantizer(network, Statistics.read(), self.precision)
        samples = preprocessed(self.dataset, self.dataset.calibration[:_SAMPLES_TO_CHOOSE_FROM], self.inputs)
        probe = ErrorProbe(quantizer, self.task, self.inputs[0].size, list(samples))
        if self.kind == "4bit":
            return rank_for_4_bits(quantizer, probe)
        return rank_for_16_bits(quantizer, probe, self.has_nms)


def rank_layers(context: BuildContext, recipe: Recipe, kind: RankingKind) -> Sensitivity:
    """Rank on top of the recipe's own 16-bit layers and clipping, but without its 4-bit weights."""
    spec = context.spec
    if spec.is_tflite:
        raise _failure("The model is not an ONNX file. Export it to ONNX.")
    if recipe.is_split:
        raise _failure("The model is split into parts. Name layers under layers_16bit in its recipe.")
    script = write_script(recipe, spec.calibration_count).script
    precision = precision_of(recipe, script)[0]
    precision = replace(precision, layers_4bit=(), share_4bit=0.0)
    request = RankLayers(
        inputs=spec.inputs_at(recipe.resolution),
        task=spec.task,
        kind=kind,
        start_nodes=recipe.start_nodes,
        end_nodes=recipe.end_nodes,
        precision=precision,
        has_nms=kind == "activations" and (recipe.add_nms or settings.has_nms(script)),
    )
    ranges = ranges_for(context, recipe, precision, min(samples_for(script), _SAMPLES_FOR_RANGES))
    reply = context.on_host(request, Ranked, context.model(recipe.resolution) | ranges).reply
    if reply.problem:
        raise _failure(reply.problem)
    return reply.sensitivity


def _failure(problem: str) -> StageFailed:
    return StageFailed(
        Failure(stage="optimize", kind="unknown", summary=f"The layers cannot be ranked. {problem}")
    )


def samples_for(script: Script) -> int:
    """Return the number of samples that the script takes its ranges from."""
    stated = settings.number(script.setting(settings.CONFIG, "calibset_size", "calibration"))
    return max(int(stated), 1) if stated else CALIBRATION_SAMPLES


def ranges_for(context: BuildContext, recipe: Recipe, precision: Precision, samples: int) -> Inputs:
    spec = context.spec
    request = Ranges(
        inputs=spec.inputs_at(recipe.resolution),
        end_nodes=sorted(set(recipe.end_nodes).union(*spec.cuts.values())),  # one pass serves every cut
        count=samples,
        layers_clipped=precision.layers_clipped,
    )
    return context.on_host(request, Stored, context.model(recipe.resolution)).files
