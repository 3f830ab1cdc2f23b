"""The preview as a compiler."""

from __future__ import annotations

from dataclasses import replace

from autotune.alls import settings
from autotune.builder.compiler import Installation
from autotune.builder.job import Job
from autotune.builder.result import Compiled, Quantized
from autotune.compilers.preview.fps import rough_fps
from autotune.compilers.preview.stages import Preview, Previewed, Ranges
from autotune.findings import Finding
from autotune.recipe import knobs
from autotune.recipe.recipe import Recipe
from autotune.recipe.script import ModelScript, write_script
from autotune.stages.stage import Stored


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
        if job.spec.script_file and recipe.script_end_nodes not in (None, recipe.end_nodes):
            note = "A preview knows no layer names, so those in the script still mean the first end nodes."
            return replace(written, notes=[note])
        return written

    def quantize(self, job: Job, recipe: Recipe, script: ModelScript) -> Quantized:
        reply = _preview(job, recipe, script)
        return Quantized.scored(reply, "preview").model_copy(update={"share_4bit": reply.share_4bit})

    def noisy_layers(self, job: Job, recipe: Recipe, script: ModelScript) -> dict[str, float]:
        return {}

    def compile(self, job: Job, recipe: Recipe, script: ModelScript) -> Compiled:
        cost = _preview(job, recipe, script).cost
        return Compiled(estimated_fps=rough_fps(recipe.arch, **dict(cost), batch_size=job.batch_size))


def _preview(job: Job, recipe: Recipe, script: ModelScript) -> Previewed:
    ends = sorted({node for nodes in job.spec.cuts.values() for node in nodes})  # one pass serves every cut
    request = Ranges(inputs=job.spec.inputs_at(recipe.resolution), end_nodes=ends)
    ranges = job.on_host(request, Stored, job.model(recipe.resolution))
    (scoring, inputs), share = job.scoring(recipe), int(settings.compression_in(script.script) or 0) / 5
    return job.on_host(Preview(**dict(scoring), share_4bit=share), Previewed, inputs | ranges.files).reply
