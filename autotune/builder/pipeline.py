"""A build's pipeline: its steps on the host and the chip, and which stream of a HEF is which tensor.

It is the manifest's `pipeline`. The check on the chip and infer.py both run it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, replace

from autotune.builder.recipe.recipe import Recipe
from autotune.builder.result import BuildResult, Compiled, ParsedModel
from autotune.builder.scoring.score import Score
from autotune.builder.spec import BuildSpec
from autotune.hailo.alls.settings import conversions_in, has_nms, outer_size
from autotune.hailo.alls.syntax import Script, parse
from autotune.model.graph import Graph, label
from autotune.model.parts import Step
from autotune.runtime.steps import Entry


def numbered(number: int, count: int) -> str:
    """What stands before the suffix in the names of a part's files. An only HEF has no number."""
    return f".{number}" if count > 1 else ""


def is_undone(activation: str, tensor: str, graph: Graph, *, is_classifier: bool) -> bool:
    """Whether the host undoes what the script added. For a final softmax, that would magnify its rounding."""
    stays = activation == "softmax" and is_classifier and graph.outputs == [tensor]
    return activation != "none" and not stays


def pipeline_of(spec: BuildSpec, recipe: Recipe, result: BuildResult, graph: Graph | None) -> list[Entry]:
    """A TFLite model has no `graph`."""
    if graph is None:
        return [_chip_step(spec, result, 1, None)]
    pipeline, number = list[Entry](), 0
    for step in replace(recipe.division, parts=result.parts).steps(graph):
        number += step.on_chip
        if step.on_chip:
            pipeline.append(_chip_step(spec, result, number, step))
        elif not (pipeline and pipeline[-1].get("nms")):  # NMS takes the place of the tail
            name = "tail.onnx" if number else "front.onnx"
            if result.parts:
                name = f"host.{len(pipeline) - number + 1}.onnx"
            pipeline.append({"on": "host", "onnx": name, "inputs": step.inputs, "outputs": step.outputs})
    return pipeline


def preprocessing_of(spec: BuildSpec, resolution: str, script: Script) -> Entry:
    """The manifest's `preprocessing`."""
    inputs = [asdict(each) for each in spec.inputs_at(resolution)]
    return {"inputs": inputs, "conversions": conversions_in(script), "outer_size": outer_size(script)}


def _chip_step(spec: BuildSpec, result: BuildResult, number: int, step: Step | None) -> Entry:
    compiled = result.compiled[number - 1]
    model = f"model.{number}.onnx" if result.parts else spec.model.name
    return {
        "on": "chip",
        "hef": f"model{numbered(number, len(result.compiled))}.hef" if compiled.file else None,
        "onnx": model if step else None,
        "repeats": compiled.repeats,
        "inputs": _inputs(spec, compiled, step),
        "outputs": _outputs(spec, result.score, compiled, step) if step else _tflite_outputs(compiled),
        "nms": has_nms(parse(compiled.script)),
    }


def _inputs(spec: BuildSpec, compiled: Compiled, step: Step | None) -> list[Entry]:
    specs, network, ports = {each.name: each for each in spec.inputs}, compiled.network, []
    tensors = step.inputs if step else list(specs)
    for at, tensor in enumerate(tensors):
        given = specs.get(tensor)
        shape = step.shape(tensor) if step else (1, *specs[tensor].shape)
        layer = network.input_layers(tensors)[at] if network else None
        parsed = network.input_shapes(tensors)[at] if network and not (given and given.size) else None
        channels_first = len(shape) == 3 or (len(shape) == 4 and (given is None or given.channels_first))
        port = _port(
            tensor, _stream(compiled, layer), shape, chip_axes(shape, parsed, channels_first=channels_first)
        )
        ports.append(port | {"raw_pixels": bool(given and given.normalized_on_chip)})
    return ports


def _outputs(spec: BuildSpec, score: Score, compiled: Compiled, step: Step) -> list[Entry]:
    graph, network, ports = step.graph, compiled.network, []
    for tensor in step.outputs:
        node, shape, layer = label(graph.producers[tensor]), step.shape(tensor), None
        siblings = [name for name in step.outputs if graph.producers[name] is graph.producers[tensor]]
        layers = [name for name in network.outputs if node in network.layers[name].nodes] if network else []
        if len(layers) == len(siblings):  # otherwise the name stays unknown
            layer = layers[siblings.index(tensor)]
        axes = score.output_axes.get(tensor) or chip_axes(
            shape, _shape_after(network, layer), channels_first=True
        )
        ports.append(_port(tensor, _stream(compiled, layer), shape, axes) | {"node": node})
        activation = score.activations.get(tensor, "none")
        if is_undone(activation, tensor, graph, is_classifier=spec.task.layout.kind == "vector"):
            ports[-1]["activation"] = activation
    return ports


def _tflite_outputs(compiled: Compiled) -> list[Entry]:
    """Under the names, and in the order, that they were scored with."""
    ports = []
    for at, layer in enumerate(compiled.network.outputs if compiled.network else (), 1):
        sides = _long(_shape_after(compiled.network, layer) or ())
        ports.append(
            _port(f"output_layer{at}", _stream(compiled, layer), [1, *sides], list(range(len(sides))))
        )
    return ports


def chip_axes(shape: Sequence[int], on_chip: Sequence[int] | None, *, channels_first: bool) -> list[int]:
    """Order the axes after the batch as the chip does: channels last, unless its shape shows otherwise."""
    sides, axes = shape[1:], list(range(len(shape) - 1))
    usual = axes[1:] + axes[:1] if channels_first else axes
    orders = [usual, *map(list, itertools.permutations(axes))]
    return next((each for each in orders if _long([sides[at] for at in each]) == _long(on_chip or ())), usual)


def _shape_after(network: ParsedModel | None, layer: str | None) -> list[int] | None:
    readers = (each for each in network.layers.values() if each.inputs == [layer]) if network else ()
    return next((each.shape for each in readers if each.type == "output_layer"), None)


def _stream(compiled: Compiled, layer: str | None) -> str | None:
    return f"{compiled.network.scope or compiled.net_name}/{layer}" if compiled.network and layer else None


def _port(tensor: str, stream: str | None, shape: Sequence[int], axes: list[int]) -> Entry:
    return {"tensor": tensor, "stream": stream, "shape": list(shape), "axes": axes, "raw_pixels": False}


def _long(sides: Sequence[int]) -> list[int]:
    return [side for side in sides if side > 1]
