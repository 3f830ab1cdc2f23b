"""What each input of a model takes."""

from __future__ import annotations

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

    def at(self, size: Size | None) -> InputSpec:
        return replace(self, shape=(*size, self.shape[2])) if size and self.size else self

    def for_model(self, sample: Array) -> Array:
        """One raw sample as the float model takes it."""
        values = sample[None]
        if self.mean and self.std:
            values = (values - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return values.transpose(0, 3, 1, 2) if self.channels_first else values
