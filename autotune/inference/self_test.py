"""Checking the chip on a few stored frames, by the rule of the search's own check."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import AutotuneError
from autotune.inference.comparison import (
    UNSTEADY,
    box_mismatch,
    box_rows,
    sure_boxes,
    value_mismatch,
    without_partner,
)
from autotune.inference.frames import Frame, sample_of
from autotune.inference.model import ExportedModel
from autotune.inference.steps import entering
from autotune.model.inputs import InputSpec
from autotune.tasks.base import Array, Task, Tensors
from autotune.tasks.detection import NMS_OUTPUT

TEST_FRAMES = "self_test.npz"  # generated frames
SAMPLES_FILE = "samples.npz"  # the user's own samples, in the same form
EXPECTED = "expected:"  # before the name of what the chip should give


class Reference(NamedTuple):
    frames: list[Tensors]  # what enters each HEF, and what should leave it
    noise: dict[str, float]  # of quantization, by output
    is_float: bool  # or else it is the emulator's

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {}
        for at, frame in enumerate(self.frames):
            for index, array in enumerate(frame.values()):
                arrays[f"{at}.{index}"] = array
        names = [list(frame) for frame in self.frames]
        np.savez_compressed(path, about=json.dumps([names, self.noise, self.is_float]), **arrays)


def _stored(folder: Path) -> Reference:
    path = folder / (TEST_FRAMES if (folder / TEST_FRAMES).exists() else SAMPLES_FILE)
    try:
        with np.load(path) as file:
            names, noise, is_float = json.loads(str(file["about"]))
            frames = []
            for at, own in enumerate(names):
                frames.append({name: file[f"{at}.{index}"] for index, name in enumerate(own)})
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise AutotuneError(
            f"{TEST_FRAMES} or {SAMPLES_FILE} is missing or damaged. Copy the whole folder."
        ) from None
    return Reference(frames, noise, is_float)


def _from_photos(model: ExportedModel, photos: Sequence[Frame], stored: Reference) -> Reference:
    """The float model's boxes on the user's photos."""
    if not (model.has_nms and stored.is_float):
        raise AutotuneError("Only a detector's HEF with NMS is tested on a photo. Pass --self-test alone.")
    frames = []
    with ExportedModel(model.folder, cpu=True) as on_cpu:
        for sample, outputs in on_cpu.run(sample_of(photo, model.inputs) for photo in photos):
            found = float_boxes(on_cpu.task, outputs, model.inputs[0])
            frames.append({**entering(model.inputs, sample.arrays), EXPECTED + NMS_OUTPUT: found})
    return Reference(frames, stored.noise, is_float=True)


def float_boxes(task: Task, outputs: Tensors, taken: InputSpec) -> Array:
    """In fractions of the whole input, as NMS gives them."""
    assert taken.size
    return task.decode(outputs, taken.size, (0, 0, taken.size.width, taken.size.height)).values


def self_test(model: ExportedModel, photos: Sequence[Frame] = ()) -> dict[str, Any]:
    """Run each HEF on the frames, and the first one again, since some faults depend on earlier frames."""
    reference, mismatches, agreements, repeatable = _stored(model.folder), [], [], True
    if photos:
        reference = _from_photos(model, photos, reference)
    frames, noise, is_float = reference
    if not frames:
        raise AutotuneError("This export has nothing to compare with. Export it again with --with-data.")
    for step in model.chip_steps:
        *results, again = step.raw_outputs([*frames, frames[0]])
        for name, stream in step.output_streams.items():
            on_chip, expected = [each[name] for each in results], [each[EXPECTED + name] for each in frames]
            if stream.is_nms:
                on_chip, threshold = list(map(box_rows, on_chip)), model.least_score
                lone, sure = without_partner(on_chip, expected, threshold)
                if not sure_boxes(expected, threshold):
                    raise AutotuneError(_NO_BOXES)
                how = box_mismatch(on_chip, expected, noise[name], threshold, is_float=is_float)
                agreements.append(1 - lone / sure)
            else:
                ours, theirs = np.stack(on_chip), np.stack(expected)
                theirs = theirs.reshape(ours.shape)
                how = value_mismatch(ours, theirs, noise[name], stream.step or 0, is_float=is_float)
                agreements.append(_cosine(ours, theirs))
            if not np.array_equal(results[0][name], again[name], equal_nan=True):
                how, repeatable = UNSTEADY, False
            if how:
                mismatches.append(f"{stream.name} {how}")
    return {
        "passed": not mismatches,
        "agreement": round(min(agreements), 5),
        "repeatable": repeatable,
        "mismatches": mismatches,
    }


_NO_BOXES = (
    "The model finds no sure box on these frames, so there is nothing to compare. Name photos that show "
    "its objects: infer.py --self-test PHOTO..."
)


def _cosine(ours: Array, theirs: Array) -> float:
    ours, theirs = (np.nan_to_num(each).astype(float).ravel() for each in (ours, theirs))
    return float(ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs) or 1))


def advice_for(result: Mapping[str, Any]) -> str:
    """What a failed self-test means, and what to try."""
    cause = "Check that every file of this folder comes from the same export."
    if not result["repeatable"]:
        cause = "Check the device's power supply and cooling."
    return (
        f"The self-test failed: the output {result['mismatches'][0]}. {cause} If that is not the cause, this "
        "HEF is wrong on the chip, so do not use it. `autotune measure STUDY --device HOST` checks the "
        "study's HEFs there and finds the best one that is right. Then export again."
    )
