"""Builds small files with the layout of a HEF, using the standard library only.

Lengths and the MD5 and CRC of header versions 0 and 1 are right. Versions 2 and 3 use XXH3, which the
standard library lacks, so their hash fields hold another 64-bit digest.
"""

from __future__ import annotations

import hashlib
import struct
import zlib

HW_ARCHS = {
    "hailo8": 1,
    "hailo8r": 2,
    "hailo8l": 3,
    "hailo15m": 4,
    "hailo15l": 6,
    "hailo10h": 103,
    "hailo15h": 103,
}
_NMS_DEFAULTS = {"score_threshold": 0.2, "iou_threshold": 0.7, "max_per_class": 100, "classes": 80}
_NMS_KINDS = {"yolov5": 7, "yolox": 8, "ssd": 9, "yolov8": 12}


def build_hef(
    *,
    arch="hailo8l",
    header_version=None,
    compiler_version="3.33.1",
    network="net",
    contexts=1,
    fps=100.0,
    inputs=None,
    outputs=None,
    wide_streams=(),
    input_scale=1.0,
    nms=None,
    timestamp_ms=1_700_000_000_000,
    runnable=(),
) -> bytes:
    """Return the bytes of a HEF.

    `inputs` and `outputs` map stream names to (height, width, channels). `header_version` defaults to
    the one `compiler_version` writes. `nms` is None, or a dict with any of `score_threshold`,
    `iou_threshold`, `max_per_class`, `classes` and `meta_arch`; the outputs are then the raw heads.
    `wide_streams` names the streams that have 16 bits. `runnable` holds the blobs that the stand-in chip
    runs, in a field that a real HEF lacks.
    """
    if inputs is None:
        inputs = {f"{network}/input_layer1": (224, 224, 3)}
    if outputs is None:
        outputs = {f"{network}/conv1": (7, 7, 16)}
    release = tuple(int(part) for part in compiler_version.split("."))
    if header_version is None:
        header_version = 3 if release >= (5,) else 2 if release >= (3, 30) else int(release >= (3, 28))

    metadata = _field(1, _field(1, network) + _field(4, float(fps)) + _field(6, 1 / fps if fps else 0.0))
    body = metadata + _contexts(network, contexts, inputs, outputs, wide_streams, input_scale)
    if arch == "hailo8l":  # one copy per chip layout, and no contexts at the top level
        body = metadata + _field(7, _field(1, body)) * 2
    if nms is not None:
        core_op = _field(1, network) + _field(4, body)
        body = metadata + _field(8, core_op) + _field(8, _nms_op(nms))
    group = body + b"".join(_field(4, name) for name in outputs) + _field(10, network)

    header = _field(1, HW_ARCHS[arch]) + _field(2, timestamp_ms)
    if release >= (5,):
        header += _field(3, f"sdk-version: {compiler_version}, git-branch: release, git-commit: 0000000")
        header += _field(5, b"".join(_field(n, part) for n, part in enumerate(release[:3], 1)))
    else:
        header += _field(3, compiler_version)
    private = (
        _field(1000, b"".join(_field(n, blob) for n, blob in enumerate(runnable, 1))) if runnable else b""
    )
    return _with_header(header_version, _field(1, header) + _field(2, group) + private)


def _contexts(network, count, inputs, outputs, wide_streams, input_scale):
    encoded = b""
    for index in range(count):
        if index == 0:
            edges = [
                _edge(name, shape, 0, 0, 1 + (name in wide_streams), input_scale)
                for name, shape in inputs.items()
            ]
        else:
            edges = [_edge(f"{network}/context_{index}_in", (8, 8, 32), 0, 1)]
        if index == count - 1:
            edges += [_edge(name, shape, 1, 0, 1 + (name in wide_streams)) for name, shape in outputs.items()]
        else:
            edges.append(_edge(f"{network}/context_{index}_out", (8, 8, 32), 1, 1))
        encoded += _field(3, _field(3, b"".join(edges)))
    return encoded


def _edge(name, shape, direction, connection, data_bytes=1, scale=1.0):
    height, width, features = (int(size) for size in shape)
    base = _field(1, height) + _field(3, width) + _field(5, features) + _field(12, data_bytes)
    info = _field(1, name) + _field(2, base) + _field(3, b"\x15" + struct.pack("<f", scale))
    return _field(2, _field(1, direction) + _field(3, info) + _field(5, _field(3, connection)))


def _nms_op(nms):
    values = {**_NMS_DEFAULTS, **nms}
    kind = values.get("meta_arch", "yolov8")
    encoded = (
        _field(1, float(values["score_threshold"]))
        + _field(2, float(values["iou_threshold"]))
        + _field(3, int(values["max_per_class"]))
        + _field(4, int(values["classes"]))
        + _field(13, int(values.get("bbox_decoding_only", 0)))
        + _field(_NMS_KINDS.get(kind, 12), b"")
    )
    return _field(1, f"{kind}_nms_postprocess") + _field(5, encoded)


def _with_header(version, proto):
    start = b"\x01HEF" + struct.pack(">II", version, len(proto))
    weights = bytes(range(256))
    if version == 0:
        return start + bytes(4) + hashlib.md5(proto).digest() + proto
    if version == 1:
        return start + struct.pack(">IQI", zlib.crc32(proto + weights), len(weights), 0) + proto + weights
    if version == 2:
        rest = proto + weights
        return start + _digest(rest) + struct.pack(">QQQ", len(weights), 0, 0) + rest
    additional = bytes(16)
    rest = proto + weights + additional
    sizes = struct.pack(">QIQ", len(weights), 0, len(additional))
    return start + _digest(rest) + sizes + _digest(proto) + bytes(8) + rest


def _digest(data):
    return hashlib.blake2b(data, digest_size=8).digest()


def _field(number, value):
    """Encode one proto3 field; scalar zeros are left out, as proto3 does."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if not value:
        return b""
    if isinstance(value, str):
        return _field(number, value.encode())
    if isinstance(value, float):
        return _varint(number << 3 | 1) + struct.pack("<d", value)
    return _varint(number << 3) + _varint(value)


def _varint(value):
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(encoded) + bytes([value])
