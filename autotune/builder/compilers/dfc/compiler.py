"""A recipe's way through the DFC: parse, optimize, emulate and compile. worker.py runs each request."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from autotune.builder.compilers.dfc.checks import check_hef, require_layers, require_own_layers
from autotune.builder.compilers.dfc.emulator import Emulator
from autotune.builder.compilers.dfc.installation import find_dfc
from autotune.builder.context import BuildContext, ChipPart, Installation, Round
from autotune.builder.inputs import Written
from autotune.builder.parts import share_4bit
from autotune.builder.recipe.knobs import Knob
from autotune.builder.recipe.layer_names import in_layers, with_fitting_factors
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import DECONV_AS_CONV, layer_of
from autotune.builder.recipe.script import ModelScript, nms_text, write_script
from autotune.builder.result import BuildResult, Compiled, ParsedModel
from autotune.builder.scoring.samples import MODEL
from autotune.builder.scoring.score import Score
from autotune.builder.scoring.stage import Backend, ChosenBackend, Unreadable
from autotune.builder.stages.runner import Finished, Inputs, ReplyT
from autotune.builder.stages.stage import LogFacts, Request, StageFailed, Stored
from autotune.hailo.alls import nms, settings
from autotune.hailo.alls.commands import essence
from autotune.hailo.alls.layer_names import Layers
from autotune.hailo.alls.settings import conversions_in
from autotune.hailo.alls.syntax import Script
from autotune.hailo.diagnosis.explanation import LOW_SNR_DB
from autotune.hailo.sandbox.site import Site
from autotune.model.quantization.layers import ATTENTION
from autotune.runtime.inputs import PACKED

_OF_ONE_LAYER = ("parse_unsupported_op", "unsupported_layer_mapping", "layer_infeasible")
_FENCE = 1.5  # interquartile ranges below the first quartile


class DfcReply(Stored):
    notes: list[str] = []
    log: LogFacts = LogFacts()


class Parse(Request):
    stage = "parse"
    model: str
    arch: str
    net_name: str
    start_nodes: list[str]
    end_nodes: list[str]


class Parsed(DfcReply, ParsedModel):
    pass


class Emulate(Request):
    stage = "emulate"
    data: dict[str, str]  # the file for each input layer
    outer_size: list[int] | None


class Emulated(DfcReply):
    outputs: int


class Optimize(Emulate):
    stage = "optimize"
    snr_layers: list[str]


class Optimized(DfcReply):
    share_4bit: float | None
    snr_db: dict[str, float]


class Analyze(Emulate):
    stage = "analyze"


class Analyzed(DfcReply):
    snr_db: dict[str, float]  # by layer of the optimized graph


class Compile(Request):
    stage = "compile"


class Profiled(DfcReply):
    fps: float | None = None
    contexts: float | None = None


class Dfc:
    name = "dfc"
    makes_hef = True
    reads_tflite = True
    fps_source = "compiler"

    def responds_to(self, knob: Knob) -> bool:
        return True

    def find(self, arch: str, wanted: Site) -> Installation:
        return find_dfc(wanted, arch).for_arch(arch)

    def write_script(self, context: BuildContext, part: ChipPart) -> ModelScript:
        recipe, written_for, notes = part.recipe, None, []
        base = recipe.model_copy(
            update={"resolution": context.spec.native, "end_nodes": recipe.script_end_nodes}
        )
        base = base.model_copy(update={"repairs": [each for each in base.repairs if each != DECONV_AS_CONV]})
        try:
            if recipe.script_end_nodes is not None and base != recipe:
                written_for = _parse(context, replace(part, recipe=base)).reply.layers
        except StageFailed:
            notes.append("Layer names are used as written: the first end nodes do not parse.")
        layers = _parse(context, part).reply.layers
        if part.file:  # a repair of one layer may be meant for another part
            own = [repair for repair in recipe.repairs if layer_of(repair) in ("", *layers)]
            recipe = recipe.model_copy(update={"repairs": own})
        if recipe.script_end_nodes is not None and (written_for or base == recipe):
            require_own_layers(context, recipe, written_for or layers)
        recipe, changes = in_layers(recipe, layers, written_for)
        require_layers(recipe, layers)
        if recipe.resolution != context.spec.native:
            recipe, of_pools = with_fitting_factors(recipe, layers)
            changes += of_pools
        samples = context.spec.calibration_count * part.repeats
        written = write_script(recipe, samples, context.spec.head_at(recipe.end_nodes), layers)
        return replace(written, notes=[*notes, *changes, *written.notes])

    def quantize(
        self, context: BuildContext, recipe: Recipe, parts: list[ChipPart], result: BuildResult
    ) -> None:
        replies, script = [], parts[0].script
        for part in parts:
            with part.blamed():
                replies.append(_optimize(context, part).reply)
            result.notes += [*replies[-1].notes, *replies[-1].log.warnings]
        asked = int(settings.level_in(script.script) or 0)
        levels = [reply.log.optimization_level for reply in replies]
        result.applied_level = min(asked if level is None else level for level in levels)
        result.share_4bit = share_4bit(parts, [reply.share_4bit for reply in replies])
        result.score = score = _score(context, recipe, parts)
        if result.applied_level != asked:
            result.notes.append(f"The DFC ran optimization level {result.applied_level}, not {asked}.")
        if script.has_nms and not _analyses_noise(script):
            result.notes.append("SNR is unknown: behind NMS it needs the noise analysis, which is off.")
        for source, by_output in {"log": replies[-1].log.snr_db, "statistics": replies[-1].snr_db}.items():
            if by_output and not score.snr_by_output:
                score.snr_by_output, score.snr_source = by_output, f"noise analysis ({source})"
        if score.snr_by_output:
            weakest = min(score.snr_by_output, key=score.snr_by_output.__getitem__)
            behind = (_layer_behind(weakest, _parse(context, part).reply) for part in parts)
            result.weakest_layer = next(filter(None, behind), None)

    def compile(self, context: BuildContext, part: ChipPart, result: BuildResult) -> Compiled:
        parsed = _parse(context, part).reply
        with _naming_the_node(context, partial(_first_node, parsed)):
            compiled = _replayed(context, part, result) or _compile(context, part, part.script.script)
        file, profile = compiled.files["model.hef"], compiled.reply
        try:
            hef, notes = check_hef(context.chain.files / file.path, context.spec, part)
        finally:  # a damaged HEF says nothing about its recipe
            context.chain.cache.require(file)
        result.notes += [*profile.notes, *profile.log.warnings, *notes]
        contexts = profile.log.contexts or int(profile.contexts or 0) or (hef.contexts if hef else None)
        # With several contexts, the profile holds the FPS of only one.
        single = profile.fps or (hef.estimated_fps if hef else None) if contexts == 1 else None
        fps = profile.log.estimated_fps or single
        return Compiled(
            network=parsed.edges(),
            contexts=contexts,
            utilization=profile.log.utilization,
            estimated_fps=fps,
            file=file,
        )

    def noisy_layers(self, context: BuildContext, part: ChipPart) -> dict[str, float]:
        inputs = _calibration(context, part) | _optimize(context, part).files
        analyzed = _run(
            context, part, Analyze(**dict(_feeding(context, part, "calibration"))), Analyzed, inputs
        )
        return suspects(analyzed.reply.snr_db, _parse(context, part).reply.layers)


def _run(
    context: BuildContext,
    part: ChipPart,
    request: Request,
    reply: type[ReplyT],
    inputs: Inputs,
    *,
    texts: Mapping[str, str] | None = None,
    identity: tuple[Any, ...] = (),
) -> Finished[ReplyT]:
    """Run one of the DFC's stages. Their keys hold hours of users' work, and must not change."""
    version = context.spec.compiler_version
    identity = (version, part.recipe.arch, *identity)
    return context.chain.run(request, reply, inputs, texts=texts, identity=identity, compiler_version=version)


def _parse(context: BuildContext, part: ChipPart) -> Finished[Parsed]:
    recipe = part.recipe
    # One HEF is parsed from the user's whole file, since the layers' names depend on that.
    model = {MODEL: part.file} if part.file else context.model(recipe.resolution, recipe.repairs)
    request = Parse(
        model=next(iter(model)),
        arch=recipe.arch,
        net_name=recipe.net_name,
        start_nodes=recipe.start_nodes,
        end_nodes=recipe.end_nodes,
    )
    with _naming_the_node(context, lambda node: node):
        return _run(context, part, request, Parsed, model)


def _calibration(context: BuildContext, part: ChipPart) -> Inputs:
    return context.calibration(part, _parse(context, part).reply.input_shapes(part.inputs))


def _feeding(context: BuildContext, part: ChipPart, stem: str) -> Emulate:
    """How the worker feeds the files of the data stage."""
    parsed, script = _parse(context, part).reply, part.script.script
    layers = [f"{parsed.scope or part.recipe.net_name}/{layer}" for layer in parsed.input_layers(part.inputs)]
    return Emulate(
        data={layer: f"{stem}.{index}.npy" for index, layer in enumerate(layers)},
        outer_size=None if PACKED.keys() & conversions_in(script) else settings.outer_size(script),
    )


def _optimize(context: BuildContext, part: ChipPart) -> Finished[Optimized]:
    parsed, script = _parse(context, part), part.script
    heads = parsed.reply.outputs if script.has_nms and _analyses_noise(script) else []
    layers = [f"{parsed.reply.scope or part.recipe.net_name}/{layer}" for layer in heads]
    return _run(
        context,
        part,
        Optimize(**dict(_feeding(context, part, "calibration")), snr_layers=layers),
        Optimized,
        _calibration(context, part) | parsed.files,
        texts=_script_files(script.for_optimizing(), script.nms_config),
        identity=(essence(script.script, "optimize"), script.nms_config),
    )


def _compile(context: BuildContext, part: ChipPart, script: Script) -> Finished[Profiled]:
    return _run(
        context,
        part,
        Compile(),
        Profiled,
        _optimize(context, part).files,
        texts=_script_files(script, part.script.nms_config),
        identity=(essence(script, "optimize", "compile", "placement"),),
    )


def _replayed(context: BuildContext, part: ChipPart, result: BuildResult) -> Finished[Profiled] | None:
    """Compile with an earlier build's allocation, which keeps its speed and takes less time."""
    if not (earlier := context.allocation):
        return None
    if not (why := earlier.why_unfit(context.spec, part.recipe, part.script.script, context.graph)):
        try:
            compiled = _compile(context, part, earlier.script)
            result.notes.append("It was compiled with the recipe's saved allocation.")
            return compiled
        except StageFailed as failed:
            why = f"the compiler refused it ({failed.failure.kind})"
    result.notes.append(f"It was compiled without the recipe's saved allocation, since {why}.")
    return None


