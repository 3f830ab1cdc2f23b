"""The graphs that a search tries: its cuts and its input sizes."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress

import onnx

from autotune.builder.config.loader import Origin
from autotune.builder.config.schema import UNNAMED_CUT
from autotune.builder.recipe import knobs
from autotune.errors import AutotuneError, suggestion
from autotune.findings import Finding
from autotune.model import support
from autotune.model.cuts import cut_at, is_learned, last_layers
from autotune.model.graph import Graph, fold, is_resizable_as_exported, label
from autotune.model.parts import Part
from autotune.model.resize import at_size, stride_of
from autotune.model.runner import CannotRun
from autotune.model.split import describe, end_nodes_of, plan_split, propose
from autotune.runtime.tasks.reading import grid_of
from autotune.runtime.tasks.similarity import is_vector
from autotune.values import Size

Cuts = dict[str, list[str]]
Splits = dict[str, list[Part]]
_SCALES = (1.0, 0.8, 0.65, 0.5)
_SMALLEST_SIDE = 32
_FINEST_HEAD = 8  # the stride of a detector's largest map


def choose_cuts(
    graph: Graph, asked: Cuts | None, start_nodes: list[str], origin: Origin
) -> tuple[Cuts, Splits, list[Finding]]:
    """Return the cuts, the parts of those that are splits, and findings."""
    findings: list[Finding] = []
    if not asked:
        with origin.blame("model"):
            cuts, splits = _proposed(graph, start_nodes)
    elif picked := _picked_by_name(graph, asked, start_nodes, origin):
        cuts, splits = picked
    else:
        (cuts, findings), splits = _own(graph, asked, start_nodes, origin), {}
        for name, nodes in cuts.items():
            if parts := _in_slices(graph, nodes, start_nodes):
                cuts[name], splits[name] = end_nodes_of(parts), parts
    for parts in splits.values():
        note, warning = describe(graph, parts)
        findings += [Finding("note", note), *([Finding("warning", warning)] if warning else [])]
    return cuts, splits, findings


def _in_slices(graph: Graph, end_nodes: list[str], start_nodes: list[str]) -> list[Part]:
    """Plan the parts of a cut that starts at a batch. Any other cut has none."""
    cut = cut_at(graph, end_nodes, start_nodes)
    if all(graph.shapes[name][:1] in ((), (1,)) for name in cut.starts):
        return []
    return plan_split(graph, set(map(label, graph.nodes)) - set(map(label, cut.body_nodes)))


def _own(graph: Graph, asked: Cuts, start_nodes: list[str], origin: Origin) -> tuple[Cuts, list[Finding]]:
    cuts, findings = Cuts(), []
    for name, nodes in asked.items():
        key = ("space", knobs.END_NODES) if name == UNNAMED_CUT else ("space", knobs.END_NODES, name)
        labels = []
        for index, node in enumerate(nodes):
            with origin.blame(*key, index):
                labels.append(label(graph.node(node)))
        with origin.blame(*key):
            cut = cut_at(graph, nodes, start_nodes)
        if twin := next((other for other, theirs in cuts.items() if set(theirs) == set(labels)), None):
            findings.append(Finding("note", f"end_nodes {name} is the same as {twin}, and is tried once."))
            continue
        cuts[name] = list(dict.fromkeys(labels))
        if left := sum(is_learned(graph, node) for node in cut.tail_nodes):
            warning = (
                f"end_nodes {name} leaves {left} learned layers to the host. Its FPS does not count them."
            )
            findings.append(Finding("warning", warning))
    return cuts, findings


def _proposed(graph: Graph, start_nodes: list[str]) -> tuple[Cuts, Splits]:
    cuts, splits = propose(graph, start_nodes)
    if cuts:
        return cuts, splits
    reasons = "".join(f" {reason}" for reason in support.node_warnings(graph, graph.nodes))
    raise AutotuneError(
        f"No end nodes keep every learned layer and avoid what the DFC refuses, and no part of the model is "
        f"worth a HEF, so the chip will not help.{reasons} "
        "Name start_nodes and space.end_nodes in a search file."
    )


def _picked_by_name(
    graph: Graph, asked: Cuts, start_nodes: list[str], origin: Origin
) -> tuple[Cuts, Splits] | None:
    """`end_nodes: [heads, outputs]` names cuts as `inspect` shows them, unless nodes have those names."""
    names = asked.get(UNNAMED_CUT, []) if len(asked) == 1 else []
    nodes = [label(node) for node in graph.nodes]
    if not names or set(names) & {*nodes, *graph.producers}:
        return None
    proposed, splits = propose(graph, start_nodes)
    for index, name in enumerate(names):
        if name.lower() not in proposed:
            hint = suggestion(name, ["auto", *proposed, *nodes]) or " `autotune inspect` lists usable ones."
            with origin.blame("space", knobs.END_NODES, index):
                raise AutotuneError(f"The model has no node '{name}'.{hint}")
    cuts = {name.lower(): proposed[name.lower()] for name in names}
    return cuts, {name: parts for name, parts in splits.items() if name in cuts}


def photo_aspect(photos: Sequence[Size]) -> float:
    """Width over height."""
    return statistics.median(photo.width / photo.height for photo in photos)


def default_sizes(native: Size, stride: int, aspect: float | None) -> list[Size]:
    """Smaller copies of the native size and, with `aspect`, the rectangle that a photo fills in each."""
    step = max(stride, 8)
    sizes = [native]
    for scale in _SCALES:
        box = (
            Size(*(max(step, round(side * scale / step) * step) for side in native)) if scale < 1 else native
        )
        sizes.append(box)
        if aspect:
            filled = (min(box.height, box.width / aspect), min(box.width, box.height * aspect))
            sizes.append(Size(*(math.ceil(side / step - 1e-6) * step for side in filled)))
    smaller = (size for size in sizes if math.prod(size) < math.prod(native) and min(size) >= _SMALLEST_SIDE)
    return list(dict.fromkeys([native, *smaller]))


def like_native(size: Size, native: Size, stride: int) -> Size:
    """Return the nearest size that is as far off the stride as the native one, which a padded model needs."""
    steps = (round((own - side) / stride) for side, own in zip(size, native, strict=True))
    return Size(
        *(max(own - n * stride, own % stride or stride) for own, n in zip(native, steps, strict=True))
    )


def _drops_cells(graph: Graph) -> bool:
    """Return whether a head leaves out the part of a cell at the edge. The decoders count that cell."""
    size, heads = graph.size, (graph.shapes.get(node.output[0], ()) for node in last_layers(graph))
    if size is None or all(is_vector(graph.shapes.get(name, ())) for name in graph.outputs):
        return False
    for grid in (shape[2:] for shape in heads if len(shape) == 4):
        pixels, cells = max(zip(size, grid, strict=True))
        stride = 2 ** round(math.log2(pixels / cells))
        if stride >= _FINEST_HEAD and grid != grid_of(size, stride) and max(grid) > 1:
            return True
    return False


def can_take(graph: Graph, size: Size) -> bool:
    try:
        return _drops_cells(at_size(graph, size)) <= _drops_cells(graph)
    except AutotuneError:
        return False


def resized(graph: Graph, size: Size) -> Graph:
    """Return the graph at any size at which it is valid. Otherwise, name sizes near it that are."""
    try:
        result = at_size(graph, size)
    except AutotuneError:
        _refuse_for_nearby(graph, size)
        raise
    if _drops_cells(result) > _drops_cells(graph):
        _refuse_for_nearby(graph, size)
    return result


def folded(model: onnx.ModelProto, size: Size | None) -> Graph:
    """Fold a model. If a dynamic one does not work at this size, ask for another."""
    if not (size and is_resizable_as_exported(model)):
        return fold(model, size)
    on_any_stride = Size(*(math.ceil(side / 128) * 128 for side in size))
    try:
        graph = fold(model, size)
    except CannotRun as error:
        with suppress(CannotRun):
            _refuse_for_nearby(fold(model, on_any_stride), size)
        raise AutotuneError(
            f"The model's input size is dynamic, and it does not run at {size} (height x width). Give the "
            f"size that it was trained at with --resolution HxW. onnxruntime says: {error.reason}"
        ) from None
    if _drops_cells(graph):
        with suppress(CannotRun):
            return resized(fold(model, on_any_stride), size)
    return graph


def _refuse_for_nearby(graph: Graph, size: Size) -> None:
    stride = stride_of(graph)
    near = [
        Size(*(max(1, nearest(side / stride)) * stride for side in size))
        for nearest in (math.floor, math.ceil)
    ]
    near.append(like_native(size, graph.size or size, stride))
    valid = [each for each in dict.fromkeys(near) if each != size and can_take(graph, each)]
    if offers := " or ".join(map(str, valid)):
        is_off = any(side % stride for side in size)
        fault = f"is off the model's stride of {stride}" if is_off else "does not fit the model's padding"
        raise AutotuneError(f"{size} (height x width) {fault}. Use {offers}.") from None


def orientation_warning(size: Size, aspect: float) -> str | None:
    if (
        size.height == size.width
        or abs(math.log(aspect)) < 0.05
        or (size.width > size.height) == (aspect > 1)
    ):
        return None
    ours, theirs = ("portrait", "landscape") if aspect > 1 else ("landscape", "portrait")
    return (
        f"{size} is {ours}, since a resolution is height x width, but the photos are {theirs}. "
        f"Did you mean {size.width}x{size.height}?"
    )
