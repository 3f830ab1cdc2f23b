"""A model at one input size, with every shape known and every constant folded."""

import graphlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import onnx.inliner
from onnx import NodeProto, TensorProto, helper, numpy_helper

from autotune.errors import AutotuneError, suggestion
from autotune.model import onnx_file
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Array
from autotune.values import Size

Shape = tuple[int, ...]
HIGHEST_IR_VERSION = 10  # the DFC's onnx reads no later one
WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SHAPE_FROM_VALUES = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "If", "Loop", "Scan")
_CHANGING_TYPE = (
    *_SHAPE_FROM_VALUES,
    *("Cast", "CastLike", "TopK", "ArgMax", "ArgMin", "QuantizeLinear", "DynamicQuantizeLinear"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"),
)
_MOST_INPUT_VALUES = 1 << 27


def label(node: NodeProto) -> str:
    """Old exports leave nodes unnamed. The DFC then knows them by their first output."""
    return str(node.name or next(filter(None, node.output)))


def attribute(node: NodeProto, name: str, default: object = None) -> Array:
    found = (helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name)
    return np.asarray(next(found, default))


def reads(node: NodeProto) -> Iterator[str]:
    """The tensors that a node reads, also from inside its subgraphs."""
    yield from filter(None, node.input)
    for entry in node.attribute:
        for inner in entry.g.node:
            yield from reads(inner)


def ancestors(
    nodes: Sequence[NodeProto], tensors: Iterable[str], stop: Iterable[str] = ()
) -> list[NodeProto]:
    """The nodes that compute `tensors` from `stop`, in order."""
    given = set(stop)
    needed, found = set(tensors) - given, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            found.append(node)
            needed.update(set(reads(node)) - given)
    return found[::-1]


def channels_last(shape: Sequence[int | None]) -> bool:
    return len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4)


def image_axes(shape: Sequence[int | None]) -> slice:
    return slice(1, 3) if channels_last(shape) else slice(2, 4)


