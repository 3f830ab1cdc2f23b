"""A COCO JSON file: its photos, its classes and each photo's objects."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data import split
from autotune.data.labels.adjusting import LabelFrame
from autotune.data.labels.names import class_names
from autotune.data.split import Split, listed_photos
from autotune.errors import AutotuneError
from autotune.files import require_file
from autotune.runtime.tasks.base import Array, Labels
from autotune.values import Size

CocoEntry = Mapping[str, Any]
_PHOTOS_SAMPLED = 50
_FAR_OUTSIDE = 1.1  # of the photo's side


class NotCoco(AutotuneError):
    """The file is something else."""


def read_coco(path: Path) -> Split:
    content = _load(path)
    with _naming(path, "an entry of images, categories or annotations"):
        annotations = defaultdict(list)
        for annotation in content.get("annotations") or []:
            annotations[str(annotation["image_id"])].append(annotation)
        _require_unique(
            path, "categories", ((each["id"], each["name"]) for each in content.get("categories") or [])
        )
        categories = _categories(content.get("categories") or [], content.get("annotations") or [])
        numbers = {int(category["id"]): number for number, category in enumerate(categories)}
        names = class_names(category["name"] for category in categories)
        images, missing = _find_photos(path, content["images"])
        _require_pixels(path, content["images"], content.get("annotations") or [])
        is_labelled = any(str(image["id"]) in annotations for image in images.values())
        warnings = split.missing_photos(path, missing) + _check_strays(path, content["images"], annotations)

    def read(photo: Path, size: Size) -> Labels:
        image = images[photo]
        with _naming(path, f"the entry of {photo.name}"):
            labelled = Size(int(image.get("height") or size.height), int(image.get("width") or size.width))
            frame = LabelFrame.of(photo, size, labelled, path)
            return _labels(annotations[str(image["id"])], frame, numbers, path)

    if not is_labelled:
        warnings.append(f"{path} has no annotations for its photos, so it gives no labels.")
    return replace(
        listed_photos({photo: photo for photo in images}),
        read_labels=read if is_labelled else None,
        label_files=[path],
        class_names=names,
        class_ids=[int(category["id"]) for category in categories],
        warnings=warnings,
    )


def _load(path: Path) -> CocoEntry:
    require_file(path, "COCO JSON")
    try:
        content = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise AutotuneError(
            f"{path}:{error.lineno}: this is not JSON ({error.msg}, column {error.colno}). Export it again."
        ) from None
    except (ValueError, RecursionError):
        raise AutotuneError(f"{path} is not JSON in UTF-8. Export it again, or save it as UTF-8.") from None
    if not isinstance(content, dict) or not content.get("images"):
        raise NotCoco(
            f"{path} is not a COCO JSON: it lists no images. Export the labels in COCO format, with images, "
            "annotations and categories."
        )
    return content


@contextmanager
def _naming(path: Path, entry: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise AutotuneError(f"{path}: {entry} has no {error}. Add it, or export the file again.") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise AutotuneError(f"{path}: {entry} is not in COCO format ({error}). Fix that entry.") from None


def _require_unique(path: Path, section: str, entries: Iterable[tuple[object, object]]) -> None:
    seen: dict[str, object] = {}
    for number, name in entries:
        if seen.setdefault(str(number), name) != name:
            raise AutotuneError(
                f"{path}: in {section}, {seen[str(number)]} and {name} have the same id {number}, so their "
                "labels cannot be told apart. Give each its own id. If you merged files, merge them again."
            )


def _check_strays(
    path: Path, images: Sequence[CocoEntry], annotations: Mapping[str, list[CocoEntry]]
) -> list[str]:
    """Annotations of unlisted images are left over from a larger set, unless a photo may have lost them."""
    ids = {str(image["id"]) for image in images}
    strays = annotations.keys() - ids
    if not strays:
        return []
    count = sum(len(annotations[each]) for each in strays)
    found = f"{path}: {count:,} annotations have an image_id that is not in images, such as {min(strays)}."
    if bare := ids - annotations.keys():
        raise AutotuneError(
            f"{found} They may belong to the {len(bare):,} photos that have no annotation. "
            "Correct their image_id, or remove them."
        )
    return [f"{found} They are not used."]


def _require_pixels(path: Path, images: Sequence[CocoEntry], annotations: Sequence[CocoEntry]) -> None:
    sizes = {str(each["id"]): (each.get("width") or np.inf, each.get("height") or np.inf) for each in images}
    boxed = [each for each in annotations if len(each.get("bbox") or ()) == 4]
    boxes = np.array([each["bbox"] for each in boxed], float).reshape(-1, 2, 2)
    edges = np.array([sizes.get(str(each["image_id"]), (np.inf, np.inf)) for each in boxed], float)
    fix = "Write left, top, width and height in pixels."
    if 0 < boxes.max(initial=0) <= 1:
        raise AutotuneError(f"{path}: every bbox is in fractions. {fix}")
    if boxed and (boxes[:, 1] > boxes[:, 0]).all() and (boxes.sum(axis=1) > _FAR_OUTSIDE * edges).any():
        raise AutotuneError(f"{path}: every bbox looks like two corners, x1, y1, x2, y2. {fix}")


def _categories(categories: Sequence[CocoEntry], annotations: Sequence[CocoEntry]) -> list[CocoEntry]:
    by_id = {int(category["id"]): category for category in categories}
    ordered = [by_id[number] for number in sorted(by_id)]
    # Roboflow adds the project as the parent of all classes.
    has_parent = (
        len(ordered) > 1
        and int(ordered[0]["id"]) == 0
        and all(other.get("supercategory") == ordered[0]["name"] for other in ordered[1:])
        and all(int(annotation["category_id"]) for annotation in annotations)
    )
    return ordered[has_parent:]


def _find_photos(path: Path, images: Sequence[CocoEntry]) -> tuple[dict[Path, CocoEntry], list[str]]:
    """Return each photo's entry, and the names of those that do not exist."""
    # LVIS gives only an address, which ends with the photo's folder and name.
    names = [
        split.as_written(image.get("file_name") or image.get("coco_url") or image["file_name"])
        for image in images
    ]
    _require_unique(path, "images", zip((image["id"] for image in images), names, strict=True))
    folders = _photo_folders(path)
    sample = names[:: max(1, len(names) // _PHOTOS_SAMPLED)]
    # Splits often use the same file names, so all photos come from one folder.
    folder = max(folders, key=lambda f: sum(bool(split.first_existing(split.tails(n, [f]))) for n in sample))
    places = [split.first_existing(split.tails(name, [folder])) for name in names]
    if not any(places):
        raise AutotuneError(
            f"The photos of {path}, such as {names[0]}, were not found. Put them beside it, in "
            f"{path.parent / 'images'} or in {path.absolute().parent.parent / 'images'}."
        )
    found: dict[Path, CocoEntry] = {}
    for place, image in zip(places, images, strict=True):
        if place and found.setdefault(place, image)["id"] != image["id"]:
            raise AutotuneError(
                f"{path}: the images {found[place]['id']} and {image['id']} are both the photo {place}. "
                "Give each entry its own file_name, or join the two."
            )
    return found, [str(name) for name, place in zip(names, places, strict=True) if not place]


def _photo_folders(path: Path) -> list[Path]:
    """List the folders near the file, with those that its name mentions first."""
    home = Path(os.path.abspath(path)).parent
    usual = [home, home / "images", home / "data", home.parent / "images", home.parent]
    near = [folder for top in usual for folder in sorted(top.glob("[!.]*/")) if os.path.isdir(folder)]
    near += [folder / "images" for folder in near]
    words = _words(path.stem)
    named = [f for f in near if words & _words(f.parent.name if f.name == "images" else f.name)]
    # The best match is among the file's own folders, before those of its neighbours.
    ranked = sorted([*named, *usual], key=lambda folder: not folder.is_relative_to(home))
    return list(filter(os.path.isdir, dict.fromkeys([*ranked, *near])))


def _words(name: str) -> set[str]:
    return {"val" if word in split.VAL_NAMES else word for word in re.findall("[a-z]+", name.lower())}


def _labels(
    annotations: Sequence[CocoEntry], frame: LabelFrame, numbers: Mapping[int, int], path: Path
) -> Labels:
    classes, boxes, crowd, areas, masks, keypoints = [], [], [], [], [], []
    for annotation in annotations:
        entry = f"annotation {annotation.get('id', 'without an id')} of image {annotation['image_id']}"
        with _naming(path, entry):
            if (category := int(annotation["category_id"])) not in numbers:
                raise AutotuneError(f"{path}: {entry} has category_id {category}. Add that id to categories.")
            classes.append(numbers[category])
            masks.append(frame.mask(annotation.get("segmentation")))
            boxes.append(box := _box(annotation, masks[-1], frame))
            crowd.append(bool(int(annotation.get("iscrowd") or 0)))
            area = float(annotation.get("area") or 0) / np.prod(frame.labelled)
            if not 0 <= area < np.inf:
                raise ValueError("area must be a number of pixels")
            areas.append((area or np.prod(box[2:] - box[:2])) * np.prod(frame.size))
            points = np.array(annotation.get("keypoints") or [], float).reshape(-1, 3)
            keypoints.append(np.column_stack([frame.fractions(points[:, :2]), points[:, 2]]))
    return Labels(
        frame.size,
        np.array(classes, int),
        np.array(boxes, float).reshape(-1, 4),
        np.array(crowd, bool),
        np.array(areas, float),
        masks,
        _padded(keypoints),
    )


def _box(annotation: CocoEntry, mask: Any, frame: LabelFrame) -> Array:
    if mask and not annotation.get("bbox"):
        points = frame.points_in(mask)
    else:
        box = np.array(annotation["bbox"], float)
        if box.shape != (4,) or box[2:].min() < 0:
            raise ValueError("bbox must be left, top, width and height, in pixels")
        points = frame.fractions(np.array([box[:2], box[:2] + box[2:]]))
    return np.concatenate([points.min(0), points.max(0)])


def _padded(keypoints: Sequence[Array]) -> Array | None:
    most = max(map(len, keypoints), default=0)
    return (
        np.array([np.pad(points, [(0, most - len(points)), (0, 0)]) for points in keypoints])
        if most
        else None
    )
