"""A recipe's way through the DFC: parse, optimize, emulate, score and compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from autotune.alls import nms, settings
from autotune.alls.commands import essence
from autotune.alls.conversions import PACKED, conversions_in
from autotune.alls.syntax import Script
from autotune.builder.compiler import Installation
from autotune.builder.job import Job, Round
from autotune.builder.parts import PartJob, Scripted, built_part, share_4bit
from autotune.builder.result import BuiltPart, Compiled, Quantized, Stream
from autotune.compilers.dfc.hef_check import check_hef
from autotune.compilers.dfc.installation import find_dfc
from autotune.compilers.dfc.name_check import require_layers, require_own_layers
from autotune.compilers.dfc.noise import suspects
from autotune.compilers.dfc.part_scoring import Fed, Feed, ScoreParts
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
from autotune.recipe.repairs import DECONV_AS_CONV, layer_of
from autotune.recipe.script import ModelScript, nms_text, write_script
from autotune.stages.chain import Finished, Inputs
from autotune.stages.stage import StageFailed

_PARSED, _OPTIMIZED = "parsed.har", "optimized.har"
_OF_ONE_LAYER = ("parse_unsupported_op", "unsupported_layer_mapping", "layer_infeasible")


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
        if isinstance(job, PartJob):  # a repair of one layer may be meant for another part
            own = [repair for repair in recipe.repairs if layer_of(repair) in ("", *layers)]
            recipe = recipe.model_copy(update={"repairs": own})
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
        with _naming_the_node(job, lambda layer: _first_node(_parse(job, recipe).reply, layer)):
            compiled = job.chain.run(
                Compile(),
                Profiled,
                {_OPTIMIZED: _optimize(job, recipe, script).files[_OPTIMIZED]},
                texts=_script_files(script.script, script.nms_config),
                identity=(
                    *_identity(job, recipe),
                    essence(script.script, "optimize", "compile", "placement"),
                ),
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

    def quantize_parts(self, job: Job, recipe: Recipe, parts: Scripted) -> Quantized:
        replies = []
        for part, script in parts:
            with part.blamed():
                replies.append(_optimize(part, part.recipe, script).reply)
        result = Quantized.scored(_score_parts(job, recipe, parts), "emulator")
        asked = int(settings.level_in(parts[0][1].script) or 0)
        levels = (reply.log.optimization_level for reply in replies)
        result.applied_level = min(asked if level is None else level for level in levels)
        result.share_4bit = share_4bit(parts, [reply.share_4bit for reply in replies])
        result.notes += [note for reply in replies for note in (*reply.notes, *reply.log.warnings)]
        if result.applied_level != asked:
            result.notes.append(f"The DFC ran optimization level {result.applied_level}, not {asked}.")
        return result

    def compile_part(self, job: PartJob, script: ModelScript) -> BuiltPart:
        parsed, part = _parse(job, job.recipe).reply, job.extracted
        scope, streams = parsed.scope or job.recipe.net_name, {}
        for tensor, layer in zip(part.inputs, parsed.input_layers(part.inputs), strict=True):
            shape = parsed.layers[layer].shape if layer in parsed.layers else None
            streams[tensor] = Stream(name=f"{scope}/{layer}", shape=shape)
        ports = {each.inputs[0]: each.shape for each in parsed.layers.values() if each.type == "output_layer"}
        for node in job.recipe.end_nodes:
            tensors = [tensor for tensor, maker in part.outputs.items() if maker == node]
            layers = [name for name in parsed.outputs if node in parsed.layers[name].nodes]
            if len(layers) == len(tensors):  # otherwise the names stay unknown
                for tensor, layer in zip(tensors, layers, strict=True):
                    streams[tensor] = Stream(name=f"{scope}/{layer}", shape=ports.get(layer))
        return built_part(job, script, self.compile(job, job.recipe, script), streams)


def _identity(job: Job, recipe: Recipe) -> tuple[str, str]:
    return job.spec.compiler_version, recipe.arch


def _script_files(script: Script, config: nms.NmsConfig | None) -> dict[str, str]:
    return {"model.alls": script.text} | ({nms.FILE_NAME: nms_text(config)} if config else {})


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
    with _naming_the_node(job, lambda node: node):
        return job.chain.run(
            request,
            Parsed,
            model,
            identity=_identity(job, recipe),
            compiler_version=job.spec.compiler_version,
        )


@contextmanager
def _naming_the_node(job: Job, node_of: Callable[[str], str | None]) -> Iterator[None]:
    """Add the ONNX node to a failure that one layer causes, so that a split can avoid it."""
    try:
        yield
    except StageFailed as failed:
        failure = failed.failure
        if failure.layer and failure.kind in _OF_ONE_LAYER and not job.spec.is_tflite:
            raise StageFailed(failure.model_copy(update={"node": node_of(failure.layer)})) from None
        raise


def _first_node(parsed: Parsed, name: str) -> str | None:
    layer = parsed.layers.get(name.rpartition("/")[2])
    return layer.nodes[0] if layer and layer.nodes else None


def _samples(job: Job, recipe: Recipe, script: ModelScript, held_out: Round | None) -> tuple[Emulate, Inputs]:
    """How the worker feeds these held-out samples, or else those to calibrate, and their files."""
    shapes = _parse(job, recipe).reply.input_shapes(job.spec.chip_inputs)
    request = _feeding(job, recipe, script, "held_out" if held_out else "calibration")
    return request, job.data(recipe, script.script, held_out, shapes)


def _feeding(job: Job, recipe: Recipe, script: ModelScript, stem: str) -> Emulate:
    parsed, tensors = _parse(job, recipe).reply, job.spec.chip_inputs
    layers = [f"{parsed.scope or recipe.net_name}/{layer}" for layer in parsed.input_layers(tensors)]
    return Emulate(
        data={layer: f"{stem}.{index}.npy" for index, layer in enumerate(layers)},
        outer_size=None
        if PACKED.keys() & conversions_in(script.script)
        else settings.outer_size(script.script),
    )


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

    return _scored_in_rounds(job, score)


def _score_parts(job: Job, recipe: Recipe, parts: Scripted) -> Scored:
    """Emulate each part on what the quantized parts before it gave."""

    def score(samples: Round, earlier: Inputs) -> Finished[Scored]:
        scoring, inputs = job.scoring(recipe, samples)
        emulated, outputs = Inputs(), list[int]()
        for part, script in parts:
            feed = Feed(
                inputs=scoring.inputs,
                samples=scoring.samples,
                tensors=part.extracted.inputs,
                shapes=_parse(part, part.recipe).reply.input_shapes(part.extracted.inputs),
                parts=recipe.parts[: part.number],
                outputs=outputs,
            )
            fed = job.on_host(feed, Fed, job.model(recipe.resolution, recipe.repairs) | emulated)
            if fed.reply.problem:
                return Finished(Scored(notes=[fed.reply.problem]), fed.folder, {})
            done = job.chain.run(
                _feeding(part, part.recipe, script, "held_out"),
                Emulated,
                {**fed.files, _OPTIMIZED: _optimize(part, part.recipe, script).files[_OPTIMIZED]},
                identity=_identity(job, recipe),
                compiler_version=job.spec.compiler_version,
            )
            emulated |= {f"{part.number}.{name}": file for name, file in done.files.items()}
            inputs |= {f"{part.number}.{name}": file for name, file in fed.files.items()}
            outputs.append(done.reply.outputs)
        request = ScoreParts(**dict(scoring), parts=recipe.parts, outputs=outputs)
        scored = job.on_host(request, Scored, inputs | emulated | earlier)
        job.chain.cache.discard(emulated.values())
        return scored

    return _scored_in_rounds(job, score)


def _scored_in_rounds(job: Job, score: Callable[[Round, Inputs], Finished[Scored]]) -> Scored:
    """A failure here costs the score, but not the HEF."""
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
