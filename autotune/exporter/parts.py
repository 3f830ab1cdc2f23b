"""The files of a split model's export, and the manifest's `pipeline` that runs them."""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from autotune.alls.syntax import HEADER, parse
from autotune.builder.job import Job
from autotune.builder.parts import FRAME_FPS, PartJob, part_jobs
from autotune.builder.result import BuiltPart
from autotune.device.hef import read_hef
from autotune.errors import AutotuneError
from autotune.exporter import deployment
from autotune.exporter.build import Build
from autotune.model import onnx_file
from autotune.model.graph import fold
from autotune.model.parts import Step, steps_of
from autotune.stages.stage import StageFailed


def write_parts(build: Build, job: Job, folder: Path, *, with_data: bool) -> dict[str, Any]:
    """Write every step beside model.onnx, and return the manifest's keys that describe them."""
    result, recipe = build.verdict.result, build.portable_recipe()
    steps = steps_of(fold(onnx_file.read_onnx(folder / "model.onnx")), recipe.parts)
    pipeline, builds, outputs = list[dict[str, Any]](), list[dict[str, Any]](), list[dict[str, Any]]()
    try:
        parts = zip(part_jobs(job, recipe)[0], result.parts, strict=True)
        for step in steps:
            if step.on_chip:
                part_job, part = next(parts)
                builds.append(_write_part(build, part_job, part, folder))
                if with_data:
                    builds[-1]["calibration"] = _write_data(build, part_job, part, folder)
                pipeline.append(_chip_step(build, step, part, builds[-1]))
                outputs += _streams(build, part)
            else:
                name = f"host.{len(pipeline) - len(builds) + 1}.onnx"
                onnx.save(step.model(), folder / name)
                pipeline.append({"on": "host", "onnx": name, "inputs": step.inputs, "outputs": step.outputs})
    except StageFailed as failed:
        raise AutotuneError(f"The parts could not be made again: {failed.failure.summary}") from None
    taken = {name for step in steps if step.on_chip for name in step.inputs}
    specs = [
        replace(spec, normalized_on_chip=spec.normalized_on_chip and spec.name in taken)
        for spec in build.spec.inputs
    ]
    fed = replace(
        build, spec=build.spec.model_copy(update={"inputs": specs, "has_front": not taken & {specs[0].name}})
    )
    return {
        "inputs": deployment.input_formats(fed),
        "outputs": outputs,
        "host_steps": [
            *deployment.input_steps(fed),
            "Run these steps in order. `pipeline` in manifest.json names each one's tensors:",
            *map(_in_words, pipeline),
            *deployment.box_steps(build),
            FRAME_FPS.format(1000 * result.host_seconds),
        ],
        "pipeline": pipeline,
        "build": {"arch": recipe.arch, "model": build.spec.model.name, "parts": builds},
    }


def numbered(number: int, count: int) -> str:
    """Return what stands before the suffix in the names of a part's files. An only HEF has no number."""
    return f".{number}" * (count > 1)


def _write_part(build: Build, job: PartJob, part: BuiltPart, folder: Path) -> dict[str, Any]:
    """Write a part's files, and return what rebuild.py needs to know."""
    number = numbered(job.number, len(build.verdict.result.parts))
    model, script, hef = f"model.{job.number}.onnx", f"model{number}.alls", f"model{number}.hef"
    shutil.copyfile(job.chain.files / job.file.path, folder / model)
    header = f"{HEADER} {' '.join(build.title.split())}, for {model} on {job.recipe.arch}.\n"
    (folder / script).write_bytes((header + part.script).encode(errors="replace"))
    if part.hef:
        shutil.copyfile(build.files / part.hef, folder / hef)
    return {
        "net_name": part.net_name,
        "model": model,
        "script": script,
        "hef": hef,
        "start_nodes": [],
        "end_nodes": job.recipe.end_nodes,
        "calibration": None,
        "outer_size": None,
    }


def _write_data(build: Build, job: PartJob, part: BuiltPart, folder: Path) -> str:
    number, tensors = numbered(job.number, len(build.verdict.result.parts)), job.extracted.inputs
    shapes = [part.streams[name].shape if name in part.streams else None for name in tensors]
    files = job.data(job.recipe, parse(part.script), None, shapes)
    paths = {name: job.chain.files / files[f"calibration.{at}.npy"].path for at, name in enumerate(tensors)}
    calibration = f"calibration{number}.{'npy' if len(paths) == 1 else 'npz'}"
    if len(paths) == 1:
        shutil.copyfile(paths[tensors[0]], folder / calibration)
    else:
        np.savez(folder / calibration, **{name: np.load(path, mmap_mode="r") for name, path in paths.items()})
    return calibration


def _chip_step(build: Build, step: Step, part: BuiltPart, files: dict[str, Any]) -> dict[str, Any]:
    specs = {spec.name: spec for spec in build.spec.inputs}

    def stream(tensor: str) -> dict[str, Any]:
        shape, known, spec = step.shape(tensor), part.streams.get(tensor), specs.get(tensor)
        axes = [*range(1, len(shape) - 1), 0]
        sides = [side for side in (known and known.shape) or () if side > 1]
        if (len(shape) == 4 and spec and not spec.channels_first) or (
            len(shape) == 3 and shape[1] != shape[2] and sides == list(shape[1:])
        ):
            axes.sort()  # its channels are already last
        return {
            "tensor": tensor,
            "stream": known.name if known else None,
            "shape": list(shape),
            "axes": axes,
            "raw_pixels": bool(spec and spec.normalized_on_chip),
        }

    return {
        "on": "chip",
        "hef": files["hef"] if part.hef else None,
        "onnx": files["model"],
        "repeats": step.repeats,
        "inputs": list(map(stream, step.inputs)),
        "outputs": list(map(stream, step.outputs)),
        "nms": False,
    }


def _streams(build: Build, part: BuiltPart) -> list[dict[str, Any]]:
    with suppress(AutotuneError):
        if part.hef:
            return [asdict(stream) for stream in read_hef(build.files / part.hef).outputs]
    return [{"name": node} for node in part.part.end_nodes]


def _in_words(step: dict[str, Any]) -> str:
    if step["on"] == "host":
        return f"  {step['onnx']} on the host"
    times = f", once for each of the {step['repeats']} slices of its input" * (step["repeats"] > 1)
    return f"  {step['hef'] or step['onnx']} on the chip{times}"
