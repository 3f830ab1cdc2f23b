"""Detectors that leave their decoding to the user. Like those of `graphs`, they find its blobs."""

import numpy as np

from tests import graphs
from tests.graphs import _REACH, Net, _blob_features, _class_weights, _fixed_conv


def _conv(net, features, weights, bias, name):
    return _fixed_conv(net, features, np.asarray(weights, float)[..., None, None], bias, name)


def _rows(net, maps, channels):
    return net.op("Transpose", net.op("Reshape", maps, [1, channels, -1]), perm=[0, 2, 1])


def yolox(size=(64, 64), classes=3):
    net, levels, weights = Net(), [], np.zeros((4, 11))
    weights[:, _REACH] = [[-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5], [0.4, 0, 0.4, 0], [0, 0.4, 0, 0.4]]
    for level, features in enumerate(_blob_features(net, size)):
        scores = _conv(net, features, _class_weights(classes), [-5] * classes, f"cls{level}")
        boxes = _conv(net, features, weights, [0.5, 0.5, -0.1, -0.1], f"reg{level}")
        objects = _conv(net, features, _class_weights(1), [-8], f"obj{level}")
        head = net.op("Concat", boxes, net.op("Sigmoid", objects), net.op("Sigmoid", scores), axis=1)
        levels.append(_rows(net, head, 5 + classes))
    return net.model({"output": net.op("Concat", *levels, axis=1)})


def nanodet(size=(64, 64), classes=3, offset=0.5):
    """With an offset of 0, it measures from each cell's corner."""
    net, outputs, bins = Net(), [], np.arange(8)
    slopes = np.where(bins < 5, 4.0 * bins, 0)
    weights = np.vstack([_class_weights(classes), np.kron(np.eye(4, 11), slopes[:, None])])
    bias = [np.maximum(-2 * bins**2, -32) + slopes * (offset - 0.5) * side for side in (1, 1, -1, -1)]
    for level, features in enumerate(_blob_features(net, size)):
        head = _conv(net, features, weights, np.concatenate([[-8] * classes, *bias]), f"head{level}")
        scores, reach = net.op("Split", head, [classes, 32], axis=1, outputs=2)
        outputs += [_rows(net, net.op("Sigmoid", scores), classes), _rows(net, reach, 32)]
    return net.model(outputs)


def yolov5_heads():
    model = graphs.yolov5()
    heads = [f"/model.24/m.{level}/Conv_output_0" for level in range(3)]
    model.graph.ClearField("output")
    for name in heads:
        model.graph.output.add().name = name
    return model


def with_nms(order):
    """The YOLOv8 of `graphs` with NMS inside. It gives boxes in `order`, scores, classes and a count."""
    model, net = graphs.yolov8(), Net()
    net.inputs, net.nodes, net.constants = (
        list(getattr(model.graph, part)) for part in ("input", "node", "initializer")
    )
    centred, scores = net.op("Split", "output0", [4, 3], axis=1, outputs=2)
    centred = net.op("Transpose", centred, perm=[0, 2, 1])
    chosen = net.op("NonMaxSuppression", centred, scores, [10], [0.6], [0.2], center_point_box=1)
    corners = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])[:, order]
    boxes = net.op("Gather", net.op("MatMul", centred, corners), net.op("Gather", chosen, 2, axis=1), axis=1)
    classes = net.op("Cast", net.op("Gather", chosen, 1, axis=1), to=1)
    count = net.op("Gather", net.op("Shape", chosen), [0])
    return net.model([count, boxes, net.op("GatherND", scores, chosen), classes])
