"""Masks and oriented boxes: COCO's run lengths, and the overlap of polygons."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from autotune.tasks.base import Array
from autotune.tasks.rotated import exact_overlaps
from autotune.values import Size


def cells(pixels: int, grid: int) -> Array:
    """Return the grid cell that holds each pixel's centre, along one side of the photo."""
    return (2 * np.arange(pixels) + 1) * grid // (2 * pixels)


def run_lengths(mask: Array, size: Size) -> Any:
    """Encode a mask as if its grid were enlarged to the photo. Enlarging it is slow for a large photo."""
    from pycocotools import mask as coco

    edges = np.diff(mask.T.astype(bool), axis=1, prepend=False, append=False)
    columns, rows = np.nonzero(edges[cells(size.width, mask.shape[1])])
    tops = np.searchsorted(cells(size.height, len(mask)), rows)
    places, times = np.unique(columns * size.height + tops, return_counts=True)
    counts = np.diff(places[times % 2 == 1], prepend=0, append=size.height * size.width)
    return coco.frPyObjects({"size": list(size), "counts": np.trim_zeros(counts, "b").tolist()}, *size)


def labelled_mask(label: Any, size: Size) -> Any:
    """Encode a label's polygons or run lengths at the photo's size. Return None if it has no outline."""
    from pycocotools import mask as coco

    if isinstance(label, Mapping):
        encoded = (
            label if isinstance(label["counts"], str | bytes) else coco.frPyObjects(label, *label["size"])
        )
        return encoded if tuple(label["size"]) == size else run_lengths(coco.decode(encoded), size)
    polygons = [
        np.ravel(points).tolist() for points in (() if label is None else label) if np.size(points) >= 6
    ]
    return coco.merge(coco.frPyObjects(polygons, *size)) if polygons else None


def polygon_overlaps(found: Array, truth: Array, crowd: Array) -> Array:
    """Return the IoU of every pair of oriented boxes. Against a crowd, it is the share that lies inside."""
    overlaps = np.zeros((len(found), len(truth)))
    lows = np.maximum(found.min(axis=1)[:, None], truth.min(axis=1))
    highs = np.minimum(found.max(axis=1)[:, None], truth.max(axis=1))
    rows, columns = np.nonzero((highs > lows).all(axis=-1))
    overlaps[rows, columns] = exact_overlaps(found[rows], truth[columns], crowd[columns])
    return overlaps
