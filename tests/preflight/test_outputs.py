import json

import numpy as np
import onnx
import pytest

from autotune.errors import AutotuneError
from autotune.model import onnx_file
from autotune.preflight.inspection import inspect_file
from autotune.runtime.tasks.registry import class_count, task_name
from tests import graphs, undecoded
from tests.shared import DATA, index, needs_data

PHOTOS = "{data: photos, mean: 0, std: 255}"
ANCHORS = [(np.array(graphs.ANCHORS) * stride).tolist() for stride in graphs.STRIDES]


@pytest.mark.parametrize("classes", [1, 3, 4])
def test_yolox_is_read_and_gets_its_nms(draft, classes):
    spec, _ = draft(model=undecoded.yolox(classes=classes), calibration=PHOTOS)

    assert (spec.task.layout.kind, class_count(spec.task), spec.task.least_score) == ("yolox", classes, 0.2)
    assert spec.heads["heads"].meta_arch == "yolox"
    nodes = spec.heads["heads"].branches[1].nodes
    assert list(nodes) == ["reg_layer", "objectness_layer", "cls_layer"]
    # With one class, the two scores are only multiplied, so their roles make no difference.
    assert list(nodes.values()) in [["reg1", "obj1", "cls1"], ["reg1", "cls1", "obj1"]][: 1 + (classes == 1)]
    assert type(spec).model_validate_json(spec.model_dump_json()).task == spec.task


def test_only_yolov5_and_yolov8_heads_imply_the_preprocessing(draft):
    with pytest.raises(AutotuneError, match="mean"):
        draft(model=undecoded.yolox())


@pytest.mark.parametrize(("offset", "nodes"), [(0.5, [{"combined_layer": "head0"}]), (0, [])])
def test_the_photos_show_where_distances_start_and_nms_needs_the_centre(draft, offset, nodes):
    spec, _ = draft(model=undecoded.nanodet(offset=offset), calibration=PHOTOS)

    assert (spec.task.layout.kind, spec.task.layout.offset) == ("distances", offset)
    assert [head.branches[0].nodes for head in spec.heads.values()] == nodes


def test_a_lookalike_whose_boxes_do_not_follow_the_photo_is_unknown(draft):
    model = undecoded.yolox()
    for node in model.graph.node:
        if node.op_type == "Reshape":  # rows and columns change places
            turn = onnx.helper.make_node("Transpose", node.input[:1], [f"{node.name}.t"], perm=[0, 1, 3, 2])
            node.input[0] = turn.output[0]
            model.graph.node.append(turn)

    spec, said = draft(model=model, calibration=PHOTOS)

    assert (task_name(spec.task), spec.heads) == ("unknown", {})
    assert "look like the layout yolox" in said
    assert draft("outputs: {layout: yolox}", model=model, calibration=PHOTOS)[0].task.layout.kind == "yolox"


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 3, 2)])
def test_the_photos_show_whether_chosen_boxes_have_y_first(draft, order):
    spec, _ = draft(model=undecoded.with_nms(list(order)), calibration=PHOTOS)

    assert (spec.task.layout.kind, spec.task.layout.columns[:4], spec.heads) == ("top_k", order, {})


def test_raw_yolov5_heads_need_their_anchors(draft):
    spec, said = draft(model=undecoded.yolov5_heads())
    assert task_name(spec.task) == "unknown"
    assert "Set outputs.anchors" in said

    spec, said = draft(f"outputs: {{anchors: {ANCHORS}}}")
    assert (spec.task.layout.kind, "confirm" in said) == ("yolov5_raw", False)
    assert spec.heads["heads"].branches[0].anchors == {"w": [12, 16, 24], "h": [12, 18, 22]}


