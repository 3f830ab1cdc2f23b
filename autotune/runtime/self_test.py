"""Whether a chip's outputs are those of a reference, within what rounding explains."""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import AutotuneError
from autotune.runtime.frames import Frame, sample_of
from autotune.runtime.inputs import InputSpec
from autotune.runtime.model import ExportedModel
from autotune.runtime.steps import ChipStep, entering
from autotune.runtime.tasks import boxes
from autotune.runtime.tasks.base import Array, Task, Tensors
from autotune.runtime.tasks.detection import NMS_OUTPUT

UNSTEADY = "changes when the same frame is sent again"
SCORE_MARGIN = 0.1  # a box this near to the threshold may come and go
_HEALTHY_STEPS = 3
_HEALTHY_DB = 20
_TIMES_THE_NOISE = 2  # two independent roundings differ by 1.4 times the noise of each
_SAME_IOU, _SAME_SCORE = 0.5, 0.2
_HEALTHY_SHARE, _MOST_SHARE = 0.25, 0.75  # of the boxes that have no partner
TEST_FRAMES = "self_test.npz"  # generated frames
SAMPLES_FILE = "samples.npz"  # the user's own samples, in the same form
EXPECTED = "expected:"  # before the name of what the chip should give
USUAL_BOX_NOISE = 0.2  # allowed between the float model's boxes and the chip's, on top of the search's rule


# The emulator is not bit-exact, and how far a healthy chip is from it is not public. One report puts a
# healthy chip within 3 quantization steps of the bit-exact emulator, and the known faults at 14 dB or less.
# So an output differs only if it is far from the emulator's, and further than quantization itself explains.
# The float model may stand in for the emulator. Quantization's own error is then allowed on top, so that what
# passes against the emulator passes there too.


def value_mismatch(
    on_chip: Array, expected: Array, noise: float, step: float, *, is_float: bool = False
) -> str | None:
    """Say how an output differs, if it does. `noise` is that of quantization, as a mean square."""
    if not np.isfinite(on_chip).all():
        return "has values that are not numbers" if np.isfinite(expected).all() else None
    error = np.abs(on_chip.astype(float) - expected)
    are_classes = np.array_equal(expected, np.round(expected))  # then the next value is another answer
    power = np.square(np.where(are_classes | (error > _HEALTHY_STEPS * step), error, 0)).mean()
    signal = expected.var(dtype=float)  # without the mean, which would hide wrong values around an offset
    allowed = max(_TIMES_THE_NOISE * math.sqrt(noise), math.sqrt(signal * 10 ** (-_HEALTHY_DB / 10)))
    if is_float:
        allowed += math.sqrt(noise)
    if math.sqrt(power) <= allowed:
        return None
    decibels = f", at an SNR of {10 * math.log10(signal / power):.0f} dB" if signal > 0 else ""
    return f"differs from {_whose(is_float)}{decibels}"


def box_mismatch(
    on_chip: Sequence[Array],
    expected: Sequence[Array],
    noise: float,
    threshold: float,
    *,
    is_float: bool = False,
) -> str | None:
    """Say how the frames' boxes differ, if they do. `noise` is the share that quantization changes."""
    lone, sure = without_partner(on_chip, expected, threshold, _SAME_SCORE * (2 if is_float else 1))
    allowed = max(_HEALTHY_SHARE, _TIMES_THE_NOISE * noise)
    if is_float:
        allowed += noise
    if lone <= min(allowed, _MOST_SHARE) * sure:
        return None
    return f"differs from {_whose(is_float)}: only one of the two has {lone} of the {sure} boxes"


def _whose(is_float: bool) -> str:
    return "the float model's" if is_float else "the emulator's"


def sure_boxes(frames: Sequence[Array], threshold: float) -> int:
    return sum(int((rows[:, 4] >= threshold + SCORE_MARGIN).sum()) for rows in frames)


def without_partner(
    first: Sequence[Array], second: Sequence[Array], threshold: float, same_score: float = _SAME_SCORE
) -> tuple[int, int]:
    """How many sure boxes of each side the other side lacks, and how many sure boxes there are."""
    lone = []
    for ours, theirs in zip(first, second, strict=True):
        alike = (boxes.overlaps(ours, theirs) >= _SAME_IOU) | _in_one_place(ours, theirs)
        alike &= np.abs(ours[:, 4, None] - theirs[:, 4]) <= same_score
        lone += [ours[~alike.any(1)], theirs[~alike.any(0)]]
    return sure_boxes(lone, threshold), sure_boxes([*first, *second], threshold)


def _in_one_place(ours: Array, theirs: Array) -> Array:
    """Boxes without area overlap nothing, not even themselves."""
    columns = [0, 1, 2, 3, 5]
    return np.asarray(np.abs(ours[:, None, columns] - theirs[:, columns]).max(2, initial=0) < 0.005)


def box_rows(output: Array) -> Array:
    """One frame's NMS output as rows of left, top, right, bottom, score and class, clipped to the input."""
    classes, slots = np.nonzero(output[:, 4] > 0)
    found = output[classes, :, slots]
    return np.column_stack([found[:, [1, 0, 3, 2]].clip(0, 1), found[:, 4], classes])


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
        for photo, outputs in zip(photos, on_cpu.outputs(photos), strict=True):
            sample, found = sample_of(photo, model.inputs), float_boxes(on_cpu.task, outputs, model.inputs[0])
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
