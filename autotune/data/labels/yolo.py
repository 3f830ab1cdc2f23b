"""YOLO labels: for each photo, a text file with a line for each object, or a PNG of class numbers."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from autotune.data import split
from autotune.data.labels import folders
from autotune.data.labels.names import class_names, folded
from autotune.data.split import BadLabel, Split, is_photo
from autotune.errors import AutotuneError
from autotune.files import read_text
from autotune.runtime.tasks.base import Array, Labels
from autotune.values import Size

_OUTSIDE = 0.25  # how far a place may lie outside the photo; pixels lie much further
_FILES_SAMPLED = 50
# Those of CVAT, Darknet, LabelImg and Roboflow.
_NAME_LISTS = ("obj.names", "*.names", "classes.txt", "_darknet.labels")


@dataclass(frozen=True)
class Format:
    """What a data.yaml says about its labels."""

    names: Sequence[str] = ()
    classes: int = 0  # 0 if unknown
    keypoints: tuple[int, int] | None = None  # points, and values for each
    masks_folder: str | None = None
    mask_classes: Mapping[int, int] = field(default_factory=dict)
    sigmas: Sequence[float] = ()  # of the keypoints


def with_labels(split: Split, form: Format) -> Split:
    """Return the split with the labels that lie near its photos, or with a warning if there are none."""
    texts, spare_texts = _files_for(
        split.photos, ".txt", lambda folder: [*_folders(folder, "labels"), folder]
    )
    masks, spare_masks = _files_for(
        split.photos, ".png", lambda folder: _folders(folder, form.masks_folder or "masks")
    )
    if texts and masks and not form.masks_folder and not folders.is_readable(next(iter(masks.values()))):
        masks, spare_masks = {}, []  # only pictures of the labels
    if not texts and not masks:
        folder = split.photos[0].absolute().parent
        sought = _folders(folder, form.masks_folder or "labels")[0]
        example = split.photos[0].with_suffix(".png" if form.masks_folder else ".txt").name
        warning = (
            f"The validation photos have no labels, so accuracy is only estimated. Files such as {example} "
            f"were sought in {sought}{'' if form.masks_folder else f' and {folder}'}."
        )
        return replace(split, class_names=form.names, warnings=[*split.warnings, warning])
    if texts:
        form = _with_names_near(next(iter(texts.values())).parent, form)
    form = replace(form, keypoints=form.keypoints or _keypoint_shape(list(texts.values())[:_FILES_SAMPLED]))
    mapping = form.mask_classes or folders.binary_mapping(list(masks.values())[:_FILES_SAMPLED], form.classes)

    def read(photo: Path, size: Size) -> Labels:
        labels = read_objects(texts.get(photo), size, form) if texts else Labels(size, np.zeros(0, int))
        if not masks:
            return labels
        return replace(labels, class_map=folders.read(masks.get(photo), size, form.classes, mapping))

    return replace(
        split,
        read_labels=read,
        label_files=[*texts.values(), *masks.values()],
        class_names=form.names,
        unlabelled=set(split.photos) - (texts or masks).keys(),
        unused=[*split.unused, *spare_texts, *spare_masks],
    )


def _with_names_near(folder: Path, form: Format) -> Format:
    """Read the list of class names that a labelling tool leaves with the label files, or above them."""
    above = folder.parents[: 2 if "labels" in folder.parts[-2:] else 1]
    found = (sorted(near.glob(name)) for near, name in itertools.product([folder, *above], _NAME_LISTS))
    if not (files := next(filter(None, found), None)):
        return form
    if len(files) > 1 and not form.names:
        raise AutotuneError(f"Both {files[0]} and {files[1].name} list classes. Keep the labels' own list.")
    names = class_names(read_text(files[0], "list of classes", most_bytes=4 << 20).strip().splitlines())
    if names != list(form.names) and sorted(names) == sorted(form.names):
        raise AutotuneError(
            f"{files[0]} has the classes in another order than the data.yaml. Write the order that the "
            "labels use in both, or remove the list."
        )
    return form if form.names else replace(form, names=names, classes=len(names))


def _folders(photo_folder: Path, name: str) -> list[Path]:
    """List where a folder's labels may be. First is Ultralytics' rule: `name` for the last `images`."""
    parts, name = photo_folder.parts, str(split.as_written(name))
    swapped = [
        Path(*parts[:at], name, *parts[at + 1 :])
        for at in reversed(range(len(parts)))
        if parts[at].lower() == "images"
    ]
    return [*swapped[:1], photo_folder.parent / name, photo_folder / name]


def _files_for(
    photos: Sequence[Path], suffix: str, folders_for: Callable[[Path], list[Path]]
) -> tuple[dict[Path, Path], list[Path]]:
    """Pair photos with the files of the same name, from the first folder that has any.

    Also return the files there that belong to no photo, and those that were left in a later folder.
    """
    by_folder: dict[Path, list[Path]] = {}
    for photo in photos:
        by_folder.setdefault(photo.parent, []).append(photo)
    pairs, spare = dict[Path, Path](), set[Path]()
    for parent, members in by_folder.items():
        neighbours = {*members, *filter(is_photo, parent.iterdir())}  # a list may name only some of them
        for folder in filter(None, map(split.existing, folders_for(Path(os.path.abspath(parent))))):
            files = [file for file in sorted(folder.glob("[!.]*")) if file.suffix.lower() == suffix]
            paired = _paired(neighbours, files)
            found = {photo: paired[photo] for photo in members if photo in paired}
            if not pairs.keys().isdisjoint(members):
                spare |= {file for photo, file in found.items() if photo not in pairs}
            elif found:
                pairs |= found
                spare |= set(files) - set(paired.values())
    spare -= set(pairs.values())  # several folders of photos may share one of labels
    return pairs, sorted(file for file in spare if not any(map(file.match, _NAME_LISTS)))


def _paired(photos: set[Path], files: Sequence[Path]) -> dict[Path, Path]:
    """Pair equal names first. Of the rest, IMG_1.png also takes img_1.txt or IMG_1.png.txt."""
    by_stem = {file.stem: file for file in files}
    pairs = {photo: by_stem[photo.stem] for photo in photos if photo.stem in by_stem}
    alike: dict[str, list[Path]] = {}
    for file in set(files) - set(pairs.values()):
        alike.setdefault(folded(file.stem), []).append(file)
    for photo in photos - pairs.keys():
        if len(found := alike.get(folded(photo.stem)) or alike.get(folded(photo.name), [])) == 1:
            pairs[photo] = found[0]
    return pairs


def _rows(file: Path) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Yield each line's place and numbers."""
    text = read_text(file, "label file", most_bytes=64 << 20)
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.partition("#")[0].strip("\ufeff\x1a").split():
            yield (place := f"{file}:{number}"), tuple(_number(word, place) for word in words)


