"""Checks an NMS configuration against the heads, and runs it."""

import json
import math

import numpy as np

from . import _grammar, _network
from ._errors import NMSConfigPostprocessException
from .sdk_backend.sdk_backend_exceptions import AllocatorScriptParserException

_LAYER_KEYS = {
    "yolov8": ("reg_layer", "cls_layer"),
    "yolov5": ("encoded_layer",),
    "yolox": ("reg_layer", "objectness_layer", "cls_layer"),
    "yolov6": ("reg_layer", "cls_layer"),
    "ssd": ("reg_layer", "cls_layer"),
}
_SHARED = ("nms_scores_th", "nms_iou_th", "image_dims", "max_proposals_per_class", "classes", "bbox_decoders")


def configure(hn, statement, path):
    bare = [value for value in statement.args if not isinstance(value, _grammar.Quoted)]
    kind = statement.options.get("meta_arch", bare[0] if bare else None)
    if kind not in _LAYER_KEYS:
        raise AllocatorScriptParserException(f"Unsupported meta_arch {kind}")
    if kind == "yolov8" and statement.options.get("engine") == "nn_core":
        raise AllocatorScriptParserException("The nn_core engine is not supported for yolov8")
    for head in _network.heads(hn):
        found = hn["layers"][head]["type"]
        if found != "conv":
            raise AllocatorScriptParserException(
                f"Error in the last layers of the model, expected conv but found {found} layer."
            )
    size = _network.shape_of(hn, _network.of_type(hn, "input_layer")[0])[1:3]
    if path is None:
        config = dict(zip(_SHARED, (0.3, 0.7, size, 100, 80, [{"stride": x} for x in (8, 16, 32)])))
        config["regression_length"] = 16
    else:
        with open(path) as file:
            config = json.load(file)
    config.update({key: value for key, value in statement.options.items() if key in _SHARED})
    for key in _SHARED + (("regression_length",) if kind == "yolov8" else ()):
        _require(key in config, f"The NMS configuration has no {key}")
    config["meta_arch"] = kind
    config["bbox_decoding_only"] = statement.options.get("bbox_decoding_only") == "True"
    _require(
        config["image_dims"] == size, f"image_dims {config['image_dims']} differ from the input's {size}"
    )
    for decoder in config["bbox_decoders"]:
        for key in _LAYER_KEYS[kind]:
            channels = _channels(config, decoder, key)
            name = decoder.get(key) or _infer_layer(hn, size, decoder, channels)
            decoder[key] = name = _network.find(hn, name)
            _require(name in _network.heads(hn), f"The layer {name} doesn't have one output layer")
            _require(
                _fits(hn, name, size, decoder, channels),
                f"The shape {_network.shape_of(hn, name)} of layer {name} doesn't match its bbox decoder",
            )
    return config


def _channels(config, decoder, key):
    if config["meta_arch"] == "yolov8":
        return 4 * config["regression_length"] if key == "reg_layer" else config["classes"]
    if config["meta_arch"] == "yolov5":
        return len(decoder.get("w", ())) * (5 + config["classes"])
    return None


def _fits(hn, name, size, decoder, channels):
    shape = _network.shape_of(hn, name)
    grid = [math.ceil(side / decoder["stride"]) for side in size] if "stride" in decoder else shape[1:3]
    return shape[1:3] == grid and channels in (None, shape[3])


def _infer_layer(hn, size, decoder, channels):
    found = [name for name in _network.heads(hn) if _fits(hn, name, size, decoder, channels)]
    if len(found) != 1:
        raise AllocatorScriptParserException(
            "Cannot infer bbox conv layers automatically. \n"
            "Please specify the bbox layer in the json configuration file."
        )
    return found[0]


def _require(condition, message):
    if not condition:
        raise NMSConfigPostprocessException(message)


def run(config, heads):
    """Turn one image's (H, W, C) heads into (classes, 5, proposals)."""
    decode = {"yolov8": _decode_yolov8, "yolov5": _decode_yolov5}.get(config["meta_arch"])
    if decode is None or config["bbox_decoding_only"]:
        raise NotImplementedError("The stand-in emulates whole yolov8 and yolov5 NMS only")
    decoded = [decode(config, decoder, heads) for decoder in config["bbox_decoders"]]
    boxes = np.concatenate([x.reshape(-1, 4) for x, _ in decoded]) / np.tile(config["image_dims"], 2)
    scores = np.concatenate([x.reshape(-1, config["classes"]) for _, x in decoded])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    result = np.zeros((config["classes"], 5, config["max_proposals_per_class"]), np.float32)
    for label, column in enumerate(scores.T):
        order = np.flatnonzero(column >= config["nms_scores_th"])
        order = order[np.argsort(-column[order], kind="stable")]
        for slot in range(result.shape[2]):
            if not len(order):
                break
            best, order = order[0], order[1:]
            result[label, :, slot] = [*boxes[best], column[best]]
            sides = np.minimum(boxes[best, 2:], boxes[order, 2:]) - np.maximum(
                boxes[best, :2], boxes[order, :2]
            )
            overlap = sides.clip(0).prod(1)
            order = order[overlap <= config["nms_iou_th"] * (areas[best] + areas[order] - overlap)]
    return result


def _cells(head):
    return np.moveaxis(np.indices(head.shape[:2]), 0, -1)


def _decode_yolov8(config, decoder, heads):
    raw = heads[decoder["reg_layer"]]
    bins = raw.reshape(*raw.shape[:2], 4, -1)
    weights = np.exp(bins - bins.max(-1, keepdims=True))
    reach = (weights * np.arange(config["regression_length"])).sum(-1) / weights.sum(-1)
    centres = _cells(raw) + 0.5
    boxes = np.concatenate([centres - reach[..., [1, 0]], centres + reach[..., [3, 2]]], -1)
    return boxes * decoder["stride"], heads[decoder["cls_layer"]]


def _decode_yolov5(config, decoder, heads):
    raw = heads[decoder["encoded_layer"]]
    values = raw.reshape(*raw.shape[:2], -1, 5 + config["classes"])
    centres = (values[..., [1, 0]] * 2 - 0.5 + _cells(raw)[:, :, None]) * decoder["stride"]
    halves = (values[..., [3, 2]] * 2) ** 2 * np.array([decoder["h"], decoder["w"]]).T / 2
    return np.concatenate([centres - halves, centres + halves], -1), values[..., 4:5] * values[..., 5:]