def _score(context: BuildContext, recipe: Recipe, parts: list[ChipPart]) -> Score:
    """A failure here costs the score, but not the HEF."""
    try:
        emulate = partial(_emulate, context, recipe, parts)
        return context.score(recipe.resolution, emulate, recipe.division, has_nms=parts[0].script.has_nms)
    except StageFailed as failed:
        why = f"Agreement is unknown, because emulation failed: {failed.failure.summary}"
    except Unreadable as error:
        why = f"Agreement is unknown: {error}"
    return Score(source=Emulator.source, notes=[why])


def _emulate(
    context: BuildContext, recipe: Recipe, parts: list[ChipPart], samples: Round
) -> tuple[Backend, Inputs]:
    """Emulate each part on what the quantized parts before it gave."""
    task, emulated = context.spec.task, Inputs()
    backend = Emulator(outputs=[], has_nms=parts[0].script.has_nms, threshold=task.least_score)
    backend.is_classifier = task.layout.kind == "vector"
    for part in parts:
        request, inputs = context.data_request(part, _parse(context, part).reply.input_shapes(part.inputs))
        request.samples = samples
        if emulated:
            request.parts, request.backend = recipe.parts[: part.number], ChosenBackend.of(backend)
            inputs = context.model(recipe.resolution, recipe.repairs) | emulated
        data = context.on_host(request, Written, inputs)
        if data.reply.problem:
            raise Unreadable(data.reply.problem)
        done = _run(
            context,
            part,
            _feeding(context, part, "held_out"),
            Emulated,
            data.files | _optimize(context, part).files,
        )
        emulated |= {f"{part.number}.{name}": file for name, file in done.files.items()}
        backend.outputs.append(done.reply.outputs)
    return backend, emulated


