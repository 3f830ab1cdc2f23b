"""Runs the network that the stand-in compiler put into a HEF, with the stand-in emulator's own code."""

import importlib.util
import json
import random
import sys
import types
import zlib
from pathlib import Path

import numpy as np

_STANDINS = Path(__file__).resolve().parent.parent
_PRIVATE = Path(sys.prefix, "private")  # what the stand-in needs, and a real device need not have
NETWORK_FIELD = 1000


def _import_privately():
    for name, path in {"_standins": _STANDINS, "_dfc": _STANDINS / "hailo_sdk_client"}.items():
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    sys.modules["_dfc._host"] = types.ModuleType("_dfc._host")  # a device has no compiler's settings
    return map(importlib.import_module, ("_standins.hailortcli", "_dfc._emulator", "_dfc._nms"))


hailortcli, _emulator, _nms = _import_privately()
_onnxruntime = {}


def _session(graph):
    if not _PRIVATE.is_dir() or importlib.util.find_spec("onnxruntime"):
        return _emulator.open_session(graph)
    sys.path.append(str(_PRIVATE))
    sys.modules.update(_onnxruntime)
    try:
        return _emulator.open_session(graph)
    finally:
        sys.path.remove(str(_PRIVATE))
        _onnxruntime.update({x: sys.modules.pop(x) for x in list(sys.modules) if x.startswith("onnxruntime")})


class Network:
    def __init__(self, data, settings):
        version, size = (int.from_bytes(data[at : at + 4], "big") for at in (4, 8))
        proto = memoryview(data)[hailortcli.HEADER_BYTES[version] :][:size]
        described = hailortcli.dig(proto, NETWORK_FIELD, 1)
        assert described, "Only a HEF from the stand-in compiler holds a network to run"
        self.model = model = types.SimpleNamespace(**json.loads(bytes(described[0])))
        graph = b"".join(map(bytes, hailortcli.dig(proto, NETWORK_FIELD, 2)))
        self.session = _session(graph) if graph else None
        self.layers, self.nms, self.exact = model.hn["layers"], model.modifications["nms"], settings["exact"]
        self.name = model.hn["name"]
        self.inputs = [name for name, layer in self.layers.items() if layer["type"] == "input_layer"]
        self.heads = model.native_hn["net_params"]["output_layers_order"]
        facts = {"size": model.origin["size"], "crc": zlib.crc32(data)}
        self.defects = [
            rule
            for rule in settings["miscompile"]
            if all(rule.get(key, value) == value for key, value in facts.items())
            and rule.get("script_has", "") in model.script
            and rule.get("graph_has", "").encode() in graph
            and not ("script_lacks" in rule and rule["script_lacks"] in model.script)
        ]
        self.ranges = {name: model.quantization["input_ranges"][name] for name in self.inputs}
        noise = np.random.default_rng(0)
        probe = [noise.uniform(*self.ranges[name], self.shape(name)) for name in self.inputs]
        for head, value in zip(self.heads, self._heads(probe)):  # in place of calibration
            is_chance = value.min() >= 0 and value.max() <= 1
            reach = max(2 * float(np.abs(value).max()), 1e-6)
            self.ranges[head] = (0, 1) if is_chance else (-reach, reach)
            if "argmax" in model.modifications["after"][head]:
                self.ranges[head] = (0, 255)
        self.shapes = {name: self.shape(name) for name in self.inputs}
        self.shapes.update({head: x.shape for head, x in zip(self.heads, self._heads(probe))})

    def shape(self, name):
        return tuple(self.layers[name]["output_shapes"][0][1:])

    def bits(self, name):
        return 16 if self.layers[name]["quantization_params"]["precision_mode"].startswith("a16") else 8

    def scale_and_zero(self, name):
        low, high = self.ranges[name]
        scale = (high - low) / (2 ** self.bits(name) - 1) or 1.0
        return scale, float(round(-low / scale))

    def _heads(self, images):
        model, images = self.model, [image.astype(np.float32) for image in images]
        before, snr = model.modifications["before"], model.quantization["snr"]
        values = [_emulator._apply(before[name], x[None]) for name, x in zip(self.inputs, images)]
        seed = zlib.crc32(images[0].tobytes())
        return [
            _emulator._finish(model, head, value, snr[head], seed + index)[0]
            for index, (head, value) in enumerate(
                zip(self.heads, _emulator._forward(model, self.session, values))
            )
        ]

    def run(self, images):
        """The real values of each head, or the boxes as (classes, 5, proposals)."""
        heads = dict(zip(self.heads, self._heads(images)))
        for rule in self.defects:
            if rule.get("kind") == "raises":
                raise RuntimeError("the stand-in was told to fail on this HEF")
            for head in self.heads if "output" not in rule else [self.heads[rule["output"]]]:
                heads[head] = _damaged(heads[head], rule, self.scale_and_zero(head)[0])
        if not self.exact:  # the emulator is not bit-exact
            for head, value in heads.items():
                scale = self.scale_and_zero(head)[0]
                heads[head] = np.round(value / scale) * scale
        if not self.nms:
            return list(heads.values())
        boxes = _nms.run(self.nms, heads)
        if any(rule.get("kind") == "shifted" for rule in self.defects):
            boxes[:, [1, 3]] += (boxes[:, 3:4] - boxes[:, 1:2]) / 4
        return [boxes]


def _damaged(value, rule, step):
    kind = rule.get("kind", "wrong")
    if kind == "unsteady":
        return value + step * np.random.default_rng(random.getrandbits(32)).integers(-1, 2, value.shape)
    if kind == "shifted":
        return value
    assert kind == "wrong", kind
    return np.random.default_rng(0).permutation(value.ravel()).reshape(value.shape)
