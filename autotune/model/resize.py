"""Changing the input resolution of a static export. If the result is not certain, it is refused."""

import math
from dataclasses import replace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from autotune.errors import AutotuneError
from autotune.model import onnx_file, size_hazards
from autotune.model.cuts import LAYOUT_OPS, head_nodes, is_learned, last_layers
from autotune.model.graph import (
    Graph,
    ancestors,
    attribute,
    check_input_size,
    fold,
    image_axes,
    is_resizable_as_exported,
    label,
)
from autotune.model.runner import Runner
from autotune.model.size_hazards import Grid, SizeChange, Unsure
from autotune.runtime.tasks.base import Array
from autotune.values import Size

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Clip", "Where", "Sum")
_KEEPING_VALUES = (*LAYOUT_OPS, "Cast", "Expand", "Tile", "Slice", "Gather", "GatherElements")
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.defs.SchemaError, onnx.checker.ValidationError)


def stride_of(graph: Graph) -> int:
    """Return the scale of the smallest feature map. A resolution should be a multiple of it."""
    size, scale = graph.size, 1.0
    for node in (node for node in graph.nodes if node.op_type in size_hazards.WINDOW_OPS):
        source, shape = graph.shapes[node.input[0]], graph.shapes.get(node.output[0], ())
        if size is None or len(shape) != 4 or not (node.op_type.endswith("Pool") or is_learned(graph, node)):
            continue
        # A single cell is a feature map only if a short step led to it, and not a global pooling.
        if max(shape[2:]) > 1 or max(source[2:]) == attribute(node, "strides", [1]).max() == 2:
            scale = max(scale, min(size.height / shape[2], size.width / shape[3]))
    return int(2 ** round(math.log2(scale)))


def at_size(graph: Graph, size: Size) -> Graph:
    """Return the same network at another resolution, with the same node names."""
    if size == graph.size:
        return graph
    if graph.size is None or len(graph.inputs) > 1:
        raise AutotuneError(f"The model cannot be resized to {size}: it does not take exactly one image.")
    fix = f"Export the model at that resolution, and name the file under `exports: {{{size}: FILE}}`."
    try:
        if is_resizable_as_exported(graph.origin):
            return fold(graph.origin, size)
        try:
            return _verified(_Resizer(graph, size).resized())
        except _SameArea:
            detour = _Resizer(graph, Size(2 * graph.size.height, graph.size.width)).resized()
            return _verified(_Resizer(detour, size).resized())
    except AutotuneError as error:
        refusal = f"The model cannot be resized to {size} (height x width)."
        raise AutotuneError(f"{refusal} {error} {fix}") from None


class _SameArea(AutotuneError):
    """A flattened map has as many cells as before, so its shape hides that they were rearranged."""


def _verified(graph: Graph) -> Graph:
    """Run the graph once to check its output shapes, because shape inference misses some errors."""
    blank = {name: np.zeros(graph.shapes[name]) for name in graph.inputs}
    for name, value in Runner(graph.whole(), optimize=False)(blank).items():
        if name not in graph.variable and value.shape != graph.shapes[name]:
            raise AutotuneError(f"Output '{name}' would be {value.shape} instead of {graph.shapes[name]}.")
    return graph


