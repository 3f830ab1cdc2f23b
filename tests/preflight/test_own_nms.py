"""NMS with a script of the user's own."""

import json

import onnx
import pytest

from tests import graphs
from tests.preflight.test_own_script import NORMALIZATION, check

WITH_NMS = NORMALIZATION + 'nms_postprocess("nms.json", meta_arch=yolov8, engine=cpu)'


@pytest.mark.parametrize(
    ("strides", "said"),
    [((16, 32), "no decoder for stride 8"), ((8, 16, 32, 64), "a decoder too many for stride 64")],
)
def test_each_head_needs_one_decoder(project, strides, said):
    decoders = [{"stride": stride, "reg_layer": "", "cls_layer": ""} for stride in strides]
    (project.folder / "nms.json").write_text(json.dumps({"bbox_decoders": decoders}))

    result = check(project, WITH_NMS)

    assert result.code == 1 and said in result.out


@pytest.mark.parametrize(("nms", "code"), [("auto", 1), ("off", 0)])
def test_decoding_without_nms_is_refused(project, nms, code):
    script = NORMALIZATION + "nms_postprocess(meta_arch=yolov8, engine=cpu, bbox_decoding_only=True)"

    result = check(project, script, nms=nms)

    assert (result.code, "bbox_decoding_only" in result.out) == (code, bool(code))


def test_a_script_without_nms_gets_a_warning_first(project):
    assert "no NMS" in check(project, NORMALIZATION).out.splitlines()[0]


def test_nms_on_adds_it_to_the_script(project):
    (project.folder / "base.alls").write_text(NORMALIZATION)
    project.write_search(script="base.alls", nms=True)

    assert "no NMS" not in project.run().out
    shown = project.cli("show", project.study, 0).out
    assert "n = normalization" in shown and "nms_postprocess(" in shown


def test_nms_on_is_refused_where_no_head_can_be_decoded(project):
    onnx.save(graphs.classifier(), project.folder / "model.onnx")

    result = check(project, NORMALIZATION, nms="on", space={"end_nodes": None})

    assert result.code == 1 and "NMS cannot be added" in result.out
