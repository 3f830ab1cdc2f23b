"""Each layer's own SNR, from its real values: the spread in its channels against one step of its range."""

import math

import numpy as np

from . import _emulator, _network

MEASURED_TYPES = ("conv", "dw", "ew_add")
_SAMPLES = 2
_HARMLESS_DB = 20  # the noise of a better layer is already part of each output's usual SNR
_USUAL_DB, _GAIN_OF_16_BITS, _COST_OF_4_BITS = 40.0, 48, 12


def measure(model, statements, arrays):
    """Return the SNR in dB of each parsed layer, under its precision and clipping."""
    found = dict.fromkeys(set(model.native_hn["layers"]) & set(model.hn["layers"]), _USUAL_DB)
    for name, values in _emulator.layer_values(model, arrays, _SAMPLES).items():
        rows = values.reshape(-1, values.shape[-1]).astype(np.float64)
        if len(rows) < 16 or not np.isfinite(rows).all():
            continue
        low, high = _range(model.hn, statements, name, rows)
        spread = np.sqrt(rows.clip(low, high).var(0).mean())
        if spread > 0:
            step = (max(high, 0) - min(low, 0)) / 255
            found[name] = 20 * math.log10(spread / (step / math.sqrt(12)))
    for name in found:
        mode = model.hn["layers"][name]["quantization_params"]["precision_mode"]
        found[name] += _GAIN_OF_16_BITS * mode.endswith("a16") - _COST_OF_4_BITS * ("w4" in mode)
    return found


def _range(hn, statements, name, rows):
    bounds = rows.min(), rows.max()
    for line in (x for x in statements if x.args[:1] == ["activation_clipping"]):
        if name in _network.select(hn, line.options.get("layers", "{*}")):
            given = line.options.get("clipping_values", [0, 100])
            bounds = given if line.options.get("mode") == "manual" else np.percentile(rows, given)
    return bounds


def at_head(model, by_layer, head, usual):
    """Add the noise of the harmful layers before a head to its usual SNR."""
    harmful = [by_layer[x] for x in leading_to(model, head) if by_layer.get(x, _USUAL_DB) < _HARMLESS_DB]
    return -10 * math.log10(sum(10 ** (-snr / 10) for snr in (usual, *harmful))) if harmful else usual


def leading_to(model, head):
    found, waiting = set(), [head]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += model.native_hn["layers"][name]["input"]
    return sorted(found)
