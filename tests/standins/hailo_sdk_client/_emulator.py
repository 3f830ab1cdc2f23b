"""Runs the cut graph, with the script's modifications and noise in place of quantization."""

import zlib

import numpy as np

from . import _network, _nms
from ._errors import BadInputsShape

# BT.601 with limited range. A row for each of Y, U and V.
_YUV_TO_RGB = np.float32([[1.164, 1.164, 1.164], [0, -0.392, 2.017], [1.596, -0.813, 0]])


def open_session(graph):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def by_input(hn, data):
    """Check calibration or inference data, and key it by input layer."""
    names = _network.of_type(hn, "input_layer")
    if not isinstance(data, dict):
        if len(names) > 1:
            raise ValueError(
                f"The model has {len(names)} inputs, so the data must be a dict keyed by {names}"
            )
        data = {names[0]: data}
    arrays = {name: data[name] for name in names}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise ValueError(f"Couldn't detect CalibrationDataType of {type(array).__name__}")
        expected = tuple(_network.shape_of(hn, name)[1:])
        if array.shape[1:] != expected:
            raise BadInputsShape(
                f"Data shape {array.shape[1:]} for layer {name} doesn't match "
                f"network's input shape {expected}"
            )
        if array.dtype not in (np.float32, np.uint8) or not len(array):
            raise ValueError(f"Expected float32 or uint8 data, got {len(array)} entries of {array.dtype}")
    return arrays


def run(model, session, arrays, plan, snr):
    """`plan` is None for the graph as parsed, and `snr` is None for no noise."""
    heads = _network.heads(model.native_hn)
    results = []
    for images in zip(*arrays.values()):
        values = [image[None].astype(np.float32) for image in images]
        if plan:
            values = [_apply(plan["before"][name], value) for name, value in zip(arrays, values)]
        outputs = _forward(model, session, values)
        for index, head in enumerate(heads if plan else ()):
            seed = zlib.crc32(images[0].tobytes()) + index
            outputs[index] = _finish(model, head, outputs[index], snr and snr[head], seed)
        if plan and plan["nms"]:
            outputs = [_nms.run(plan["nms"], {head: x[0] for head, x in zip(heads, outputs)})[None]]
        results.append(outputs)
    stacked = [np.concatenate(parts).astype(np.float32, copy=False) for parts in zip(*results)]
    return stacked[0] if len(stacked) == 1 else stacked


def layer_values(model, arrays, count):
    """The float values of the layers that the parser has marked, for the first samples."""
    tensors = model.origin.get("layer_tensors")
    if not tensors:
        return {}
    session, results = open_session(model.graph), []
    for images in zip(*(array[:count] for array in arrays.values())):
        values = [image[None].astype(np.float32) for image in images]
        values = [_apply(model.modifications["before"][name], value) for name, value in zip(arrays, values)]
        results.append(_forward(model, session, values, list(tensors.values())))
    return {name: np.concatenate(parts) for name, parts in zip(tensors, zip(*results))}


def _finish(model, head, value, snr, seed):
    steps = model.modifications["after"][head]
    smooth = [[step] for step in steps if step != "argmax"]
    if snr is None:
        value = _apply(smooth, value)
    elif model.modifications["nms"]:  # noise on the logits keeps confident scores in their order
        value = _apply(smooth, _with_noise(value, snr, seed))
    else:
        value = _with_noise(_apply(smooth, value), snr, seed)
        if "softmax" in steps or model.hn["layers"][head].get("params", {}).get("activation") == "sigmoid":
            value = value.clip(0, 1)
    return value.argmax(-1)[..., None] if "argmax" in steps else value


def _forward(model, session, values, tensors=None):
    if session is None:
        flat = values[0].ravel()
        shapes = [_network.shape_of(model.native_hn, head)[1:] for head in _network.heads(model.native_hn)]
        return [flat[np.linspace(0, flat.size - 1, np.prod(x)).astype(int)].reshape(1, *x) for x in shapes]
    feed = {}
    for spec, value in zip(model.origin["inputs"], values):
        laid_out = value if spec["channels_last"] else np.moveaxis(value, -1, 1)
        feed[spec["tensor"]] = np.ascontiguousarray(laid_out).reshape(spec["shape"])
    return [_network.as_nhwc(output) for output in session.run(tensors or model.origin["outputs"], feed)]


def _apply(steps, value):
    for kind, *arguments in steps:
        if kind == "normalization":
            value = (value - np.float32(arguments[0])) / np.float32(arguments[1])
        elif kind == "bgr_to_rgb":
            value = value[..., ::-1]
        elif "_to_" in kind:
            value = _converted(value, *kind.split("_to_"))
        elif kind == "resize":
            for axis, size in enumerate(arguments, 1):
                value = value.take(np.arange(size) * value.shape[axis] // size, axis)
        elif kind == "sigmoid":
            value = 1 / (1 + np.exp(-value.clip(-80, 80)))
        elif kind == "logit":
            value = np.log(value.clip(1e-30) / (1 - value).clip(1e-7))
        elif kind == "relu":
            value = value.clip(0)
        elif kind == "softmax":
            value = np.exp(value - value.max(-1, keepdims=True))
            value = value / value.sum(-1, keepdims=True)
    return value


def _converted(value, source, target):
    """One packed or YUV picture, as three full channels."""
    _, rows, width, _ = value.shape
    if source == "tf_rgbx":
        return value[..., :3]
    if source == "nv12":
        luma, chroma = np.split(value.ravel(), [2 * rows * width])
        chroma = chroma.reshape(1, rows, width // 2, 2).repeat(2, 1).repeat(2, 2)
        value = np.concatenate([luma.reshape(1, 2 * rows, width, 1), chroma], -1)
    elif source == "yuy2":
        chroma = value[..., 1].reshape(1, rows, width // 2, 2).repeat(2, 2)
        value = np.concatenate([value[..., :1], chroma], -1)
    return (value - np.float32([16, 128, 128])) @ _YUV_TO_RGB if target == "rgb" else value


def _with_noise(value, snr, seed):
    """Noise in proportion to each value gives the same SNR on any data, and in any batch."""
    noise = np.random.default_rng(seed).standard_normal(value.shape, np.float32)
    return value * (1 + noise * 10 ** (-snr / 20))
