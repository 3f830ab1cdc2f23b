"""The stages that autotune computes itself. Like the DFC's, each runs in a sandboxed child."""

from __future__ import annotations

import json
import math
import shutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from autotune.compilers.dfc.scoring import score_emulated
from autotune.compilers.dfc.worker import REPLY, REQUEST, exit_code_of
from autotune.compilers.preview import quantizer as quantizer
from autotune.data.dataset import Sample, save_samples
from autotune.errors import AutotuneError
from autotune.evaluation.evaluator import Evaluator, tail_of
from autotune.evaluation.snr import SnrMeter
from autotune.files import write_text
from autotune.model import onnx_file
from autotune.model.cuts import cut_at
from autotune.model.graph import HIGHEST_IR_VERSION, fold, label
from autotune.model.resize import at_size
from autotune.model.runtime import Array, Runner, Tensors

_RGB_TO_YUV = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])


def prepare(evaluator: Evaluator) -> dict[str, Any]:
    """The whole model at this size, and its float answers."""
    source, size = onnx_file.read_onnx(Path("source.onnx")), evaluator.inputs[0].size
    graph = fold(source, size)
    resized = at_size(graph, size) if size else graph
    static = all(None not in shape for shape in onnx_file.declared_inputs(source).values())
    named = all(node.name for node in source.graph.node)
    if static and named and resized is graph and source.ir_version <= HIGHEST_IR_VERSION:
        shutil.copyfile("source.onnx", "model.onnx")  # the user's layer names come from this very file
    else:
        model = resized.whole()
        for node in model.graph.node:
            node.name = label(node)  # so that end nodes do not depend on what the DFC calls unnamed ones
        for entry in model.metadata_props:
            entry.value = str(list(size)) if size and entry.key == "imgsz" else entry.value
        onnx.save(model, "model.onnx")
    run = Runner(resized.whole())
    return evaluator.grade(run(feed) for feed in evaluator.feeds(evaluator.dataset.held_out))


def data(evaluator: Evaluator) -> dict[str, Any]:
    """Samples as the chip takes them: NHWC, and raw exactly when the script normalizes."""
    front = evaluator.request["front"]
    run = Runner(evaluator.graph.between(evaluator.graph.inputs, front)) if front else None

    def for_chip(indices: range) -> Iterator[Sample]:
        if run:
            yield from (
                [_channels_last(array[0]) for array in run(feed).values()]
                for feed in evaluator.feeds(indices)
            )
            return
        for sample in evaluator.dataset.samples(indices, evaluator.inputs):
            pairs = zip(sample, evaluator.inputs, strict=True)
            arrays = [
                array
                if spec.normalized_on_chip
                else _channels_last(spec.for_model(array)[0], spec.channels_first).astype(np.float32)
                for array, spec in pairs
            ]
            yield [_before_conversion(arrays[0], evaluator.request["conversions"]), *arrays[1:]]

    for part, indices in (
        ("calibration", evaluator.dataset.calibration),
        ("held_out", evaluator.dataset.held_out),
    ):
        paths = [Path(f"{part}.{index}.npy") for index in range(len(front or evaluator.inputs))]
        save_samples(for_chip(indices), len(indices), paths)
    return {}


def _channels_last(sample: Array, channels_first: bool = True) -> Array:
    if sample.ndim == 2:  # (channels, length) is one row of an image to the DFC
        return sample.T[None]
    return sample.transpose(1, 2, 0) if sample.ndim == 3 and channels_first else sample


def _before_conversion(pixels: Array, conversions: list[str]) -> Array:
    """What the script's input_conversion lines turn into these pixels."""
    if "bgr_to_rgb" in conversions:
        pixels = pixels[..., ::-1]
    if {"yuv_to_rgb", "nv12_to_rgb", "yuy2_to_rgb"}.intersection(conversions):
        pixels = (pixels @ _RGB_TO_YUV.T + [0, 128, 128]).round().clip(0, 255).astype(pixels.dtype)
    return pixels


def ranges(evaluator: Evaluator) -> dict[str, Any]:
    ends = [output for name in evaluator.request["end_nodes"] for output in evaluator.graph.node(name).output]
    feeds = evaluator.feeds(evaluator.dataset.calibration[: quantizer.CALIBRATION_SAMPLES])
    Path("ranges.json").write_text(json.dumps(quantizer.measure_ranges(evaluator.graph, ends, feeds)))
    return {}


def preview(evaluator: Evaluator) -> dict[str, Any]:
    graph, request = evaluator.graph, evaluator.request
    cut = cut_at(graph, request["end_nodes"], request["start_nodes"])
    model, share = quantizer.quantized_body(
        cut, json.loads(Path("ranges.json").read_text()), request["share_4bit"]
    )
    exact = Runner(
        graph.between(graph.inputs, [*cut.ends, *(t for t in cut.starts if t not in graph.inputs)])
    )
    rounded, tail, meter = Runner(model, optimize=False), tail_of(cut), SnrMeter()

    def outputs() -> Iterator[Tensors]:
        for feed in evaluator.feeds(evaluator.dataset.held_out):
            floats = exact(feed)
            ends = rounded({**feed, **floats})
            for name, values in ends.items():
                meter.add(label(graph.producers[name]), floats[name], values)
            yield tail(ends)

    grades = evaluator.grade(outputs())
    cost = dict(zip(("parameters", "operations"), graph.cost(cut.body_nodes), strict=True))
    cost["input_values"] = sum(math.prod(graph.shapes[name]) for name in cut.starts)
    return {**grades, "snr_db": meter.decibels(), "share_4bit": share, "cost": cost}


def main() -> None:
    stages = {"prepare": prepare, "data": data, "ranges": ranges, "preview": preview, "score": score_emulated}
    try:
        request = json.loads(Path(REQUEST).read_text())
        try:
            reply = stages[request["stage"]](Evaluator(request))
        except AutotuneError as error:
            reply = {"refusal": str(error)}
        write_text(Path(REPLY), json.dumps(reply), durable=False)
    except Exception as error:
        traceback.print_exc()
        sys.exit(exit_code_of(error))
