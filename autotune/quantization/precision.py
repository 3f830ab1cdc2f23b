"""How a model is quantized, as far as a recipe and its script say so without a parse."""

from __future__ import annotations

from dataclasses import dataclass

PERCENTILES = (0.01, 99.99)


@dataclass(frozen=True)
class Precision:
    """A layer is named by one of its ONNX nodes. A glob such as `{conv*}` names every layer of a type."""

    layers_16bit: tuple[str, ...] = ()
    layers_4bit: tuple[str, ...] = ()
    share_4bit: float = 0  # the largest layers fill what the named ones leave of it
    layers_clipped: tuple[str, ...] = ()
    outputs_16bit: tuple[str, ...] = ()  # end nodes
    equalize: bool = False
    correct_bias: bool = False
