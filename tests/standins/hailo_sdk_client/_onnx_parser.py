"""Cuts an ONNX graph and turns it into an HN."""

import collections
import math

import numpy as np
import onnx

from . import _host, _network
from ._emulator import open_session
from ._faults import parse_error
from ._layer_noise import MEASURED_TYPES
from .model_translator.exceptions import MisspellNodeError, UnsupportedModelError

_REFUSED = {"TopK", "GatherElements", "Mod", "Round", "NonMaxSuppression", "NonZero", "If", "Loop"}
_REFUSED |= {"DynamicQuantizeLinear", "QuantizeLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger"}
_REFUSED |= {"Where"}
_ACTIVATIONS = {"Relu", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh", "Clip", "HardSigmoid", "HardSwish"}
_TYPES = {
    "MaxPool": "maxpool",
    "AveragePool": "avgpool",
    "GlobalAveragePool": "avgpool",
    "Add": "ew_add",
    "Sub": "ew_sub",
    "Mul": "ew_mult",
    "Div": "ew_div",
    "Split": "feature_splitter",
    "Upsample": "resize",
    "BatchNormalization": "batch_norm",
    "LayerNormalization": "layer_normalization",
    **dict.fromkeys(("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"), "format_conversion"),
    **dict.fromkeys(_ACTIVATIONS, "activation"),
}


class Cut:
    """The part of a model between its start and end nodes."""

    def __init__(self, path, start_names, end_names, input_shapes):
        self.model = onnx.load(path)
        highest = 8 if _host.RELEASE < (3, 29) else 10
        if self.model.ir_version > highest:
            raise UnsupportedModelError(
                f"Unsupported model IR version: {self.model.ir_version}, max supported IR version: {highest}"
            )
        graph = self.model.graph
        for index, node in enumerate(graph.node):
            node.name = node.name or f"{node.op_type}__{index}"
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.constants = {"", *self.weights}
        for node in graph.node:
            if node.op_type == "Shape" or self.constants.issuperset(node.input):
                self.constants.update(node.output)
        self.by_name = {node.name: node for node in graph.node}
        self.producers = {tensor: node for node in graph.node for tensor in node.output}

        declared = {value.name: value for value in graph.input if value.name not in self.weights}
        self.starts = {name: self._start_tensor(name, declared) for name in start_names or declared}
        for name in end_names or ():
            if name not in self.by_name:
                raise MisspellNodeError(
                    f"Unable to find end node name: ['{name}'], please verify and try again."
                )
        self.outputs = [tensor for name in end_names or () for tensor in self.by_name[name].output]
        self.outputs = self.outputs or [value.name for value in graph.output]
        self.end_names = [self.producers[tensor].name for tensor in self.outputs]
        self.nodes = self._ancestors(declared)
        self.consumers = collections.defaultdict(list)
        for node in self.nodes:
            for tensor in set(node.input):
                self.consumers[tensor].append(node)
        self.inputs = self._input_shapes(declared, input_shapes or {})

    def _start_tensor(self, name, declared):
        if name in declared:
            return name
        if name not in self.by_name:
            raise MisspellNodeError(
                f"Unable to find start node name: ['{name}'], please verify and try again."
            )
        return self.data_inputs(self.by_name[name])[0]

    def _ancestors(self, declared):
        seen, waiting = set(self.starts.values()), list(self.outputs)
        kept = set()
        while waiting:
            tensor = waiting.pop()
            if tensor in seen:
                continue
            seen.add(tensor)
            if tensor in declared:
                raise UnsupportedModelError(f"The end nodes depend on {tensor}, which is not a start node")
            if tensor in self.producers:
                kept.add(id(self.producers[tensor]))
                waiting += self.producers[tensor].input
        ordered = {id(node): node for node in self.producers.values()}
        return [node for key, node in ordered.items() if key in kept]

    def _input_shapes(self, declared, given):
        for name in set(given) - set(self.starts):
            raise MisspellNodeError(
                f"Unable to find start node name: ['{name}'], please verify and try again."
            )
        known = dict(declared)
        if any(tensor not in known and name not in given for name, tensor in self.starts.items()):
            known.update({v.name: v for v in onnx.shape_inference.infer_shapes(self.model).graph.value_info})
        shapes = {}
        for name, tensor in self.starts.items():
            shape = [int(size) for size in given[name]] if name in given else _dims(known[tensor])
            if not shape or min(shape[1:], default=0) < 1:
                raise UnsupportedModelError(
                    f"Could not parse the model due to dynamic shapes. Please try to parse the model again, "
                    f"using net_input_shapes for {name}"
                )
            shapes[tensor] = [1, *shape[1:]]
        return shapes

    def data_inputs(self, node):
        return [tensor for tensor in node.input if tensor not in self.constants]

    def channels_last(self, tensor):
        readers = self.consumers[tensor]
        if len(self.inputs[tensor]) == 3:  # a row of tokens, unless a convolution reads it as signals
            return all(node.op_type != "Conv" for node in readers)
        return bool(readers) and all(
            node.op_type == "Transpose" and _attribute(node, "perm") == [0, 3, 1, 2] for node in readers
        )

    def as_model(self, outputs, with_weights=True):
        """Without weights, large tensors become inputs, which makes shape inference much faster."""
        describe = onnx.helper.make_tensor_value_info
        inputs = [describe(name, onnx.TensorProto.FLOAT, shape) for name, shape in self.inputs.items()]
        kept = []
        for tensor in (tensor for name, tensor in self.weights.items() if self.consumers.get(name)):
            if with_weights or math.prod(tensor.dims) <= 64:
                kept.append(tensor)
            else:
                inputs.append(describe(tensor.name, tensor.data_type, tensor.dims))
        results = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs)]
        graph = onnx.helper.make_graph(self.nodes, "cut", inputs, results, kept)
        version = max(4, self.model.ir_version)
        return onnx.helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=version)


