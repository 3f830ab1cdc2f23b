import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.errors import AutotuneError
from autotune.hailo.device.hef import MAGIC, Stream, UnreadableHef, read_hef
from tests.shared import DATA, index, needs_data
from tests.standins.hef_builder import build_hef

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("hef") / "model.hef"

    def read(data):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        return read_hef(path)

    return read


def field(number, *parts):
    """A protobuf field that holds one small number, or bytes."""
    if parts and isinstance(parts[0], int):
        return bytes([number << 3, parts[0]])
    body = b"".join(parts)
    return bytes([number << 3 | 2, len(body) & 127 | 128, len(body) >> 7]) + body


def unchecked(proto):
    """Header version 2, whose checksum is not read, so that any bytes reach the parser."""
    return MAGIC + struct.pack(">II32x", 2, len(proto)) + proto


@needs_data
@pytest.mark.parametrize("case", index("hefs"), ids=lambda case: case["file"])
def test_real_files(case):
    hef, [group] = read_hef(DATA / "hefs" / case["file"]), case["network_groups"]
    assert (hef.arch, hef.header_version) == (case["hw_arch"], case["header_version"])
    assert (hef.compiler_version, hef.network, hef.nms) == (case["sdk_version_str"], group["name"], None)
    fps = group["bottleneck_fps"] if group["contexts"] == 1 else None  # or it is one context's FPS
    assert (hef.contexts, hef.estimated_fps) == (group["contexts"], fps)
    for side in ("inputs", "outputs"):
        assert getattr(hef, side) == [Stream(stream["name"], stream["shape"]) for stream in group[side]]


@pytest.mark.parametrize("nms", [None, {"classes": 3}])
@pytest.mark.parametrize("arch", ["hailo8", "hailo8l", "hailo10h"])
@pytest.mark.parametrize(("header", "compiler"), list(enumerate(["3.27.0", "3.29.0", "3.33.1", "5.2.0"])))
@pytest.mark.parametrize(("contexts", "fps"), [(1, 41.5), (3, None)])
def test_built_files(read, header, compiler, arch, nms, contexts, fps):
    streams = {"inputs": {"in": (320, 640, 3)}, "outputs": {"a": (10, 20, 64), "b": (1, 1, 3)}}
    hef = read(
        build_hef(arch=arch, compiler_version=compiler, contexts=contexts, fps=41.5, nms=nms, **streams)
    )
    assert (hef.arch, hef.header_version, hef.compiler_version) == (arch, header, compiler)
    assert (hef.network, hef.contexts, hef.estimated_fps) == ("net", contexts, fps)
    assert hef.inputs == [Stream("in", [320, 640, 3])]
    assert hef.outputs == [Stream("a", [10, 20, 64]), Stream("b", [1, 1, 3])]
    assert hef.nms == (nms and {"score_threshold": 0.2, "iou_threshold": 0.7, "max_per_class": 100, **nms})


def test_muxes_and_planes_are_expanded(read):
    info = field(1, field(1, b"a"), field(2, field(1, 4), field(3, 5), field(5, 6)))
    planes = field(1, b"b") + field(4, 7) + field(5, 8) + field(6, 3)
    mux = field(4, field(5, info), field(5, field(2, field(5, field(3, planes)))))
    edges = field(2, field(8, planes)) + field(2, field(1, 1), mux)
    hef = read(unchecked(field(2, field(3, field(3, edges)))))
    assert hef.inputs == [Stream("b", [7, 8, 3])]
    assert hef.outputs == [Stream("a", [4, 5, 6]), Stream("b", [7, 8, 3])]


@pytest.mark.parametrize(
    ("built", "asked", "verdict"),
    [
        ("hailo8", "hailo8l", False),
        ("hailo8r", "hailo8r", True),
        ("hailo15h", "hailo15h", True),
        ("hailo8", "hailo99", None),
    ],
)
def test_is_for(read, built, asked, verdict):
    assert read(build_hef(arch=built)).is_for(asked) is verdict


@pytest.mark.parametrize("header", range(4))
def test_every_truncation_is_named(read, header):
    data = build_hef(arch="hailo8", header_version=header)
    for length in [*range(4, 60), len(data) // 2, len(data) - 1]:
        with pytest.raises(AutotuneError, match="truncated"):
            read(data[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a HEF"),
        (b"<!DOCTYPE html><title>Sign in to download</title>\n", "not a HEF"),
        (MAGIC + struct.pack(">II60x", 9, 0), "header version 9"),
        (unchecked(b""), "no network"),
        (unchecked(field(2)), "no context"),
        (unchecked(b"\x12\x7f"), "is damaged"),
        (build_hef(header_version=0)[:-1] + b"?", "checksum"),
        (build_hef(header_version=1)[:-1] + b"?", "checksum"),
    ],
    ids=range(8),
)
def test_foreign_and_damaged_files(read, data, message):
    with pytest.raises(UnreadableHef) as raised:
        read(data)
    assert message in raised.value.reason
    assert "." not in raised.value.reason
    assert f"model.hef {raised.value.reason}. " in str(raised.value)


def test_wrong_paths(tmp_path):
    with pytest.raises(AutotuneError, match="is a folder"):
        read_hef(tmp_path)
    with pytest.raises(AutotuneError, match="does not exist"):
        read_hef(tmp_path / "absent.hef")


@st.composite
def mutated(draw):
    data = bytearray(build_hef(header_version=2, contexts=2, nms={}))
    for _ in range(draw(st.integers(1, 4))):
        data[draw(st.integers(4, len(data) - 257))] = draw(st.integers(0, 255))
    return bytes(data)


@seeded
@given(st.binary() | st.binary().map(MAGIC.__add__) | st.binary().map(unchecked) | mutated())
def test_any_bytes_give_a_result_or_a_clear_error(read, data):
    try:
        assert read(data).contexts > 0
    except AutotuneError as error:
        assert "model.hef" in str(error)


def test_a_git_lfs_pointer_is_named(read):
    with pytest.raises(AutotuneError, match="git lfs pull"):
        read(b"version https://git-lfs.github.com/spec/v1\n")


@needs_data
def test_the_bytes_of_several_contexts_bound_the_fps_on_a_pi_5():
    several, one = (
        read_hef(DATA / "hefs" / f"xfeat_{name}_v0.hef") for name in ("480x640_hailo8_2ctx", "224x320_hailo8")
    )
    assert (several.pi5_fps_bound, one.pi5_fps_bound) == ({1: 319, 8: 472}, None)
