"""The preview as a compiler: autotune's own quantizer, and a rough FPS."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from autotune.builder.compilers.rough_fps import estimator
from autotune.builder.context import BuildContext, ChipPart, Installation
from autotune.builder.parts import share_4bit
from autotune.builder.recipe import knobs
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.script import ModelScript, write_script
from autotune.builder.result import BuildResult, Compiled
from autotune.builder.scoring.samples import HostRequest
from autotune.builder.scoring.score import Score
from autotune.builder.scoring.stage import Backend, SnrMeter
from autotune.builder.sensitivity import precision_of, ranges_for, samples_for
from autotune.findings import Finding
from autotune.hailo.sandbox.site import Site
from autotune.model.cuts import Cut
from autotune.model.graph import label
from autotune.model.parts import Step
from autotune.model.quantization.layers import Network, Precision
from autotune.model.quantization.quantizer import Quantizer
from autotune.model.quantization.ranges import Statistics
from autotune.model.runner import Runner
from autotune.model.split import end_nodes_of
from autotune.model.workload import Workload
from autotune.runtime.tasks.base import Array, Tensors
from autotune.threads import mapped

_SNR_SAMPLES = 16  # each costs a run in float


class PreviewCompiler:
    name = "preview"
    makes_hef = False
    reads_tflite = False
    fps_source = "preview"

    def responds_to(self, knob: knobs.Knob) -> bool:
        return knob.affects == "graph" or knob.name == knobs.COMPRESSION_LEVEL

    def find(self, arch: str, wanted: Site) -> Installation:
        note = "This is a preview: no HEF is built or measured, and FPS is a rough estimate."
        return Installation("preview", findings=[Finding("note", note)])

    def write_script(self, context: BuildContext, part: ChipPart) -> ModelScript:
        recipe = part.recipe
        written = write_script(recipe, context.spec.calibration_count * part.repeats)
        notes = precision_of(recipe, written.script)[1]
        if context.spec.script_file and recipe.script_end_nodes not in (None, recipe.end_nodes):
            notes.append(
                "A preview knows no layer names, so those in the script still mean the first end nodes."
            )
        return replace(written, notes=[*written.notes, *notes])

    def quantize(
        self, context: BuildContext, recipe: Recipe, parts: list[ChipPart], result: BuildResult
    ) -> None:
        recipe = recipe.model_copy(update={"end_nodes": end_nodes_of(recipe.parts) or recipe.end_nodes})
        script = write_script(recipe, context.spec.calibration_count).script
        precision = precision_of(recipe, script)[0]
        ranges = ranges_for(context, recipe, precision, samples_for(script))
        result.score = context.score(
            recipe.resolution, lambda _: (Preview(precision=precision), ranges), recipe.division
        )
        result.share_4bit = share_4bit(parts, [facts["share_4bit"] for facts in result.score.facts])

    def compile(self, context: BuildContext, part: ChipPart, result: BuildResult) -> Compiled:
        facts, model = result.score.facts[part.number - 1], context.spec.workload
        kind = model.kind if model else "plain"  # which earlier releases did not store
        variant = Workload(kind, facts["weight_bytes"], facts["operations"], facts["input_values"])
        rough = estimator(part.recipe.arch).estimate(model or variant, variant, context.batch_size)
        result.fps_doubt = max(rough.doubt, result.fps_doubt or 1)
        return Compiled(estimated_fps=rough.fps)

    def noisy_layers(self, context: BuildContext, part: ChipPart) -> dict[str, float]:
        return {}


class Preview(Backend):
    source = "preview"
    is_heavy = True
    precision: Precision

    def run(
        self, stage: HostRequest, number: int, step: Step | None, frames: Iterable[Tensors], score: Score
    ) -> Iterator[Tensors]:
        assert step, "a preview reads no TFLite model"
        graph, meter = step.graph, SnrMeter()
        quantizer = Quantizer(
            Network(Cut(graph, step.inputs, step.outputs)), Statistics.read(), self.precision
        )
        score.facts.append(_cost(quantizer, step))
        ranges, rounded = quantizer.statistics.ranges, Runner(quantizer.body(), for_stream=True)
        computed = [name for name in step.inputs if name in ranges and name not in graph.inputs]

        def frame(tensors: Tensors) -> tuple[Tensors, Tensors]:
            sent = {name: _in_8_bits(tensors[name], *ranges[name]) for name in computed}
            return tensors, rounded(tensors | sent)

        for at, (tensors, outputs) in enumerate(mapped(frame, frames)):
            if at < _SNR_SAMPLES:
                for name, exact in step.in_float(tensors).items():
                    meter.add(label(graph.producers[name]), exact, outputs[name])
                score.snr_by_output |= meter.decibels()
            yield tensors | outputs


def _cost(quantizer: Quantizer, step: Step) -> dict[str, float]:
    """For one repeat, with what 16 bits add and 4 bits save."""
    network, precision = quantizer.network, quantizer.precision
    parameters, operations = step.graph.cost(step.nodes)
    wide = network.named(precision.layers_16bit)
    operations += round(network.extra_operations(wide, network.wide_tensors(wide, precision.outputs_16bit)))
    extra_bits = sum(count * (quantizer.bits[name] - 8) for name, count in network.weight_counts.items())
    return {
        "share_4bit": quantizer.share_4bit,
        "parameters": parameters,
        "weight_bytes": parameters + extra_bits // 8,
        "operations": operations // step.repeats,
        "input_values": sum(math.prod(step.shape(name)) for name in step.inputs),
    }


def _in_8_bits(values: Array, low: float, high: float) -> Array:
    """Round what the host sends to the chip."""
    low, high = min(low, 0), max(high, 0)
    step = (high - low) / 255 or 1
    return np.asarray(np.round(values.clip(low, high) / step) * step)
