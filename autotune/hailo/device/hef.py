"""Reading the description of a HEF without HailoRT."""

import hashlib
import math
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message, message_factory

from autotune.errors import AutotuneError
from autotune.files import require_file
from autotune.values import ARCHS_OF_DFC_3

MAGIC = b"\x01HEF"
_PI5_BYTES_A_SECOND = 0.8e9  # with PCIe Gen3; Gen2 has half
_HEADER_BYTES = {0: 32, 1: 28, 2: 44, 3: 56}
_ARCHS = {0: "hailo8", 1: "hailo8", 2: "hailo8", 3: "hailo8l", 4: "hailo15m", 5: "hailo10h", 6: "hailo15l"}
_ARCHS[103] = "hailo10h"
_SAME_HEF = {"hailo8r": "hailo8", "hailo15h": "hailo10h"}  # the file cannot tell these apart
_MESSAGES = {  # the protobuf fields that are read, each as: type, name, number. [] marks a repeated field.
    "Hef": "Header header 1, Group[] groups 2",
    "Header": "uint64 arch 1, bytes version_text 3, Version version 5",
    "Version": "uint64 major 1, uint64 minor 2, uint64 patch 3",
    "Group": "Metadata metadata 1, Context[] contexts 3, Partial[] partials 7, Op[] ops 8, bytes name 10",
    "Metadata": "bytes name 1, double fps 4",
    "Partial": "Group group 1",
    "Op": "Group core 4, Nms nms 5",
    "Nms": "double score_threshold 1, double iou_threshold 2, uint64 max_per_class 3, uint64 classes 4, "
    "bool bbox_decoding_only 13",
    "Context": "Operation[] operations 2, ContextMetadata metadata 3",
    "Operation": "Action[] actions 2",
    "Action": "Written written 3, Pointer pointer 16",
    "Written": "bytes data 1",
    "Pointer": "uint64 size 2",
    "ContextMetadata": "Edge[] edges 2",
    "Edge": "bool is_output 1, Layer layer 3, Mux mux 4, Connection connection 5, Planes planes 8",
    "Connection": "bool is_internal 3",
    "Mux": "Shape shape 2, MuxMember[] members 5",
    "MuxMember": "Layer layer 1, Mux mux 2, Planes planes 3",
    "Layer": "bytes name 1, Shape shape 2, Numeric numeric 3",
    "Numeric": "float zero_point 1, float scale 2",
    "Shape": "uint64 height 1, uint64 width 3, uint64 channels 5, uint64 buffer_bytes 9, uint64 buffers 10, "
    "uint64 value_bytes 12",
    "Planes": "bytes name 1, uint64 height 4, uint64 width 5, uint64 channels 6",
}


class UnreadableHef(AutotuneError):
    def __init__(self, path: Path, reason: str, fix: str = "Copy or build it again.") -> None:
        super().__init__(f"{path} {reason}. {fix}")
        self.reason = reason  # such as "is truncated"


@dataclass(frozen=True)
class Stream:
    name: str
    shape: list[int]  # height, width, channels


@dataclass(frozen=True)
class Hef:
    """The fields are the keys of `autotune inspect --json`."""

    arch: str
    compiler_version: str | None
    header_version: int
    network: str
    contexts: int
    estimated_fps: float | None
    inputs: list[Stream]
    outputs: list[Stream]
    nms: dict[str, float] | None  # None also if the HEF only decodes its boxes
    takes_plain_bytes: bool | None  # whether uint8 pixels are its input's quantized values
    pi5_fps_bound: dict[int, int] | None = None  # by batch size, if it has several contexts

    def is_for(self, arch: str) -> bool | None:
        """Return whether the HEF was built for `arch`, or None if either architecture is unknown."""
        family = _SAME_HEF.get(arch, arch)
        return self.arch == family if {self.arch, family} <= set(_ARCHS.values()) else None


def read_hef(path: Path) -> Hef:
    require_file(path, "HEF")
    with path.open("rb") as file:
        if file.read(4) != MAGIC:
            raise UnreadableHef(path, "is not a HEF", "Check the path.")
    try:
        return _describe(*_unpack(memoryview(path.read_bytes())))
    except struct.error:
        raise UnreadableHef(path, "is truncated") from None
    except message.DecodeError:
        raise UnreadableHef(path, "is damaged") from None
    except ValueError as error:
        raise UnreadableHef(path, str(error)) from None


