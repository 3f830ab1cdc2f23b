"""The rewrites, in the order in which they are applied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx

from autotune.model.graph import Graph
from autotune.model.rewrites import choices, quantized, shuffles, wrappers
from autotune.model.rewrites.editing import Rule


@dataclass(frozen=True)
class Rewrite:
    name: str
    note: str
    rule: Rule | None = None  # for one node at a time
    everywhere: bool = False  # also after the last learned layer, where the host can run any node
    is_exact: bool = True
    whole: Callable[[Graph], onnx.ModelProto | None] | None = None  # for the model at once


HALF_PRECISION = Rewrite("half_precision", "The model is in half precision, and is widened to float32.")
WRAPPER = Rewrite(
    "wrapper",
    "The model now ends at its table of boxes, without the steps that its exporter put behind it. To keep "
    "them, set outputs.layout: unknown.",
    whole=wrappers.without_wrapper,
)
_TABLE = (
    HALF_PRECISION,
    Rewrite(
        "qdq",
        "The model's QuantizeLinear and DequantizeLinear nodes are stripped, since the DFC quantizes it "
        "again. Its activations are no longer rounded, so its outputs change a little. The float original is "
        "a better start.",
        quantized.without_pair,
        everywhere=True,
        is_exact=False,
    ),
    Rewrite(
        "fixed_branches", "An If that always takes one branch becomes that branch.", choices.taken_branch
    ),
    Rewrite("nan_guards", "Guards against NaN and infinity are removed.", choices.without_nan_guard),
    Rewrite("constant_masks", "A Where with a constant mask becomes Mul and Add.", choices.mask_as_product),
    Rewrite(
        "where_activations",
        "A Where that is a maximum, a minimum or a leaky Relu becomes an activation.",
        choices.where_as_activation,
    ),
    Rewrite("top_1", "A TopK of the largest channel becomes ReduceMax.", choices.top_1_as_maximum),
    Rewrite(
        "channel_shuffles",
        "Channels that are shuffled over the batch axis, or by GatherElements, are picked directly.",
        shuffles.as_channel_picks,
    ),
    WRAPPER,
)
REWRITES = {rewrite.name: rewrite for rewrite in _TABLE}
