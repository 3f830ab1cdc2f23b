"""`export --for`: the files with which another program runs the HEF, or why it cannot."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from autotune.alls.settings import has_nms
from autotune.errors import AutotuneError, suggestion
from autotune.exporter import deployment, runnable
from autotune.exporter.build import Build
from autotune.exporter.pipeline import Entry
from autotune.model import onnx_file
from autotune.tasks.registry import task_name
from autotune.tasks.similarity import Vector

# Each has a folder of templates. Ultralytics knows a Hailo model by the folder's name.
FOLDERS = {
    "frigate": "frigate",
    "rpicam": "rpicam",
    "hailo-apps": "hailo-apps",
    "ultralytics": "ultralytics_hailo_model",
}
_USAGE = {
    "frigate": "For Frigate, copy this folder to /config/autotune in its container, and add "
    "frigate/config.yml to your configuration. It shows at most 20 boxes, from a score of 0.4.",
    "rpicam": "For rpicam-apps, run this in the folder: "
    "rpicam-hello -t 0 --post-process-file rpicam/detect.json",
    "hailo-apps": "For hailo-apps, run this in the folder: hailo-detect --hef-path model.hef --labels-json "
    "hailo-apps/labels.json. It uses its own thresholds: a score of 0.3 and an IoU of 0.45.",
    "ultralytics": "For Ultralytics, run this in the folder: "
    "yolo predict model=ultralytics_hailo_model source=PHOTO",
}
_FITS = {"frigate": "stretch", "rpicam": "stretch", "hailo-apps": "letterbox", "ultralytics": "letterbox"}
_MOST_CLASSES = 255  # the label library of rpicam-apps and hailo-apps counts in 8 bits


def write(program: str, build: Build, pipeline: list[Entry], folder: Path) -> list[str]:
    """Add the program's folder to an export, and return how to use it."""
    if program not in FOLDERS:
        raise AutotuneError(f"--for: unknown program '{program}'.{suggestion(program, FOLDERS)}")
    names, taken = runnable.labels(build), deployment.input_formats(build)[0]
    classifies = program == "ultralytics" and task_name(build.spec.task) == Vector.name
    problems = list(_input_problems(build, pipeline))
    if all(step["hef"] for step in pipeline if step["on"] == "chip"):
        problems += _output_problems(build, pipeline, folder, classifies=classifies)
    else:  # its outputs are not those that the DFC would give
        problems.append("It is a preview, and has no HEF. Search again with the DFC, and --reuse this study.")
    problems += _program_problems(program, build, len(names))
    if problems:
        ending = "Nothing was written. Without --for, the export's own infer.py runs this model."
        raise AutotuneError(
            "\n".join([f"This export cannot work in {program}:", *(f"- {p}" for p in problems), ending])
        )
    height, width, _ = taken["shape"]
    target = folder / FOLDERS[program]
    _render(program, target, names=names, height=height, width=width, classifies=classifies)
    if program == "ultralytics":
        shutil.copyfile(folder / "model.hef", target / "model.hef")
    fit = "crop" if classifies else _FITS[program]
    # Frigate's crops are square, so only an input that is not square is distorted.
    if (height != width) if program == "frigate" else (fit != taken["fit"]):
        scored = (
            f"It resizes frames in another way ({fit}) than was scored ({taken['fit']}, to {height}x{width})"
        )
        return [_USAGE[program], f"{scored}, so its accuracy may differ."]
    return [_USAGE[program]]


def _render(program: str, target: Path, **values: Any) -> None:
    environment = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        json=json.dumps,
        yaml=lambda value: yaml.safe_dump(value, default_flow_style=True, width=math.inf).strip(),
    )
    target.mkdir()
    for name in environment.list_templates(filter_func=lambda name: name.startswith(f"{program}/")):
        (target / Path(name).stem).write_text(environment.get_template(name).render(values), "utf-8")


def _input_problems(build: Build, pipeline: list[Entry]) -> Iterator[str]:
    on_chip = [step for step in pipeline if step["on"] == "chip"]
    formats = deployment.input_formats(build)
    if len(on_chip) > 1 or on_chip[0]["repeats"] > 1:
        yield "It needs several runs on the chip for each frame. Search a model that fits in one HEF."
    elif pipeline[0]["on"] == "host":
        yield "Its first layers run on the host. Search a model that needs no start_nodes."
    elif len(formats) > 1 or "channels" not in formats[0] or formats[0]["channels"] == "grey":
        yield "It does not take one colour photo. Search a model that does, with photos as calibration data."
    elif not on_chip[0]["inputs"][0]["raw_pixels"]:
        yield "It takes normalized values, not raw pixels. Search again with `normalization` in the script."
    elif formats[0]["channels"] != "rgb":
        line = (
            "`input_conversion(bgr_to_rgb)` as the only" if build.spec.inputs[0].channels == "bgr" else "no"
        )
        taken = formats[0]["channels"].upper()
        yield f"It takes {taken}, not RGB. Search again with {line} conversion in the script."


def _output_problems(build: Build, pipeline: list[Entry], folder: Path, *, classifies: bool) -> Iterator[str]:
    if classifies:
        if not _gives_chances(build, pipeline, folder):
            yield "The HEF does not end with a softmax. Search a model that does, with end_nodes there."
    elif not has_nms(build.script):
        if build.spec.heads:
            fix = (
                f"Export a trial whose end_nodes are '{next(iter(build.spec.heads))}' with --trial, or "
                "search again with only those, with `nms: auto` and no script of your own."
            )
        else:
            fix = "Search a YOLOv5, v8, 11 or YOLOX box detector, with `nms: auto` and no script of your own."
        yield f"The HEF has no NMS, and these files work only with its boxes. {fix}"


def _gives_chances(build: Build, pipeline: list[Entry], folder: Path) -> bool:
    if pipeline[-1]["on"] == "host" or build.spec.is_tflite:
        return False
    graph = onnx_file.read_onnx(folder / build.spec.model.name).graph
    ends_so = any(node.op_type == "Softmax" and graph.output[0].name in node.output for node in graph.node)
    return ends_so or "softmax" in build.verdict.result.activations.values()


def _program_problems(program: str, build: Build, classes: int) -> Iterator[str]:
    if program in ("frigate", "ultralytics") and not build.recipe.arch.startswith("hailo8"):
        yield f"That program does not run on a {build.recipe.arch}. Search with --arch hailo8 or hailo8l."
    if program == "frigate" and classes == 1:
        yield "Frigate takes the boxes of a single class for a batch, and fails. Train with a second class."
    if program in ("rpicam", "hailo-apps") and classes > _MOST_CLASSES:
        yield f"It has {classes} classes. Search a model with at most {_MOST_CLASSES}."