def translate(cut, net_name):
    """Return the HN, the cut graph's bytes and what emulation must know about it."""
    _refuse_unsupported(cut)
    shapes = _shapes(cut)
    hn = _network.new_hn(net_name)
    layer_of = {}
    for name, tensor in cut.starts.items():
        shape = (
            [-1, *[1, *shapes[tensor][1:]][-3:]] if cut.channels_last(tensor) else _hn_shape(shapes[tensor])
        )
        layer_of[tensor] = _network.add_layer(hn, "input_layer", [], shape, [name])
    for node in cut.nodes:
        if cut.constants.issuperset(node.output):
            continue
        sources = list(dict.fromkeys(layer_of[tensor] for tensor in cut.data_inputs(node)))
        if len(sources) == 1 and _fuse(cut, node, hn["layers"][sources[0]]):
            layer_of[node.output[0]] = sources[0]
            continue
        kind, params = _describe(cut, node, shapes)
        stem = "fc" if kind == "dense" else kind
        for tensor in filter(None, node.output):
            shape = _hn_shape(shapes[tensor])
            layer_of[tensor] = _network.add_layer(hn, kind, sources, shape, [node.name], dict(params), stem)
    for tensor in cut.outputs:
        _network.add_output(hn, layer_of[tensor])
    inputs = [
        {"tensor": tensor, "shape": shape, "channels_last": cut.channels_last(tensor)}
        for tensor, shape in cut.inputs.items()
    ]
    origin = {"inputs": inputs, "outputs": cut.outputs, "start_nodes": list(cut.starts)}
    last = {layer: tensor for tensor, layer in layer_of.items()}
    origin["layer_tensors"] = {x: last[x] for x in last if hn["layers"][x]["type"] in MEASURED_TYPES}
    return hn, cut.as_model([*cut.outputs, *origin["layer_tensors"].values()]).SerializeToString(), origin


def _refuse_unsupported(cut):
    live = [node for node in cut.nodes if not cut.constants.issuperset(node.output)]
    refused = [node for node in live if node.op_type in _REFUSED or node.op_type.startswith("QLinear")]
    if not refused:
        return
    spoiled = {tensor for node in refused for tensor in node.output}
    for node in live:
        if spoiled.intersection(node.input):
            spoiled.update(node.output)
    frontier = [t for node in live if node.output[0] in spoiled for t in cut.data_inputs(node)] + cut.outputs
    suggested = [cut.producers[t].name for t in frontier if t not in spoiled and t in cut.producers]
    raise parse_error([(node.name, node.op_type) for node in refused], list(dict.fromkeys(suggested)))


