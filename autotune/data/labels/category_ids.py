"""Detectors such as DETR number a class by its COCO category id, and leave the unused ids empty."""

from __future__ import annotations

from collections.abc import Sequence

_UNUSED_IN_COCO = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_COCO_IDS = [number for number in range(1, 91) if number not in _UNUSED_IN_COCO]


def ids_of(names: Sequence[str], stated: Sequence[int]) -> Sequence[int]:
    """Return each class's id, or none. YOLO labels state no ids, but those of COCO's 80 classes are known."""
    is_coco = len(names) == len(_COCO_IDS) and (names[0], names[-1]) == ("person", "toothbrush")
    return _COCO_IDS if is_coco else stated


def numberings(ids: Sequence[int], classes: int) -> list[list[int]]:
    """List the other numbers that a model with so many classes may give them. It may leave out id 0."""
    shifted = ([each - first for each in ids] for first in (0, 1))
    plain = list(range(len(ids)))
    return [each for each in shifted if each != plain and min(each) >= 0 and max(each) < classes]


def names_at(numbers: Sequence[int], names: Sequence[str], classes: int) -> list[str]:
    """Name all the model's classes."""
    known = dict(zip(numbers, names, strict=True))
    return [known.get(number, "unused") for number in range(classes)]
