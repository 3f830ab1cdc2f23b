"""The preview's stages: the ranges of the activations, and a score of the rounded model."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from autotune.compilers.preview import quantizer
from autotune.evaluation.evaluator import CutScoring, Evaluator, HostRequest, Scored
from autotune.evaluation.pipeline import preprocessed, tail_steps
from autotune.evaluation.snr import SnrMeter
from autotune.model.cuts import cut_at
from autotune.model.graph import label
from autotune.model.runtime import Runner, Tensors
from autotune.stages.stage import Stored

RANGES = "ranges.json"


class Ranges(HostRequest):
    stage = "ranges"
    end_nodes: list[str]

    def run(self) -> Stored:
        ends = [output for name in self.end_nodes for output in self.graph.node(name).output]
        indices = self.dataset.calibration[: quantizer.CALIBRATION_SAMPLES]
        ranges = quantizer.measure_ranges(self.graph, ends, preprocessed(self.dataset, indices, self.inputs))
        Path(RANGES).write_text(json.dumps(ranges))
        return Stored()


class Cost(Stored):
    parameters: int
    operations: int
    input_values: int


class Previewed(Scored):
    share_4bit: float
    cost: Cost


class Preview(CutScoring):
    stage = "preview"
    share_4bit: float

    def run(self) -> Previewed:
        graph, cut = self.graph, cut_at(self.graph, self.end_nodes, self.start_nodes)
        model, share = quantizer.quantized_body(cut, json.loads(Path(RANGES).read_text()), self.share_4bit)
        fronts = [tensor for tensor in cut.starts if tensor not in graph.inputs]
        exact = Runner(graph.between(graph.inputs, [*cut.ends, *fronts]))
        rounded, meter = Runner(model, optimize=False), SnrMeter()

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
        return Previewed(
            metrics=scored.metrics,
            accuracy=scored.accuracy,
            notes=scored.notes,
            snr_db=meter.decibels(),
            share_4bit=share,
            cost=Cost(parameters=parameters, operations=operations, input_values=values_in),
        )
