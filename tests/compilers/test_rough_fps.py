import math
from dataclasses import replace

import pytest

from autotune.builder.compilers.rough_fps import estimator, published
from autotune.builder.recipe.remedies import has_attention
from autotune.model import onnx_file
from autotune.model.cuts import cut_at, propose_cuts
from autotune.model.graph import fold
from autotune.model.workload import Workload, kind_of
from autotune.values import ARCHS
from scripts.benchmark_rough_fps import errors, left_out
from tests.shared import DATA, needs_data

YOLO = Workload("detector_with_bins", 25e6, 8e10, 640 * 640 * 3)


def workload_of(name):
    graph = fold(onnx_file.read_onnx(DATA / name))
    cut = cut_at(graph, next(iter(propose_cuts(graph).values())))
    kind = kind_of(graph, cut.body_nodes, cut.ends, has_attention=has_attention(graph))
    parameters, operations = graph.cost(cut.body_nodes)
    return Workload(
        kind, parameters, operations * 640**2 / math.prod(graph.size), 3 * 640**2
    )  # at the Zoo's size


@pytest.mark.parametrize("arch", ARCHS)
def test_it_falls_with_work_and_rises_with_the_batch_on_several_contexts(arch):
    def fps(model=YOLO, batch_size=1, **changes):
        return estimator(arch).estimate(model, replace(model, **changes), batch_size).fps

    assert 0 < fps(operations=16e10) < fps() < fps(parameters=20e6) < fps(parameters=20e6, batch_size=8)
    small = Workload("depthwise", 3e6, 6e8, 224 * 224 * 3)
    assert fps(small) == fps(small, batch_size=8)


def test_a_family_that_was_left_out_is_still_estimated_well():
    median, _, order = errors(*left_out("hailo8l", with_relatives=False))
    assert (median < 1.5, order > 0.88) == (True, True)


@needs_data
@pytest.mark.parametrize(
    ("name", "kind", "fps"),
    [
        ("models/yolov8n.onnx", "detector_with_bins", 1036),
        ("models/yolov8n-seg.onnx", "detector_with_bins", 528),
        ("models/yolo11n-pose.onnx", "detector_with_attention", 185),
        ("models/scrfd_500m.onnx", "depthwise", 1332),
        ("models/yolov5n_fp16.onnx", "detector", None),
        ("models/mobilenetv3_small.onnx", "gated", None),
        ("models/espcn_x3.onnx", "plain", None),
    ],
)
def test_a_real_graph_is_matched_to_its_relatives_on_a_hailo_8(name, kind, fps):
    model = workload_of(name)
    rough = estimator("hailo8").estimate(model, model, 1)
    assert model.kind == kind
    assert fps is None or rough.fps / 1.5 < fps < rough.fps * 1.5, rough


@pytest.mark.parametrize("arch", ["hailo8", "hailo10h"])
def test_the_range_for_a_zoo_model_holds_its_published_fps(arch):
    def holds(row):
        rough = estimator(arch).estimate(row.workload, row.workload, 1)
        return rough.fps / rough.doubt <= row.fps <= rough.fps * rough.doubt

    rows = published(arch)
    assert sum(map(holds, rows)) >= 0.96 * len(rows)  # a few share their workload with another row
