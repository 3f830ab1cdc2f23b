import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.hailo.device.faults import FAULTS, fault_in
from autotune.hailo.device.hailortcli import figures_in, identities_in, version_in
from tests.shared import DATA, index, needs_data


def samples(*prefixes):
    cases = [case for case in index("hailortcli") if case["file"].startswith(prefixes)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["file"])


def output_of(case):
    return (DATA / "hailortcli" / case["file"]).read_bytes().decode()


@needs_data
@samples("benchmark", "run")
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_real_figures(case, line_end):
    expected, output = case["expected"], output_of(case).replace("\n", line_end)
    fps = expected.get("fps_streaming") or expected["fps"]
    wanted = {
        "fps": list(fps.values())[-1] if isinstance(fps, dict) else fps,
        "latency_ms": expected.get("hw_latency_ms"),
        "power_w": expected.get("power_avg_w"),
        "temperature_c": expected.get("temp_mean_c"),
    }
    figures = figures_in(output)
    assert figures.values == {name: value for name, value in wanted.items() if value is not None}
    assert figures.disturbances == []
    assert fault_in(output, 0) is None


@needs_data
@samples("identify")
def test_real_identities(case):
    [chip] = identities_in(output_of(case))
    assert vars(chip) == {**case["expected"], "arch": case["expected"]["arch"].lower()}


@needs_data
@samples("version")
def test_real_versions(case):
    assert ".".join(map(str, version_in(output_of(case)))) == case["expected"]["version"]


@needs_data
@samples("error")
def test_real_errors(case):
    assert fault_in(output_of(case), case["expected"]["status_code"] or 1).name == case["expected"]["error"]


@needs_data
@samples("parse-hef", "scan")
def test_other_real_output_is_neither_a_figure_nor_a_fault(case):
    assert figures_in(output_of(case)).values == {}
    assert fault_in(output_of(case), 0) is None


@pytest.mark.parametrize(
    ("output", "code", "name"),
    [
        ("", 74, "device_busy"),
        ("", 139, "no_figure"),
        ("sh: 1: hailortcli: not found", 127, "no_hailortcli"),
        ("hailortcli: error while loading shared libraries: libhailort.so.4", 127, "cli_mismatch"),
        ("HEF crc does not match\nHAILO_INVALID_HEF(26)", 26, "damaged_copy"),
        ("HAILO_INTERNAL_FAILURE(8)\nHAILO_OUT_OF_DESCRIPTORS(47)", 47, "resources"),
        ("Thread failed with status HAILO_OUT_OF_FW_MEMORY(71)\nnet: fps: 3.00", 0, "resources"),
        ("Encountered error during inference\nnet: fps: 3.00", 0, "inference_failed"),
        ("Got health monitor closed streams notification\nHAILO_TIMEOUT(4)", 4, "overheated"),
    ],
)
def test_faults(output, code, name):
    assert fault_in(output, code).name == name


def test_figures_may_be_in_scientific_notation():
    assert figures_in("  (streaming)   = 1.2e+06").values == {"fps": 1_200_000}


def test_zero_fps_is_no_figure():
    assert figures_in("net: fps: 0.00").values == {}


FRAGMENTS = ["net_name,fps\n", "n: fps: ", "1e999", "9" * 5000, "x,", "\n", "\x1b[", "HAILO_X(", ")", ".1.1"]
FRAGMENTS += ["Executing on device:", "Firmware Version: ", "Device Architecture: ", "HailoRT-CLI version "]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5)).map("".join), st.integers(0, 255))
def test_any_output_gives_a_result(output, code):
    assert all(0 < value < math.inf for value in figures_in(output).values.values())
    assert fault_in(output, code) in [*FAULTS.values(), *([] if code else [None])]
    assert all(chip.arch for chip in identities_in(output))
    assert len(version_in(output) or "xyz") == 3