def _shapes(cut):
    graph = onnx.shape_inference.infer_shapes(cut.as_model([], with_weights=False), data_prop=True).graph
    shapes = {name: list(tensor.dims) for name, tensor in cut.weights.items()}
    shapes.update({value.name: _dims(value) for value in [*graph.input, *graph.value_info]})
    needed = [tensor for node in cut.nodes for tensor in node.output if tensor not in cut.constants]
    unknown = [tensor for tensor in needed if not shapes.get(tensor) or min(shapes[tensor]) < 1]
    if unknown:  # computed shapes, or sizes that do not fit: only a run tells which
        try:
            session = open_session(cut.as_model(unknown).SerializeToString())
            values = session.run(unknown, {k: np.zeros(v, np.float32) for k, v in cut.inputs.items()})
        except Exception as error:
            raise UnsupportedModelError(f"ONNX shape inference failed: {error}") from None
        shapes.update({tensor: list(value.shape) for tensor, value in zip(unknown, values)})
    for node in cut.nodes:
        is_live_reshape = node.op_type == "Reshape" and node.output[0] not in cut.constants
        is_live_transpose = node.op_type == "Transpose" and node.output[0] not in cut.constants
        before, after = (shapes.get(side[0], []) if side else [] for side in (node.input, node.output))
        swaps_batch = is_live_transpose and len(before) < 5 and 1 < before[0] != after[0] > 1
        if swaps_batch or (is_live_reshape and math.prod(before) != math.prod(after)):
            raise UnsupportedModelError(
                f"UnsupportedShuffleLayerError in op {node.name}: "
                f"Failed to determine type of layer to create in node {node.name}"
            )
    return shapes


def _fuse(cut, node, layer):
    """Fold a batch norm, an activation or half of a SiLU into the layer before it."""
    params = layer.get("params", {})
    inputs = cut.data_inputs(node)
    if node.op_type == "Mul" and params.get("activation") == "silu" and len(set(inputs)) == 2:
        layer["original_names"].append(node.name)
        return True
    if params.get("activation") != "linear" or inputs[0] in cut.outputs:
        return False
    others = [other for other in cut.consumers[inputs[0]] if other is not node and other.op_type != "Shape"]
    gated = len(others) == 1 and others[0].op_type == "Mul" and cut.consumers[node.output[0]] == others
    if node.op_type == "Sigmoid" and gated and node.output[0] not in cut.outputs:
        params["activation"] = "silu"
    elif node.op_type in _ACTIVATIONS and not others:
        params["activation"] = node.op_type.lower()
    elif node.op_type == "BatchNormalization" and not others:
        params["batch_norm"] = True
    else:
        return False
    layer["original_names"].append(node.name)
    return True


def _describe(cut, node, shapes):
    if node.op_type in ("Conv", "ConvTranspose"):
        outer, inner, *window = shapes[node.input[1]]
        groups = _attribute(node, "group", 1)
        params = {"kernel_shape": [*[1, *window][-2:], inner, outer], "groups": groups, "padding": "SAME"}
        for key in ("strides", "dilations"):
            params[key] = [1, *[1, *_attribute(node, key, [1, 1])][-2:], 1]
        params.update(batch_norm=False, elementwise_add=False, activation="linear")
        params.update(layer_disparity=1, input_disparity=1)
        kind = "deconv" if node.op_type != "Conv" else "dw" if groups == outer > 1 and inner == 1 else "conv"
        return kind, params
    if node.op_type in ("Gemm", "MatMul") and node.input[1] in cut.constants:
        kernel = [shapes[node.input[0]][-1], shapes[node.output[0]][-1]]
        return "dense", {"kernel_shape": kernel, "batch_norm": False, "activation": "linear"}
    return _TYPES.get(node.op_type, node.op_type.lower()), {
        "activation": "linear"
    } if node.op_type == "Add" else {}


def _hn_shape(shape):
    if len(shape) < 3:
        return [-1, shape[-1] if shape else 1]
    return [-1, math.prod(shape[2:-1]), shape[-1], shape[1]]


def _dims(value):
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def _attribute(node, name, default=None):
    return next((onnx.helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)
