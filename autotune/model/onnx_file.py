"""Opening a user's ONNX file. A half-precision one is widened to float32, which the DFC needs."""

import ast
import json
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto, numpy_helper

from autotune.errors import AutotuneError
from autotune.files import require_file
from autotune.values import Size

_MOST_BYTES = 2**31 - 1  # protobuf's own limit
_NOT_A_GRAPH = {
    ".pt": "is a PyTorch checkpoint. Export it first: `yolo export model={name} format=onnx opset=17` for "
    "an Ultralytics model, or else torch.onnx.export(model, example, 'model.onnx', dynamo=False).",
    ".h5": "is a Keras model. Convert it to float TFLite with tf.lite.TFLiteConverter.from_keras_model.",
    ".pb": "is a TensorFlow graph. Convert it to float TFLite with tf.lite.TFLiteConverter.",
    ".har": "is already parsed. Give the ONNX or TFLite file that it came from.",
    ".hef": "is already compiled. Give the ONNX or TFLite file that it came from.",
}
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


_NOT_A_GRAPH |= {
    ".pth": _NOT_A_GRAPH[".pt"],
    ".safetensors": _NOT_A_GRAPH[".pt"],
    ".keras": _NOT_A_GRAPH[".h5"],
}


def read_onnx(path: Path) -> onnx.ModelProto:
    """The model in float32, with any external weights taken in."""
    return read_widened(path)[0]


def read_widened(path: Path) -> tuple[onnx.ModelProto, bool]:
    """The same, and whether the file is in half precision."""
    require_file(path, "model")
    if reason := _NOT_A_GRAPH.get(path.suffix.lower()):
        raise AutotuneError(f"{path} {reason.format(name=shlex.quote(str(path)))}")
    too_large = AutotuneError(f"{path} is over 2 GB with its weights, more than autotune can handle.")
    if path.stat().st_size > _MOST_BYTES:
        raise too_large
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise AutotuneError(
            f"{path} is not a whole ONNX model: it is truncated, or another kind of file. "
            "Copy or export it again."
        )
    external = [tensor for tensor in model.graph.initializer if tensor.data_location == tensor.EXTERNAL]
    try:
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
        _require_whole(external)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise AutotuneError(
            f"{path} keeps its weights in another file, which must lie beside it: {error}"
        ) from None
    was_half = widen(model)
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MOST_BYTES:
        raise too_large
    return model, was_half


def _require_whole(weights: list[onnx.TensorProto]) -> None:
    """Older onnx releases read a truncated weights file without complaint."""
    for tensor in weights:
        try:
            onnx.numpy_helper.to_array(tensor)
        except ValueError:
            raise ValueError(f"that file ends before the weights of {tensor.name!r} do.") from None


def declared_inputs(model: onnx.ModelProto) -> dict[str, list[int | None]]:
    """Each real input's shape, with None for a dynamic axis. Old exports also list their weights."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return {
        value.name: [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]
        for value in model.graph.input
        if value.name not in weights
    }


def names(model: onnx.ModelProto) -> set[str]:
    """Every name by which a start or end node may be given."""
    nodes = {name for node in model.graph.node for name in (node.name, *node.output)}
    return nodes.union(declared_inputs(model)) - {""}


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def class_names(model: onnx.ModelProto) -> list[str]:
    """The class names in the metadata, by number: Ultralytics' dict, or JSON. Empty if there are none."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            found = parse(metadata(model).get("names", ""))
            if isinstance(found, dict):
                numbered = {int(number): name for number, name in found.items()}
                found = [numbered[number] for number in range(len(numbered))]
            if isinstance(found, list):
                return [str(name) for name in found]
    return []


def exported_size(model: onnx.ModelProto) -> Size | None:
    """The size that a dynamic Ultralytics export was made at."""
    sides = re.findall(r"[1-9]\d{0,3}", metadata(model).get("imgsz", ""))
    return Size(int(sides[0]), int(sides[-1])) if sides else None


def opset(model: onnx.ModelProto) -> int:
    return next((int(entry.version) for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def widen(model: onnx.ModelProto) -> bool:
    """Change the model in place, and return whether it had anything to change. No weight changes value."""
    changed = [_widen_nodes(function.node) for function in model.functions]
    return _widen_graph(model.graph) or any(changed)


def _widen_graph(graph: onnx.GraphProto) -> bool:
    changed = [_widen_nodes(graph.node), *map(_widen_tensor, graph.initializer)]
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
            changed.append(True)
    return any(changed)


def _widen_nodes(nodes: Iterable[onnx.NodeProto]) -> bool:
    changed = []
    for entry in (entry for node in nodes for entry in node.attribute):
        if entry.name in ("to", "dtype") and entry.i in _HALVES:
            entry.i = TensorProto.FLOAT
            changed.append(True)
        changed += [_widen_tensor(entry.t), entry.HasField("g") and _widen_graph(entry.g)]
    return any(changed)


def _widen_tensor(tensor: TensorProto) -> bool:
    if tensor.data_type not in _HALVES:
        return False
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    return True
