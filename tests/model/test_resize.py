from functools import cache

import numpy as np
import pytest
from onnx import TensorProto

from autotune.errors import AutotuneError
from autotune.model.graph import fold, label
from autotune.model.onnx_file import read_onnx
from autotune.model.resize import at_size, stride_of
from autotune.model.runner import Runner
from autotune.values import Size
from tests import graphs
from tests.shared import DATA, needs_data


@cache
def real(name):
    return fold(read_onnx(DATA / f"{name}.onnx"))


def assert_same(resized, export):
    assert resized.size == export.size
    image = np.random.default_rng(0).random(export.shapes[export.inputs[0]])
    found, wanted = (Runner(g.whole(), optimize=False)({g.inputs[0]: image}) for g in (resized, export))
    for name, left, right in zip(resized.outputs, found.values(), wanted.values(), strict=True):
        np.testing.assert_array_equal(left, right)
        assert name in resized.variable or resized.shapes[name] == right.shape


def with_head(head):
    """A builder whose `head(net, features, height, width)` gets 16 channels at stride 4."""

    def build(size):
        net = graphs.Net()
        features = graphs.backbone(net, net.input("input", [1, 3, *size]))
        return net.model(head(net, features, size[0] // 4, size[1] // 4))

    build.__name__ = head.__name__
    return build


def flat(net, features, channels):
    return net.op("Reshape", net.conv(features, 16, channels, 1), [1, channels, -1])


def cells(height, width):
    return np.indices((height, width))[::-1].reshape(1, 2, -1).astype(float)


@with_head
def attention(net, features, height, width):
    tokens = net.op("Reshape", features, [1, 2, 8, height * width])
    scores = net.op("MatMul", net.op("Transpose", tokens, perm=[0, 1, 3, 2]), tokens)
    mixed = net.op("MatMul", tokens, net.op("Softmax", net.op("Mul", scores, 8**-0.5)))
    return net.conv(net.op("Reshape", mixed, [1, 16, height, width]), 16, 2)


@with_head
def channel_shuffle(net, features, height, width):
    groups = net.op("Transpose", net.op("Reshape", features, [1, 2, 8, height, width]), perm=[0, 2, 1, 3, 4])
    return net.conv(net.op("Reshape", groups, [1, 16, height, width]), 16, 2)


@with_head
def space_to_depth(net, features, height, width):
    parts = [net.op("Slice", features, start, [height, width], [2, 3], [2, 2]) for start in ([0, 0], [1, 1])]
    return net.conv(net.op("Concat", *parts, axis=1), 32, 2)


@with_head
def pyramid(net, features, height, width):
    coarse = net.op("MaxPool", features, kernel_shape=[2, 2], strides=[2, 2])
    doubled = net.op("Resize", coarse, "", [1.0, 1.0, 2.0, 2.0])
    context = net.op("Resize", net.op("GlobalAveragePool", coarse), "", "", [1, 16, height, width])
    return net.conv(net.op("Concat", features, doubled, context, axis=1), 48, 2)


@with_head
def rows_of_anchors(net, features, height, width):
    scores = net.op("Transpose", net.conv(features, 16, 3 * 21), perm=[0, 2, 3, 1])
    return net.op("Softmax", net.op("Reshape", scores, [1, height * width * 3, 21]))


@with_head
def best_cells(net, features, height, width):
    points = net.op("Add", flat(net, features, 2), cells(height, width))
    _, best = net.op("TopK", flat(net, features, 1), [5], outputs=2)
    return net.op("GatherElements", points, net.op("Expand", best, [1, 2, 5]), axis=2)


@with_head
def suppression(net, features, height, width):
    boxes = net.op("Transpose", flat(net, features, 4), perm=[0, 2, 1])
    kept = net.op("NonMaxSuppression", boxes, flat(net, features, 1), [10], [0.5])
    return net.op("Gather", boxes, net.op("Gather", kept, 2, axis=1), axis=1)


def channels_last(size):
    return graphs.classifier(size, channels_last=True)


def grayscale(size):
    return graphs.classifier(size, channels=1)


@with_head
def position_embedding(net, features, height, width):
    return net.conv(net.op("Add", features, net.weights(1, 16, height, width), name="culprit"), 16, 2)


@with_head
def token_embedding(net, features, height, width):
    tokens = net.op("Transpose", net.op("Reshape", features, [1, 16, -1]), perm=[0, 2, 1])
    placed = net.op("Add", tokens, net.weights(1, height * width, 16), name="culprit")
    return net.op("MatMul", placed, net.weights(16, 2))


@with_head
def flatten_into_gemm(net, features, height, width):
    weights = net.weights(2, 16 * height * width)
    return net.op("Gemm", net.op("Flatten", features), weights, transB=1, name="culprit")


@with_head
def fixed_global_pooling(net, features, height, width):
    return net.conv(net.op("AveragePool", features, kernel_shape=[height, width], name="culprit"), 16, 2, 1)


@with_head
def fixed_pooling_of_tokens(net, features, height, width):
    return net.op("MaxPool", flat(net, features, 2), kernel_shape=[height * width], name="culprit")


@with_head
def adaptive_pooling(net, features, height, width):
    window = [height // 2, width // 2]
    return net.conv(net.op("MaxPool", features, kernel_shape=window, strides=window, name="culprit"), 16, 2)


@with_head
def coordinate_channels(net, features, height, width):
    coordinates = cells(height, width).reshape(1, 2, height, width)
    return net.conv(net.op("Concat", features, coordinates, axis=1, name="culprit"), 18, 2)


@with_head
def window_attention(net, features, height, width):
    return net.op("Reshape", features, [1, 16, height // 8, 8, width // 8, 8], name="culprit")


@with_head
def column_by_column(net, features, height, width):
    turned = net.op("Transpose", net.conv(features, 16, 2), perm=[0, 1, 3, 2])
    tokens = net.op("Reshape", turned, [1, 2, -1], name="culprit")
    return net.op("Reshape", net.op("Softmax", tokens), [1, 2, width, height])


@with_head
def centre_crop(net, features, height, width):
    return net.op("Slice", features, [height // 4], [3 * height // 4], [2], name="culprit")


@with_head
def fixed_output_size(net, features, height, width):
    return net.op("Resize", net.conv(features, 16, 2), "", "", [1, 2, 256, 256], name="culprit")


@with_head
def divided_by_cells(net, features, height, width):
    tokens = net.op("Reshape", features, [1, 16, -1])
    gram = net.op("MatMul", tokens, net.op("Transpose", tokens, perm=[0, 2, 1]))
    return net.op("MatMul", net.op("Div", gram, float(height * width), name="culprit"), net.weights(16, 2))


@with_head
def boxes_over_the_grid(net, features, height, width):
    points = net.op("Add", flat(net, features, 2), cells(height, width))
    return net.op("Div", points, [[float(width)], [float(height)]], name="culprit")


@with_head
def boxes_in_pixels(net, features, height, width):
    return net.op("Mul", net.conv(features, 16, 1), 4.0 * width, name="culprit")


@with_head
def normalized_priors(net, features, height, width):
    return net.op("Mul", flat(net, features, 2), np.full((2, height * width), 3 / height), name="culprit")


@with_head
def centred_coordinates(net, features, height, width):
    return net.op("Add", flat(net, features, 2), cells(height, width) - width / 2, name="culprit")


@with_head
def position_to_row(net, features, height, width):
    return net.op("Div", net.op("ArgMax", flat(net, features, 2), axis=2), width, name="culprit")


@with_head
def anchors_by_lookup(net, features, height, width):
    _, best = net.op("TopK", flat(net, features, 1), [5], outputs=2)
    return net.op("Gather", cells(height, width), best, axis=2, name="culprit")


@with_head
def every_cell_ranked(net, features, height, width):
    return net.op("TopK", flat(net, features, 1), [min(300, height * width)], outputs=2, name="culprit")[0]


@with_head
def scaled_after_suppression(net, features, height, width):
    boxes = net.op("Transpose", flat(net, features, 4), perm=[0, 2, 1])
    kept = net.op("NonMaxSuppression", boxes, flat(net, features, 1), [10], [0.5])
    boxes = net.op("Gather", boxes, net.op("Gather", kept, 2, axis=1), axis=1)
    return net.op("Div", boxes, 4.0 * width, name="culprit")


EXACT = [
    *(graphs.yolov8, graphs.yolov5, graphs.classifier, graphs.segmenter, channels_last, grayscale, attention),
    *(channel_shuffle, space_to_depth, pyramid, rows_of_anchors, best_cells, suppression),
]
REFUSED = [
    *(position_embedding, token_embedding, flatten_into_gemm, fixed_global_pooling, fixed_pooling_of_tokens),
    *(adaptive_pooling, coordinate_channels, window_attention, centre_crop, fixed_output_size),
    *(divided_by_cells, boxes_over_the_grid, boxes_in_pixels, normalized_priors, centred_coordinates),
    *(position_to_row, anchors_by_lookup, every_cell_ranked, scaled_after_suppression, column_by_column),
]


@pytest.mark.parametrize("build", EXACT)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((64, 64), (32, 64)),
        ((64, 64), (64, 32)),
        ((64, 64), (96, 128)),
        ((64, 96), (96, 64)),
        ((64, 64), (32, 128)),
    ],
    ids=["lower", "narrower", "larger", "turned", "same-area"],
)
def test_resizing_equals_building_at_that_size(build, old, new):
    assert_same(at_size(fold(build(old)), Size(*new)), fold(build(new)))


@pytest.mark.parametrize("build", REFUSED)
@pytest.mark.parametrize("size", [(96, 128), (32, 64), (32, 128)], ids=["larger", "lower", "same-area"])
def test_an_uncertain_size_is_refused_with_the_node(build, size):
    with pytest.raises(AutotuneError, match=rf"{Size(*size)} \(height x width\).*'culprit'.*exports"):
        at_size(fold(build((64, 64))), Size(*size))


def test_resizing_keeps_names_and_leaves_the_original_alone():
    graph = fold(graphs.yolov8())
    before = graph.whole(), dict(graph.shapes)
    resized = at_size(at_size(graph, Size(96, 96)), Size(64, 128))
    assert (graph.whole(), graph.shapes) == before
    assert list(map(label, resized.nodes)) == list(map(label, graph.nodes))
    assert_same(resized, fold(graphs.yolov8((64, 128))))
    assert at_size(graph, graph.size) is graph


def test_a_size_off_the_stride_names_the_join_that_breaks():
    with pytest.raises(AutotuneError, match="Concat node"):
        at_size(fold(pyramid((64, 64))), Size(60, 64))


def test_a_mismatch_that_only_a_run_shows_is_refused():
    @with_head
    def layer_norm(net, features, height, width):
        return net.op("LayerNormalization", features, net.weights(height, width), axis=2, name="culprit")

    with pytest.raises(AutotuneError, match="culprit"):
        at_size(fold(layer_norm((32, 32))), Size(64, 64))


def test_an_absurd_size_is_refused():
    with pytest.raises(AutotuneError, match="far beyond"):
        at_size(fold(graphs.classifier()), Size(16384, 16384))


def test_a_model_with_several_inputs_is_refused():
    with pytest.raises(AutotuneError, match="exactly one image"):
        at_size(fold(graphs.two_inputs()), Size(64, 64))


def test_a_dynamic_export_works_out_its_own_constants():
    net = graphs.Net()
    image = net.input("input", ["batch", 3, "height", "width"])
    width = net.op("Cast", net.op("Gather", net.op("Shape", image), 3), to=TensorProto.FLOAT)
    model = net.model(net.op("Div", graphs.backbone(net, image), width))
    assert_same(at_size(fold(model, Size(64, 64)), Size(32, 48)), fold(model, Size(32, 48)))


@pytest.mark.parametrize(
    ("model", "stride"),
    [
        (graphs.yolov8(), 32),
        (graphs.yolov8((32, 64)), 32),
        (graphs.yolov5(), 32),
        (graphs.classifier(), 4),
        (pyramid((64, 64)), 8),
        (fixed_global_pooling((64, 64)), 4),
    ],
    ids=["v8", "v8-one-row", "v5", "classifier", "pyramid", "global-pooling"],
)
def test_stride_counts_feature_maps_only(model, stride):
    assert stride_of(fold(model)) == stride


@needs_data
@pytest.mark.parametrize(
    "pair",
    [
        ("models/toy_yolo11n_320x320", "models/toy_yolo11n_192x256"),
        ("models/yunet_n_320_320", "models/yunet_n_640_640"),
        *((f"graphs/{name}", f"graphs/{name}_576x384") for name in ("yolov8n", "yolov10n", "yolo11n")),
        ("graphs/yolo11n_raw", "graphs/yolo11n_576x384"),
    ],
    ids=lambda pair: pair[0],
)
def test_resizing_equals_the_true_export_in_both_directions(pair):
    first, second = map(real, pair)
    assert stride_of(first) == stride_of(second) == 32
    assert_same(at_size(first, second.size), second)
    assert_same(at_size(second, first.size), first)


@needs_data
@pytest.mark.parametrize(
    ("old", "new"),
    [((640, 640), (384, 640)), ((256, 256), (160, 256)), ((192, 320), (320, 192)), ((512, 512), (512, 128))],
)
def test_resizing_equals_a_dynamic_export_where_sides_match_channel_counts(old, new):
    model = read_onnx(DATA / "graphs/yolo11n_dynamic.onnx")
    static = fold(fold(model, Size(*old)).whole())
    assert_same(at_size(static, Size(*new)), fold(model, Size(*new)))


@needs_data
def test_real_priors_that_are_no_plain_grid_are_refused():
    with pytest.raises(AutotuneError, match="Mul node"):
        at_size(real("models/ultraface-slim-320"), Size(192, 256))
