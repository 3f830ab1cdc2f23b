"""A few of the emulator's outputs, kept so that a chip's can be compared with them later.

The emulator is not bit-exact, and how far a healthy chip is from it is not public. One report puts a healthy
chip within 3 quantization steps of the bit-exact emulator, and the known faults at 14 dB or less. So an
output differs only if it is far from the emulator's, and further than quantization itself explains.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.model.runtime import Array
from autotune.tasks import boxes

CHIP_SAMPLE = "chip_sample.npz"
_FRAMES = 4
_HEALTHY_STEPS = 3
_HEALTHY_DB = 20
_TIMES_THE_NOISE = 2  # two independent roundings differ by 1.4 times the noise of each
_SAME_IOU, _SAME_SCORE = 0.5, 0.2
_SCORE_MARGIN = 0.1  # a box this near to the threshold may come and go
_HEALTHY_SHARE, _MOST_SHARE = 0.25, 0.75  # of the boxes that have no partner


def file_of_part(number: int) -> str:
    return f"chip_sample.{number}.npz"


@dataclass(frozen=True)
class ChipSample:
    indices: list[int]  # of the held-out samples
    outputs: list[Array]  # in the emulator's order, each with a row for each of those samples
    noise: list[float]  # of quantization in each output, as a mean square
    float_boxes: Array | None  # behind NMS
    inputs: dict[str, Array]  # by tensor; only of a part, since the parts before it made them

    @staticmethod
    def keep(
        floats: Sequence[Sequence[Array]],
        rounded: Sequence[Sequence[Array]],
        *,
        nms: bool = False,
        file: str = CHIP_SAMPLE,
        inputs: Mapping[str, Sequence[Array]] | None = None,
    ) -> None:
        """Write the file in a stage's folder. Each input and output holds the first held-out samples."""
        order = range(len(rounded[0]))
        indices = (sorted(order, key=lambda at: -rounded[0][at][:, 4].sum()) if nms else order)[:_FRAMES]
        inputs = inputs or {}
        exact, kept, fed = (
            [np.stack([rows[at] for at in indices]) for rows in each]
            for each in (floats, rounded, inputs.values())
        )
        noise = [
            np.square(ours - theirs, dtype=float).mean() for ours, theirs in zip(exact, kept, strict=True)
        ]
        float_boxes = exact[0] if nms else np.empty(0)
        np.savez_compressed(
            file,
            *kept,
            *fed,
            indices=list(indices),
            noise=noise,
            float_boxes=float_boxes,
            tensors=list(inputs),
        )

    @classmethod
    def load(cls, path: Path) -> ChipSample:
        with np.load(path) as file:
            noise, float_boxes = file["noise"].tolist(), file["float_boxes"]
            outputs = [file[f"arr_{index}"] for index in range(len(noise))]
            tensors = enumerate(file["tensors"].tolist() if "tensors" in file else (), len(noise))
            inputs = {name: file[f"arr_{index}"] for index, name in tensors}
            return cls(
                file["indices"].tolist(), outputs, noise, float_boxes if float_boxes.size else None, inputs
            )


def value_mismatch(on_chip: Array, emulated: Array, noise: float, step: float) -> str | None:
    """Say how an output differs from the emulator's, if it does."""
    if not np.isfinite(on_chip).all():
        return "has values that are not numbers" if np.isfinite(emulated).all() else None
    error = np.abs(on_chip.astype(float) - emulated)
    are_classes = np.array_equal(emulated, np.round(emulated))  # then the next value is another answer
    power = np.square(np.where(are_classes | (error > _HEALTHY_STEPS * step), error, 0)).mean()
    signal = emulated.var(dtype=float)  # without the mean, which would hide wrong values around an offset
    if power <= max(_TIMES_THE_NOISE**2 * noise, signal * 10 ** (-_HEALTHY_DB / 10)):
        return None
    decibels = f", at an SNR of {10 * math.log10(signal / power):.0f} dB" if signal > 0 else ""
    return f"differs from the emulator's{decibels}"


def has_sure_boxes(output: Array, threshold: float) -> bool:
    return bool((output[:, :, 4] >= threshold + _SCORE_MARGIN).any())


def box_mismatch(on_chip: Array, emulated: Array, floats: Array, threshold: float) -> str | None:
    """Say how the boxes behind NMS differ from the emulator's, if they do."""
    lone, sure = _without_partner(on_chip, emulated, threshold)
    usual, among = _without_partner(floats, emulated, threshold)
    allowed = min(max(_HEALTHY_SHARE, _TIMES_THE_NOISE * usual / max(among, 1)), _MOST_SHARE)
    if lone <= allowed * sure:
        return None
    return f"differs from the emulator's: only one of the two has {lone} of the {sure} boxes"


def _without_partner(first: Array, second: Array, threshold: float) -> tuple[int, int]:
    """How many sure boxes of each side the other side lacks, and how many sure boxes there are."""
    lone = sure = 0
    for ours, theirs in zip(map(_rows, first), map(_rows, second), strict=True):
        alike = (boxes.overlaps(ours, theirs) >= _SAME_IOU) | _in_one_place(ours, theirs)
        alike &= np.abs(ours[:, 4, None] - theirs[:, 4]) <= _SAME_SCORE
        for rows, has_partner in ((ours, alike.any(1)), (theirs, alike.any(0))):
            is_sure = rows[:, 4] >= threshold + _SCORE_MARGIN
            lone, sure = lone + int((is_sure & ~has_partner).sum()), sure + int(is_sure.sum())
    return lone, sure


def _in_one_place(ours: Array, theirs: Array) -> Array:
    """Boxes without area overlap nothing, not even themselves."""
    columns = [0, 1, 2, 3, 5]
    return np.asarray(np.abs(ours[:, None, columns] - theirs[:, columns]).max(2, initial=0) < 0.005)


def _rows(output: Array) -> Array:
    classes, slots = np.nonzero(output[:, 4] > 0)
    return np.column_stack([output[classes, :, slots], classes])
