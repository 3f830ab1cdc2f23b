"""Constants that depend on the input size: deriving them anew, and finding those that cannot be."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from onnx import NodeProto

from autotune.model.graph import Graph, Shape, attribute, reads
from autotune.runtime.tasks.base import Array

Grid = tuple[int, ...]  # a feature map's height and width
_WIDEST_WINDOW = 24  # an axis up to this long may be an attention window, which keeps its size
WINDOW_OPS = ("Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool")
_INDEXING_OPS = ("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND")
_MOST_ADAPTIVE_BINS = 8


class Unsure(Exception):
    """The resolution cannot be changed safely at this node."""


def _axis_groups(source: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the smallest groups of source and target axes that contain the same elements."""
    left = [axis for axis, extent in enumerate(source) if extent > 1]
    right = [axis for axis, extent in enumerate(target) if extent > 1]
    while left:
        taken, given = [left.pop(0)], [right.pop(0)]
        while difference := math.prod(source[a] for a in taken) - math.prod(target[a] for a in given):
            if difference < 0:
                taken.append(left.pop(0))
            else:
                given.append(right.pop(0))
        yield taken, given


def reshape_target(old_in: Shape, new_in: Shape, old_out: Shape, grids: Mapping[Grid, Grid]) -> Shape:
    target = list(old_out)
    for taken, given in _axis_groups(old_in, old_out):
        if all(old_in[axis] == new_in[axis] for axis in taken):
            continue
        total, last = math.prod(new_in[axis] for axis in taken), taken[-1]
        # Channels that hold several anchors' values are cut into rows, and the row's length stays.
        if (
            len(taken) > 2 == len(given)
            and old_in[last] == new_in[last]
            and not old_in[last] % old_out[given[1]]
        ):
            total //= old_out[given.pop()]
        for axis, extent in zip(given, _split(tuple(old_out[a] for a in given), total, grids), strict=True):
            target[axis] = extent
    if math.prod(target) != math.prod(new_in):
        raise Unsure("it flattens a map that was a single cell")
    return tuple(target)


