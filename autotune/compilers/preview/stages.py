"""The preview's stage: a score of the rounded model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from autotune.evaluation.evaluator import CutScoring, Evaluator, Scored
from autotune.evaluation.pipeline import tail_steps
from autotune.evaluation.snr import SnrMeter
from autotune.model.cuts import cut_at
from autotune.model.graph import label
from autotune.model.runtime import Runner, Tensors
from autotune.quantization.layers import Network
from autotune.quantization.precision import Precision
from autotune.quantization.quantizer import Quantizer
from autotune.quantization.ranges import Statistics
from autotune.stages.stage import Stored


class Cost(Stored):
    parameters: int
    operations: int
    input_values: int
    extra_operations: int = 0  # that 16 bits add
    extra_bytes: int = 0  # of weights, against 8 bits for each


class Previewed(Scored):
    share_4bit: float
    cost: Cost


class Preview(CutScoring):
    stage = "preview"
    share_4bit: float  # outside `precision`, as in stored stage keys
    precision: Precision = Precision()

    def run(self) -> Previewed:
        graph, cut = self.graph, cut_at(self.graph, self.end_nodes, self.start_nodes)
        network, precision = Network(cut), self.precision.model_copy(update={"share_4bit": self.share_4bit})
        quantizer = Quantizer(network, Statistics.read(), precision)
        fronts = [tensor for tensor in cut.starts if tensor not in graph.inputs]
        exact = Runner(graph.between(graph.inputs, [*cut.ends, *fronts]))
        rounded, meter = Runner(quantizer.body(), optimize=False), SnrMeter()

        def chip(samples: Iterable[Tensors]) -> Iterator[Tensors]:
            for sample in samples:
                floats = exact(sample)
                ends = rounded({**sample, **floats})
                for name, values in ends.items():
                    meter.add(label(graph.producers[name]), floats[name], values)
                yield ends

        evaluator = Evaluator(self)
        scored = evaluator.score(evaluator.pipeline(chip, *tail_steps(cut)))
        parameters, operations = graph.cost(cut.body_nodes)
        values_in = sum(math.prod(graph.shapes[name]) for name in cut.starts)
        wide, bits = network.named(precision.layers_16bit), quantizer.bits
        extra = network.extra_operations(wide, network.wide_tensors(wide, precision.outputs_16bit))
        return Previewed(
            metrics=scored.metrics,
            accuracy=scored.accuracy,
            notes=scored.notes,
            snr_db=meter.decibels(),
            share_4bit=quantizer.share_4bit,
            cost=Cost(
                parameters=parameters,
                operations=operations,
                input_values=values_in,
                extra_operations=round(extra),
                extra_bytes=sum(count * (bits[name] - 8) for name, count in network.weight_counts.items())
                // 8,
            ),
        )
