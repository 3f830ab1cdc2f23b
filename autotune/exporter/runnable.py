"""What makes an export run by itself: infer.py, the source that it imports, the labels and a few samples."""

from __future__ import annotations

import re
import shlex
import zipfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autotune.alls.conversions import conversions_in
from autotune.alls.settings import has_nms, outer_size
from autotune.data.dataset import Dataset
from autotune.evaluation.evaluator import FIRST_COUNT, FIRST_PREDICTIONS, PREDICTIONS
from autotune.evaluation.storage import Predictions
from autotune.exporter.build import Build
from autotune.exporter.deployment import hef_of
from autotune.exporter.pipeline import tflite_outputs
from autotune.inference.frames import Sample
from autotune.inference.model import LABELS_FILE
from autotune.inference.self_test import SAMPLES_FILE, write_samples
from autotune.tasks.detection import confident
from autotune.tasks.registry import class_count, detects

SCRIPT, PACKAGE = "infer.py", "infer_lib"
FILES = (SCRIPT, PACKAGE, LABELS_FILE, SAMPLES_FILE)
_SOURCE = Path(__file__).parent.parent
_IMPORT = re.compile(r"^from autotune\.([\w.]+) import (.*)", re.MULTILINE)  # not those only for types
_SAMPLES_SEEN = 32


def write(build: Build, folder: Path) -> None:
    _copy_source(_SOURCE / "inference" / SCRIPT, folder / SCRIPT, folder / PACKAGE)
    (folder / LABELS_FILE).write_text("".join(f"{name}\n" for name in labels(build)), "utf-8")
    with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):  # the answers may be lost
        _write_samples(build, folder / SAMPLES_FILE)


def usage(build: Build, folder: Path) -> list[str]:
    command = f"python3 {shlex.quote(str(folder / SCRIPT))}"
    if build.verdict.result.hef:
        return [f"To run it, copy the folder to the device: {command} PHOTO"]
    with_nms = " with NMS" * build.recipe.add_nms
    return [
        *([] if build.spec.is_tflite else [f"To run the float model: {command} --cpu PHOTO"]),
        f"To get a HEF{with_nms}, run this where the DFC is installed: "
        f"autotune build {shlex.quote(str(folder))} MODEL --calib DATA -o release",
    ]


def settings(build: Build) -> dict[str, Any]:
    """The manifest's keys for the preprocessing and the decoder, as they were scored."""
    spec, layout = build.spec, build.spec.task.layout
    decoding = asdict(spec.task) | {"outputs": [*layout.outputs, *filter(None, [layout.prototypes])]}
    if spec.is_tflite:  # its layout is recognized from the chip's outputs
        decoding |= {"layout": None, "outputs": list(tflite_outputs(build))}
    preprocessing = {
        "inputs": [asdict(each) for each in spec.inputs_at(build.recipe.resolution)],
        "conversions": conversions_in(build.script),
        "outer_size": outer_size(build.script),
    }
    return {"preprocessing": preprocessing, "decoding": decoding}


def labels(build: Build) -> list[str]:
    """Name each class on one line. A class without a name gets its number."""
    spec, hef = build.spec, hef_of(build)
    count = int(hef.nms["classes"]) if hef and hef.nms else class_count(spec.task) or len(spec.class_names)
    names = (" ".join(spec.class_name(number).split()) or str(number) for number in range(count))
    return [name.encode(errors="replace").decode() for name in names]


def _copy_source(source: Path, target: Path, package: Path) -> None:
    """Copy a module, and every module of autotune that it imports, under the package's name."""
    text = source.read_text("utf-8")
    target.parent.mkdir(parents=True, exist_ok=True)
    copied = re.sub(r"^( *from )autotune\.", rf"\1{PACKAGE}.", text, flags=re.MULTILINE)
    target.write_text(re.sub(r",\s+strict=(True|False)", "", copied), "utf-8")  # Python 3.9's zip has none
    for dotted, names in _IMPORT.findall(text):
        path = Path(*dotted.split("."))
        is_package = (_SOURCE / path).is_dir()
        for module in [path / name for name in names.split(", ")] if is_package else [path]:
            file = module.with_suffix(".py")
            if not (package / file).exists():
                _copy_source(_SOURCE / file, package / file, package)
                (package / file).with_name("__init__.py").touch()


def _write_samples(build: Build, path: Path) -> None:
    """Store a few held-out samples with the emulator's answers. A detector's are those with most boxes."""
    spec, runs = build.spec, build.verdict.result.stages
    scored = next((run for run in runs if run.name in ("score", "score_parts")), None)
    if scored is None:
        return
    has_boxes = detects(spec.task) or has_nms(build.script)
    answers = Predictions(build.files / scored.folder / (PREDICTIONS if has_boxes else FIRST_PREDICTIONS))
    chosen = list(range(min(len(answers), _SAMPLES_SEEN)))
    if has_boxes:
        counts = {index: len(confident(answers[index].values)) for index in chosen}
        chosen = sorted(filter(counts.get, chosen), key=lambda index: -counts[index])
    dataset, inputs = Dataset(build.files / spec.data.input.path), spec.inputs_at(build.recipe.resolution)
    chosen, names, cases = chosen[:FIRST_COUNT], [each.name for each in inputs], []
    places = dataset.placements(inputs[0], chosen)
    for index, arrays, place in zip(chosen, dataset.samples(chosen, inputs), places, strict=True):
        sample = Sample(dict(zip(names, arrays, strict=True)), dataset.sizes[index], place)
        cases.append((sample, answers[index]))
    if cases:
        write_samples(path, cases)
