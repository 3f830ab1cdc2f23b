"""A recipe's way through the DFC: parse, optimize, emulate, score and compile."""

from __future__ import annotations

import json
from dataclasses import replace

from autotune.alls import nms, settings
from autotune.alls.commands import essence
from autotune.alls.conversions import PACKED, conversions_in
from autotune.alls.syntax import Script
from autotune.builder.compiler import Installation
from autotune.builder.job import Job, Round
from autotune.builder.result import Compiled, Quantized
from autotune.compilers.dfc.hef_check import check_hef
from autotune.compilers.dfc.installation import find_dfc
from autotune.compilers.dfc.name_check import require_layers, require_own_layers
from autotune.compilers.dfc.noise import suspects
from autotune.compilers.dfc.scoring import Score
from autotune.compilers.dfc.stages import (
    Analyze,
    Analyzed,
    Compile,
    Emulate,
    Emulated,
    Optimize,
    Optimized,
    Parse,
    Parsed,
    Profiled,
)
from autotune.evaluation.evaluator import Scored
from autotune.recipe.knobs import Knob
from autotune.recipe.layer_names import in_layers
from autotune.recipe.pool_factors import with_fitting_factors
from autotune.recipe.recipe import Recipe
from autotune.recipe.repairs import DECONV_AS_CONV
from autotune.recipe.script import ModelScript, write_script
from autotune.stages.chain import Finished, Inputs
from autotune.stages.stage import StageFailed

_PARSED, _OPTIMIZED = "parsed.har", "optimized.har"


class Dfc:
    name = "dfc"
    makes_hef = True
    reads_tflite = True
    fps_source = "compiler"

    def responds_to(self, knob: Knob) -> bool:
        return True

    def find(self, arch: str, python: str | None) -> Installation:
        return find_dfc(python).for_arch(arch)

    def write_script(self, job: Job, recipe: Recipe) -> ModelScript:
        written_for, notes = None, []
        base = recipe.model_copy(update={"resolution": job.spec.native, "end_nodes": recipe.script_end_nodes})
        base = base.model_copy(update={"repairs": [each for each in base.repairs if each != DECONV_AS_CONV]})
        try:
            if recipe.script_end_nodes is not None and base != recipe:
                written_for = _parse(job, base).reply.layers
        except StageFailed:
            notes.append("Layer names are used as written: the first end nodes do not parse.")
        layers = _parse(job, recipe).reply.layers
        if recipe.script_end_nodes is not None and (written_for or base == recipe):
            require_own_layers(job, recipe, written_for or layers)
        recipe, changes = in_layers(recipe, layers, written_for)
        require_layers(recipe, layers)
        if recipe.resolution != job.spec.native:
            recipe, of_pools = with_fitting_factors(recipe, layers)
            changes += of_pools
        written = write_script(recipe, job.spec.calibration_count, job.spec.head_at(recipe.end_nodes), layers)
        return replace(written, notes=[*notes, *changes, *written.notes])

    def quantize(self, job: Job, recipe: Recipe, script: ModelScript) -> Quantized:
        optimized = _optimize(job, recipe, script)
        reply, asked = optimized.reply, int(settings.level_in(script.script) or 0)
        result = Quantized.scored(_score(job, recipe, script, optimized), "emulator")
        result.share_4bit = reply.share_4bit
        result.applied_level = asked if reply.log.optimization_level is None else reply.log.optimization_level
        result.notes = [*reply.notes, *reply.log.warnings, *result.notes]
        if result.applied_level != asked:
            result.notes.append(f"The DFC ran optimization level {result.applied_level}, not {asked}.")
        if script.has_nms and not _analyses_noise(script):
            result.notes.append("SNR is unknown: behind NMS it needs the noise analysis, which is off.")
        for source, by_output in {"log": reply.log.snr_db, "statistics": reply.snr_db}.items():
            if by_output and not result.snr_by_output:
                result.snr_by_output, result.snr_source = by_output, f"noise analysis ({source})"
        if result.snr_by_output:
            weakest = min(result.snr_by_output, key=result.snr_by_output.__getitem__)
            result.weakest_layer = _layer_behind(weakest, _parse(job, recipe).reply)
        return result

    def noisy_layers(self, job: Job, recipe: Recipe, script: ModelScript) -> dict[str, float]:
        feeding, arrays = _samples(job, recipe, script, None)
        analyzed = job.chain.run(
            Analyze(**dict(feeding)),
            Analyzed,
            {**arrays, _OPTIMIZED: _optimize(job, recipe, script).files[_OPTIMIZED]},
            identity=_identity(job, recipe),
            compiler_version=job.spec.compiler_version,
        )
        return suspects(analyzed.reply.snr_db, _parse(job, recipe).reply.layers)

    def compile(self, job: Job, recipe: Recipe, script: ModelScript) -> Compiled:
        compiled = job.chain.run(
            Compile(),
            Profiled,
            {_OPTIMIZED: _optimize(job, recipe, script).files[_OPTIMIZED]},
            texts=_script_files(script.script, script.nms_config),
            identity=(*_identity(job, recipe), essence(script.script, "optimize", "compile", "placement")),
            compiler_version=job.spec.compiler_version,
        )
        path, profile = compiled.files["model.hef"].path, compiled.reply
        try:
            hef, notes = check_hef(job.chain.files / path, job.spec, recipe, script.script)
        finally:  # a damaged HEF says nothing about its recipe
            job.chain.cache.require(compiled.files["model.hef"])
        contexts = profile.log.contexts or int(profile.contexts or 0) or (hef.contexts if hef else None)
        # With several contexts, the profile holds the FPS of only one.
        single = profile.fps or (hef.estimated_fps if hef else None) if contexts == 1 else None
        return Compiled(
            contexts=contexts,
            estimated_fps=profile.log.estimated_fps or single,
            hef=path,
            hef_sha256=compiled.files["model.hef"].sha256,
            notes=[*profile.notes, *profile.log.warnings, *notes],
        )


