"""Small, seeded models and photos. Sizes are height, width; a model's weights do not depend on its size."""

import struct
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

STRIDES = (8, 16, 32)
ANCHORS = ((1.5, 1.5), (2.0, 2.25), (3.0, 2.75))  # width and height of yolov5's anchors, in strides
_BINS = 16
_REACH, _COLOUR, _OFF_CENTRE = slice(0, 4), slice(4, 7), slice(7, 11)  # channels of a detector's features


class Net:
    """Builds a graph node by node. An argument that is no tensor's name becomes a constant."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.inputs, self.nodes, self.constants = [], [], []

    def input(self, name, shape, kind=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, op, *inputs, name=None, outputs=1, **attributes):
        name = name or f"{op}_{len(self.nodes)}"
        sources = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        results = [f"{name}_output_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, sources, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def weights(self, *shape):
        return self.random.normal(size=shape) * np.sqrt(2 / np.prod(shape[1:]))

    def conv(self, source, channels_in, channels, kernel=3, stride=1, name=None):
        weights, bias = self.weights(channels, channels_in, kernel, kernel), self.weights(channels) / 10
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        return self.op("Conv", source, weights, bias, name=name, **window)

    def model(self, outputs, metadata=None, opset=17):
        """`outputs` is a tensor, a list of them, or a mapping from output names to tensors."""
        if isinstance(outputs, dict):
            renamed = {tensor: name for name, tensor in outputs.items()}
            for node in self.nodes:
                node.input[:] = [renamed.get(name, name) for name in node.input]
                node.output[:] = [renamed.get(name, name) for name in node.output]
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        results = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
        helper.set_model_props(model, metadata or {})
        return model


def _declared(model, *shapes):
    for output, shape in zip(model.graph.output, shapes, strict=True):
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, shape))
    return model


def _fixed_conv(net, source, weights, bias, name, stride=1, pad=0):
    """A little noise on constructed weights gives quantization something to round."""
    noisy = weights + net.random.normal(size=weights.shape) * np.abs(weights).max() / 500
    window = {"kernel_shape": weights.shape[2:], "strides": [stride] * 2, "pads": [pad] * 4}
    return net.op("Conv", source, noisy, np.asarray(bias, float), name=name, **window)


def _blob_features(net, size):
    """Per stride: the distance to a blob's four edges in strides, its colour, and how far off centre."""
    images, quarter = net.input("images", [1, 3, *size]), np.full((2, 2), 0.25)
    contrast = np.multiply.outer(3 * np.eye(3) - 1, quarter)
    masks = _fixed_conv(net, images, contrast, [-0.3] * 3, "/model.0/conv/Conv", 2)
    masks = net.op("Clip", masks, 0.0, 1.0, name="/model.0/act/Clip")
    probes = np.zeros((11, 3, 20, 20))
    probes[0, :, 9:11, :10] = probes[1, :, :10, 9:11] = 1 / 8
    probes[2, :, 9:11, 10:] = probes[3, :, 10:, 9:11] = 1 / 8
    probes[_COLOUR, :, 9:11, 9:11] = np.multiply.outer(np.eye(3), quarter)
    probes[_OFF_CENTRE] = probes[_REACH] - probes[[2, 3, 0, 1]]
    for level in range(len(STRIDES)):
        if level:
            halving = np.multiply.outer(np.eye(3), quarter)
            masks = _fixed_conv(net, masks, halving, [0] * 3, f"/model.{level}/conv/Conv", 2)
            masks = net.op("Relu", masks, name=f"/model.{level}/act/Relu")
        features = _fixed_conv(net, masks, probes, [0] * 11, f"/model.{3 + level}/conv/Conv", 4, 8)
        yield net.op("Relu", features, name=f"/model.{3 + level}/act/Relu")


def _class_weights(classes):
    weights = np.zeros((classes, 11))
    weights[:, _OFF_CENTRE] = -0.6
    for colour in range(3):
        weights[colour % classes, _COLOUR.start + colour] = 12
    return weights


def _ultralytics(size, classes):
    names = {index: f"class{index}" for index in range(classes)}
    entries = {"author": "Ultralytics", "task": "detect", "imgsz": list(size), "names": names, "stride": 32}
    return {key: str(value) for key, value in entries.items()}


