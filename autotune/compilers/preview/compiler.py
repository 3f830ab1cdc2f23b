"""The preview as a compiler."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from autotune.builder.compiler import Installation
from autotune.builder.job import Job, Round
from autotune.builder.parts import PartJob, Scripted, built_part, share_4bit
from autotune.builder.result import BuiltPart, Compiled, Quantized
from autotune.builder.sensitivity import ranges_for, samples_for
from autotune.compilers.preview.fps import rough_fps
from autotune.compilers.preview.part_scoring import PreviewedParts, PreviewParts
from autotune.compilers.preview.stages import Preview, Previewed
from autotune.findings import Finding
from autotune.model.split import SPLIT, end_nodes_of
from autotune.quantization.precision import precision_of
from autotune.recipe import knobs
from autotune.recipe.recipe import Recipe
from autotune.recipe.script import ModelScript, write_script
from autotune.stages.chain import Finished, Inputs


class PreviewCompiler:
    name = "preview"
    makes_hef = False
    reads_tflite = False
    fps_source = "preview"

    def responds_to(self, knob: knobs.Knob) -> bool:
        return knob.affects == "graph" or knob.name == knobs.COMPRESSION_LEVEL

    def find(self, arch: str, python: str | None) -> Installation:
        note = "This is a preview: no HEF is built or measured, and FPS is a rough estimate."
        return Installation("preview", findings=[Finding("note", note)])

    def write_script(self, job: Job, recipe: Recipe) -> ModelScript:
        written = write_script(recipe, job.spec.calibration_count)
        notes = precision_of(recipe, written.script, job.spec.script_rules)[1]
        if job.spec.script_file and recipe.script_end_nodes not in (None, recipe.end_nodes):
            note = "A preview knows no layer names, so those in the script still mean the first end nodes."
            notes.append(note)
        return replace(written, notes=[*written.notes, *notes])

    def quantize(self, job: Job, recipe: Recipe, script: ModelScript) -> Quantized:
        reply = _preview(job, recipe, script)
        return Quantized.scored(reply, "preview").model_copy(update={"share_4bit": reply.share_4bit})

    def noisy_layers(self, job: Job, recipe: Recipe, script: ModelScript) -> dict[str, float]:
        return {}

    def compile(self, job: Job, recipe: Recipe, script: ModelScript) -> Compiled:
        cost = _preview(job, recipe, script).cost
        fps = partial(rough_fps, recipe.arch, input_values=cost.input_values, batch_size=job.batch_size)
        extra = cost.extra_bytes if job.spec.script_rules > 1 else max(cost.extra_bytes, 0)
        operations = cost.operations + cost.extra_operations
        # The fit jumps where a model needs several contexts. Fewer bytes must never look slower.
        choose = min if extra > 0 else max
        return Compiled(estimated_fps=choose(fps(cost.parameters + each, operations) for each in (0, extra)))

    def quantize_parts(self, job: Job, recipe: Recipe, parts: Scripted) -> Quantized:
        recipe = recipe.model_copy(update={"end_nodes": end_nodes_of(recipe.parts)})
        script = write_script(recipe, job.spec.calibration_count).script
        precision = precision_of(recipe, script, job.spec.script_rules)[0]
        spec = job.spec.model_copy(update={"cuts": {SPLIT: recipe.end_nodes}})
        ranges = ranges_for(replace(job, spec=spec), recipe, precision, samples_for(job, script))

        def score(samples: Round, earlier: Inputs) -> Finished[PreviewedParts]:
            scoring, inputs = job.scoring(recipe, samples)
            request = PreviewParts(**dict(scoring), parts=recipe.parts, precision=precision)
            return job.on_host(request, PreviewedParts, inputs | ranges | earlier)

        reply = job.with_accuracy(job.in_rounds(score))
        share = share_4bit(parts, reply.shares_4bit)
        return Quantized.scored(reply, "preview").model_copy(update={"share_4bit": share})

    def compile_part(self, job: PartJob, script: ModelScript) -> BuiltPart:
        part = job.extracted
        fps = rough_fps(job.recipe.arch, part.parameters, part.operations, part.input_values, job.batch_size)
        return built_part(job, script, Compiled(estimated_fps=fps))


def _preview(job: Job, recipe: Recipe, script: ModelScript) -> Previewed:
    precision = precision_of(recipe, script.script, job.spec.script_rules)[0]
    ranges = ranges_for(job, recipe, precision, samples_for(job, script.script))
    rest = precision.model_copy(update={"share_4bit": 0.0})

    def score(samples: Round, earlier: Inputs) -> Finished[Previewed]:
        scoring, inputs = job.scoring(recipe, samples)
        request = Preview(**dict(scoring), share_4bit=precision.share_4bit, precision=rest)
        return job.on_host(request, Previewed, inputs | ranges | earlier)

    return job.with_accuracy(job.in_rounds(score))
