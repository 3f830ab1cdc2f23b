"""The files of each step of an export's pipeline: models, scripts, HEFs, data and the self-test's frames."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx

from autotune.builder.builder import Builder
from autotune.builder.chip.reference import FloatAnswers, has_float_answers
from autotune.builder.compilers.dfc.emulator import chip_sample
from autotune.builder.context import BuildContext, ChipPart
from autotune.builder.parts import chip_parts
from autotune.builder.pipeline import numbered, pipeline_of
from autotune.builder.recipe.allocation import ALLOCATION
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.script import ModelScript, nms_text
from autotune.builder.stages.cache import StageCache
from autotune.builder.stages.stage import Input, StageFailed
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.hailo.alls import nms
from autotune.hailo.alls.settings import outer_size
from autotune.hailo.alls.syntax import HEADER, parse
from autotune.model import onnx_file
from autotune.model.cuts import AFTER_SIGMOID, cut_at
from autotune.model.graph import Graph, fold
from autotune.model.heads import raw_layout
from autotune.output.export.deployment import Build
from autotune.runtime.self_test import SAMPLES_FILE, TEST_FRAMES, USUAL_BOX_NOISE, Reference
from autotune.runtime.steps import Entry
from autotune.runtime.tasks.base import Layout
from autotune.runtime.tasks.detection import NMS_OUTPUT
from autotune.runtime.tasks.registry import detects

NEVER_COMPILED = "This is a preview's export: it was never compiled, and has no HEF."


@dataclass
class WrittenSteps:
    pipeline: list[Entry]
    builds: list[Entry] = field(default_factory=list)  # what rebuild.py needs to know of each HEF
    tail_inputs: list[Entry] = field(default_factory=list)
    head: Layout | None = None  # how to read the chip's outputs without the tail
    warnings: list[str] = field(default_factory=list)


def write_steps(build: Build, builder: Builder, folder: Path, *, with_data: bool) -> WrittenSteps:
    spec, recipe, result = build.spec, build.portable_recipe(), build.verdict.result
    if result.hef and not result.has_intact_hef(build.files):
        raise AutotuneError(
            f"{build.files / result.hef} is missing or damaged. For a study, copy {build.files.name} whole "
            "along with its .db file, or run `autotune resume`, which builds it again."
        )

    def steps(job: BuildContext) -> WrittenSteps:
        _copy(job, job.model(recipe.resolution, recipe.repairs)[spec.model.name], folder / spec.model.name)
        graph = None if spec.is_tflite else fold(onnx_file.read_onnx(folder / spec.model.name))
        written = WrittenSteps(pipeline_of(spec, recipe, result, graph))
        for part, compiled in zip(chip_parts(job, recipe)[0], result.compiled, strict=True):
            part = replace(part, script=ModelScript(parse(compiled.script), result.nms_config))
            written.builds.append(_write_part(build, job, part, folder))
            if with_data:
                written.builds[-1]["calibration"] = _write_data(build, job, part, folder)
        reference = _reference(build, graph, written.pipeline, with_data=with_data) if result.hef else None
        if graph:
            _write_host_steps(build, recipe, graph, written, reference, folder)
        if reference:
            reference.save(folder / (SAMPLES_FILE if with_data else TEST_FRAMES))
            written.warnings += _lacks_of(reference, with_data=with_data)
        return written

    try:
        written = builder.run(steps)
    except StageFailed as failed:
        raise AutotuneError(f"The export's files could not be made: {failed.failure.summary}") from None
    if result.hef and not result.parts:
        written.warnings += _copy_allocation(build.files, Path(result.hef), folder)
    return written


def _copy(job: BuildContext, file: Input, target: Path) -> None:
    job.chain.cache.require(file)
    shutil.copyfile(job.chain.files / file.path, target)


def _write_part(build: Build, job: BuildContext, part: ChipPart, folder: Path) -> Entry:
    recipe, result = part.recipe, build.verdict.result
    number, compiled = numbered(part.number, len(result.compiled)), result.compiled[part.number - 1]
    model = f"model.{part.number}.onnx" if part.file else build.spec.model.name
    if part.file:
        _copy(job, part.file, folder / model)
    if compiled.file:
        shutil.copyfile(build.files / compiled.file.path, folder / f"model{number}.hef")
    header = [
        f"{build.title}. These settings cannot be written in a script:",
        f"arch: {recipe.arch}",
        f"resolution: {recipe.resolution} (height x width)",
        f"end nodes: {', '.join(recipe.end_nodes) or 'the outputs'}",
    ]
    if recipe.start_nodes:
        header.append(f"start nodes: {', '.join(recipe.start_nodes)}")
    if not compiled.file:
        header.append(NEVER_COMPILED)
    newline = "\r\n" if "\r\n" in compiled.script else "\n"
    comments = "".join(f"{HEADER} {' '.join(line.split())}{newline}" for line in header)
    (folder / f"model{number}.alls").write_bytes((comments + compiled.script).encode(errors="replace"))
    if result.nms_config:
        (folder / nms.FILE_NAME).write_text(nms_text(result.nms_config) + "\n")
    return {
        "net_name": recipe.net_name,
        "model": model,
        "script": f"model{number}.alls",
        "hef": f"model{number}.hef",
        "start_nodes": recipe.start_nodes,
        "end_nodes": recipe.end_nodes,
        "calibration": None,
        "outer_size": outer_size(part.script.script),
    }


def _write_data(build: Build, job: BuildContext, part: ChipPart, folder: Path) -> str:
    compiled = build.verdict.result.compiled
    network = compiled[part.number - 1].network
    files = job.calibration(part, network.input_shapes(part.inputs) if network else [])
    name = f"calibration{numbered(part.number, len(compiled))}.{'npy' if len(files) == 1 else 'npz'}"
    if len(files) == 1:
        _copy(job, files["calibration.0.npy"], folder / name)
    else:
        paths = (job.chain.files / files[f"calibration.{at}.npy"].path for at in range(len(files)))
        np.savez(
            folder / name,
            **{tensor: np.load(path, mmap_mode="r") for tensor, path in zip(part.inputs, paths, strict=True)},
        )
    return name


def _copy_allocation(files: Path, hef: Path, folder: Path) -> list[str]:
    """Returns a warning if the script is lost."""
    outcome = StageCache(files).record(hef.parent.name)
    if outcome and ALLOCATION not in outcome.files:  # this compiler wrote none
        return []
    if outcome and StageCache(files).has(outcome.file(ALLOCATION)):
        shutil.copyfile(files / hef.with_name(ALLOCATION), folder / ALLOCATION)
        return []
    return [f"{ALLOCATION} is left out, since the study's copy is lost or damaged. The HEF does not need it."]


def _write_host_steps(
    build: Build,
    recipe: Recipe,
    graph: Graph,
    written: WrittenSteps,
    reference: Reference | None,
    folder: Path,
) -> None:
    for step, entry in zip(recipe.division.steps(graph), written.pipeline, strict=False):
        if entry["onnx"] != "tail.onnx":
            if not step.on_chip:
                onnx.save(step.model(), folder / entry["onnx"])
            continue
        # Users run this file on the chip's outputs as they are, so it undoes a sigmoid by itself.
        ports = written.pipeline[-2]["outputs"]
        undone = [port["tensor"] for port in ports if port.get("activation") == "sigmoid"]
        cut = cut_at(graph, recipe.end_nodes, recipe.start_nodes)
        onnx.save(cut.tail(undone), folder / "tail.onnx")
        written.head = (
            raw_layout(cut, build.spec.task.layout) if detects(build.spec.task) and not undone else None
        )
        for port in (port for port in ports if port["tensor"] in undone):
            if reference:
                reference.rename(port["tensor"], port["tensor"] + AFTER_SIGMOID)
            port["tensor"] += AFTER_SIGMOID
            del port["activation"]
        entry["inputs"] = [port["tensor"] for port in ports]
        written.tail_inputs = [
            {
                "name": port["tensor"],
                "end_node": port["node"],
                **{key: port[key] for key in ("shape", "stream", "axes")},
            }
            for port in ports
        ]


def _reference(build: Build, graph: Graph | None, pipeline: list[Entry], *, with_data: bool) -> Reference:
    """The self-test's frames. The user's own come with the emulator's answers, as in the search's check."""
    spec, score = build.spec, build.verdict.score
    sample = chip_sample(build.files, score)
    emulated = sample and Reference.load(build.files / sample.path)
    if emulated and with_data:
        return emulated
    if not (graph and has_float_answers(spec, build.script)):
        return Reference([], {}, is_float=False)
    if emulated and emulated.noise.get(NMS_OUTPUT, 0) > USUAL_BOX_NOISE:
        # Quantization alone would take away most boxes of generated frames.
        return Reference([], emulated.noise, is_float=True)
    steps = [step for step in pipeline if step["on"] == "chip"]
    inputs = spec.inputs_at(build.recipe.resolution)
    answers = FloatAnswers(
        graph, inputs, steps, spec.task, score, Dataset(build.files / spec.data.input.path)
    )
    return answers.on_own_samples() if with_data else answers.on_generated_frames()


def _lacks_of(reference: Reference, *, with_data: bool) -> list[str]:
    if reference.frames:
        return []
    if reference.is_float:
        return ["No test frame gives sure boxes. The self-test needs photos: infer.py --self-test PHOTO..."]
    fix = "`autotune resume` makes them again" if with_data else "Export with --with-data to get them"
    return [f"This model's self-test needs the emulator's outputs. {fix}."]
