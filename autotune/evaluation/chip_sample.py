"""A few of the emulator's outputs, kept so that a chip's can be compared with them later."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.inference.comparison import box_rows, without_partner
from autotune.model.runtime import Array

CHIP_SAMPLE = "chip_sample.npz"
_FRAMES = 4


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

    def box_noise(self, threshold: float) -> float:
        """The share of the boxes that quantization changes."""
        assert self.float_boxes is not None
        floats, emulated = (list(map(box_rows, each)) for each in (self.float_boxes, self.outputs[0]))
        lone, sure = without_partner(floats, emulated, threshold)
        return lone / max(sure, 1)
