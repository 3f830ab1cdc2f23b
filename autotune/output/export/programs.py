"""`export --for`: the files with which another program runs the HEF, or why it cannot."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from autotune.builder.config.programs import PROGRAMS, ULTRALYTICS, by_position, labels_json
from autotune.errors import AutotuneError, suggestion
from autotune.hailo.alls.settings import has_nms
from autotune.model import onnx_file
from autotune.output.export import deployment, runnable
from autotune.output.export.deployment import Build
from autotune.output.text.lines import Command
from autotune.runtime.steps import Entry
from autotune.runtime.tasks.detection import Detection
from autotune.runtime.tasks.registry import task_name
from autotune.runtime.tasks.similarity import Vector

# Frigate tracks these only inside a person or a vehicle.
_FRIGATE_PARENTS = {"person", "car", "motorcycle"}
_FRIGATE_ATTRIBUTES = {
    *("face", "license_plate", "amazon", "an_post", "canada_post", "dhl", "dpd", "fedex", "gls", "nzpost"),
    *("postnl", "postnord", "purolator", "royal_mail", "ups", "usps"),
}
_COCO_CLASSES = 80
_ULTRALYTICS_TASKS = {
    "classification": "classify",
    "detection": "detect",
    "segmentation": "segment",
    "pose": "pose",
    "oriented_boxes": "obb",
}


def write(program: str, build: Build, pipeline: list[Entry], folder: Path) -> list[str]:
    """Add the program's folder to an export, and return how to use it."""
    if program not in PROGRAMS:
        raise AutotuneError(f"--for: unknown program '{program}'.{suggestion(program, PROGRAMS)}")
    own = PROGRAMS[program]
    names, taken = runnable.labels(build), deployment.input_formats(build, pipeline)[0]
    classifies = program == ULTRALYTICS and task_name(build.spec.task) == Vector.name
    raw = by_position(build.recipe.end_nodes) if program == ULTRALYTICS else None
    problems = list(_input_problems(build, pipeline))
    if not all(step["hef"] for step in pipeline if step["on"] == "chip"):
        problems += _preview_problems(build, needs_nms=not (classifies or raw))
    elif not raw:
        problems += _output_problems(build, pipeline, folder, classifies=classifies)
    elif raw[0] != build.recipe.end_nodes or len(raw[1]) != len(
        build.script.find("change_output_activation")
    ):
        problems.append("Its outputs are not as Ultralytics reads them. Search again with --for ultralytics.")
    problems += own.problems(build.recipe.arch, names)
    if problems:
        ending = "Nothing was written. Without --for, the export's own infer.py runs this model."
        raise AutotuneError(
            "\n".join([f"This export cannot work in {program}:", *(f"- {p}" for p in problems), ending])
        )
    height, width, _ = taken["shape"]
    target = folder / own.folder
    is_coco = len(names) == _COCO_CLASSES and "person" in names
    _render(
        program,
        target,
        names=names,
        height=height,
        width=width,
        task=_ULTRALYTICS_TASKS.get(task_name(build.spec.task)),
        has_nms=has_nms(build.script),
        is_end_to_end=bool(raw and not raw[1]),
        keypoints=onnx_file.metadata(onnx_file.read_onnx(folder / "model.onnx")).get("kpt_shape")
        if raw
        else None,
        labels_json=labels_json(names),
        tracked=["person"] if is_coco else names,
        has_lone_attribute=_FRIGATE_PARENTS.isdisjoint(names) and not _FRIGATE_ATTRIBUTES.isdisjoint(names),
    )
    if program == ULTRALYTICS:
        shutil.copyfile(folder / "model.hef", target / "model.hef")
    sentence, *command = own.usage.split("\n")
    lines, fit = [sentence, *map(Command, command)], "crop" if classifies else own.fit
    if program == "frigate":  # its crops are square, so only a rectangle is distorted
        if height != width and taken["fit"] != fit:
            lines.append(
                f"Warning: Frigate stretches square regions to {height}x{width}, which was not scored. "
                "That has cost a YOLOv5n 6 to 15% of its mAP."
            )
    elif fit != taken["fit"]:
        lines.append(
            f"It resizes frames in another way ({fit}) than was scored ({taken['fit']}, to "
            f"{height}x{width}), so its accuracy may differ."
        )
    return lines


def _preview_problems(build: Build, *, needs_nms: bool) -> Iterator[str]:
    if not needs_nms or build.spec.heads or has_nms(build.script):
        yield "It is a preview, and has no HEF. Search again with the DFC, and --reuse this study."
    else:
        yield f"These files need NMS in the HEF, and the DFC would not add it. {_why_no_nms(build)}"


def _why_no_nms(build: Build) -> str:
    if build.spec.heads:
        return (
            f"Export a trial whose end_nodes are '{next(iter(build.spec.heads))}' with --trial, or search "
            "again with only those."
        )
    if task_name(build.spec.task) != Detection.name:
        return (
            "The DFC has NMS only for plain boxes: not for masks, keypoints, oriented boxes or other tasks."
        )
    return (
        "`autotune check MODEL` says why this model gets none. With a script of your own, write `nms: on` "
        "in the search file."
    )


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
    formats = deployment.input_formats(build, pipeline)
    if len(on_chip) > 1 or on_chip[0]["repeats"] > 1:
        yield "It needs several runs on the chip for each frame. Search a model that fits in one HEF."
    elif pipeline[0]["on"] == "host":
        yield "Its first layers run on the host. Search a model that needs no start_nodes."
    elif len(formats) > 1 or "channels" not in formats[0] or formats[0]["channels"] == "grey":
        yield "It does not take one colour photo. Search a model that does, with photos as calibration data."
    elif not on_chip[0]["inputs"][0]["raw_pixels"]:
        yield "It takes normalized values, not raw pixels. Search again with `normalization` in the script."
    elif (hef := deployment.hef_of(build)) and hef.takes_plain_bytes is False:
        yield (
            "Its input is not 8 bits with a scale of 1, so plain pixels would be misread. Leave input_layer1 "
            "at 8 bits in the script, and calibrate on photos that span 0 to 255."
        )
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
    elif not has_nms(build.script) or ((hef := deployment.hef_of(build)) and not hef.nms):
        yield f"The HEF has no NMS, and these files work only with its boxes. {_why_no_nms(build)}"


def _gives_chances(build: Build, pipeline: list[Entry], folder: Path) -> bool:
    if pipeline[-1]["on"] == "host" or build.spec.is_tflite:
        return False
    graph = onnx_file.read_onnx(folder / build.spec.model.name).graph
    ends_so = any(node.op_type == "Softmax" and graph.output[0].name in node.output for node in graph.node)
    return ends_so or "softmax" in build.verdict.result.score.activations.values()
