"""The kinds of model for which the Model Zoo's scripts have lines of their own."""

from __future__ import annotations

from autotune.model.cuts import Cut
from autotune.model.graph import label
from autotune.model.heads import recognize_head
from autotune.recipe import knobs
from autotune.recipe.remedies import has_attention

_PLAIN_BOX, _BINNED_BOX = 4, 64  # channels of a box map, without and with DFL


def allocator_knobs(cut: Cut | None) -> list[str]:
    """Return the knobs that the Zoo sets for this kind of model. It does so for old and new chips alike."""
    if cut is None:
        return []
    if _has_box_maps(cut, _PLAIN_BOX) or _has_box_maps(cut, _BINNED_BOX) or recognize_head(cut):
        return [knobs.WIDTH_SPLITTER_DEFUSE]
    return [knobs.PARTIAL_ROW_BUFFERS] if has_attention(cut.graph) else []


def has_one_to_one_head(cut: Cut | None) -> bool:
    """Return whether the model ends like YOLO26: boxes without DFL, and the best cells in place of NMS."""
    if cut is None or not _has_box_maps(cut, _PLAIN_BOX):
        return False
    tail = {node.op_type for node in cut.tail_nodes}
    named_so = any("one2one" in label(cut.graph.producers[end]) for end in cut.ends)
    return ("TopK" in tail or named_so) and "NonMaxSuppression" not in tail


def _has_box_maps(cut: Cut, channels: int) -> bool:
    """Return whether several scales each end in a map with these channels, and in another map."""
    by_scale: dict[tuple[int, ...], list[int]] = {}
    for shape in (cut.graph.shapes[end] for end in cut.ends):
        if len(shape) == 4:
            by_scale.setdefault(shape[2:], []).append(shape[1])
    return sum(channels in maps and len(maps) > 1 for maps in by_scale.values()) > 1
