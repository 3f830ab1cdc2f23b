"""Reading the inputs, tensor names and heads of a TFLite file."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flatbuffers.number_types import Int8Flags, Int32Flags, Uint8Flags, Uint32Flags
from flatbuffers.table import Table

from autotune.errors import AutotuneError
from autotune.files import require_file

_FLOAT32 = 0
_QUANTIZED_TYPES = (3, 7, 9, 17)  # uint8, int16, int8 and int4
# The offsets of the fields in TFLite's schema.
_CODES, _SUBGRAPHS, _BUFFERS = 6, 8, 12  # of a model
_TENSORS, _INPUTS, _OUTPUTS, _OPERATORS = (
    4,
    6,
    8,
    10,
)  # of a subgraph. An operator has the same two in the middle
_CODE = 4  # of an operator
_SMALL_CODE, _LARGE_CODE = 4, 10  # of an operator's code
_SHAPE, _TYPE, _NAME = 4, 6, 10  # of a tensor
_DATA = 4  # of a buffer
# The codes of TFLite's operators.
_LEARNED = (3, 4, 9, 67)  # Conv, depthwise Conv, dense and transposed Conv
_RESHAPE = 22
_REARRANGING = (_RESHAPE, 2, 39, 77)  # and Concat, Transpose and Shape


class _Operator(NamedTuple):
    code: int
    inputs: list[int]
    outputs: list[int]


@dataclass(frozen=True)
class TfliteModel:
    inputs: dict[str, tuple[int, ...]]  # NHWC
    outputs: list[str]
    tensors: list[str]
    heads: list[str]  # the maps that are reshaped into the outputs' tables, if any are

    @property
    def cuts(self) -> dict[str, list[str]]:
        """Best first. The outputs need no end nodes."""
        return {"heads": self.heads, "outputs": []} if self.heads else {"outputs": []}


def _vector(table: Table, field: int, kind: Any = Int32Flags) -> Any:
    return table.GetVectorAsNumpy(kind, at) if (at := table.Offset(field)) else ()


def _tables(table: Table, field: int) -> list[Table]:
    places = (table.Vector(table.Offset(field)) + 4 * index for index in range(len(_vector(table, field))))
    return [Table(table.Bytes, table.Indirect(at)) for at in places]


def _operators(model: Table, graph: Table) -> list[_Operator]:
    codes = [
        max(code.GetSlot(_SMALL_CODE, 0, Int8Flags), code.GetSlot(_LARGE_CODE, 0, Int32Flags))
        for code in _tables(model, _CODES)
    ]
    return [
        _Operator(
            codes[op.GetSlot(_CODE, 0, Uint32Flags)], list(_vector(op, _INPUTS)), list(_vector(op, _OUTPUTS))
        )
        for op in _tables(graph, _OPERATORS)
    ]


def _heads(operators: list[_Operator], shapes: list[tuple[int, ...]], outputs: list[int]) -> list[int]:
    """Return the last maps before the outputs, if the model reshapes such maps and learns nothing after."""
    network = {tensor for tensor in outputs if len(shapes[tensor]) == 4}  # what the chip must compute
    for code, reads, writes in reversed(operators):
        # YOLO's box decoding is a Conv too, with a single row of weights.
        is_learned = code in _LEARNED and math.prod(shapes[reads[1]]) > max(shapes[reads[1]])
        if is_learned or network.intersection(writes):
            network.update(reads, writes)
    behind: set[int] = set()
    for code, reads, writes in operators:
        if not network.intersection(writes):
            is_host_step = code in _REARRANGING or behind.intersection(reads)
            (behind if is_host_step else network).update(writes)
    tail = [operator for operator in operators if behind.intersection(operator.outputs)]
    needed = {tensor for operator in tail for tensor in operator.inputs}
    wanted = needed.union(outputs) - behind
    ends = [tensor for operator in operators for tensor in operator.outputs if tensor in wanted]
    has_maps = any(
        len(shapes[end]) == 4 and math.prod(shapes[end][1:3]) > 1 for end in needed.intersection(ends)
    )
    return ends if has_maps and any(operator.code == _RESHAPE for operator in tail) else []


def read_tflite(path: Path) -> TfliteModel:
    require_file(path, "model")
    data = path.read_bytes()
    try:
        if data[4:8] != b"TFL3":
            raise ValueError
        model = Table(data, Table(data, 0).Indirect(0))
        for buffer in _tables(model, _BUFFERS):
            _vector(buffer, _DATA, Uint8Flags)  # raises if the weights are truncated
        graph = _tables(model, _SUBGRAPHS)[0]
        tensors, inputs, outputs = _tables(graph, _TENSORS), _vector(graph, _INPUTS), _vector(graph, _OUTPUTS)
        if not len(inputs) or not len(outputs):
            raise ValueError
        types = [tensor.GetSlot(_TYPE, _FLOAT32, Int8Flags) for tensor in tensors]
        # A quantized model often keeps float inputs, so the tensors behind them count too.
        if any(kind in _QUANTIZED_TYPES for kind in types) or any(types[i] != _FLOAT32 for i in inputs):
            raise AutotuneError(
                f"{path} is quantized, and the DFC takes float TFLite only. Convert it without quantization."
            )
        names = [bytes(_vector(t, _NAME, Uint8Flags)[:1000]).decode(errors="replace") for t in tensors]
        shapes = [tuple(map(int, _vector(tensor, _SHAPE))) for tensor in tensors]
        heads = _heads(_operators(model, graph), shapes, list(outputs))
        ends = ([names[i] for i in each] for each in (outputs, range(len(names)), heads))
        return TfliteModel({names[i]: shapes[i] for i in inputs}, *ends)
    except (IndexError, ValueError, TypeError, struct.error):  # flatbuffers gives TypeError for a bad offset
        raise AutotuneError(f"{path} is not a complete TFLite model. Copy or convert it again.") from None