class _Resizer:
    """Walks the graph once, and rewrites the constants that depend on the input resolution."""

    def __init__(self, graph: Graph, size: Size) -> None:
        self.graph, self.constants = graph, dict(graph.constants)
        self.old, self.new = dict(graph.shapes), dict(graph.shapes)
        shape = list(self.old[graph.inputs[0]])
        self.grids: dict[Grid, Grid] = {tuple(shape[image_axes(shape)]): tuple(size)}
        shape[image_axes(shape)] = size
        self.new[graph.inputs[0]] = tuple(shape)
        check_input_size(graph.inputs[0], tuple(shape))
        self.change = SizeChange(graph, self.old, self.new, self.grids)
        self.heads = [node.output[0] for node in head_nodes(graph)]
        body = ancestors(graph.nodes, (name for node in last_layers(graph) for name in node.output))
        self.body = {node.output[0] for node in body}

    def resized(self) -> Graph:
        nodes = []
        for original in self.graph.nodes:
            node = NodeProto()
            node.CopyFrom(original)
            try:
                self._visit(node, original)
            except Unsure as reason:
                named = f"{node.op_type} node '{label(node)}'"
                raise AutotuneError(f"{named} prevents it: {reason}.") from None
            nodes.append(node)
        return replace(self.graph, nodes=nodes, constants=self.constants, shapes=self.new)

    def _visit(self, node: NodeProto, original: NodeProto) -> None:
        change, op = self.change, node.op_type
        if node.output[0] in self.graph.variable:
            size_hazards.check_variable(change, node)
            return
        size_hazards.check_lookup(change, node)
        size_hazards.check_operator(change, node)
        if op in _ELEMENTWISE:
            self._elementwise(node)
        elif op == "Reshape":
            self._reshape(node)
        elif op in ("Resize", "Upsample"):
            self._resize(node)
        elif op == "Slice" and change.changed(node.input[0]):
            self._slice(node)
        if any(map(change.changed, node.input)) or node.input != original.input:
            self._infer(node)
        self._record(node)

    def _record(self, node: NodeProto) -> None:
        change, op, source, result = self.change, node.op_type, node.input[0], node.output[0]
        changed = change.changed(source)
        if changed and op in ("Reshape", "Flatten", "Concat") and not change.changed(result):
            raise _SameArea(f"{op} node '{label(node)}' prevents it: it hides the new resolution.")
        if changed and op in size_hazards.WINDOW_OPS and len(self.old[result]) == 4:
            self.grids.setdefault(self.old[result][2:], self.new[result][2:])
        if changed and op in ("TopK", "ArgMax", "ArgMin"):
            if int(attribute(node, "axis", -1 if op == "TopK" else 0)) % len(self.old[source]) in changed:
                change.positions.add(node.output[-1])
        elif op in _KEEPING_VALUES and source in change.positions:
            change.positions.add(result)

    def _replace(self, node: NodeProto, index: int, value: Array) -> None:
        """Give the node a new constant. The old one may be shared with other nodes."""
        name = f"{node.input[index]}.for.{node.output[0]}"
        self.constants[name] = numpy_helper.from_array(value, name)
        self.old[name] = self.new[name] = value.shape
        node.input[index] = name

    def _reshape(self, node: NodeProto) -> None:
        source = node.input[0]
        old, new, result = self.old[source], self.new[source], self.old[node.output[0]]
        turned = [] if self.change.maps_in(source) else self.change.maps_in(source, turned=True)
        if any(extent % math.prod(grid) == 0 for grid in turned for extent in result):
            raise Unsure("it reads a square feature map by columns, so height and width could be swapped")
        if old != new:
            self._replace(
                node, 1, np.array(size_hazards.reshape_target(old, new, result, self.grids), np.int64)
            )

    def _resize(self, node: NodeProto) -> None:
        source, old_out = node.input[0], self.old[node.output[0]]
        if len(node.input) < 4 or not node.input[3]:
            scales = self.graph.value([name for name in node.input if name][-1])
            steps = np.ones(1) if scales is None else np.maximum(scales, 1 / scales)
            if not np.allclose(steps, steps.round()):
                raise Unsure("its scale is not a whole number, so it may mean a fixed size")
        elif old_out[2:] not in self.grids or old_out == self.old[source]:
            raise Unsure("it scales to a fixed size, which may depend on the input resolution")
        else:
            target = np.array([*self.new[source][:2], *self.grids[old_out[2:]]], np.int64)
            self._replace(node, 3, target[attribute(node, "axes", range(len(target)))])

    def _elementwise(self, node: NodeProto) -> None:
        moving = next(filter(self.change.changed, node.input), "")
        old, new = self.old.get(moving, ()), self.new.get(moving, ())
        # The map's own rows and columns must not be mistaken for a list of flattened cells.
        is_map = len(old) > 3 and self.change.maps_in(moving)
        changed = [axis - len(old) for axis in self.change.changed(moving)]
        in_tail = node.output[0] not in self.body
        for index, name in enumerate(list(node.input)):
            if (value := self.graph.value(name)) is None:
                continue
            size_hazards.check_factor(self.change, node, value, in_tail=in_tail)
            axes = [axis for axis in changed if -axis <= value.ndim and value.shape[axis] > 1]
            if axes and not in_tail:
                raise Unsure("its constant has an entry per position, like a position embedding")
            for axis in axes:
                value = size_hazards.decoding_constant(
                    value, axis, new[axis], [] if is_map else self._levels()
                )
            if axes:
                self._replace(node, index, value)

    def _levels(self) -> list[tuple[Grid, Grid]]:
        maps = [(self.old[head][2:], self.new[head][2:]) for head in self.heads if len(self.old[head]) == 4]
        # A map with fewer heads than the others, such as a mask prototype's, has no anchor points.
        most = max(map(maps.count, maps), default=0)
        return sorted({pair for pair in maps if maps.count(pair) == most}, reverse=True)

    def _slice(self, node: NodeProto) -> None:
        """Adapt a Slice that only removes a few cells at the edges, as space-to-depth does. Refuse others."""
        given = [self.graph.value(name) for name in node.input[1:4]]
        starts, ends, axes = (
            value if at < len(given) and (value := given[at]) is not None else attribute(node, name, [])
            for at, name in enumerate(("starts", "ends", "axes"))
        )
        if not starts.size or not ends.size:
            raise Unsure("it picks positions that depend on the image")
        shape, stretched = self.old[node.input[0]], ends.copy()
        for at, axis in enumerate(axes % len(shape) if axes.size else range(len(starts))):
            if axis not in self.change.changed(node.input[0]):
                continue
            endless = ends[at] >= np.iinfo(np.int32).max
            to_the_end = ends[at] >= shape[axis] and bool(given)
            if not 0 <= starts[at] <= 3 or not (-3 <= ends[at] < 0 or endless or to_the_end):
                raise Unsure("it picks fixed positions")
            stretched[at] = np.iinfo(np.int32).max if to_the_end else ends[at]
        if (stretched != ends).any():
            self._replace(node, 2, stretched)

    def _type_of(self, name: str) -> onnx.TypeProto:
        kind = self.constants[name].data_type if name in self.constants else self.graph.types.get(name)
        return helper.make_tensor_type_proto(kind or TensorProto.FLOAT, self.new[name])

    def _infer(self, node: NodeProto) -> None:
        names, origin = [name for name in node.input if name], self.graph.origin
        small = {n: self.constants[n] for n in names if n in self.constants and math.prod(self.new[n]) <= 64}
        try:
            schema = onnx.defs.get_schema(node.op_type, onnx_file.opset(origin), node.domain)
            given = {name: self._type_of(name) for name in names}
            types = onnx.shape_inference.infer_node_outputs(
                schema, node, given, small, opset_imports=list(origin.opset_import)
            )
        except (*_INFERENCE_ERRORS, KeyError):
            raise Unsure(f"its inputs no longer fit: {[self.new.get(name) for name in names]}") from None
        for output in (name for name in node.output if name in self.old):
            dims = types.get(output, onnx.TypeProto()).tensor_type.shape.dim
            shape = tuple(dim.dim_value for dim in dims)
            if len(shape) != len(self.old[output]) or min(shape, default=1) < 1:
                raise Unsure("its output would be empty, or of unknown shape")
            self.new[output] = shape
