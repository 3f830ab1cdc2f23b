"""Writing an export: a build's script, HEF and model, and all that repeats or deploys it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from autotune.alls import nms
from autotune.alls.settings import has_nms
from autotune.alls.syntax import HEADER
from autotune.builder.job import Job
from autotune.config.schema import Limits
from autotune.errors import AutotuneError
from autotune.executors.local import LocalExecutor
from autotune.exporter import manifest, parts, programs, runnable
from autotune.exporter.build import Build
from autotune.exporter.pipeline import one_hef_pipeline
from autotune.exporter.recipe_file import RECIPE_FILE, write_recipe_file
from autotune.exporter.target import beside, hashes_in, record_in, require_room, swap_in, write_record
from autotune.exporter.self_test_frames import write_test_frames
from autotune.files import scratch_folder
from autotune.inference.model import MANIFEST
from autotune.inference.self_test import SAMPLES_FILE
from autotune.model import onnx_file
from autotune.model.cuts import cut_at
from autotune.model.graph import fold
from autotune.recipe.repairs import DECONV_AS_CONV
from autotune.recipe.script import nms_text
from autotune.stages.cache import StageCache
from autotune.stages.chain import Chain, Inputs
from autotune.stages.runner import StageRunner
from autotune.stages.stage import StageFailed, StageProgress

_ALLOCATION = "model.auto.alls"


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    force: bool = False
    program: str | None = None
    with_data: bool = False


def write_export(build: Build, folder: Path, options: ExportOptions) -> list[str]:
    """Write the folder, and return what the user should know. A failure leaves the folder as it was."""
    if record_in(folder) or not folder.is_dir():  # otherwise the refusal can name every file in the way
        require_room(folder, [], force=options.force)
    with scratch_folder(beside(folder)) as scratch:
        staging, job = scratch / "export", _spare_job(build, scratch)
        staging.mkdir()
        _write_script(build, staging)
        write_recipe_file(build, staging / RECIPE_FILE, folder)
        warnings = _copy_hef(build, staging)
        _copy_model_and_data(build, job, staging, with_data=options.with_data)
        is_split = bool(build.verdict.result.parts)
        of_parts = parts.write_parts(build, job, staging, with_data=options.with_data) if is_split else {}
        tail_inputs = [] if build.spec.is_tflite or is_split else _write_host_parts(build, staging)
        pipeline = of_parts["pipeline"] if is_split else one_hef_pipeline(build, staging)
        runnable.write(build, staging)
        if build.verdict.result.hef:
            warnings += write_test_frames(build, pipeline, staging, with_data=options.with_data)
        if options.with_data:
            shutil.copyfile(Path(__file__).with_name("rebuild.py.txt"), staging / "rebuild.py")
            warnings.append(_data_warning(staging))
        usage = programs.write(options.program, build, pipeline, staging) if options.program else []
        names = sorted(os.listdir(staging))
        facts = manifest.describe(build, names, tail_inputs, pipeline) | of_parts
        write_record(staging, hashes_in(staging), **facts)
        warnings += swap_in(staging, folder, force=options.force)
    return [
        f"Wrote to {folder}: {', '.join([*names, MANIFEST])}.",
        *(f"Warning: {warning}" for warning in warnings),
        "",
        *facts["host_steps"],
        "",
        *runnable.usage(build, folder),
        *usage,
        facts["note"],
    ]


def _data_warning(folder: Path) -> str:
    files = sorted(path.name for pattern in ("calibration*", SAMPLES_FILE) for path in folder.glob(pattern))
    return (
        f"{' and '.join(files)} hold your own photos or samples. Share this folder only as you would those."
    )


def _write_script(build: Build, folder: Path) -> None:
    recipe, result = build.recipe, build.verdict.result
    if result.parts:
        return
    header = [
        f"{build.title}. These settings cannot be written in a script:",
        f"arch: {recipe.arch}",
        f"resolution: {recipe.resolution} (height x width)",
        f"end nodes: {', '.join(recipe.end_nodes) or 'the outputs'}",
    ]
    if recipe.start_nodes:
        header.append(f"start nodes: {', '.join(recipe.start_nodes)}")
    if not result.hef:
        header.append(manifest.NEVER_COMPILED)
    newline = "\r\n" if "\r\n" in result.script else "\n"
    comments = "".join(f"{HEADER} {' '.join(line.split())}{newline}" for line in header)
    (folder / "model.alls").write_bytes((comments + result.script).encode(errors="replace"))
    if result.nms_config:
        (folder / nms.FILE_NAME).write_text(nms_text(result.nms_config) + "\n")


def _copy_hef(build: Build, folder: Path) -> list[str]:
    """Returns a warning if the allocation script is lost."""
    result, cache = build.verdict.result, StageCache(build.files)
    if result.hef is None:
        return []
    hef = build.files / result.hef
    if not result.has_intact_hef(build.files):
        raise AutotuneError(
            f"{hef} is missing or damaged. Copy {build.files.name} whole along with the study's .db file, "
            "or run `autotune resume`, which builds it again."
        )
    if result.parts:
        return []
    shutil.copyfile(hef, folder / hef.name)
    outcome = cache.find(hef.parent.name)
    if outcome and _ALLOCATION not in outcome.files:  # this compiler wrote none
        return []
    if outcome and cache.has(outcome.file(_ALLOCATION)):
        shutil.copyfile(hef.with_name(_ALLOCATION), folder / _ALLOCATION)
        return []
    return [
        f"{_ALLOCATION} is left out, since the study's copy is lost or damaged. The HEF does not need it."
    ]


def _write_host_parts(build: Build, folder: Path) -> list[dict[str, Any]]:
    """Write what runs before and after the chip, and return the tail's inputs."""
    graph, end_nodes = fold(onnx_file.read_onnx(folder / "model.onnx")), build.recipe.end_nodes
    cut, result = cut_at(graph, end_nodes, build.recipe.start_nodes), build.verdict.result
    if build.spec.has_front and (front := cut.front()):
        onnx.save(front, folder / "front.onnx")
    if not cut.tail_nodes or has_nms(build.script):
        return []
    tail = cut.tail([end for end, added in result.activations.items() if added == "sigmoid"])
    onnx.save(tail, folder / "tail.onnx")
    node_of = {tensor: node for node in end_nodes for tensor in graph.node(node).output}
    return [
        {
            "name": taken.name,
            "shape": [side.dim_value for side in taken.type.tensor_type.shape.dim],
            "end_node": node_of.get(taken.name) or node_of.get(taken.name.removesuffix(".sigmoid")),
        }
        for taken in tail.graph.input
    ]


