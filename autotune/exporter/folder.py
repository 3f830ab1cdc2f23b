"""Writing an export: a build's script, HEF and model, and all that repeats or deploys it."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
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
from autotune.exporter import manifest, programs, runnable
from autotune.exporter.build import Build
from autotune.exporter.pipeline import one_hef_pipeline
from autotune.exporter.recipe_file import RECIPE_FILE, write_recipe_file
from autotune.files import scratch_folder
from autotune.model import onnx_file
from autotune.model.cuts import cut_at
from autotune.model.graph import fold
from autotune.recipe.repairs import DECONV_AS_CONV
from autotune.stages.cache import StageCache
from autotune.stages.chain import Chain, Inputs
from autotune.stages.runner import StageRunner
from autotune.stages.stage import StageFailed, StageProgress

_FILES = (
    RECIPE_FILE,
    "model.alls",
    "model.hef",
    "model.auto.alls",
    "model.onnx",
    "model.tflite",
    "front.onnx",
    "tail.onnx",
    nms.FILE_NAME,
    "calibration.npy",
    "calibration.npz",
    "rebuild.py",
    *runnable.FILES,
    *programs.FOLDERS.values(),
    manifest.FILE_NAME,
)
_ALLOCATION = "model.auto.alls"
_REBUILT = "model.rebuilt.hef"


def write_export(build: Build, folder: Path, *, force: bool, program: str | None = None) -> list[str]:
    """Write the folder, and return what the user should know. A failure leaves the folder as it was."""
    require_room(folder, force=force)
    with scratch_folder(folder, "export") as staging:
        _write_script(build, staging)
        write_recipe_file(build, staging / RECIPE_FILE, folder)
        _copy_hef(build, staging)
        _copy_model_and_data(build, staging)
        tail_inputs = [] if build.spec.is_tflite else _write_host_parts(build, staging)
        pipeline = one_hef_pipeline(build, staging)
        runnable.write(build, staging)
        usage = programs.write(program, build, pipeline, staging) if program else []
        files = [staging / name for name in _FILES if (staging / name).exists()]
        facts = manifest.describe(build, files, tail_inputs, pipeline)
        files.append(staging / manifest.FILE_NAME)
        files[-1].write_text(json.dumps(facts, indent=2) + "\n")
        folder.mkdir(parents=True, exist_ok=True)
        remove_earlier_export(folder)
        for file in files:
            if file.is_dir():  # the user's own files in it stay
                shutil.copytree(file, folder / file.name, dirs_exist_ok=True)
            else:
                file.replace(folder / file.name)
    written = f"Wrote to {folder}: {', '.join(file.name for file in files)}."
    return [written, "", *facts["host_steps"], "", *runnable.usage(build, folder), *usage, facts["note"]]


def require_room(folder: Path, *, force: bool) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise AutotuneError(f"{folder} is a file. Name a folder with -o.")
    present = [name for name in _FILES if os.path.lexists(folder / name)]
    if present and not force:
        raise AutotuneError(
            f"{folder} already holds {present[0]}, and is left as it is. Choose another folder, or pass "
            "--force to overwrite."
        )


def remove_earlier_export(folder: Path) -> None:
    """Remove an earlier export's files, which could be taken for this one's. The user's own files stay."""
    written: set[str] = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads((folder / manifest.FILE_NAME).read_bytes())
        if "autotune" in earlier["versions"]:
            written = {*earlier["files"], "model.hef", _REBUILT, manifest.FILE_NAME}
    for name in [*_FILES, _REBUILT]:
        _remove(folder / name, folder, written)


def _remove(path: Path, folder: Path, written: set[str]) -> None:
    """Remove the written files at or below `path`, and the folders that this leaves empty."""
    if path.is_dir() and not path.is_symlink():
        for child in path.iterdir():
            _remove(child, folder, written)
        with suppress(OSError):
            path.rmdir()
    elif path.relative_to(folder).as_posix() in written or path.parent.name == "__pycache__":
        path.unlink(missing_ok=True)


def _write_script(build: Build, folder: Path) -> None:
    recipe, result = build.recipe, build.verdict.result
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
    shutil.copyfile(Path(__file__).with_name("rebuild.py.txt"), folder / "rebuild.py")
    if result.nms_config:
        (folder / nms.FILE_NAME).write_text(json.dumps(result.nms_config, indent=2) + "\n")


def _copy_hef(build: Build, folder: Path) -> None:
    result = build.verdict.result
    if result.hef is None:
        return
    hef = build.files / result.hef
    if not result.has_intact_hef(build.files):
        raise AutotuneError(
            f"{hef} is missing or damaged. Copy {build.files.name} whole along with the study's .db file, "
            "or run `autotune resume`, which builds it again."
        )
    shutil.copyfile(hef, folder / hef.name)
    outcome = StageCache(build.files).find(hef.parent.name)
    if outcome and _ALLOCATION in outcome.files and StageCache(build.files).has(outcome.file(_ALLOCATION)):
        shutil.copyfile(hef.with_name(_ALLOCATION), folder / _ALLOCATION)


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


def _copy_model_and_data(build: Build, folder: Path) -> None:
    """Copy them. What is evicted or damaged is made again outside the study, which a search may be using."""
    spec, recipe, cache, spare = build.spec, build.recipe, StageCache(build.files), folder / "stages-again"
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
    job = Job(unscored, Chain(runner, StageProgress()), [1])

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
