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
from autotune.runtime.comparison import UNSTEADY, box_mismatch, box_rows, value_mismatch, without_partner
from autotune.runtime.frames import Frame, sample_of
from autotune.runtime.inputs import InputSpec
from autotune.runtime.model import ExportedModel
from autotune.runtime.steps import ChipStep, entering
from autotune.runtime.tasks.base import Array, Task, Tensors
from autotune.runtime.tasks.detection import NMS_OUTPUT

TEST_FRAMES = "self_test.npz"  # generated frames
SAMPLES_FILE = "samples.npz"  # the user's own samples, in the same form
EXPECTED = "expected:"  # before the name of what the chip should give
USUAL_BOX_NOISE = 0.2  # allowed between the float model's boxes and the chip's, on top of the search's rule


class Reference(NamedTuple):
    frames: list[Tensors]  # what enters each HEF, and what should leave it
    noise: dict[str, float]  # of quantization, by output
    is_float: bool  # or else it is the emulator's

    def rename(self, output: str, name: str) -> None:
        self.noise[name] = self.noise.pop(output)
        for frame in self.frames:
            frame[EXPECTED + name] = frame.pop(EXPECTED + output)

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {}
        for at, frame in enumerate(self.frames):
            for index, array in enumerate(frame.values()):
                arrays[f"{at}.{index}"] = array
        names = [list(frame) for frame in self.frames]
        np.savez_compressed(path, about=json.dumps([names, self.noise, self.is_float]), **arrays)

    @staticmethod
    def load(path: Path) -> Reference | None:
        """None if the file is missing or damaged."""
        try:
            with np.load(path) as file:
                names, noise, is_float = json.loads(str(file["about"]))
                frames = []
                for at, own in enumerate(names):
                    frames.append({name: file[f"{at}.{index}"] for index, name in enumerate(own)})
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
            return None
        return Reference(frames, noise, is_float)


def _from_photos(model: ExportedModel, photos: Sequence[Frame], stored: Reference) -> Reference:
    """The float model's boxes on the user's photos."""
    if not (model.has_nms and model.has_float_boxes):
        raise AutotuneError("Only a detector's HEF with NMS is tested on a photo. Pass --self-test alone.")
    frames = []
    with ExportedModel(model.folder, cpu=True) as on_cpu:
        for sample, outputs in on_cpu.run(sample_of(photo, model.inputs) for photo in photos):
            found = float_boxes(on_cpu.task, outputs, model.inputs[0])
            frames.append({**entering(model.inputs, sample.arrays), EXPECTED + NMS_OUTPUT: found})
    return Reference(frames, {NMS_OUTPUT: max(stored.noise[NMS_OUTPUT], USUAL_BOX_NOISE)}, is_float=True)


def float_boxes(task: Task, outputs: Tensors, taken: InputSpec) -> Array:
    """In fractions of the whole input, as NMS gives them."""
    assert taken.size
    return task.decode(outputs, taken.size, (0, 0, taken.size.width, taken.size.height)).values


def self_test(model: ExportedModel, photos: Sequence[Frame] = ()) -> dict[str, Any]:
    reference = Reference.load(model.folder / TEST_FRAMES) or Reference.load(model.folder / SAMPLES_FILE)
    if reference is None:
        raise AutotuneError(f"{TEST_FRAMES} or {SAMPLES_FILE} is missing or damaged. Copy the whole folder.")
    if photos:
        reference = _from_photos(model, photos, reference)
    if not (reference.frames or reference.is_float):
        raise AutotuneError("This export has nothing to compare with. Export it again with --with-data.")
    result = compare(model.chip_steps, reference, model.least_score) if reference.frames else None
    if result is None:
        raise AutotuneError(
            "The model finds no sure box on these frames, so there is nothing to compare. Name photos that "
            "show its objects: infer.py --self-test PHOTO..."
        )
    return result


def compare(steps: Sequence[ChipStep], reference: Reference, threshold: float) -> dict[str, Any] | None:
    """Run each HEF on the frames, and the first one again, since some faults depend on earlier frames.

    It is None behind NMS, if neither side has a sure box.
    """
    (frames, noise, is_float), mismatches, agreements, repeatable = reference, [], [], True
    for step in steps:
        *results, again = step.raw_outputs([*frames, frames[0]])
        for name, stream in step.output_streams.items():
            on_chip, expected = [each[name] for each in results], [each[EXPECTED + name] for each in frames]
            if not np.array_equal(on_chip[0], again[name], equal_nan=True):
                how: str | None = UNSTEADY
                repeatable = False
            elif stream.is_nms:
                on_chip = list(map(box_rows, on_chip))
                lone, sure = without_partner(on_chip, expected, threshold)
                if not sure:
                    return None
                how = box_mismatch(on_chip, expected, noise[name], threshold, is_float=is_float)
                agreements.append(1 - lone / sure)
            else:
                ours, theirs = np.stack(on_chip), np.stack(expected)
                theirs = theirs.reshape(ours.shape)
                how = value_mismatch(ours, theirs, noise[name], stream.step or 0, is_float=is_float)
                agreements.append(_cosine(ours, theirs))
            if how:
                mismatches.append(f"{stream.name} {how}")
    agreement = round(min(agreements, default=0), 5)
    return {
        "passed": not mismatches,
        "agreement": agreement,
        "repeatable": repeatable,
        "mismatches": mismatches,
    }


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