@pytest.mark.parametrize(
    ("build", "stated", "task"),
    [
        (graphs.classifier, "{classes: 10}", "classification"),
        (graphs.classifier, "{layout: embedding}", "embedding"),
        (graphs.segmenter, "{layout: semantic, classes: 2}", "semantic"),
        (graphs.yolov8, "{layout: unknown}", "unknown"),
        (graphs.yolov8, "{layout: yolov8, classes: 3}", "detection"),
    ],
)
def test_the_search_file_decides_the_task(draft, build, stated, task):
    assert task_name(draft(f"outputs: {stated}", model=build(), calibration=PHOTOS)[0].task) == task


@pytest.mark.parametrize(
    ("build", "stated", "error"),
    [
        (graphs.yolov8, "{layout: yolox}", r"outputs.layout does not fit the model's outputs \(1x7x84\)"),
        (graphs.yolov8, "{layout: semantic}", "outputs.layout does not fit"),
        (graphs.yolov8, "{classes: 5}", "outputs.classes does not fit"),
        (graphs.yolov8, "{keypoints: 17}", "outputs.keypoints does not fit"),
        (graphs.yolov8, "{anchors: [[1, 2, 3]]}", "a width and a height"),
        (graphs.yolov8, "{anchors: [1, 2]}", "one list for each stride"),
        (graphs.classifier, "{classes: 5}", "outputs.classes does not fit"),
        (undecoded.yolov5_heads, "{layout: yolov5_raw}", "needs outputs.anchors"),
        (undecoded.yolov5_heads, "{anchors: [[10, 13]]}", "outputs.anchors does not fit"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_line(draft, build, stated, error):
    with pytest.raises(AutotuneError, match=rf"search.yaml:4.*{error}"):
        draft(f"outputs: {stated}", model=build(), calibration=PHOTOS)


@pytest.mark.parametrize(
    ("build", "task"),
    [
        (graphs.yolov8, "detection"),
        (undecoded.yolox, "detection"),
        (graphs.two_inputs, "classification"),
        (graphs.segmenter, "dense"),
    ],
)
def test_inspect_names_the_task(tmp_path, build, task):
    onnx.save(build(), tmp_path / "model.onnx")
    assert inspect_file(tmp_path / "model.onnx")["task"] == task


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("{1: \"dog's\", 0: 'cat'}", ["cat", "dog's"]),
        ('{"0": "cat", "1": "dog"}', ["cat", "dog"]),
        ('["cat", "dog"]', ["cat", "dog"]),
        ("{5: 'cat'}", []),
        ("{0: cat", []),
        ("", []),
    ],
)
def test_class_names_come_from_the_metadata(text, names):
    model = graphs.classifier()
    onnx.helper.set_model_props(model, {"names": text})
    assert onnx_file.class_names(model) == names


@needs_data
@pytest.mark.parametrize(
    ("file", "kind", "task", "meta_archs"),
    [
        ("yolox_nano.onnx", "yolox", "detection", ["yolox"]),
        ("nanodet_m_320.onnx", "distances", "detection", ["yolov8"]),
        ("fastestdet.onnx", "fastestdet", "detection", []),
        ("scrfd_500m.onnx", "distances", "detection", []),
        ("ssd_rfb_raw.onnx", "unknown", "unknown", []),
        ("deeplabv3_mnv2.onnx", "dense", "semantic", []),
        ("espcn_x3.onnx", "dense", "dense", []),
    ],
)
def test_trained_models(draft, user, file, kind, task, meta_archs):
    (user.folder / "coco").mkdir()
    for photo in sorted((DATA / "coco" / "images").rglob("*.jpg"))[:40]:
        (user.folder / "coco" / photo.name).symlink_to(photo)
    [entry] = [each for each in index("models") if each["file"] == file]
    calibration = json.dumps({"data": "coco", **entry["preprocessing"]})

    spec, _ = draft("space: {resolution: native}", name=str(DATA / "models" / file), calibration=calibration)

    assert (spec.task.layout.kind, task_name(spec.task)) == (kind, task)
    assert [head.meta_arch for head in spec.heads.values()] == meta_archs
