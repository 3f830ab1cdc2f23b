"""`export --for`: the files with which another program runs the HEF, or why it cannot."""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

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

_MOST_CLASSES = 255  # the label library of rpicam-apps and hailo-apps counts in 8 bits

_LABEL_BUFFER = 4096  # that library crashes on a file of this many bytes
# Frigate tracks these only inside a person or a vehicle.
_FRIGATE_PARENTS = {"person", "car", "motorcycle"}
_FRIGATE_ATTRIBUTES = {
    *("face", "license_plate", "amazon", "an_post", "canada_post", "dhl", "dpd", "fedex", "gls", "nzpost"),
    *("postnl", "postnord", "purolator", "royal_mail", "ups", "usps"),
}
_COCO_CLASSES = 80


def _frigate_problems(names: list[str]) -> Iterator[str]:
    if len(names) == 1:
        yield "Frigate takes the boxes of a single class for a batch, and fails. Train with a second class."


def _label_library_problems(names: list[str]) -> Iterator[str]:
    if len(names) > _MOST_CLASSES:
        yield f"It has {len(names)} classes. Search a model with at most {_MOST_CLASSES}."
    elif (size := len(_labels_json(names).encode()) + 1) >= _LABEL_BUFFER:
        yield (
            f"Its class names take {size} bytes, and that program crashes from {_LABEL_BUFFER}. Shorten the "
            "names in the model and in the data set."
        )


@dataclass(frozen=True)
class Program:
    """A program that can run an export. Its files are the templates in the folder of its name."""

    folder: str  # in the export
    fit: str  # how it resizes frames
    usage: str
    class_problems: Callable[[list[str]], Iterable[str]] = lambda names: ()
    needs_hailo8: bool = False


PROGRAMS = {
    "frigate": Program(
        "frigate",
        "stretch",
        "For Frigate, copy this folder to /config/autotune in its container. frigate/config.yml replaces "
        "`detectors` and `model` in your configuration. It shows at most 20 boxes, from a score of 0.4.",
        _frigate_problems,
        needs_hailo8=True,
    ),
    "rpicam": Program(
        "rpicam",
        "stretch",
        "For rpicam-apps, run this in the folder. It shows boxes from a score of 0.5, and needs a sensor of "
        "at least twice the model's height and width:\n"
        "  rpicam-hello -t 0 --post-process-file rpicam/detect.json",
        _label_library_problems,
    ),
    "hailo-apps": Program(
        "hailo-apps",
        "letterbox",
        "For hailo-apps, run this in the folder, with `--input usb` for a USB camera. It uses its own "
        "thresholds: a score of 0.3 and an IoU of 0.45.\n"
        '  hailo-detect --hef-path "$PWD/model.hef" --labels-json "$PWD/hailo-apps/labels.json" --input rpi',
        _label_library_problems,
    ),
    "ultralytics": Program(
        "ultralytics_hailo_model",  # it knows a Hailo model by this name
        "letterbox",
        "For Ultralytics, run this in the folder:\n  yolo predict model=ultralytics_hailo_model source=PHOTO",
        needs_hailo8=True,
    ),
}


def write(program: str, build: Build, pipeline: list[Entry], folder: Path) -> list[str]:
    """Add the program's folder to an export, and return how to use it."""
    if program not in PROGRAMS:
        raise AutotuneError(f"--for: unknown program '{program}'.{suggestion(program, PROGRAMS)}")
    own = PROGRAMS[program]
    names, taken = runnable.labels(build), deployment.input_formats(build, pipeline)[0]
    classifies = program == "ultralytics" and task_name(build.spec.task) == Vector.name
    problems = list(_input_problems(build, pipeline))
    if all(step["hef"] for step in pipeline if step["on"] == "chip"):
        problems += _output_problems(build, pipeline, folder, classifies=classifies)
    else:  # its outputs are not those that the DFC would give
        problems += _preview_problems(build, classifies=classifies)
    if own.needs_hailo8 and not build.recipe.arch.startswith("hailo8"):
        problems.append(f"That program does not run on a {build.recipe.arch}. Use --arch hailo8 or hailo8l.")
    problems += own.class_problems(names)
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
        classifies=classifies,
        labels_json=_labels_json(names),
        tracked=["person"] if is_coco else names,
        has_lone_attribute=_FRIGATE_PARENTS.isdisjoint(names) and not _FRIGATE_ATTRIBUTES.isdisjoint(names),
    )
    if program == "ultralytics":
        shutil.copyfile(folder / "model.hef", target / "model.hef")
    sentence, *command = own.usage.split("\n")
    lines, fit = [sentence, *map(Command, command)], "crop" if classifies else own.fit
    if program == "frigate":  # its crops are square, so only a rectangle is distorted
        if height != width:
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


def _labels_json(names: list[str]) -> str:
    """Class k is looked up at k + 1."""
    return json.dumps({"labels": ["unlabeled", *names]}, ensure_ascii=False, separators=(",", ":"))


def _preview_problems(build: Build, *, classifies: bool) -> Iterator[str]:
    if classifies or build.spec.heads or has_nms(build.script):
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
