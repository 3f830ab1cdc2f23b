"""The prepare stage: the whole model at one resolution, and its score before quantization."""

from __future__ import annotations

import copy
import shutil
from pathlib import Path

import onnx

from autotune.evaluation.evaluator import MODEL, Evaluator, Scored, Scoring
from autotune.evaluation.pipeline import host_step
from autotune.model import onnx_file
from autotune.model.graph import HIGHEST_IR_VERSION, fold, label
from autotune.model.resize import at_size
from autotune.model.rewrites import without_deconv

SOURCE = "source.onnx"
_READ_BY_EVERY_DFC = 8  # the IR version of DFC 3.28's onnxruntime


class Prepare(Scoring):
    stage = "prepare"
    deconv_as_conv: bool = False

    def run(self) -> Scored:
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
        evaluator = Evaluator(self)
        return evaluator.score(evaluator.pipeline(host_step(resized.whole())))


class ScoreInFloat(Scoring):
    """The same score on further samples."""

    stage = "float"

    def run(self) -> Scored:
        evaluator = Evaluator(self)
        return evaluator.score(evaluator.pipeline(host_step(self.graph.whole())))
