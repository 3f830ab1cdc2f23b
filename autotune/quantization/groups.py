"""Which layers must get 16 bits together."""

from __future__ import annotations

from autotune.quantization.layers import FIXED_WIDTH, Layer, Link, Network

_RAISED_BY_THE_ZOO = ("conv", "dw", "ew_add")
ATTENTION = ("matmul", "softmax")  # 16 bits next to these have crashed the DFC


def can_raise(network: Network, layer: Layer) -> bool:
    readers = (reader for name in layer.outputs for reader in network.link_of[name].readers)
    return layer.type in _RAISED_BY_THE_ZOO and not any(reader.type in ATTENTION for reader in readers)


def at_fault(network: Network, layer: Layer) -> Layer | None:
    """Find the layer to raise against the rounding in this one: itself, or else a neighbour."""
    links = [network.link_of[name] for name in layer.outputs]
    near = [layer, *(each for link in links for each in (*link.writers, *link.readers))]
    return next((each for each in near if can_raise(network, each)), None)


def group_of(network: Network, layer: Layer, has_nms: bool) -> list[Layer]:
    """List the layer with all that must be raised with it. The list is empty if that is not legal.

    The DFC changes the width itself at the group's edge, so the neighbours' own neighbours stay out.
    """
    written = [network.link_of[name] for name in layer.outputs]
    group = {layer, *(reader for link in written for reader in link.readers)}
    touched = [
        *layer.inputs,
        *layer.outputs,
        *(name for each in group if each.type == "ew_add" for name in each.outputs),
    ]
    for link in (network.link_of[name] for name in touched if name in network.link_of):
        if _has_fixed_width(link):
            group.update(link.writers, link.readers)
    group.update([each for each in network.layers if _lies_inside(network, each, group)])
    group = {each for each in group if can_raise(network, each)}
    heads = {head for name in network.cut.ends for head in network.link_of[name].writers}
    if has_nms and group & heads:  # HailoRT refuses NMS over heads of mixed widths
        if not all(can_raise(network, head) for head in heads):
            return []
        group |= heads
    return [each for each in network.layers if each in group]


def _has_fixed_width(link: Link) -> bool:
    return any(mover.type in FIXED_WIDTH for mover in link.movers)


def _lies_inside(network: Network, layer: Layer, group: set[Layer]) -> bool:
    before = [
        each for name in layer.inputs if name in network.link_of for each in network.link_of[name].writers
    ]
    after = [each for name in layer.outputs for each in network.link_of[name].readers]
    return bool(before and after) and group.issuperset(before + after)
