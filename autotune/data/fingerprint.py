"""Telling when a user's file or data set has changed."""

from __future__ import annotations

import os
from pathlib import Path

from autotune.data import sources
from autotune.data.split import Split
from autotune.files import file_hash, value_hash


def fingerprint(path: Path, *, as_validation: bool = False) -> str:
    """Hash a file, or a data set's labels and its samples' names and sizes, which survive a copy.

    `as_validation` also covers the labels near a folder of photos.
    """
    if not sources.describes_a_set(path):
        if not path.is_dir():
            return file_hash(path)
        if not as_validation:
            return value_hash(_names_and_sizes(sources.calibration_split(path)))
    splits = [sources.validation_split(path)] if as_validation else filter(None, sources.splits(path, None))
    return value_hash(
        file_hash(path) if path.is_file() else None,
        [(_names_and_sizes(s), s.class_names, list(map(file_hash, s.label_files))) for s in splits],
    )


def _names_and_sizes(split: Split) -> list[tuple[str, int]]:
    files = filter(os.path.isfile, split.photos or split.arrays)
    return [(os.fsencode(split.name(file)).hex(), file.stat().st_size) for file in files]
