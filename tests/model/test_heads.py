import numpy as np
import pytest
from onnx import helper, numpy_helper

from autotune.model.cuts import cut_at, propose_cuts
from autotune.model.graph import fold
from autotune.model.heads import recognize_head
from tests import graphs

SIZES = [(64, 64), (32, 64), (48, 64), (96, 32)]


def head_of(model, cut="heads"):
    graph = fold(model)
    return recognize_head(cut_at(graph, propose_cuts(graph)[cut]))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("classes", [1, 4, 64])
def test_v8_heads_tell_boxes_from_scores_at_any_class_count(size, classes):
    head = head_of(graphs.yolov8(size, classes))
    assert (head.meta_arch, head.classes, head.regression_length) == ("yolov8", classes, 16)
    assert [branch.stride for branch in head.branches] == [8, 16, 32]
    assert head.branches[1].nodes == {
        "reg_layer": "/model.22/cv2.1/cv2.1.2/Conv",
        "cls_layer": "/model.22/cv3.1/cv3.1.2/Conv",
    }


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("classes", [1, 3])
def test_v5_heads_come_with_their_anchors(size, classes):
    head = head_of(graphs.yolov5(size, classes))
    assert (head.meta_arch, head.classes) == ("yolov5", classes)
    assert [branch.stride for branch in head.branches] == [8, 16, 32]
    assert head.branches[0].nodes == {"encoded_layer": "/model.24/m.0/Conv"}
    assert head.branches[0].anchors == {"w": [12, 16, 24], "h": [12, 18, 22]}


def followed_by(model, op, **attributes):
    model.graph.node.append(helper.make_node(op, ["output0"], ["last"], **attributes))
    model.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info("last"))
    return model


def test_a_v8_output_may_have_a_row_per_box():
    assert head_of(followed_by(graphs.yolov8(), "Transpose", perm=[0, 2, 1])).classes == 3


@pytest.mark.parametrize("build", [graphs.yolov8, graphs.yolov5])
def test_a_lookalike_that_decodes_differently_is_not_recognized(build):
    model = build()
    for tensor in model.graph.initializer:
        if not tensor.dims and numpy_helper.to_array(tensor) == 2:
            tensor.CopyFrom(numpy_helper.from_array(np.array(3, np.float32), tensor.name))
    assert head_of(model) is None
    assert head_of(followed_by(build(), "ReduceMax", keepdims=0)) is None


def test_other_models_have_no_head():
    assert head_of(graphs.classifier()) is None
    assert head_of(graphs.segmenter()) is None


def test_another_cut_has_no_head():
    assert head_of(graphs.yolov8(), "activated") is None
