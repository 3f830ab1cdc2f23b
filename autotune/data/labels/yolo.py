"""YOLO labels: for each photo, a text file with a line for each object, or a PNG of class numbers."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from autotune.data.labels import class_maps, paths
from autotune.data.split import Split
from autotune.errors import AutotuneError
from autotune.files import read_text
from autotune.tasks.base import Array, Labels
from autotune.values import Size

_OUTSIDE = 0.25  # how far a place may lie outside the photo; pixels lie much further
_FILES_SAMPLED = 50


@dataclass(frozen=True)
class Format:
    """What a data.yaml says about its labels."""

    names: Sequence[str] = ()
    classes: int = 0  # 0 if unknown
    keypoints: tuple[int, int] | None = None  # points, and values for each
    masks_folder: str | None = None
    mask_classes: Mapping[int, int] = field(default_factory=dict)


def with_labels(split: Split, form: Format) -> Split:
    """Return the split with the labels that lie near its photos, or with a warning if there are none."""
    texts = _files_for(split.photos, ".txt", lambda folder: [*_folders(folder, "labels"), folder])
    masks = _files_for(split.photos, ".png", lambda folder: _folders(folder, form.masks_folder or "masks"))
    if texts and masks and not form.masks_folder and not class_maps.is_readable(next(iter(masks.values()))):
        masks = {}  # only pictures of the labels
    if not texts and not masks:
        folder = split.photos[0].absolute().parent
        sought = _folders(folder, form.masks_folder or "labels")[0]
        example = split.photos[0].with_suffix(".png" if form.masks_folder else ".txt").name
        warning = (
            f"The validation photos have no labels, so accuracy is only estimated. Files such as {example} "
            f"were sought in {sought}{'' if form.masks_folder else f' and {folder}'}."
        )
        return replace(split, class_names=form.names, warnings=[*split.warnings, warning])
    form = replace(form, keypoints=form.keypoints or _keypoint_shape(list(texts.values())[:_FILES_SAMPLED]))
    mapping = form.mask_classes or class_maps.binary_mapping(
        list(masks.values())[:_FILES_SAMPLED], form.classes
    )

    def read(photo: Path, size: Size) -> Labels:
        labels = read_objects(texts.get(photo), size, form) if texts else Labels(size, np.zeros(0, int))
        if not masks:
            return labels
        return replace(labels, class_map=class_maps.read(masks.get(photo), size, form.classes, mapping))

    files = [*texts.values(), *masks.values()]
    return replace(split, read_labels=read, label_files=files, class_names=form.names)


def _folders(photo_folder: Path, name: str) -> list[Path]:
    """List where a folder's labels may be. First is Ultralytics' rule: `name` for the last `images`."""
    parts, name = photo_folder.parts, str(paths.as_written(name))
    swapped = [
        Path(*parts[:at], name, *parts[at + 1 :])
        for at in reversed(range(len(parts)))
        if parts[at].lower() == "images"
    ]
    return [*swapped[:1], photo_folder.parent / name, photo_folder / name]


def _files_for(
    photos: Sequence[Path], suffix: str, folders_for: Callable[[Path], list[Path]]
) -> dict[Path, Path]:
    """Pair photos with the files of the same name, from the first folder that has any."""
    by_folder: dict[Path, list[Path]] = {}
    for photo in photos:
        by_folder.setdefault(photo.parent, []).append(photo)
    pairs: dict[Path, Path] = {}
    for parent, members in by_folder.items():
        for folder in filter(os.path.isdir, folders_for(Path(os.path.abspath(parent)))):
            files = {file.stem: file for file in sorted(folder.glob("*")) if file.suffix.lower() == suffix}
            if found := {photo: files[photo.stem] for photo in members if photo.stem in files}:
                pairs |= found
                break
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
        raise AutotuneError(f"{place}: '{word}' has a decimal comma. Write {word.replace(',', '.')}.")
    raise AutotuneError(
        f"{place}: '{word[:40]}' is not a number. Write the class number and then the coordinates, with "
        "spaces between them, as in `0 0.5 0.5 0.2 0.3`."
    )


def _keypoint_shape(files: Sequence[Path]) -> tuple[int, int] | None:
    """Recognize keypoints without a kpt_shape: after the box, every third value is a visibility."""
    rows = [row for file in files for _, row in _rows(file)]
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
                raise AutotuneError(
                    f"{place}: the box has a negative size. Write centre x, y, width, height."
                )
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
    )


def _check_line(row: Sequence[float], form: Format, place: str) -> None:
    if form.keypoints:
        if len(row) != (needed := 5 + math.prod(form.keypoints)):
            raise AutotuneError(
                f"{place}: the line has {len(row)} values, but kpt_shape {list(form.keypoints)} needs "
                f"{needed}: the class, the box and the keypoints. Fix the line or kpt_shape."
            )
    elif len(row) < 5 or len(row) % 2 == 0:
        fix = (
            "Remove the score at its end." if len(row) == 6 else "For keypoints, set kpt_shape in data.yaml."
        )
        fix = fix if len(row) > 5 else "Add the missing values."
        raise AutotuneError(
            f"{place}: the line has {len(row)} values. A box needs 5: class, centre x, centre y, width and "
            f"height. A polygon needs the class and 3 or more x y pairs. {fix}"
        )
    if row[0] % 1 or not 0 <= row[0] < 1e6:
        raise AutotuneError(
            f"{place}: {row[0]:g} is not a class number. Start the line with 0, 1, 2 or so on."
        )
    if form.classes and row[0] >= form.classes:
        raise AutotuneError(
            f"{place}: class {row[0]:g} is out of range, because data.yaml has classes 0 to "
            f"{form.classes - 1}. Number the classes from 0, or add the class to names."
        )


def _fractions(values: Array, size: Size, place: str) -> Array:
    if (outside := values[np.abs(values - 0.5) > 0.5 + _OUTSIDE]).size:
        raise AutotuneError(
            f"{place}: {outside[0]:g} is not between 0 and 1. Write fractions, not pixels: divide x by the "
            f"photo's width ({size.width}) and y by its height ({size.height})."
        )
    return values


def _keypoints(points: Array, size: Size, place: str) -> Array:
    if points.shape[1] == 2:  # an unlabelled point is then written as 0 0, or as negative
        points = np.column_stack([points, 2 * ((points >= 0).all(1) & points.any(1))])
    _fractions(points[points[:, 2] > 0, :2], size, place)
    return points
