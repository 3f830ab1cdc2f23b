"""Reading the input shapes and tensor names of a TFLite file."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatbuffers.number_types import Int8Flags, Int32Flags, Uint8Flags
from flatbuffers.table import Table

from autotune.errors import AutotuneError
from autotune.files import require_file

_FLOAT32 = 0
_QUANTIZED_TYPES = (3, 7, 9, 17)  # uint8, int16, int8 and int4
# The offsets of the fields in TFLite's schema.
_SUBGRAPHS, _BUFFERS = 8, 12  # of a model
_TENSORS, _INPUTS, _OUTPUTS = 4, 6, 8  # of a subgraph
_SHAPE, _TYPE, _NAME = 4, 6, 10  # of a tensor
_DATA = 4  # of a buffer


@dataclass(frozen=True)
class TfliteModel:
    inputs: dict[str, tuple[int, ...]]  # NHWC
    outputs: list[str]
    tensors: list[str]


def _vector(table: Table, field: int, kind: Any = Int32Flags) -> Any:
    return table.GetVectorAsNumpy(kind, at) if (at := table.Offset(field)) else ()


def _tables(table: Table, field: int) -> list[Table]:
    places = (table.Vector(table.Offset(field)) + 4 * index for index in range(len(_vector(table, field))))
    return [Table(table.Bytes, table.Indirect(at)) for at in places]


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
        shapes = {names[i]: tuple(map(int, _vector(tensors[i], _SHAPE))) for i in inputs}
        return TfliteModel(shapes, [names[i] for i in outputs], names)
    except (IndexError, ValueError, TypeError, struct.error):  # flatbuffers gives TypeError for a bad offset
        raise AutotuneError(f"{path} is not a complete TFLite model. Copy or convert it again.") from None