def _identity(job: Job, recipe: Recipe) -> tuple[str, str]:
    return job.spec.compiler_version, recipe.arch


def _script_files(script: Script, config: nms.NmsConfig | None) -> dict[str, str]:
    return {"model.alls": script.text} | ({nms.FILE_NAME: json.dumps(config, indent=2)} if config else {})


def _analyses_noise(script: ModelScript) -> bool:
    return settings.noise_analysis_policy(script.script) != "disabled"


def _parse(job: Job, recipe: Recipe) -> Finished[Parsed]:
    model = job.model(recipe.resolution, recipe.repairs)
    request = Parse(
        model=next(iter(model)),
        arch=recipe.arch,
        net_name=recipe.net_name,
        start_nodes=recipe.start_nodes,
        end_nodes=recipe.end_nodes,
    )
    return job.chain.run(
        request, Parsed, model, identity=_identity(job, recipe), compiler_version=job.spec.compiler_version
    )


def _samples(job: Job, recipe: Recipe, script: ModelScript, held_out: Round | None) -> tuple[Emulate, Inputs]:
    """How the worker feeds these held-out samples, or else those to calibrate, and their files."""
    parsed, tensors = _parse(job, recipe).reply, job.spec.chip_inputs
    layers = [f"{parsed.scope or recipe.net_name}/{layer}" for layer in parsed.input_layers(tensors)]
    part = "held_out" if held_out else "calibration"
    request = Emulate(
        data={layer: f"{part}.{index}.npy" for index, layer in enumerate(layers)},
        outer_size=None
        if PACKED.keys() & conversions_in(script.script)
        else settings.outer_size(script.script),
    )
    return request, job.data(recipe, script.script, held_out, parsed.input_shapes(tensors))


def _optimize(job: Job, recipe: Recipe, script: ModelScript) -> Finished[Optimized]:
    parsed, (feeding, arrays) = _parse(job, recipe), _samples(job, recipe, script, None)
    heads = parsed.reply.outputs if script.has_nms and _analyses_noise(script) else []
    scope = parsed.reply.scope or recipe.net_name
    request = Optimize(**dict(feeding), snr_layers=[f"{scope}/{layer}" for layer in heads])
    return job.chain.run(
        request,
        Optimized,
        {**arrays, _PARSED: parsed.files[_PARSED]},
        texts=_script_files(script.for_optimizing(), script.nms_config),
        identity=(*_identity(job, recipe), essence(script.script, "optimize"), script.nms_config),
        compiler_version=job.spec.compiler_version,
    )


def _score(job: Job, recipe: Recipe, script: ModelScript, optimized: Finished[Optimized]) -> Scored:
    """A failure here costs the score, but not the HEF."""

    def score(samples: Round, earlier: Inputs) -> Finished[Scored]:
        request, arrays = _samples(job, recipe, script, samples)
        inputs, version = {**arrays, _OPTIMIZED: optimized.files[_OPTIMIZED]}, job.spec.compiler_version
        emulated = job.chain.run(
            request, Emulated, inputs, identity=_identity(job, recipe), compiler_version=version
        )
        scoring, inputs = job.scoring(recipe, samples)
        scores = Score(**dict(scoring), outputs=emulated.reply.outputs, nms=script.has_nms)
        scored = job.on_host(scores, Scored, inputs | emulated.files | earlier)
        job.chain.cache.discard(emulated.files.values())
        return scored

    try:
        return job.with_accuracy(job.in_rounds(score))
    except StageFailed as failed:
        return Scored(notes=[f"Agreement is unknown, because emulation failed: {failed.failure.summary}"])


def _layer_behind(output: str, parsed: Parsed) -> str | None:
    """An output is named by its ONNX node, by its layer, or by the output layer that follows."""
    name, layers = output.rpartition("/")[2], parsed.layers
    if name in layers and layers[name].type == "output_layer":
        return layers[name].inputs[0]
    made_from = [layer for layer in parsed.outputs if layer in layers and output in layers[layer].nodes]
    return name if name in parsed.outputs else next(iter(made_from), None)
