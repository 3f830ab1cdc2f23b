"""What each input of a model takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.tasks.base import Array
from autotune.values import Size


@dataclass(frozen=True)
class InputSpec:
    name: str
    shape: tuple[int, ...]  # of one sample; an image's is height, width, channels
    channels_first: bool  # in the model's own layout
    mean: tuple[float, ...] | None = None  # None: the data is fed as it is
    std: tuple[float, ...] | None = None
    normalized_on_chip: bool = False
    channels: str = "rgb"
    fit: str = "stretch"

    @property
    def size(self) -> Size | None:
        return Size(*self.shape[:2]) if len(self.shape) == 3 else None

    @property
    def is_batch(self) -> bool:
        """Whether one frame is a whole batch of maps. `shape` is then the model's own."""
        return self.channels_first and len(self.shape) == 4

    def at(self, size: Size | None) -> InputSpec:
        return replace(self, shape=(*size, self.shape[2])) if size and self.size else self

    def for_model(self, sample: Array) -> Array:
        """One raw sample as the float model takes it."""
        if self.is_batch:
            return sample
        values = sample[None]
        if self.mean and self.std:
            values = (values - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return values.transpose(0, 3, 1, 2) if self.channels_first else values


def normalization_lines(inputs: Sequence[InputSpec | None]) -> str:
    """The DFC's parser also makes layers named normalization1 and so on, so these get another name."""
    lines = []
    for number, spec in enumerate(inputs, 1):
        if spec and spec.normalized_on_chip:
            layer = f", input_layer{number}" if len(inputs) > 1 else ""
            lines.append(
                f"input_normalization{number} = normalization({list(spec.mean or ())}, "
                f"{list(spec.std or ())}{layer})\n"
            )
    return "".join(lines)