def _number(word: str, place: str) -> float:
    try:
        if math.isfinite(value := float(word)):
            return value
    except ValueError:
        pass
    if re.fullmatch(r"-?\d+,\d+", word):
        raise BadLabel(f"{place}: '{word}' has a decimal comma. Write {word.replace(',', '.')}.")
    raise BadLabel(
        f"{place}: '{word[:40]}' is not a number. Write the class number and then the coordinates, with "
        "spaces between them, as in `0 0.5 0.5 0.2 0.3`."
    )


def _keypoint_shape(files: Sequence[Path]) -> tuple[int, int] | None:
    """Recognize keypoints without a kpt_shape: after the box, every third value is a visibility."""
    rows: list[tuple[float, ...]] = []
    for file in files:
        with suppress(BadLabel):  # it is reported with its photo
            rows += [row for _, row in _rows(file)]
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < 8 or (len(rows[0]) - 5) % 3:
        return None
    return ((len(rows[0]) - 5) // 3, 3) if all(set(row[7::3]) <= {0, 1, 2} for row in rows) else None


def read_objects(file: Path | None, size: Size, form: Format) -> Labels:
    """Read a label file. No file means a photo without objects."""
    # Ultralytics also counts a repeated line once.
    rows = {row: place for place, row in _rows(file)} if file else {}
    classes, boxes, outlines, keypoints = [], [], list[Array | None](), []
    for row, place in rows.items():
        _check_line(row, form, place)
        values = np.array(row[1:])
        classes.append(int(row[0]))
        if form.keypoints or len(values) == 4:
            centre, sides = _fractions(values[:4], size, place).reshape(2, 2)
            if sides.min() < 0:
                raise BadLabel(f"{place}: the box has a negative size. Write centre x, y, width, height.")
            boxes.append([*(centre - sides / 2), *(centre + sides / 2)])
            outlines.append(None)
        else:
            outlines.append(points := _fractions(values, size, place).reshape(-1, 2))
            boxes.append([*points.min(0), *points.max(0)])
        if form.keypoints:
            keypoints.append(_keypoints(values[4:].reshape(form.keypoints), size, place))
    are_oriented = all(points is not None and len(points) == 4 for points in outlines)
    return Labels(
        size,
        np.array(classes, int),
        np.array(boxes, float).reshape(-1, 4).clip(0, 1),
        masks=[None if points is None else [(points * size[::-1]).ravel().tolist()] for points in outlines],
        keypoints=np.array(keypoints).reshape(-1, form.keypoints[0], 3) if form.keypoints else None,
        corners=np.array(outlines, float).reshape(-1, 4, 2) if are_oriented else None,
        sigmas=np.array(form.sigmas) if form.sigmas else None,
    )


def _check_line(row: Sequence[float], form: Format, place: str) -> None:
    if form.keypoints:
        if len(row) != (needed := 5 + math.prod(form.keypoints)):
            raise BadLabel(
                f"{place}: the line has {len(row)} values, but kpt_shape {list(form.keypoints)} needs "
                f"{needed}: the class, the box and the keypoints. Fix the line or kpt_shape."
            )
    elif len(row) < 5 or len(row) % 2 == 0:
        fix = (
            "Remove the score at its end." if len(row) == 6 else "For keypoints, set kpt_shape in data.yaml."
        )
        fix = fix if len(row) > 5 else "Add the missing values."
        raise BadLabel(
            f"{place}: the line has {len(row)} values. A box needs 5: class, centre x, centre y, width and "
            f"height. A polygon needs the class and 3 or more x y pairs. {fix}"
        )
    if row[0] % 1 or not 0 <= row[0] < 1e6:
        raise BadLabel(f"{place}: {row[0]:g} is not a class number. Start the line with 0, 1, 2 or so on.")
    if form.classes and row[0] >= form.classes:
        raise AutotuneError(
            f"{place}: class {row[0]:g} is out of range, because the data set names classes 0 to "
            f"{form.classes - 1}. Number the classes from 0, or add the class to the names."
        )


def _fractions(values: Array, size: Size, place: str) -> Array:
    if (outside := values[np.abs(values - 0.5) > 0.5 + _OUTSIDE]).size:
        raise BadLabel(
            f"{place}: {outside[0]:g} is not between 0 and 1. Write fractions, not pixels: divide x by the "
            f"photo's width ({size.width}) and y by its height ({size.height})."
        )
    return values


def _keypoints(points: Array, size: Size, place: str) -> Array:
    if points.shape[1] == 2:  # an unlabelled point is then written as 0 0, or as negative
        points = np.column_stack([points, 2 * ((points >= 0).all(1) & points.any(1))])
    _fractions(points[points[:, 2] > 0, :2], size, place)
    return points
