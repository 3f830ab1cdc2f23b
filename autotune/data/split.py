"""The files of one split of a data set, such as train or val, also after the set was moved."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from autotune.errors import AutotuneError
from autotune.runtime import photos
from autotune.runtime.sources import is_video
from autotune.runtime.tasks.base import Labels
from autotune.values import Size

NO_RANDOM = "Random calibration would make SNR meaningless, so real samples are required."
_ARRAY_SUFFIXES = (".npy", ".npz")
# Files that lie among photos, and are known to be no photo in some other format.
_NO_PHOTOS = (
    *("", ".txt", ".json", ".xml", ".csv", ".yaml", ".yml", ".names", ".labels", ".data", ".cache"),
    *(".md", ".db", ".ini", ".zip", *_ARRAY_SUFFIXES),
)
VAL_NAMES = ("val", "valid", "validation")
_SPLIT = re.compile(r"(train(ing)?|val(id|idation)?|test)\d*", re.IGNORECASE)


class BadLabel(AutotuneError):
    """A fault in one photo's labels, which says nothing about the others."""


@dataclass(frozen=True)
class Split:
    """Photos or array files, in an order that looks random but never changes."""

    root: Path  # sample names are relative to it
    photos: list[Path]
    arrays: list[Path] = field(default_factory=list)
    listed: Mapping[Path, Path] = field(default_factory=dict)  # how a photo was named, if not by `root`
    read_labels: Callable[[Path, Size], Labels] | None = None  # given a photo and its upright size
    label_files: Sequence[Path] = ()
    unlabelled: Collection[Path] = ()  # the photos that have no label file
    unused: Sequence[Path] = ()  # label files without a photo, and what may be photos in another format
    class_names: Sequence[str] = ()
    class_ids: Sequence[int] = ()  # the categories' ids in a COCO JSON
    warnings: Sequence[str] = ()

    def name(self, file: Path) -> str:
        return _name(file, self.root)


def _name(file: Path, root: Path) -> str:
    return file.name if file == root else str(file.relative_to(root))


def _shuffled(files: list[Path], root: Path) -> list[Path]:
    return sorted(files, key=lambda file: hashlib.sha256(os.fsencode(_name(file, root))).digest())


def is_photo(file: Path) -> bool:
    return file.suffix.lower() in photos.SUFFIXES


def unreadable(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if not is_photo(file) and file.suffix.lower() not in _NO_PHOTOS]


def listed_photos(listed: Mapping[Path, Path]) -> Split:
    """Make a split of photos, each given with the folder or file by which the user named it."""
    root = Path(os.path.commonpath(list({file.parent for file in listed})))
    return Split(root, _shuffled(list(listed), root), listed=listed)


def plain_files(path: Path) -> Split:
    """Make a split of the photos or array files at `path`, without labels."""
    files = _shuffled(photos.find_files(path) if path.is_dir() else [path], path)
    pictures = list(filter(is_photo, files)) or list(filter(is_video, files))
    array_files = [file for file in files if file.suffix.lower() in _ARRAY_SUFFIXES]
    # Arrays among photos are labels or caches, and a single image among arrays is a preview.
    pictures, array_files = ([], array_files) if array_files and len(pictures) < 2 else (pictures, [])
    if not pictures and not array_files:
        others = [suffix for suffix, _ in Counter(file.suffix for file in files).most_common(4) if suffix]
        seen = f", only {', '.join(others)} files" if others else ""
        raise AutotuneError(
            f"{path} holds no images (JPEG, PNG, BMP, TIFF, WebP, HEIC), videos, .npy or .npz{seen}. "
            f"{NO_RANDOM}"
        )
    return Split(path, pictures, array_files, unused=unreadable(files))


def as_written(text: str) -> PurePosixPath:
    """Read a path from any system. A Windows drive makes it absolute."""
    return PurePosixPath(re.sub("^[A-Za-z]:/", "/", os.path.expanduser(text.strip().replace("\\", "/"))))


def shared_parts(written: Sequence[PurePosixPath]) -> dict[bool, int]:
    """Count the parts that all absolute paths start with, and those that all relative ones do.

    A set moves as a whole, so only these may be missing at its new place.
    """
    kinds = {kind: [path.parts for path in written if path.is_absolute() == kind] for kind in (True, False)}
    return {kind: len(os.path.commonprefix(parts)) for kind, parts in kinds.items()}  # noqa: RUF071


def tails(path: PurePosixPath, bases: Sequence[Path], least: int = 0) -> Iterator[Path]:
    """Yield `path` below each base, then ever shorter ends of it that have at least so many parts."""
    for start in range(max(1, len(path.parts) + 1 - max(1, least))):
        yield from (base.joinpath(*path.parts[start:]) for base in bases)
        if start == len(path.parts) - 2 and _SPLIT.fullmatch(path.parts[start]) and not path.suffix:
            return  # without its split's name, valid/images could match the training photos


def existing(path: Path) -> Path | None:
    """Return the absolute path if it exists. macOS stores an accent apart from its letter."""
    for text in dict.fromkeys([str(path), *(unicodedata.normalize(f, str(path)) for f in ("NFC", "NFD"))]):
        if os.path.exists(text):
            # After a link, .. means the parent of its target.
            short = os.path.abspath(text)
            is_same = ".." not in text or (os.path.exists(short) and os.path.samefile(short, text))
            return Path(short if is_same else os.path.realpath(text))
    return None


def first_existing(candidates: Iterator[Path] | Sequence[Path]) -> Path | None:
    return next(filter(None, map(existing, candidates)), None)


def missing_photos(source: Path, names: Sequence[str]) -> list[str]:
    if not names:
        return []
    return [f"Skipped {len(names):,} photos that {source} lists but that do not exist, such as {names[0]}."]