def _cells(size, stride):
    """Column and row of each cell, as (2, height, width)."""
    return np.indices((size[0] // stride, size[1] // stride))[::-1].astype(float)


def yolov8(size=(64, 64), classes=3):
    """Finds the blobs of `write_photos` in RGB 0-1, at sides from about 32 to 128."""
    net, boxes, scores = Net(), [], []
    # Logits of -2 (bin - distance)^2, less a term that all bins share, have the distance as expectation.
    bins = np.arange(_BINS)
    reach = np.kron(np.eye(4, 11), np.where(bins < 4, 4.0 * bins, 0)[:, None])[..., None, None]
    bias, colours = np.tile(np.maximum(-2 * bins**2, -18), 4), _class_weights(classes)[..., None, None]
    for level, features in enumerate(_blob_features(net, size)):
        box = _fixed_conv(net, features, reach, bias, f"/model.22/cv2.{level}/cv2.{level}.2/Conv")
        score = _fixed_conv(
            net, features, colours, [-8] * classes, f"/model.22/cv3.{level}/cv3.{level}.2/Conv"
        )
        boxes.append(net.op("Reshape", box, [1, 4 * _BINS, -1]))
        scores.append(net.op("Reshape", score, [1, classes, -1]))
    centres = [_cells(size, stride).reshape(1, 2, -1) + 0.5 for stride in STRIDES]
    strides = np.repeat(np.array(STRIDES, float), [level.shape[2] for level in centres])[None]
    points, count = net.constant(np.concatenate(centres, axis=2)), strides.size
    odds = net.op("Reshape", net.op("Concat", *boxes, axis=2), [1, 4, _BINS, count])
    odds = net.op(
        "Softmax", net.op("Transpose", odds, perm=[0, 2, 1, 3]), axis=1, name="/model.22/dfl/Softmax"
    )
    distances = net.op("Conv", odds, bins.reshape(1, -1, 1, 1) * 1.0, name="/model.22/dfl/conv/Conv")
    distances = net.op("Reshape", distances, [1, 4, count])
    near = net.op("Sub", points, net.op("Slice", distances, [0], [2], [1]))
    far = net.op("Add", points, net.op("Slice", distances, [2], [4], [1]))
    box = net.op("Concat", net.op("Div", net.op("Add", near, far), 2.0), net.op("Sub", far, near), axis=1)
    score = net.op("Sigmoid", net.op("Concat", *scores, axis=2), name="/model.22/Sigmoid")
    output = net.op("Concat", net.op("Mul", box, strides), score, axis=1, name="/model.22/Concat")
    return _declared(net.model({"output0": output}, _ultralytics(size, classes)), [1, 4 + classes, count])


def yolov5(size=(64, 64), classes=3):
    """As `yolov8`, with three anchors a cell and an output of (1, boxes, 5 + classes)."""
    net, levels, values, count = Net(), [], 5 + classes, 0
    weights = np.zeros((len(ANCHORS), values, 11))
    for rows, (width, height) in zip(weights, ANCHORS, strict=True):
        rows[:2, _REACH] = [[-1.1, 0, 1.1, 0], [0, -1.1, 0, 1.1]]
        rows[2:4, _REACH] = [[1 / width, 0, 1 / width, 0], [0, 1 / height, 0, 1 / height]]
        rows[4], rows[5:] = _class_weights(1), _class_weights(classes)
    bias = [0, 0, -1, -1, -8, *[-5] * classes] * len(ANCHORS)
    for level, features in enumerate(_blob_features(net, size)):
        stride = STRIDES[level]
        cells = _cells(size, stride).transpose(1, 2, 0)
        blank = np.zeros((1, len(ANCHORS), *cells.shape))
        head = _fixed_conv(net, features, weights.reshape(-1, 11, 1, 1), bias, f"/model.24/m.{level}/Conv")
        head = net.op("Reshape", head, [1, len(ANCHORS), values, *cells.shape[:2]])
        head = net.op("Sigmoid", net.op("Transpose", head, perm=[0, 1, 3, 4, 2]))
        centre, sides, scores = net.op("Split", head, [2, 2, 1 + classes], axis=4, outputs=3)
        centre = net.op("Mul", net.op("Add", net.op("Mul", centre, 2.0), blank + cells - 0.5), float(stride))
        anchors = blank + np.array(ANCHORS)[:, None, None] * stride
        sides = net.op("Mul", net.op("Pow", net.op("Mul", sides, 2.0), 2.0), anchors)
        decoded = net.op("Concat", centre, sides, scores, axis=4)
        levels.append(net.op("Reshape", decoded, [1, blank.size // 2, values]))
        count += blank.size // 2
    output = net.op("Concat", *levels, axis=1, name="/model.24/Concat")
    return _declared(net.model({"output0": output}, _ultralytics(size, classes)), [1, count, values])


def backbone(net, source, channels=3):
    """Two convolutions, to 16 channels at stride 4."""
    features = net.op("Relu", net.conv(source, channels, 8, stride=2, name="conv1"), name="relu1")
    return net.op("Relu", net.conv(features, 8, 16, stride=2, name="conv2"), name="relu2")


def _logits(net, features, classes):
    pooled = net.op("Flatten", net.op("GlobalAveragePool", features, name="pool"), name="flatten")
    return net.op("Gemm", pooled, net.weights(classes, 16), net.weights(classes) / 10, transB=1, name="fc")


def classifier(size=(32, 32), classes=10, *, channels=3, channels_last=False):
    net = Net()
    image = net.input("input", [1, *size, channels] if channels_last else [1, channels, *size])
    if channels_last:
        image = net.op("Transpose", image, perm=[0, 3, 1, 2], name="to_nchw")
    logits = _logits(net, backbone(net, image, channels), classes)
    return _declared(net.model({"logits": logits}), [1, classes])


def fragile_classifier(size=(32, 32), classes=10):
    """The node `fragile` adds a large offset and the next takes it away: 8 bits lose the signal, 16 keep it.

    Neither equalization nor clipping helps, since all channels and pixels have an offset of the same size.
    """
    net, offsets = Net(), np.tile([600.0, -600.0], 8)
    features, same = backbone(net, net.input("input", [1, 3, *size])), np.eye(16)[..., None, None]
    features = net.op("Conv", features, same, offsets, name="fragile", kernel_shape=[1, 1])
    features = net.op("Conv", features, same, -offsets, name="restore", kernel_shape=[1, 1])
    return _declared(net.model({"logits": _logits(net, features, classes)}), [1, classes])


def one_to_one(size=(64, 64), classes=3, *, top_k=True):
    """Ends like YOLO26: a box map without DFL and a class map at two strides, then the best cells."""
    net, rows = Net(), []
    features = backbone(net, net.input("images", [1, 3, *size]))
    for level in range(2):
        features = net.op("Relu", net.conv(features, 16, 16, stride=2))
        maps = [
            net.conv(features, 16, n, 1, name=f"{name}{level}") for name, n in (("box", 4), ("cls", classes))
        ]
        rows.append(net.op("Reshape", net.op("Concat", *maps, axis=1), [1, 4 + classes, -1]))
    output, count = net.op("Concat", *rows, axis=2), size[0] * size[1] * 5 // 256
    if top_k:
        output, count = net.op("TopK", output, [10], outputs=2)[0], 10
    return _declared(net.model({"output0": output}), [1, 4 + classes, count])


def transformer(size=(32, 32), classes=10):
    """A classifier with one block of attention and a residual add, but no layer normalization."""
    net, grid = Net(), [size[0] // 4, size[1] // 4]
    tokens = net.op("Reshape", backbone(net, net.input("input", [1, 3, *size])), [1, 16, -1])
    scores = net.op("MatMul", net.op("Transpose", tokens, perm=[0, 2, 1]), tokens, name="scores")
    mixed = net.op("MatMul", tokens, net.op("Softmax", scores, axis=1, name="softmax"), name="mix")
    features = net.op("Reshape", net.op("Add", tokens, mixed, name="residual"), [1, 16, *grid])
    return _declared(net.model({"logits": _logits(net, features, classes)}), [1, classes])


def segmenter(size=(32, 32), classes=2):
    """A probability per class and pixel, without metadata."""
    net = Net()
    features = backbone(net, net.input("input", [1, 3, *size]))
    features = net.op("Resize", features, "", "", [1, 16, *size], mode="linear", name="upsample")
    masks = net.op("Sigmoid", net.conv(features, 16, classes, kernel=1, name="head"), name="sigmoid")
    return _declared(net.model({"masks": masks}), [1, classes, *size])


def two_inputs(size=(32, 32), classes=10):
    """A classifier of `image` (1, 3, *size) and `depth` (1, 1, *size)."""
    net = Net()
    both = [net.input("image", [1, 3, *size]), net.input("depth", [1, 1, *size])]
    logits = _logits(net, backbone(net, net.op("Concat", *both, axis=1, name="join"), 4), classes)
    return _declared(net.model({"logits": logits}), [1, classes])


def _flatbuffer(data, value):
    """Append a table (a dict by field), string or vector, and return where it starts."""

    def link(at, child):
        target = _flatbuffer(data, child)
        struct.pack_into("<I", data, at, target - at)

    if isinstance(value, str):
        data += struct.pack("<I", len(value)) + value.encode() + bytes(4 - len(value) % 4)
        return len(data) - len(value) // 4 * 4 - 8
    if isinstance(value, dict):
        slots = [4 + 4 * list(value).index(i) if i in value else 0 for i in range(max(value, default=0) + 1)]
        fields = struct.pack(f"<{2 + len(slots)}H", 4 + 2 * len(slots), 4 + 4 * len(value), *slots)
        fields += bytes(len(fields) % 4)
        data += fields
        first, items = len(fields), list(value.values())
    else:
        first, items = len(value), value
    start = len(data)
    data += struct.pack(f"<{1 + len(items)}i", first, *(i if isinstance(i, int) else 0 for i in items))
    for index, item in enumerate(items):
        if not isinstance(item, int):
            link(start + 4 + 4 * index, item)
    return start


def tflite_bytes(shape=(1, 32, 32, 3), *, quantized=False):
    """One ReLU from the tensor `input` to the tensor `output`, both NHWC."""
    tensors = [{0: list(shape), 1: 9 if quantized else 0, 3: name} for name in ("input", "output")]
    graph = {0: tensors, 1: [0], 2: [1], 3: [{0: 0, 1: [0], 2: [1]}]}
    data = bytearray(b"\0\0\0\0TFL3")
    root = _flatbuffer(data, {0: 3, 1: [{0: 19, 3: 19}], 2: [graph], 4: [{}]})
    struct.pack_into("<I", data, 0, root)
    return bytes(data)


def scene(size, random):
    """Two bright blobs on a dark ground, and each one's left, top, right, bottom and colour."""
    height, width = size
    pixels, blobs = random.normal(random.uniform(30, 70), 8, (height, width, 3)), []
    # A blob has its rows and columns to itself, because the detectors measure along them.
    for row, column in enumerate(random.permutation(2)):
        tall, wide = (random.uniform(0.32, 0.44, 2) * min(size)).astype(int)
        top = row * height // 2 + random.integers(height // 2 - tall)
        left = column * width // 2 + random.integers(width // 2 - wide)
        colour = random.integers(3)
        pixels[top : top + tall, left : left + wide, colour] += random.uniform(165, 190)
        blobs.append(tuple(map(int, (left, top, left + wide, top + tall, colour))))
    return pixels.clip(0, 255).astype(np.uint8), blobs


def write_photos(folder, count=20, size=(96, 128), seed=0):
    """Write PNG files of `scene`, and return the folder."""
    folder, random = Path(folder), np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Image.fromarray(scene(size, random)[0]).save(folder / f"photo{index:03}.png", compress_level=1)
    return folder


SLICES = 5


def batch_in_the_middle():
    net = Net()
    x = net.op("Relu", net.conv(net.input("image", [1, 3, 16, 16]), 3, 8))
    x = net.op("Concat", net.conv(x, 8, SLICES), net.conv(x, 8, SLICES), axis=0)
    x = net.op("Relu", net.conv(net.op("Transpose", x, perm=[1, 0, 2, 3]), 2, 8))
    return net.model(net.op("ReduceMean", net.conv(x, 8, 2, name="last"), axes=[0]))
