"""The preview's score of a split model."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from autotune.builder.part_stages import PartsScoring
from autotune.evaluation.evaluator import Scored
from autotune.model.cuts import Cut
from autotune.model.parts import Step
from autotune.model.runtime import Array, Runner, Tensors
from autotune.quantization.layers import Network
from autotune.quantization.precision import Precision
from autotune.quantization.quantizer import Quantizer
from autotune.quantization.ranges import Statistics

_LEVELS = 255


class PreviewedParts(Scored):
    shares_4bit: list[float]


class PreviewParts(PartsScoring):
    stage = "preview_parts"
    precision: Precision

    @cached_property
    def quantizers(self) -> dict[Step, Quantizer]:
        statistics = Statistics.read()
        return {
            step: Quantizer(Network(Cut(self.graph, step.inputs, step.outputs)), statistics, self.precision)
            for step in self.steps
            if step.on_chip
        }

    @cached_property
    def runners(self) -> dict[Step, Runner]:
        return {step: Runner(each.body(), optimize=False) for step, each in self.quantizers.items()}

    def chip(self, step: Step, tensors: Tensors) -> Tensors:
        ranges = self.quantizers[step].statistics.ranges
        rounded = {name: _in_8_bits(tensors[name], *ranges[name]) for name in step.inputs if name in ranges}
        return self.runners[step](tensors | rounded)

    def run(self) -> PreviewedParts:
        shares = [quantizer.share_4bit for quantizer in self.quantizers.values()]
        return PreviewedParts(**dict(super().run()), shares_4bit=shares)


def _in_8_bits(values: Array, low: float, high: float) -> Array:
    """Round what the host sends to the chip."""
    low, high = min(low, 0), max(high, 0)
    step = (high - low) / _LEVELS or 1
    return np.asarray(np.round(values.clip(low, high) / step) * step)
