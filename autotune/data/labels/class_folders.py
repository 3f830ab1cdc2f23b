"""A classifier's labels: a folder of photos for each class."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from autotune.data.labels.paths import VAL_NAMES
from autotune.data.split import Split
from autotune.tasks.base import Labels
from autotune.values import Size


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
