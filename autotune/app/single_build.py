"""`autotune build`: one recipe on one model, with no study."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune import values
from autotune.app.listener import Listener, stopping_on_signals
from autotune.builder.builder import Builder
from autotune.builder.chip.check import check_build
from autotune.builder.compilers.dfc.installation import named_site
from autotune.builder.compilers.registry import chosen_compiler
from autotune.builder.config.flags import Flags, Options
from autotune.builder.config.loader import Origin, is_model, override, refuse_other_file, validate
from autotune.builder.config.programs import PROGRAMS, ULTRALYTICS
from autotune.builder.config.recipe_file import RECIPE_FILE, RecipeFile, read_recipe_file
from autotune.builder.config.schema import SearchFile
from autotune.builder.recipe import knobs
from autotune.builder.recipe.allocation import read_allocation, read_manifest
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import DECONV_AS_CONV, ONE_CONTEXT
from autotune.builder.result import BuildResult
from autotune.builder.stages.stage import STAGE_KINDS, StageProgress
from autotune.errors import AutotuneError, Key, NoWinner, suggestion
from autotune.files import link_or_copy, scratch_folder, unused, writable_or_temporary
from autotune.findings import Finding, Notify
from autotune.hailo.alls.syntax import parse
from autotune.hailo.device.faults import DeviceError
from autotune.hailo.device.meter import Meter, connect
from autotune.hailo.sandbox.site import borrowing
from autotune.model import onnx_file
from autotune.model.graph import is_resizable_as_exported
from autotune.model.quantization.layers import is_glob
from autotune.model.rewrites.layers import without_deconv
from autotune.model.rewrites.rewriting import rewrite
from autotune.model.split import end_nodes_of
from autotune.output.export.deployment import Build
from autotune.output.export.folder import write_export
from autotune.output.export.target import (
    FolderTaken,
    beside,
    hashes_in,
    record_in,
    remove_recorded,
    require_room,
    sibling,
    swap_in,
    write_record,
)
from autotune.output.text import advice, closing, table, wording
from autotune.output.text.lines import section
from autotune.preflight import readiness
from autotune.preflight.problem.checkpoint import as_onnx
from autotune.preflight.problem.own_script import OwnScript, checked
from autotune.preflight.readiness import require_command
from autotune.preflight.resolve import resolve
from autotune.preflight.space import graphs
from autotune.runtime.inputs import ANTIALIASED
from autotune.runtime.model import LABELS_FILE, MANIFEST
from autotune.search.budget import new_settings
from autotune.search.device_agenda import new_measurement
from autotune.search.results.goal import RUNS, Speed, Verdict, check_goal, measure_frame, speeds
from autotune.search.study.spec import RunSettings, StudySpec

_CUT = "recipe"
_LOGS, _REJECTED = "failed-build", "rejected"
_IN_EVERY_EXPORT = (  # so that a folder in the way is refused before hours of work
    *(RECIPE_FILE, MANIFEST, LABELS_FILE, "infer.py"),
    *("model.alls", "model.hef", "model.onnx", "nms_config.json"),
)


def _announced(listener: Listener) -> StageProgress:
    """A build may take hours, so its log says which slow stage has begun."""
    listener.progress.entered = lambda stage: (
        listener.notify(Finding("note", f"Stage: {stage}")) if STAGE_KINDS[stage].is_slow else None
    )
    return listener.progress


def build_recipe(source: Path, model: Path, output: Path, options: Options, listener: Listener) -> list[str]:
    """Write the export, and return what the user should know. Raises NoWinner if it misses the goal."""
    file, origin = read_recipe_file(source, options.flags)
    require_own_command(file, origin, trust=options.trust)
    recipe, compiler = file.recipe(origin), chosen_compiler(options)
    assert origin.file
    export = origin.file.parent
    earlier = read_manifest(export)  # before this build may take its place
    flags = replace(options.flags, batch_size=options.flags.batch_size or earlier.get("batch_size"))
    search, origin = as_search(file, recipe, origin, model, flags)
    own = own_script(recipe, origin)
    require_room(output, _IN_EVERY_EXPORT, force=options.force)
    # Never inside the output, where a killed build would leave the user's photos.
    near = writable_or_temporary(Path(os.path.realpath(output)).parent)
    with stopping_on_signals(listener), scratch_folder(near) as files:
        (files / "inputs").mkdir()
        resolved = resolve(
            search,
            origin,
            files / "inputs",
            compiler,
            lambda: compiler.find(recipe.arch, named_site(options.dfc, options.dfc_python)),
            own=own,
        )
        spec, settings = _checked(resolved.spec, file, recipe, origin), new_settings(search)
        settings.use(resolved.installation)
        readiness.require_sandbox(settings)
        meter, of_device = readiness.device_for(spec, settings, must_answer=True)
        notes = [*_other_rewrites(recipe, spec), f"Building {model}."]
        for finding in (*resolved.findings, *of_device, *(Finding("note", note) for note in notes)):
            listener.notify(finding)
        update = {
            "rewrites": spec.rewrites,
            "sigmoid_after": spec.sigmoid_after or recipe.sigmoid_after,
            "script": spec.script,
            "nms_config": spec.nms_config,
            "end_nodes": end_nodes_of(recipe.parts) or spec.cuts[_CUT],
            "resolution": spec.space[knobs.RESOLUTION][0],
        }
        recipe = recipe.model_copy(update=update)
        dfc, batch_size = settings.dfc, settings.device.usual_batch_size
        builder = Builder(
            spec,
            files,
            settings.limits,
            dfc=dfc,
            notify=listener.notify,
            batch_size=batch_size,
            allocation=read_allocation(export),
        )
        with borrowing(dfc), _keeping_hefs(files, output, listener.notify) as keep:
            result = builder.build(recipe, _announced(listener), stops=[spec.held_out_count])
            if result.failure and result.failure.stage == "compile" and ONE_CONTEXT in recipe.repairs:
                listener.notify(Finding("warning", "It did not compile in one context. Trying several."))
                recipe = recipe.model_copy(
                    update={"repairs": [r for r in recipe.repairs if r != ONE_CONTEXT]}
                )
                result = builder.build(recipe, listener.progress, stops=[spec.held_out_count])
            keep()
            if result.failure:
                raise NoWinner(*_failure_lines(result, files, output))
            verdict = _judged(builder, spec, settings, recipe, result, meter, listener)
            params = {**recipe.settings, knobs.RESOLUTION: recipe.resolution}
            results = dict.fromkeys(("trial", "rank", "pareto", "role", "winner"))
            results |= table.json_values(spec, verdict)
            results["params"] = knobs.as_written(params)
            results["provisional"] = bool(result.hef and not verdict.is_measured)
            build = Build(f"A build of {spec.name}", spec, files, recipe, spec.goal, verdict, results)
            problem = _problem(verdict, has_device=bool(result.hef and settings.device.host))
            lines, refusal = _write(build, output, options, is_good=problem is None)
    if refusal:
        raise refusal
    lines = _closing_lines(spec, verdict, lines) + _beside_the_recipe(verdict, earlier)
    if problem:
        raise NoWinner(*lines, problem)
    return [*lines, "It meets the recipe's goal."]


def require_own_command(file: RecipeFile, origin: Origin, *, trust: bool) -> None:
    assert origin.file
    folder = file.score_folder or origin.file.absolute().parent
    require_command(origin.file, file.goal.score_command, folder, trust=trust)


@contextmanager
def _keeping_hefs(files: Path, output: Path, notify: Notify) -> Iterator[Callable[[], None]]:
    """A build cannot be resumed, so its HEFs are kept beside the output until they are in an export."""
    kept: dict[Path, Path] = {}

    def keep() -> None:
        for hef in sorted(files.glob("stages/compile-*/model.hef"), key=os.path.getmtime):
            if hef not in kept:
                target = sibling(output, "unchecked", ".hef")
                target.parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(hef, target)
                kept[hef] = target

    try:
        yield keep
    except BaseException:
        with suppress(OSError):
            keep()
        for path in kept.values():
            notify(Finding("warning", f"The build did not end, but its compiled HEF is kept as {path}."))
        raise
    for path in kept.values():
        path.unlink(missing_ok=True)


def _judged(
    builder: Builder,
    spec: StudySpec,
    settings: RunSettings,
    recipe: Recipe,
    result: BuildResult,
    meter: Meter | None,
    listener: Listener,
) -> Verdict:
    if not (result.hef and settings.device.host):
        return check_goal(spec, spec.goal, result)
    meter = meter or connect(settings.device, spec.arch, spec.compiler_version, listener.stop)
    speed, chip = _measured(meter, builder.files, result, listener), None
    if speed.fps:
        chip = check_build(builder, meter, recipe, result, listener.stop)
    return check_goal(spec, spec.goal, result, speed, chip)


def _problem(verdict: Verdict, *, has_device: bool) -> str | None:
    if verdict.chip_check == "failed":
        return "The HEF is wrong on the chip (chip_mismatch)."
    if verdict.failure:
        return f"The HEF could not be measured. {verdict.failure.summary}"
    if has_device and not verdict.is_checked:
        return "The check on the chip could not run, so the HEF has not passed it."
    if verdict.misses:
        return f"It misses the recipe's goal: {' and '.join(verdict.misses)}."
    return None


def _write(
    build: Build, output: Path, options: Options, *, is_good: bool
) -> tuple[list[str], AutotuneError | None]:
    """Only a good build takes the place of an earlier export. Any other is kept beside it."""
    if not is_good and record_in(output):
        kept = sibling(output, _REJECTED)
        return [
            *write_export(build, kept, options),
            f"{output} is left as it was. This build is in {kept}.",
        ], None
    try:
        lines = write_export(build, output, options)
    except FolderTaken as error:  # since the build began
        write_export(build, kept := sibling(output, "new"), options)
        return [], AutotuneError(f"{error} This build is in {kept}.")
    remove_recorded(output / _LOGS)
    return lines, None


def own_script(recipe: Recipe, origin: Origin) -> OwnScript:
    with origin.blame("script"):
        findings = checked(recipe.script, "line", None)
        return OwnScript(parse(recipe.script), recipe.nms_config, findings, recipe.add_nms)


def as_search(
    file: RecipeFile, recipe: Recipe, origin: Origin, model: Path, flags: Flags
) -> tuple[SearchFile, Origin]:
    """The recipe as a search with one variant, so that its inputs get the same checks."""
    refuse_other_file(model)
    if not is_model(model):
        raise AutotuneError(f"{model} is no .onnx or .tflite file. The order is: autotune build RECIPE MODEL")
    if flags.calib is None:
        raise AutotuneError(
            "Name the calibration data with --calib: a data.yaml, a folder of photos, an .npy or an .npz."
        )
    resolutions = [recipe.resolution]
    if model.suffix.lower() != ".tflite":
        onnx_model = onnx_file.read_onnx(as_onnx(model))
        names = onnx_file.names(onnx_model)
        if recipe.rewrites or DECONV_AS_CONV in recipe.repairs:  # the recipe may name nodes that they add
            graph = graphs.folded(onnx_model, values.size_or_none(file.native_resolution))
            graph = rewrite(onnx_model, graph).graph
            names |= onnx_file.names(graph.origin) | onnx_file.names(without_deconv(graph))
        _require_nodes(recipe, names, origin, model)
        if is_resizable_as_exported(onnx_model) and not onnx_file.exported_size(onnx_model):
            resolutions.append(file.native_resolution)
    raw = {
        "model": model,
        "arch": recipe.arch,
        "calibration": {
            **file.preprocessing.model_dump(),
            "data": flags.calib,
            "fit": None if flags.program in PROGRAMS.keys() - {ULTRALYTICS} else file.preprocessing.fit,
            "resampling": file.preprocessing.resampling or ANTIALIASED,  # all that earlier releases had
        },
        "start_nodes": recipe.start_nodes or None,
        "space": {
            **{name: [choice] for name, choice in knobs.as_written(recipe.settings).items()},
            knobs.RESOLUTION: resolutions,
        },
        "goal": file.goal.model_dump(exclude_unset=True),
        "outputs": file.outputs.model_dump(exclude_none=True),
        "validation": flags.val,
        "program": flags.program or file.program,
        "classes": flags.classes or file.classes or None,
    }
    search = validate(SearchFile, raw, origin, (), Path.cwd())
    sections = {name: override(getattr(search, name), name, flags) for name in ("limits", "device")}
    space = search.space.model_copy(
        update={knobs.END_NODES: None if recipe.parts else {_CUT: recipe.end_nodes}}
    )
    places: dict[Key, Key] = {("space", name): ("settings", name) for name in recipe.settings}
    places.update({("space", name): (name,) for name in knobs.GRAPH})
    places["calibration",] = ("preprocessing",)
    labels = {key: origin.of(place).removesuffix(": ") for key, place in places.items()}
    labels.update({("calibration", "data"): "--calib", ("validation",): "--val", ("model",): str(model)})
    labels.update({key: flag for key, flag, _ in flags.given() if key in (("program",), ("classes",))})
    return search.model_copy(update={"space": space, **sections}), Origin(
        origin.file, origin.lines, {**labels, **origin.flags}, folder=file.score_folder
    )


def _other_rewrites(recipe: Recipe, spec: StudySpec) -> list[str]:
    ours, theirs = (", ".join(each.rewrites) or "none" for each in (spec, recipe))
    return [f"This model's rewrites are: {ours}. Those of the recipe's model were: {theirs}."] * (
        ours != theirs
    )


def _require_nodes(recipe: Recipe, names: set[str], origin: Origin, model: Path) -> None:
    convs = (layer for layer in (recipe.layers or {}).values() if layer.type == "conv" and layer.nodes)
    lost = [layer.nodes[0] for layer in convs if names.isdisjoint(layer.nodes)]
    remedied = (*recipe.layers_16bit, *recipe.layers_4bit, *recipe.layers_clipped)
    named = (*recipe.start_nodes, *recipe.end_nodes, *(node for node in remedied if not is_glob(node)))
    lost += [node for node in named if node not in names]
    lost += [
        node for part in recipe.parts for node in (*part.starts_after, *part.end_nodes) if node not in names
    ]
    if lost := list(dict.fromkeys(lost)):
        raise AutotuneError(
            f"{model} lacks nodes that {origin.file} names: {', '.join(lost)}.{suggestion(lost[0], names)} "
            "Export the model in the same way as before, or correct the names in the recipe."
        )


def _checked(spec: StudySpec, file: RecipeFile, recipe: Recipe, origin: Origin) -> StudySpec:
    if recipe.resolution not in ("native", spec.space[knobs.RESOLUTION][0]):
        raise AutotuneError(
            f"{origin.of(('resolution',))}This model's outputs cannot be compared at {recipe.resolution}. "
            f"Export it at that resolution, or write {spec.native}."
        )
    if file.add_nms and not spec.heads:
        raise AutotuneError(
            f"{origin.of(('add_nms',))}The end nodes of this model are no YOLO head that the DFC can decode. "
            "Write false, or search this model with `autotune run`."
        )
    return spec


def _measured(meter: Meter, files: Path, result: BuildResult, listener: Listener) -> Speed:
    measurement = new_measurement(meter, 0, 0, "first")
    try:
        reading = measure_frame(meter, files, result, listener.stop, runs=RUNS, extras=True)
        measurement = measurement.model_copy(update=vars(reading))
    except DeviceError as error:  # the HEF is still exported, and does not meet the goal
        measurement.rejection = str(error)
    return speeds([measurement])[0]


def _failure_lines(result: BuildResult, files: Path, output: Path) -> list[str]:
    """Keep the failed stage's logs, and say what went wrong."""
    assert result.failure
    has_export = bool(record_in(output))
    logs = (sibling(output, _REJECTED) if has_export else output) / _LOGS
    if not record_in(logs):
        logs = unused(logs)
    with scratch_folder(beside(logs)) as scratch:
        staging = Path(shutil.copytree(files / result.stages[-1].folder, scratch / _LOGS))
        write_record(staging, hashes_in(staging))
        swap_in(staging, logs, force=True)
    return [
        f"The build failed at {result.failure.stage} ({result.failure.kind}): {result.failure.summary}",
        *section("Advice", advice.advice_for(result.failure)),
        *section("Decisive log lines", result.failure.lines, verbatim=True),
        *section("Logs", [str(logs)], verbatim=True),
        *([f"The earlier export in {output} is left as it was."] if has_export else []),
    ]


def _closing_lines(spec: StudySpec, verdict: Verdict, written: list[str]) -> list[str]:
    notes = [note for note in verdict.result.notes if "allocation" in note or "optimization level" in note]
    lines = [*notes, *written, *(f"Warning: {why}." for why in wording.disturbances(verdict))]
    return lines if verdict.failure else [*lines, *closing.figures(spec, spec.goal, verdict)]


def _beside_the_recipe(verdict: Verdict, earlier: dict[str, Any]) -> list[str]:
    """A measurement is never divided by an estimate, nor by one at another batch size."""
    fps, source, size = earlier.get("fps"), earlier.get("fps_source"), earlier.get("batch_size")
    if (
        not (verdict.fps and isinstance(fps, float | int) and source in wording.SOURCES)
        or source == "preview"
    ):
        return []
    compares = source == verdict.fps_source and size == (verdict.speed and verdict.speed.latest.batch_size)
    ratio = f", so this build has {verdict.fps / fps:.2f} times its speed" * compares
    at = f" at batch size {size}" * bool(size)
    return [f"The recipe had {fps:.1f} FPS ({wording.SOURCES[source]}{at}){ratio}."]
