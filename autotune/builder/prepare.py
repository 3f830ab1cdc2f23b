"""The prepare stage: the whole model at one resolution, and the split stage, which extracts its parts."""

from __future__ import annotations

import copy
import shutil
import statistics
import timeit
from functools import partial
from pathlib import Path

import onnx

from autotune.evaluation.samples import MODEL, HostRequest, preprocessed
from autotune.model import onnx_file
from autotune.model.graph import HIGHEST_IR_VERSION, fold, label
from autotune.model.parts import Part, Step, run_steps, steps_of
from autotune.model.resize import at_size
from autotune.model.rewrites.deconv import without_deconv
from autotune.model.split import describe, plan_split
from autotune.stages.stage import Stored

SOURCE = "source.onnx"
_READ_BY_EVERY_DFC = 8  # the IR version of DFC 3.28's onnxruntime
_TIMED_RUNS = 7


class Prepare(HostRequest):
    stage = "prepare"
    deconv_as_conv: bool = False

    def run(self) -> Stored:
        source, size = onnx_file.read_onnx(Path(SOURCE)), self.inputs[0].size
        graph = fold(source, size)
        if self.deconv_as_conv:
            source = without_deconv(graph)
            graph = fold(source, size)
        resized = at_size(graph, size) if size else graph
        static = all(None not in shape for shape in onnx_file.declared_inputs(source).values())
        named = all(node.name for node in source.graph.node)
        as_given = static and named and resized is graph
        if as_given and not self.deconv_as_conv and source.ir_version <= _READ_BY_EVERY_DFC:
            shutil.copyfile(SOURCE, MODEL)  # the user's layer names come from this very file
        else:
            model = copy.deepcopy(source) if as_given else resized.whole(with_shapes=True)
            needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
            model.ir_version = min(max(needed, 8 if model.functions else 4), HIGHEST_IR_VERSION)
            for node in model.graph.node:
                node.name = label(node)  # so that end nodes do not depend on what the DFC calls unnamed ones
            for entry in model.metadata_props:
                entry.value = str(list(size)) if size and entry.key == "imgsz" else entry.value
            onnx.save(model, MODEL)
        return Stored()


class Extracted(Stored):
    part: Part
    nodes: list[str]
    inputs: list[str]  # tensors
    outputs: dict[str, str]  # each tensor's node
    repeats: int
    parameters: int


class Extraction(Stored):
    parts: list[Extracted] = []
    host_seconds: float = 0  # for one frame
    notes: list[str] = []


class ExtractParts(HostRequest):
    stage = "split"
    parts: list[Part]
    on_host: list[str]  # if any, the parts are planned around these nodes

    def run(self) -> Extraction:
        if not set(self.on_host) <= set(map(label, self.graph.nodes)):  # the parser's own name for a node
            return Extraction()
        parts = plan_split(self.graph, self.on_host) if self.on_host else self.parts
        if not parts:
            return Extraction()
        steps = steps_of(self.graph, parts)
        [sample] = preprocessed(self.dataset, self.dataset.held_out[:1], self.inputs)
        tensors, on_chip = run_steps(steps, sample), [step for step in steps if step.on_chip]
        for number, step in enumerate(on_chip, 1):
            if step.repeats > 1:
                step.require_separate_slices(tensors)
            onnx.save(step.model(), f"part.{number}.onnx")
        host = partial(run_steps, [step for step in steps if not step.on_chip], tensors)
        return Extraction(
            parts=list(map(self._described, parts, on_chip)),
            host_seconds=statistics.median(timeit.repeat(host, number=1, repeat=_TIMED_RUNS)),
            notes=list(filter(None, describe(self.graph, parts))),
        )

    def _described(self, part: Part, step: Step) -> Extracted:
        return Extracted(
            part=part,
            nodes=[label(node) for node in step.nodes],
            inputs=step.inputs,
            outputs={name: label(self.graph.producers[name]) for name in step.outputs},
            repeats=step.repeats,
            parameters=self.graph.cost(step.nodes)[0],
        )