def _split(old: Shape, total: int, grids: Mapping[Grid, Grid]) -> Shape:
    """Divide `total` elements among axes that had the extents `old`."""
    if len(old) == 1:
        return (total,)
    cells = {math.prod(before): math.prod(after) for before, after in grids.items()}
    as_maps = [(*old[:at], *grids.get(old[at : at + 2], (0,)), *old[at + 2 :]) for at in range(len(old) - 1)]
    as_cells = [(*old[:at], cells.get(extent, 0), *old[at + 1 :]) for at, extent in enumerate(old)]
    *_, second, longest = sorted(old)
    grown = tuple(total * extent // math.prod(old) if extent == longest else extent for extent in old)
    for guesses in (as_maps, as_cells, [grown] * (second <= 4 and longest > _WIDEST_WINDOW)):
        fitting = {guess for guess in guesses if math.prod(guess) == total}
        if len(fitting) == 1:
            return fitting.pop()
        if fitting:
            break
    extents = "x".join(map(str, old))
    raise Unsure(f"it splits positions into {extents}, and any of those could depend on the resolution")


def decoding_constant(values: Array, axis: int, extent: int, levels: Sequence[tuple[Grid, Grid]]) -> Array:
    """Recompute anchor points or strides, with `extent` entries along `axis`.

    They are regenerated only if they are exactly linear in a cell's row and column, in whole steps.
    """
    rows = np.moveaxis(values, axis, 0)
    line: tuple[Grid, Grid] = ((1, len(rows)), (1, extent))
    found = []
    for layout in (list(levels), list(levels)[::-1], *([level] for level in levels), [line]):
        before, after = [math.prod(old) for old, _ in layout], [math.prod(new) for _, new in layout]
        if (sum(before), sum(after)) == (len(rows), extent):
            parts = np.split(rows.reshape(len(rows), -1), np.cumsum(before)[:-1])
            extended = [_extend(part, *grids) for part, grids in zip(parts, layout, strict=True)]
            exact = [part for part in extended if part is not None]
            found += [np.concatenate(exact)] if len(exact) == len(layout) else []
    if not found or any(not np.allclose(other, found[0]) for other in found):
        raise Unsure(
            "its constant has one entry per position, but is not a regular grid of anchor points or strides"
        )
    return np.moveaxis(found[0].reshape(extent, *rows.shape[1:]), 0, axis).astype(values.dtype)


def _extend(cells: Array, old: Grid, new: Grid) -> Array | None:
    table = cells.reshape(*old, -1).astype(np.float64)
    if any(before == 1 < after for before, after in zip(old, new, strict=True)):
        return None
    origin = table[0, 0]
    down = (table[min(1, old[0] - 1), 0] - origin).round()
    across = (table[0, min(1, old[1] - 1)] - origin).round()

    def on(grid: Grid) -> Array:
        row, column = np.indices(grid).reshape(2, -1, 1)
        return np.asarray(origin + row * down + column * across)

    # Coordinates that start away from the corner, and fixed values below 1, are relative to the size.
    step, distance = down + across, np.abs(origin)
    relative = np.where(step != 0, distance > step, (distance > 0) & (distance < 1) & (distance != 0.5))
    return on(new) if np.allclose(on(old), cells, rtol=0, atol=1e-4) and not relative.any() else None


@dataclass
class SizeChange:
    """Each tensor's old and new shape, for the nodes visited so far."""

    graph: Graph
    old: dict[str, Shape]
    new: dict[str, Shape]
    grids: dict[Grid, Grid]  # every feature map that changed
    positions: set[str] = field(default_factory=set)  # tensors that hold indices along a resized axis

    def changed(self, name: str) -> list[int]:
        pairs = zip(self.old.get(name, ()), self.new.get(name, ()), strict=True)
        return [axis for axis, (before, after) in enumerate(pairs) if before != after]

    def maps_in(self, name: str, *, turned: bool = False) -> list[Grid]:
        """Return the pairs of adjacent axes that changed like a feature map's height and width."""
        pairs = zip(pairwise(self.old.get(name, ())), pairwise(self.new.get(name, ())), strict=True)
        return [old for old, new in pairs if self.grids.get(old) == (new[::-1] if turned else new)]


def _is_among(value: Array, numbers: Iterable[float]) -> bool:
    """Return whether a scalar, or each coordinate of a point or box, is one of the numbers."""
    if not 0 < value.size <= 4 or value.dtype.kind != "f":
        return False
    return bool(np.isclose(value.reshape(-1, 1), list(numbers), rtol=1e-4, atol=0).any(axis=1).all())


def check_factor(change: SizeChange, node: NodeProto, value: Array, *, in_tail: bool) -> None:
    """Refuse an element-wise node's constant that an export may have computed from a size."""
    if change.positions.intersection(node.input):
        raise Unsure("it turns a position into a row or column with a fixed number")
    sides = [side - less for side in change.graph.size or () for less in (0, 1) if side > 32]
    if in_tail and _is_among(value, [*sides, *(factor / side for side in sides for factor in (1, 2))]):
        raise Unsure("its constant looks like the input resolution")
    counts = [cells for cells in map(math.prod, change.grids) if cells > 16]
    if in_tail:
        counts += [side for grid in change.grids for side in grid if side > 2]
    divisors: dict[str, Iterable[float]] = {"Div": counts, "Mul": [1 / count for count in counts]}
    if _is_among(value, divisors.get(node.op_type, ())):
        raise Unsure("it divides by what looks like the size of a feature map")


def check_variable(change: SizeChange, node: NodeProto) -> None:
    """Refuse any sign of the old resolution in a node whose shape is unknown, as after NMS."""
    if any(entry.HasField("g") for entry in node.attribute) and any(map(change.changed, reads(node))):
        raise Unsure("its branches may contain the old resolution")
    extents = {change.old[name][axis] for name in change.old for axis in change.changed(name)} - {1, 2, 3, 4}
    for value in (v for name in node.input if (v := change.graph.value(name)) is not None):
        numbers = value.ravel()[:8].tolist() if value.dtype.kind == "i" else []
        if node.op_type != "NonMaxSuppression" and extents.intersection([*value.shape, *numbers]):
            raise Unsure("its constant may contain the number of positions")
        check_factor(change, node, value, in_tail=True)


def check_lookup(change: SizeChange, node: NodeProto) -> None:
    if node.op_type not in _INDEXING_OPS:
        return
    table, indices = node.input[:2]
    if table in change.graph.constants and indices in change.positions:
        raise Unsure("it looks up positions in a table made for one resolution")
    changed = change.changed(table)
    if changed and indices in change.graph.constants:
        along_axis = int(attribute(node, "axis", 0)) % len(change.old[table]) in changed
        if along_axis or node.op_type != "Gather":
            raise Unsure("it picks fixed positions")


def check_operator(change: SizeChange, node: NodeProto) -> None:
    """Refuse a node that splits, sums or applies weights by position."""
    graph, source, op = change.graph, node.input[0], node.op_type
    changed, rank = change.changed(source), len(change.old.get(source, ()))
    if not changed:
        return
    if op in ("Gemm", "MatMul") and node.input[1] in graph.constants and rank - 1 in changed:
        raise Unsure("it is a dense layer over a flattened map, so its weights fit one resolution only")
    if op == "Split" and int(attribute(node, "axis", 0)) % rank in changed:
        raise Unsure("it picks fixed positions")
    if "Sequence" in op:
        raise Unsure("the shapes in a sequence cannot be inferred")
    if op == "GridSample":
        raise Unsure("its sampling points are scaled to one resolution")
    if op == "ReduceSum":
        given = graph.value(node.input[1]) if len(node.input) > 1 else None
        if set(changed).intersection(
            (attribute(node, "axes", range(rank)) if given is None else given) % rank
        ):
            raise Unsure("it sums over positions, and a later constant may contain their number")
    if op == "TopK" and int(attribute(node, "axis", -1)) % rank in changed:
        kept = next(change.old[name] for name in node.output if name in change.old)
        if kept == change.old[source]:
            raise Unsure("it keeps every position, so its count may depend on the resolution")
    if op in WINDOW_OPS:
        _check_window(node, change.old[source], change.old[node.output[0]], changed)


def _check_window(node: NodeProto, before: Shape, after: Shape, changed: list[int]) -> None:
    if any(after[axis] == 1 < before[axis] for axis in changed):
        raise Unsure("its fixed window covers the whole map, and may be global pooling")
    if not node.op_type.endswith("Pool") or attribute(node, "pads", [0]).any():
        return
    kernel, strides = attribute(node, "kernel_shape").max(), attribute(node, "strides", [1]).max()
    # Windows of 2, and overlapping max pooling, are ordinary downsampling.
    odd_window = kernel != 2 and (node.op_type != "MaxPool" or kernel == strides)
    if odd_window and max(after[2:]) <= _MOST_ADAPTIVE_BINS:
        raise Unsure("its fixed window may be adaptive pooling")
