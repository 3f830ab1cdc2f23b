"""Labels that are files: a folder of photos for each class, or a PNG of classes for each photo."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from autotune.data.split import VAL_NAMES, Split
from autotune.errors import AutotuneError
from autotune.files import require_file
from autotune.runtime.tasks.base import Array, Labels
from autotune.values import Size

IGNORED = 255


def with_classes(split: Split) -> Split | None:
    """Return the split with its folders as labels, or None if they are not class folders."""
    root = split.root
    names = _folders_in(root)
    if "images" in names or any(root in (photo, photo.parent) for photo in split.photos):
        return None
    # The model's numbers come from training, and a rare class may have no validation photo.
    if root.absolute().name.lower() in (*VAL_NAMES, "test"):
        trained = _folders_in(root.absolute().parent / "train")
        names = trained if set(names) <= set(trained) else names
    if len(names) < 2:
        return None
    numbers = {name: number for number, name in enumerate(names)}

    def read(photo: Path, size: Size) -> Labels:
        return Labels(size, np.array([numbers[photo.relative_to(root).parts[0]]]))

    return replace(split, read_labels=read, class_names=names)


def _folders_in(folder: Path) -> list[str]:
    return sorted(f.name for f in folder.glob("[!.]*") if f.is_dir() and not f.name.startswith("__MACOSX"))


def read(file: Path | None, size: Size, classes: int, mapping: Mapping[int, int]) -> Array:
    """Return the class of each pixel of the photo. Without a file, every pixel is ignored."""
    if file is None:
        return np.full(size, IGNORED, np.uint8)
    table = np.arange(1 << 16, dtype=np.uint16)
    for value, number in mapping.items():
        table[value : value + 1] = number
    values = table[_values(file)]
    if classes and (wrong := values[(values >= max(classes, 2)) & (values != IGNORED)]).size:
        raise AutotuneError(
            f"{file} has the value {wrong[0]}, but data.yaml has classes 0 to {classes - 1}. Save class "
            f"numbers, with {IGNORED} for pixels to ignore, or add label_mapping to data.yaml."
        )
    return resized(values.astype(np.uint8) if values.max() <= IGNORED else values, size)


def resized(values: Array, size: Size) -> Array:
    if values.shape == size:
        return values
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(values.shape, size, strict=True)
    )
    return np.asarray(values[rows][:, columns])


def is_readable(file: Path) -> bool:
    try:
        _values(file)
    except AutotuneError:
        return False
    return True


def binary_mapping(files: Sequence[Path], classes: int) -> dict[int, int]:
    """Return the mapping for black and white masks of two classes, in which white is not to be ignored."""
    is_binary = files and classes <= 2 and all(np.isin(_values(file), (0, 255)).all() for file in files)
    return {255: 1} if is_binary else {}


def _values(file: Path) -> Array:
    require_file(file, "mask")
    try:
        with Image.open(file, formats=["PNG"]) as image:
            values = np.asarray(image).astype(np.uint16)  # a palette image gives its numbers
    except Exception:  # Pillow's decoders raise many types on damaged files
        raise AutotuneError(f"The mask {file} is damaged, or is not a PNG. Save it again.") from None
    if values.ndim == 2:
        return values
    if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
        raise AutotuneError(f"The mask {file} has colours. Save it as a grey PNG of class numbers.")
    return values[..., 0]
