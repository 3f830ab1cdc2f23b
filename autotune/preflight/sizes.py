"""The input sizes that a search tries."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress

import onnx

from autotune.errors import AutotuneError
from autotune.model.cuts import last_layers
from autotune.model.graph import Graph, fold, is_resizable_as_exported
from autotune.model.resize import at_size, stride_of
from autotune.model.runtime import CannotRun
from autotune.tasks.grids import grid_of
from autotune.tasks.similarity import is_vector
from autotune.values import Size

_SCALES = (1.0, 0.8, 0.65, 0.5)
_SMALLEST_SIDE = 32
_FINEST_HEAD = 8  # the stride of a detector's largest map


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
