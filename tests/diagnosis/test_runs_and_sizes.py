"""HailoRT's sizes, and runs that worked but are poor."""

import pytest

import autotune
from tests.diagnosis.test_reader import GOOD, explained
from tests.shared import DATA, index, needs_data

STATUS = "[HailoRT] [error] CHECK_SUCCESS failed with status=HAILO_INVALID_ARGUMENT(2)\n"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("Input buffer size 9600 is different than expected 1200 for input 'n/input_layer1'", "float64"),
        ("Output buffer size 300 is different than expected 1200 for output 'n/conv41'", "FLOAT32"),
        ("Memory size of vstream n/in1 does not match the frame count! (Expected 1200, got 0)", "numpy"),
        ("src size must be 1200. passed size - 1600", "RGBA"),
        ("write size 400 must be 1200", "1 channel"),
        ("Read size 700 must be 1200", "resolution"),
        ("Failed to extract_detections, cls n/conv42 buffer_size should be 8000, but is 200", "`classes`"),
        (
            "Failed to extract_detections, reg n/conv41 buffer_size should be 64, but is 4",
            "regression_length",
        ),
    ],
)
def test_sizes_that_differ_say_whose_they_are_and_what_the_ratio_suggests(line, said):
    found = explained(f"[812] [HailoRT] [error] [a.cpp:77] [run] CHECK failed - {line}\n{STATUS}")
    assert found.summary.endswith(line) and said in found.advice[0]
    assert ("compile again" in found.advice[1]) == ("extract" in line)
    assert found.depends_on != "environment" and "fw-control" not in " ".join(found.advice)


def test_a_lowered_level_is_a_warning_with_its_reason():
    log = (
        "[info] Starting Model Optimization\n"
        "[warning] Reducing optimization level to 1 (no compression) because there's less data\n"
        "[info] Model Optimization is done\n"
    )
    for found, stage in ((explained(log), "optimize"), (explained(log + GOOD), "compile")):
        assert (found.outcome, found.stage) == ("success", stage)
        assert "to 1 because there's less data" in found.warnings[0]
    assert explained(log, failed=True).outcome == "failure"
    assert explained(log + "[info] Starting Hailo allocation and compilation flow\n").outcome == "incomplete"


@needs_data
def test_a_benchmark_is_a_success_with_its_fps():
    for case in index("hailortcli"):
        if fps := case["expected"].get("fps_streaming"):
            found = autotune.explain(DATA / "hailortcli" / case["file"])
            assert (found.outcome, found.measured_fps) == ("success", fps), case["file"]
            assert "PCIe" in found.advice[0]


@needs_data
@pytest.mark.parametrize(
    "case", [c for c in index("cases") if c["file"].endswith(".log")], ids=lambda case: case["id"]
)
def test_public_cases(case):
    found, expect = autotune.explain(DATA / "cases" / case["file"]), case["expect"]
    said = str([getattr(found, field) for field in expect["in"]])
    assert all(getattr(found, field) in allowed for field, allowed in expect["json"].items())
    assert all(any(word in said for word in words) for words in expect["contains"])
    assert not any(word in said for word in expect.get("lacks", ()))
