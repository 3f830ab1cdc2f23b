"""A prediction as plain values for JSON, in the photo's pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autotune.runtime.tasks.base import Array, Prediction, Tensors, are_chances, softmax
from autotune.values import Size

Item = dict[str, Any]
Label = Callable[[int], str]
_TOP_CLASSES = 5
_MOST_VALUES = 8192  # that are printed of one output


def objects(prediction: Prediction, photo: Size, label: Label, min_score: float) -> list[Item]:
    """List a detector's objects, best first."""
    found, parts, scale = [], prediction.parts, [photo.width, photo.height]
    for row in np.argsort(-prediction.values[:, 4], kind="stable"):
        *box, score, number = prediction.values[row]
        if score < min_score:
            break
        item = {"box": _rounded(np.multiply(box, scale * 2), 2), **_named(int(number), label, score=score)}
        if "keypoints" in parts:
            item["keypoints"] = _rounded(parts["keypoints"][row] * [*scale, 1], 2)
        if "corners" in parts:
            item["corners"] = _rounded(parts["corners"][row] * scale, 2)
        if "masks" in parts:
            item["mask"] = run_lengths(parts["masks"][row])
        found.append(item)
    return found


def top_classes(prediction: Prediction, label: Label) -> list[Item]:
    scores = prediction.values if are_chances(prediction.values) else softmax(prediction.values)
    best = np.argsort(-scores, kind="stable")[:_TOP_CLASSES]
    return [_named(int(number), label, score=scores[number]) for number in best]


def regions(prediction: Prediction, label: Label) -> list[Item]:
    """List the classes of a semantic map, with the largest first."""
    classes = prediction.parts["classes"]
    found = [
        {
            **_named(int(number), label, share=(classes == number).mean()),
            "mask": run_lengths(classes == number),
        }
        for number in np.unique(classes)
    ]
    return sorted(found, key=lambda item: -item["share"])


def summaries(outputs: Tensors) -> dict[str, Item]:
    """Describe each output: by its values, or by their range if they are many."""
    described: dict[str, Item] = {}
    for name, array in outputs.items():
        values = np.nan_to_num(np.asarray(array, np.float32))
        if values.size <= _MOST_VALUES:
            facts: Item = {"values": values.ravel().tolist()}
        else:
            facts = {"min": float(values.min()), "mean": float(values.mean()), "max": float(values.max())}
        described[name] = {"shape": list(values.shape), **facts}
    return described


def run_lengths(mask: Array) -> Item:
    """Encode a mask as COCO's uncompressed RLE: runs down the columns, starting with the zeros."""
    changes = np.flatnonzero(np.diff(mask.ravel("F").astype(np.int8), prepend=0))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def _named(number: int, label: Label, **values: float) -> Item:
    return {
        **{key: _rounded(value, 4) for key, value in values.items()},
        "class": number,
        "label": label(number),
    }


def _rounded(values: Any, digits: int) -> Any:
    return np.asarray(values, np.float64).round(digits).tolist()