@dataclass(frozen=True)
class Graph:
    nodes: list[NodeProto]
    constants: dict[str, TensorProto]
    inputs: list[str]
    outputs: list[str]
    shapes: dict[str, Shape]
    types: dict[str, int]  # float where absent
    origin: onnx.ModelProto  # for its opsets, functions and metadata
    variable: frozenset[str] = frozenset()  # tensors whose shape depends on the picture

    @property
    def size(self) -> Size | None:
        """None unless the first input is an image."""
        shape = self.shapes[self.inputs[0]]
        return Size(*list(shape)[image_axes(shape)]) if len(shape) == 4 else None

    @cached_property
    def producers(self) -> dict[str, NodeProto]:
        return {output: node for node in self.nodes for output in node.output}

    @cached_property
    def consumers(self) -> dict[str, list[NodeProto]]:
        found: dict[str, list[NodeProto]] = {name: [] for name in (*self.inputs, *self.producers)}
        for node in self.nodes:
            for name in dict.fromkeys(reads(node)):
                found.setdefault(name, []).append(node)
        return found

    def node(self, name: str) -> NodeProto:
        found = next((node for node in self.nodes if node.name == name), self.producers.get(name))
        if found is None:
            hint = suggestion(name, map(label, self.nodes)) or " `autotune inspect` lists usable ones."
            raise AutotuneError(f"The model has no node '{name}'.{hint}")
        return found

    def value(self, name: str) -> Array | None:
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def weights_of(self, node: NodeProto) -> TensorProto | None:
        return self.constants.get(node.input[1]) if node.op_type in WEIGHTED_OPS else None

    def cost(self, nodes: Iterable[NodeProto]) -> tuple[int, int]:
        """Learned parameters, and operations a frame with a multiply-accumulate as two."""
        parameters = operations = 0
        for node in (node for node in nodes if node.op_type in WEIGHTED_OPS):
            source, result = self.shapes[node.input[0]], self.shapes[node.output[0]]
            parameters += sum(math.prod(self.constants[n].dims) for n in node.input if n in self.constants)
            if node.op_type.startswith("Conv"):
                positions = source if node.op_type == "ConvTranspose" else result
                operations += 2 * math.prod(positions) * math.prod(self.shapes[node.input[1]][1:])
            else:
                operations += 2 * math.prod(result) * source[-1]
        return parameters, operations

    def between(self, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        nodes = ancestors(self.nodes, outputs, inputs)
        return self.assemble(nodes, inputs, outputs)

    def assemble(
        self, nodes: Sequence[NodeProto], inputs: Sequence[str], outputs: Sequence[str], *extra: TensorProto
    ) -> onnx.ModelProto:
        def described(name: str) -> onnx.ValueInfoProto:
            shape = self.shapes.get(name)
            dims = [None] * len(shape) if shape and name in self.variable else shape
            return helper.make_tensor_value_info(name, self.types.get(name, TensorProto.FLOAT), dims)

        used = {name for node in nodes for name in reads(node)}.union(outputs)
        weights = [tensor for name, tensor in self.constants.items() if name in used]
        starts, ends = [described(name) for name in inputs], [described(name) for name in outputs]
        return _model_like(self.origin, helper.make_graph(nodes, "network", starts, ends, [*weights, *extra]))

    def whole(self, *, with_shapes: bool = False) -> onnx.ModelProto:
        model = self.between(self.inputs, self.outputs)
        inner = (
            (self.producers.keys() & self.shapes) - self.variable - set(self.outputs) if with_shapes else ()
        )
        model.graph.value_info.extend(
            helper.make_tensor_value_info(name, self.types.get(name, TensorProto.FLOAT), self.shapes[name])
            for name in sorted(inner)
        )
        return model


def _model_like(origin: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    ir_version = min(max(origin.ir_version, 4), HIGHEST_IR_VERSION)
    model = helper.make_model(graph, opset_imports=origin.opset_import, ir_version=ir_version)
    model.functions.extend(origin.functions)
    model.metadata_props.extend(origin.metadata_props)
    return model


def is_resizable_as_exported(model: onnx.ModelProto) -> bool:
    shape = next(iter(onnx_file.declared_inputs(model).values()), [])
    return len(shape) == 4 and shape[image_axes(shape)] == [None, None]


def check_input_size(name: str, shape: Shape) -> None:
    if math.prod(shape) > _MOST_INPUT_VALUES:
        raise AutotuneError(f"Input '{name}' is {shape}, far beyond any Hailo chip. Use a smaller size.")


def _input_shapes(model: onnx.ModelProto, size: Size | None) -> dict[str, Shape]:
    shapes = {}
    for name, shape in onnx_file.declared_inputs(model).items():
        # A batch of feature maps is one frame. A batch of photos is only an export's setting.
        is_maps = len(shape) == 4 and None not in shape and shape[1] != 3 and not channels_last(shape)
        if shape and shape[0] not in (None, 1) and not is_maps:
            raise AutotuneError(
                f"Input '{name}' has a batch of {shape[0]}. Export with batch 1: batching is set at run time."
            )
        known = list(shape) if is_maps else [1, *shape[1:]]
        if (
            len(shape) == 4
            and None in shape[image_axes(shape)]
            and (chosen := size or onnx_file.exported_size(model))
        ):
            axes = image_axes(shape)
            known[axes] = [fixed or side for fixed, side in zip(shape[axes], chosen, strict=True)]
        if None in known or not shape:
            fix = "Pass --resolution HxW, or export" if len(shape) == 4 else "Export"
            raise AutotuneError(f"Input '{name}' has no fixed shape. {fix} with a static one.")
        shapes[name] = tuple(dim or 1 for dim in known)
        check_input_size(name, shapes[name])
    if not shapes:
        raise AutotuneError("The model has no input. Export it again.")
    return shapes


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    index_of = {output: index for index, node in enumerate(nodes) for output in node.output}
    needs = {i: {index_of[name] for name in reads(node) if name in index_of} for i, node in enumerate(nodes)}
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return list(nodes)
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise AutotuneError("The model's graph has a cycle. Export it again.") from None


def fold(model: onnx.ModelProto, size: Size | None = None) -> Graph:
    """Fix the input, at `size` where it is dynamic, and precompute all that pixels do not affect."""
    if model.functions:  # layers inside a function would be invisible
        model = onnx.inliner.inline_local_functions(model)
    shapes = _input_shapes(model, size)
    inputs, outputs = list(shapes), [output.name for output in model.graph.output]
    types = {v.name: v.type.tensor_type.elem_type for v in model.graph.input if v.name in shapes}
    nodes = ancestors(in_order(model.graph.node), outputs)
    live, variable, kept = set(inputs), set[str](), []
    for node in nodes:
        sources = set(reads(node))
        if sources & variable or (sources & live and node.op_type not in ("Shape", "Size")):
            kept.append(node)
            live.update(filter(None, node.output))
            if sources & variable or node.op_type in _SHAPE_FROM_VALUES:
                variable.update(node.output)
    if not kept:
        raise AutotuneError("The model's outputs do not depend on its input. Export it again.")
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    computed = {output for node in nodes for output in node.output} - live
    to_fold = sorted(computed & {name for node in kept for name in reads(node)}.union(outputs))
    graph = Graph(kept, constants, inputs, outputs, shapes, types, model, frozenset(variable))
    for name, value in _probe(graph, nodes, to_fold).items():
        constants[name] = numpy_helper.from_array(value, name)
    shapes.update({name: tuple(tensor.dims) for name, tensor in constants.items()})
    return graph


def _probe(graph: Graph, nodes: list[NodeProto], to_fold: list[str]) -> Mapping[str, Array]:
    """One run that fills in the graph's shapes and types, and returns the values to fold.

    Each tensor is read through Shape, so the activations are not all held at once.
    """
    sequences = ("SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase")
    tensors = [o for n in graph.nodes if n.op_type not in sequences for o in n.output if o]
    tensors = [name for name in tensors if graph.consumers[name] or name in graph.outputs]
    taps = [helper.make_node("Shape", [name], [f"{name}?shape"]) for name in tensors]
    model = graph.assemble([*nodes, *taps], graph.inputs, [])
    typed = _possibly_not_float(graph).intersection(tensors)
    wanted = dict.fromkeys([*to_fold, *typed, *(tap.output[0] for tap in taps)])
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in wanted)
    found = Runner(model, optimize=False)({name: np.zeros(graph.shapes[name]) for name in graph.inputs})
    graph.shapes.update({name: tuple(map(int, found[f"{name}?shape"])) for name in tensors})
    graph.types.update({name: helper.np_dtype_to_tensor_dtype(found[name].dtype) for name in typed})
    return {name: found[name] for name in to_fold}


def _possibly_not_float(graph: Graph) -> set[str]:
    found = {name for name in graph.inputs if graph.types[name] != TensorProto.FLOAT}
    for node in graph.nodes:
        if node.op_type not in WEIGHTED_OPS and (node.op_type in _CHANGING_TYPE or found & set(node.input)):
            found.update(node.output)
    return found