def _spare_job(build: Build, folder: Path) -> Job:
    """What is evicted or damaged is made again outside the study, which a search may be using."""
    spec, cache, spare = build.spec, StageCache(build.files), folder / "stages-again"
    for source in (spec.model, spec.data, *spec.exports.values()):
        if not cache.has(source.input):
            raise AutotuneError(
                f"{build.files / source.input.path} is missing or damaged. "
                f"Copy {build.files.name} whole along with the study's .db file."
            )
    spare.mkdir()
    (spare / "inputs").symlink_to(build.files.absolute() / "inputs")
    runner = StageRunner(StageCache(spare), LocalExecutor(1, Limits(), None), disk_limit=1 << 60)
    goal = spec.goal.model_copy(update={"score_command": None})
    unscored = spec.model_copy(update={"goal": goal, "accuracy": None})
    return Job(unscored, Chain(runner, StageProgress()), [1])


def _copy_model_and_data(build: Build, job: Job, folder: Path, *, with_data: bool) -> None:
    spec, recipe, cache, spare = build.spec, build.recipe, StageCache(build.files), job.chain.files

    def product(name: str, make: Callable[[], Inputs]) -> Path:
        has_two = name == spec.model.name and DECONV_AS_CONV in recipe.repairs  # with the repair, and without
        for run in reversed([] if has_two else build.verdict.result.stages):
            outcome = cache.find(Path(run.folder).name)
            if outcome and name in outcome.files:
                if cache.has(outcome.file(name)):
                    return build.files / outcome.file(name).path
                break
        try:
            return spare / make()[name].path
        except StageFailed as failed:
            raise AutotuneError(f"{name} could not be made again: {failed.failure.summary}") from None

    parsed, name = build.parses[-1] if build.parses else None, spec.model.name
    shapes = parsed.input_shapes(spec.chip_inputs) if parsed else []
    shutil.copyfile(product(name, lambda: job.model(recipe.resolution, recipe.repairs)), folder / name)
    if build.verdict.result.parts or not with_data:  # each part has its own data
        return
    arrays = {
        tensor: product(f"calibration.{index}.npy", lambda: job.data(recipe, build.script, None, shapes))
        for index, tensor in enumerate(spec.chip_inputs)
    }
    if len(arrays) == 1:
        shutil.copyfile(arrays[spec.chip_inputs[0]], folder / "calibration.npy")
    else:
        np.savez(
            folder / "calibration.npz",
            **{name: np.load(path, mmap_mode="r") for name, path in arrays.items()},
        )
