"""Removing classes from a detector's head."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from autotune.errors import AutotuneError
from autotune.model import onnx_file
from autotune.model.cuts import cut_at, last_layers
from autotune.model.graph import Graph, label
from autotune.model.heads import raw_layout
from autotune.model.rewrites.editing import Patch, patched
from autotune.runtime.tasks.base import Array, Layout
from autotune.runtime.tasks.reading import YOLOV5_RAW


def only_classes(graph: Graph, layout: Layout, kept: Sequence[int], names: list[str]) -> onnx.ModelProto:
    """The class layers lose their other filters. The tail stays as it is, between two Gather nodes."""
    cut = cut_at(graph, list(map(label, last_layers(graph))))
    raw = raw_layout(cut, layout) if len(layout.outputs) == 1 else None
    if raw is None:
        raise AutotuneError(
            "Classes can be removed only from a head like that of YOLOv5, YOLOv8, YOLO11 or YOLOX, with one "
            "table of boxes as its output. Train the model with fewer classes."
        )
    roles = len(raw.outputs) // raw.pieces
    role = 0 if roles == 1 else 2 if raw.kind == "yolox" else 1
    first = 5 if raw.kind == YOLOV5_RAW else 0
    patches = []
    for end in raw.outputs[role * raw.pieces :][: raw.pieces]:
        node, width = graph.producers[end], graph.shapes[end][1] // raw.per_cell
        own = _places(width, first, layout.classes, kept)
        rows = np.concatenate([own + slot * width for slot in range(raw.per_cell)])
        weights = [numpy_helper.to_array(graph.constants[name])[rows] for name in node.input[1:]]
        patch = Patch(graph, node)
        scores = patch.add("Conv", node.input[0], *weights)
        patch.nodes[0].attribute.extend(node.attribute)
        places = np.zeros(graph.shapes[end][1], np.int64)  # a removed class reads any filter
        places[rows] = np.arange(len(rows))
        patch.end("Gather", scores, places, axis=1)
        patch.nodes[0].name, patch.nodes[1].name = label(node), f"{label(node)}/all_classes"
        patches.append(patch)
    [output] = layout.outputs
    axis, last = 1 if layout.channels_first and layout.kind == "yolov8" else 2, graph.producers[output]
    columns = _places(graph.shapes[output][axis], 4 if layout.kind == "yolov8" else 5, layout.classes, kept)
    patches.append(patch := Patch(graph, last))
    table = patch.add(last.op_type, *last.input)
    patch.nodes[0].attribute.extend(last.attribute)
    patch.end("Gather", table, columns, axis=axis)
    model = patched(graph.origin, patches)
    sides = next(each for each in model.graph.output if each.name == output).type.tensor_type.shape.dim
    for side in sides[axis : axis + 1]:
        side.dim_value = len(columns)
    model.graph.ClearField("value_info")
    onnx.helper.set_model_props(model, {**onnx_file.metadata(model), "names": repr(dict(enumerate(names)))})
    return model


def _places(width: int, first: int, classes: int, kept: Sequence[int]) -> Array:
    """Those of a row's values that stay, if its classes start at `first`."""
    return np.array(
        [*range(first), *(first + each for each in kept), *range(first + classes, width)], np.int64
    )