def _unpack(data: memoryview) -> tuple[int, Any]:
    version, proto_bytes = struct.unpack_from(">II", data, 4)
    if version not in _HEADER_BYTES:
        raise ValueError(f"has header version {version}, and autotune reads only 0 to 3")
    header = _HEADER_BYTES[version]
    offsets = {0: (), 1: (16,), 2: (20,), 3: (20, 32)}[version]
    expected = header + proto_bytes + sum(struct.unpack_from(">Q", data, at)[0] for at in offsets)
    if len(data) < expected:
        raise ValueError(f"is truncated ({len(data)} of {expected} bytes)")
    body = data[header:expected]
    # Versions 2 and 3 use XXH3, which is not worth a dependency: HailoRT checks it on loading.
    if (version == 0 and hashlib.md5(body, usedforsecurity=False).digest() != data[16:32]) or (
        version == 1 and zlib.crc32(body) != struct.unpack_from(">I", data, 12)[0]
    ):
        raise ValueError("is damaged (its checksum does not match)")
    return version, _hef_message().FromString(bytes(body[:proto_bytes]))


@cache
def _hef_message() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="hef.proto")
    for name, fields in _MESSAGES.items():
        add = file.message_type.add(name=name).field.add
        for kind, repeated, field, number in re.findall(r"(\w+)(\[])? (\w+) (\d+)", fields):
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            add(
                name=field,
                number=int(number),
                label=f"LABEL_{'REPEATED' if repeated else 'OPTIONAL'}",
                **typed,
            )
    return message_factory.GetMessages([file])["Hef"]


def _describe(version: int, hef: Any) -> Hef:
    if not hef.groups:
        raise ValueError("contains no network")
    group = hef.groups[0]
    whole = _core_of(group)
    core = _core_of(whole.partials[0].group if whole.partials else whole)  # the 8L has one per chip layout
    if not core.contexts:
        raise ValueError("contains no context")
    streams: tuple[dict[str, Stream], dict[str, Stream]] = ({}, {})
    plain = []
    for edge in (edge for context in core.contexts for edge in context.metadata.edges):
        if not edge.connection.is_internal:
            streams[edge.is_output].update({stream.name: stream for stream in _streams(edge)})
            if not edge.is_output and edge.layer.HasField("numeric"):
                numeric = edge.layer.numeric
                is_as_given = abs(numeric.scale - 1) < 1e-6 and numeric.zero_point == 0
                plain.append(is_as_given and edge.layer.shape.value_bytes < 2)
    fps = core.metadata.fps or whole.metadata.fps or group.metadata.fps
    is_whole = math.isfinite(fps) and fps > 0 and len(core.contexts) == 1  # or it is one context's FPS
    return Hef(
        arch=_ARCHS.get(hef.header.arch, f"unknown ({hef.header.arch})"),
        compiler_version=_compiler_version(hef.header),
        header_version=version,
        network=(group.name or core.metadata.name).decode(errors="replace"),
        contexts=len(core.contexts),
        estimated_fps=fps if is_whole else None,
        inputs=list(streams[0].values()),
        outputs=list(streams[1].values()),
        nms=next((_nms(op.nms) for op in group.ops if op.HasField("nms")), None),
        takes_plain_bytes=all(plain) if plain else None,
        pi5_fps_bound=_link_bound(core.contexts) if _ARCHS.get(hef.header.arch) in ARCHS_OF_DFC_3 else None,
    )


def _link_bound(contexts: Any) -> dict[int, int] | None:
    """Each batch loads every context over PCIe, and each frame crosses it between contexts.

    The formula and the bandwidth were fitted to one HEF, so this is a bound and no estimate.
    """
    actions = (action for each in contexts for operation in each.operations for action in operation.actions)
    loaded = sum(len(action.written.data) + action.pointer.size for action in actions)
    crossing = 0
    for context in contexts:
        by_direction = [0, 0]
        for edge in context.metadata.edges:
            shape = (edge.layer if edge.HasField("layer") else edge.mux).shape
            by_direction[edge.is_output] += shape.buffer_bytes * shape.buffers
        crossing += max(by_direction)
    if len(contexts) == 1 or not (loaded and crossing):
        return None
    return {size: round(size * _PI5_BYTES_A_SECOND / (loaded + size * crossing)) for size in (1, 8)}


def _core_of(group: Any) -> Any:
    return next((op.core for op in group.ops if op.HasField("core")), group)


def _streams(edge: Any) -> Iterator[Stream]:
    if edge.HasField("layer") or edge.HasField("planes"):
        layer, shape = (
            (edge.layer, edge.layer.shape) if edge.HasField("layer") else (edge.planes, edge.planes)
        )
        yield Stream(layer.name.decode(errors="replace"), [shape.height, shape.width, shape.channels])
    for member in edge.mux.members:
        yield from _streams(member)


def _compiler_version(header: Any) -> str | None:
    if header.version.major:
        return f"{header.version.major}.{header.version.minor}.{header.version.patch}"
    match = re.search(rb"\d+\.\d+\.\d+", header.version_text[:200])
    return match[0].decode() if match else None


def _nms(nms: Any) -> dict[str, float] | None:
    values = {field.name: getattr(nms, field.name) for field in nms.DESCRIPTOR.fields}
    if values.pop("bbox_decoding_only"):
        return None
    return {name: value if math.isfinite(value) else 0.0 for name, value in values.items()}
