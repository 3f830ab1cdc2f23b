"""Class names and numbers, as they are shown and as they are matched to a model's."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

_UNPRINTABLE = re.compile(r"(\x1b\[[\d;]*m|[\s\x00-\x1f\x7f-\x9f\ud800-\udfff])+")
_UNUSED_IN_COCO = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_COCO_IDS = [number for number in range(1, 91) if number not in _UNUSED_IN_COCO]
Ids = Sequence[Sequence[int]]  # each entry gives every class an id


def class_names(written: Iterable[object]) -> list[str]:
    """Return each name as one line of plain text. A class without a name gets its number."""
    lines = (_UNPRINTABLE.sub(" ", "" if name is None else str(name)).strip() for name in written)
    return [line or str(number) for number, line in enumerate(lines)]


def numbers_by_name(labelled: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the number in `names` of each class of the labels, or None where its name does not tell."""
    mine, theirs = ([folded(re.sub(r"[\s_-]+", " ", name)) for name in each] for each in (labelled, names))
    numbers: list[int | None] = []
    for number, name in enumerate(mine):
        if name and theirs[number : number + 1] == [name]:  # ImageNet has some names twice
            numbers.append(number)
        else:
            numbers.append(theirs.index(name) if name and theirs.count(name) == 1 else None)
    return numbers


def folded(name: str) -> str:
    """Remove what differs between systems: the letter case, and how an accent is stored."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def possible_ids(names: Sequence[str], stated: Sequence[int]) -> Ids:
    """YOLO labels state no ids, but those of COCO's 80 classes are known."""
    is_coco = len(names) == len(_COCO_IDS) and (names[0], names[-1]) == ("person", "toothbrush")
    return [*[stated] * bool(stated), *[_COCO_IDS] * is_coco]


def numberings(ids: Ids, classes: int) -> list[list[int]]:
    """List the other numbers that a model with so many classes may give them. It may leave out id 0."""
    if classes == len(_COCO_IDS):  # COCO without gaps, whose first 11 classes would seem to fit
        return []
    return [
        numbers
        for each in ids
        for first in (0, 1)
        if classes + first - 1 in (max(each), _COCO_IDS[-1])  # the id of the model's last class
        and (numbers := [number - first for number in each]) != list(range(len(each)))
        and 0 <= min(numbers) <= max(numbers) < classes
    ]


def names_at(numbers: Sequence[int], names: Sequence[str], classes: int) -> list[str]:
    """List the names in the model's order. A class that the labels lack has an empty one."""
    known = dict(zip(numbers, names, strict=True))
    return [known.get(number, "") for number in range(classes)]
