"""Reading the DFC's noise analysis: which layers are suspects."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from autotune.alls.retarget import Layers
from autotune.diagnosis.explanation import LOW_SNR_DB
from autotune.quantization.groups import ATTENTION

_FENCE = 1.5  # interquartile ranges below the first quartile


def suspects(snr_db: Mapping[str, float], layers: Layers) -> dict[str, float]:
    """Return the SNR of each suspect by its ONNX node, worst first. The rule is Hailo's diagnostic tool's."""
    inner = (name for name, layer in layers.items() if layer.type not in ("input_layer", "output_layer"))
    known = {name: snr_db[name] for name in inner if name in snr_db and layers[name].nodes}
    if not known:
        return {}
    low, high = np.percentile(list(known.values()), [25, 75])
    feeding = {name for layer in layers.values() if layer.type in ATTENTION for name in layer.inputs}
    found: dict[str, float] = {}
    for name in sorted(known, key=known.__getitem__):
        if name in feeding or layers[name].type in ATTENTION:
            continue
        if known[name] <= LOW_SNR_DB or known[name] < low - _FENCE * (high - low):
            found.setdefault(layers[name].nodes[0], known[name])
    return found