def _analyses_noise(script: ModelScript) -> bool:
    return settings.noise_analysis_policy(script.script) != "disabled"


def _script_files(script: Script, config: nms.NmsConfig | None) -> dict[str, str]:
    return {"model.alls": script.text} | ({nms.FILE_NAME: nms_text(config)} if config else {})


@contextmanager
def _naming_the_node(context: BuildContext, node_of: Callable[[str], str | None]) -> Iterator[None]:
    """Add the ONNX node to a failure that one layer causes, so that a split can avoid it."""
    try:
        yield
    except StageFailed as failed:
        failure = failed.failure
        if failure.layer and failure.kind in _OF_ONE_LAYER and not context.spec.is_tflite:
            raise StageFailed(failure.model_copy(update={"node": node_of(failure.layer)})) from None
        raise


def _first_node(parsed: Parsed, name: str) -> str | None:
    layer = parsed.layers.get(name.rpartition("/")[2])
    return layer.nodes[0] if layer and layer.nodes else None


def _layer_behind(output: str, parsed: Parsed) -> str | None:
    """An output is named by its ONNX node, by its layer, or by the output layer that follows."""
    name, layers = output.rpartition("/")[2], parsed.layers
    if name in layers and layers[name].type == "output_layer":
        return layers[name].inputs[0]
    made_from = [layer for layer in parsed.outputs if layer in layers and output in layers[layer].nodes]
    return name if name in parsed.outputs else next(iter(made_from), None)


def suspects(snr_db: Mapping[str, float], layers: Layers) -> dict[str, float]:
    """Return the SNR of each suspect by its ONNX node, worst first. The rule is Hailo's diagnostic tool's."""
    inner = (name for name, layer in layers.items() if layer.type not in ("input_layer", "output_layer"))
    known = {name: snr_db[name] for name in inner if name in snr_db and layers[name].nodes}
    if not known:
        return {}
    low, high = np.percentile(list(known.values()), [25, 75])
    feeding = {name for layer in layers.values() if layer.type in ATTENTION for name in layer.inputs}
    found: dict[str, float] = {}
    for name in sorted(known, key=known.__getitem__):
        if name in feeding or layers[name].type in ATTENTION:
            continue
        if known[name] <= LOW_SNR_DB or known[name] < low - _FENCE * (high - low):
            found.setdefault(layers[name].nodes[0], known[name])
    return found
