"""The manifest's `pipeline` for one HEF: the steps that infer.py runs, and how their tensors are paired."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from autotune.alls.settings import has_nms
from autotune.exporter.build import Build
from autotune.exporter.deployment import hef_of
from autotune.model import onnx_file
from autotune.model.cuts import cut_at
from autotune.model.graph import fold, label

Entry = dict[str, Any]


def one_hef_pipeline(build: Build, folder: Path) -> list[Entry]:
    """Describe the front, the chip and the tail, whose files are in `folder`."""
    front, tail = (_host_steps(folder / name) for name in ("front.onnx", "tail.onnx"))
    inputs, outputs = _tflite_streams(build) if build.spec.is_tflite else _onnx_streams(build, folder, tail)
    chip = {
        "on": "chip",
        "hef": "model.hef" if build.verdict.result.hef else None,
        "onnx": None if build.spec.is_tflite else build.spec.model.name,
        "repeats": 1,
        "inputs": inputs,
        "outputs": outputs,
        "nms": has_nms(build.script),
    }
    return [*front, chip, *tail]


def chip_axes(shape: Sequence[int], on_chip: Sequence[int] | None, *, channels_first: bool) -> list[int]:
    """Order the axes after the batch as the chip does: channels last, unless its shape shows otherwise."""
    sides, axes = shape[1:], list(range(len(shape) - 1))
    usual = axes[1:] + axes[:1] if channels_first else axes
    orders = [usual, *map(list, itertools.permutations(axes))]
    return next((each for each in orders if _long([sides[at] for at in each]) == _long(on_chip or ())), usual)


def tflite_outputs(build: Build) -> dict[str, tuple[str | None, list[int]]]:
    """Each output's stream and shape, under the name and in the order that it was scored with."""
    hef, parsed = hef_of(build), build.parses[-1] if build.parses else None
    order = {layer: at for at, layer in enumerate(parsed.outputs if parsed else ())}
    streams = sorted(hef.outputs if hef else (), key=lambda each: order.get(_layer(each.name), len(order)))
    return {f"output_layer{at}": (each.name, [1, *_long(each.shape)]) for at, each in enumerate(streams, 1)}


def _host_steps(path: Path) -> list[Entry]:
    if not path.exists():
        return []
    graph = onnx.load(path).graph
    inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
    return [{"on": "host", "onnx": path.name, "inputs": inputs, "outputs": outputs}]


def _tflite_streams(build: Build) -> tuple[list[Entry], list[Entry]]:
    outputs = [
        _stream(tensor, name, shape, list(range(len(shape) - 1)))
        for tensor, (name, shape) in tflite_outputs(build).items()
    ]
    return _inputs(build, {spec.name: (1, *spec.shape) for spec in build.spec.inputs}), outputs


def _onnx_streams(build: Build, folder: Path, tail: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    graph, result = fold(onnx_file.read_onnx(folder / build.spec.model.name)), build.verdict.result
    hef, parsed = hef_of(build), build.parses[-1] if build.parses else None
    on_chip = {each.name: each.shape for each in hef.outputs} if hef else {}
    nodes = {
        name: parsed.layers[_layer(name)].nodes
        for name in on_chip
        if parsed and _layer(name) in parsed.layers
    }
    # As in scoring, a softmax that ends a classifier stays.
    stays = (
        not tail
        and list(result.activations.values()) == ["softmax"]
        and build.spec.task.layout.kind == "vector"
    )
    outputs = []
    for end in cut_at(graph, build.recipe.end_nodes, build.recipe.start_nodes).ends:
        shape = graph.shapes[end]
        sized = [name for name, sides in on_chip.items() if math.prod(sides) == math.prod(shape)]
        named = [name for name in sized if label(graph.producers[end]) in nodes.get(name, ())] or sized
        name = named[0] if len(named) == 1 else None
        axes = result.output_axes.get(end) or chip_axes(shape, on_chip.get(name or ""), channels_first=True)
        outputs.append(_stream(end, name, shape, axes) | {"node": label(graph.producers[end])})
        if tail and f"{end}.sigmoid" in tail[0]["inputs"]:  # the tail undoes it
            outputs[-1]["tensor"] = f"{end}.sigmoid"
        elif end in result.activations and not stays:
            outputs[-1]["activation"] = result.activations[end]
    return _inputs(build, {name: graph.shapes[name] for name in build.spec.chip_inputs}), outputs


def _inputs(build: Build, shapes: dict[str, tuple[int, ...]]) -> list[Entry]:
    hef, parsed = hef_of(build), build.parses[-1] if build.parses else None
    specs = {spec.name: spec for spec in build.spec.inputs if not build.spec.has_front}
    layers = dict(zip(shapes, parsed.input_layers(list(shapes)), strict=True)) if parsed else {}
    on_chip, streams = {_layer(each.name): each for each in hef.inputs} if hef else {}, []
    for tensor, shape in shapes.items():
        spec, found = specs.get(tensor), on_chip.get(layers.get(tensor, ""))
        is_image = bool(spec and spec.size)
        channels_first = len(shape) == 3 or (len(shape) == 4 and (spec is None or spec.channels_first))
        axes = chip_axes(
            shape, found.shape if found and not is_image else None, channels_first=channels_first
        )
        raw = bool(spec and spec.normalized_on_chip)
        streams.append(_stream(tensor, found.name if found else None, shape, axes, raw=raw))
    return streams


def _stream(
    tensor: str, name: str | None, shape: Sequence[int], axes: list[int], *, raw: bool = False
) -> Entry:
    return {"tensor": tensor, "stream": name, "shape": list(shape), "axes": axes, "raw_pixels": raw}


def _layer(stream: str) -> str:
    return stream.rpartition("/")[2]


def _long(sides: Sequence[int]) -> list[int]:
    return [side for side in sides if side > 1]
