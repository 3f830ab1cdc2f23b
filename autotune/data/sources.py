"""What a user's calibration and validation paths mean, and when their files have changed."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.data.labels import coco, data_yaml, yolo
from autotune.data.labels.data_yaml import DataYaml, data_yamls_in
from autotune.data.labels.folders import with_classes
from autotune.data.split import VAL_NAMES, Split, plain_files
from autotune.errors import AutotuneError
from autotune.files import file_hash, similar_path, value_hash
from autotune.runtime.sources import is_video

MOST_VALIDATION = 5000


def calibration_split(path: Path) -> Split:
    """Return the samples at `path` that may calibrate."""
    if described := _data_yaml_at(path, "calibration"):
        if split := described.split("train") or described.split(*VAL_NAMES):
            return split
        raise AutotuneError(
            f"{described.why_no('train')}. Set `path:` in it to the data set's folder on this machine."
        )
    return coco.read_coco(path) if _is_json(path) else plain_files(path)


def validation_split(path: Path) -> Split:
    """Return the samples at `path` that validate, with their labels if they have any."""
    if described := _data_yaml_at(path, "validation"):
        if split := described.split(*VAL_NAMES):
            return yolo.with_labels(split, described.label_format())
        raise AutotuneError(f"{described.why_no(*VAL_NAMES)}. Fix `val:` or `path:` in it.")
    if _is_json(path):
        return coco.read_coco(path)
    return _validation_folder(path) if path.is_dir() else plain_files(path)


def splits(path: Path, validation: Path | None) -> tuple[Split, Split | None]:
    """Return the calibration split, and the validation split if it is more than a plain held-out part."""
    calibration, described = calibration_split(path), _data_yaml_at(path, "calibration")
    if validation and not (described and os.path.realpath(path) == os.path.realpath(validation)):
        return calibration, validation_split(validation)
    if not described:
        return _divided(calibration) if calibration.read_labels else (calibration, None)
    val = described.split(*VAL_NAMES)
    if val and described.split("train"):
        return calibration, yolo.with_labels(val, described.label_format())
    if val:
        warning = f"{described.why_no('train')}. So four fifths of val calibrate, and the rest is held out."
    else:
        warning = (
            f"{described.why_no(*VAL_NAMES)}. So a part of train is held out. The model was trained on those "
            "photos, so its accuracy there is higher than on new ones."
        )
    calibration = replace(calibration, warnings=[warning, *calibration.warnings])
    return _divided(yolo.with_labels(calibration, described.label_format()))


def describes_a_set(path: Path) -> bool:
    """Return whether `path` is, or holds, a file that names the samples and their labels."""
    return _is_json(path) or _data_yaml_at(path, "calibration") is not None


def _divided(split: Split) -> tuple[Split, Split]:
    count = min(MOST_VALIDATION, max(1, len(split.photos) // 5))
    return replace(split, photos=split.photos[count:]), replace(split, photos=split.photos[:count])


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()


def _data_yaml_at(path: Path, purpose: str) -> DataYaml | None:
    if not os.path.exists(path):
        raise AutotuneError(f"The {purpose} data {path} does not exist.{similar_path(path)}")
    if not path.is_dir():
        return DataYaml(path) if path.suffix.lower() in data_yaml.SUFFIXES else None
    found = data_yamls_in(path)
    if len(found) > 1 and purpose == "validation":
        names = ", ".join(each.path.name for each in found)
        raise AutotuneError(f"{path} describes several data sets: {names}. Name one of those files.")
    return found[0] if len(found) == 1 else None


def _validation_folder(folder: Path) -> Split:
    # A whole data set holds the training photos too. Without `train`, `test` may be a class.
    names = [*VAL_NAMES, *["test"] * (folder / "train").is_dir()]
    for inner in (top / name for top in (folder, folder / "images") for name in names):
        is_a_class = inner.name != "val" and not (inner.parent / "train").is_dir() and _has_siblings(inner)
        if inner.is_dir() and not is_a_class:
            return _validation_folder(inner)
    if len(files := sorted(folder.glob("[!.]*.json"))) == 1:
        with suppress(coco.NotCoco):
            return coco.read_coco(files[0])
    split = plain_files(folder)
    if split.arrays or is_video(split.photos[0]):
        return split
    labelled = yolo.with_labels(split, _format_near(folder))
    if labelled.read_labels:
        return labelled
    expects_labels = "images" in split.photos[0].absolute().parts[-3:]
    return with_classes(split) or (labelled if expects_labels else split)


def _has_siblings(folder: Path) -> bool:
    return any(other != folder and other.is_dir() for other in folder.parent.glob("[!.]*"))


def _format_near(folder: Path) -> yolo.Format:
    """Return the classes and keypoints of a data.yaml above the folder that lists its photos."""
    folder = Path(os.path.abspath(folder))
    for described in (each for parent in folder.parents[:2] for each in data_yamls_in(parent)):
        with suppress(AutotuneError):
            for split in filter(None, (described.split(*keys) for keys in (VAL_NAMES, ["test"], ["train"]))):
                if any(photo.is_relative_to(folder) for photo in split.photos):
                    return described.label_format()
    return yolo.Format()


def fingerprint(path: Path, *, as_validation: bool = False) -> str:
    """Hash a file, or a data set's labels and its samples' names and sizes, which survive a copy.

    `as_validation` also covers the labels near a folder of photos.
    """
    if not describes_a_set(path):
        if not path.is_dir():
            return file_hash(path)
        if not as_validation:
            return value_hash(_names_and_sizes(calibration_split(path)))
    found = [validation_split(path)] if as_validation else filter(None, splits(path, None))
    return value_hash(
        file_hash(path) if path.is_file() else None,
        [(_names_and_sizes(s), s.class_names, list(map(file_hash, s.label_files))) for s in found],
    )


def _names_and_sizes(split: Split) -> list[tuple[str, int]]:
    files = filter(os.path.isfile, split.photos or split.arrays)
    return [(os.fsencode(split.name(file)).hex(), file.stat().st_size) for file in files]
