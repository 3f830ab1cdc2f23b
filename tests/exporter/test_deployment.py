import pytest

from autotune.output.export.deployment import Build, host_steps, input_formats
from autotune.search.results.ranking import rank
from autotune.search.study.recipes import recipe_for
from tests.studies import built, make_study

IMAGE = {"name": "images", "shape": [640, 640, 3], "channels_first": True, "mean": [0] * 3, "std": [255] * 3}


def build_of(study):
    spec, row = study.spec, rank(study).row(0)
    return Build("Trial 0", spec, study.files, recipe_for(spec, row.result.params), spec.goal, row, {})


def pipeline(raw_pixels=True, has_front=False):
    port = {"tensor": "inner" if has_front else "images", "raw_pixels": raw_pixels}
    return [{"on": "host"}] * has_front + [{"on": "chip", "inputs": [port]}]


@pytest.mark.parametrize(
    ("script", "on_chip", "has_front", "expected"),
    [
        ("", True, False, "320x320 (height x width). Feed it as NHWC, RGB, uint8 0-255"),
        ("", False, False, "NHWC, RGB, as float (x - [0.0, 0.0, 0.0]) / [255.0, 255.0, 255.0]"),
        ("", False, True, "Feed it as NCHW"),
        ("swap = input_conversion(bgr_to_rgb)", True, False, "NHWC, BGR"),
        ("scale = resize(resize_shapes=[720, 1280])", True, False, "720x1280"),
    ],
)
def test_the_stated_input_is_what_the_user_must_feed(script, on_chip, has_front, expected):
    inputs = [{**IMAGE, "normalized_on_chip": on_chip}]
    study = make_study(built(size="320x320", script=script), inputs=inputs, has_front=has_front)
    assert expected in host_steps(build_of(study), pipeline(on_chip, has_front), [])[0]


def test_a_shape_is_in_the_layout_that_is_stated_with_it():
    [taken] = input_formats(
        build_of(make_study(built(size="96x128"), inputs=[IMAGE], has_front=True)), pipeline(has_front=True)
    )
    assert (taken["layout"], taken["shape"]) == ("NCHW", [3, 96, 128])


@pytest.mark.parametrize(
    ("axes", "expected"), [([0, 1], "reshape it"), ([1, 0], "reshape it to 7x80, and transpose by (1, 0)")]
)
def test_a_table_is_transposed_only_if_the_chip_turned_it(axes, expected):
    taken = {"name": "table", "shape": [1, 80, 7], "stream": "net/conv1", "axes": axes}
    steps = host_steps(build_of(make_study(built())), pipeline(), [taken])
    assert f"  table  1x80x7  from net/conv1: {expected}" in steps


@pytest.mark.parametrize(
    ("script", "expected"),
    [("", "Apply NMS on the host"), ("nms_postprocess(engine=cpu)", "HailoRT runs the NMS")],
)
def test_it_is_said_who_runs_the_nms(script, expected):
    study = make_study(built(script=script))
    assert expected in host_steps(build_of(study), pipeline(), [])[-1]
