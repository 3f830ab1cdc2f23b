"""An Ultralytics data.yaml: where its splits are, and what its classes are called."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import yaml

from autotune.data import split
from autotune.data.labels.names import class_names
from autotune.data.labels.yolo import Format
from autotune.data.split import Split, is_photo, listed_photos, unreadable
from autotune.errors import AutotuneError
from autotune.files import read_text
from autotune.runtime import photos

SUFFIXES = (".yaml", ".yml")
_MOST_CLASSES = 100_000


def data_yamls_in(folder: Path) -> list[DataYaml]:
    """Return the data.yaml files, of any name, at the top of a folder."""
    found = []
    for file in sorted(folder.glob("[!.]*")):
        if file.suffix.lower() in SUFFIXES and file.is_file():
            with suppress(AutotuneError):
                found.append(DataYaml(file))
    return found


class DataYaml:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries = _load(path)
        # A search file has `validation` too, and a training configuration has `val: true`.
        if not ({"train", "names"} & self._entries.keys() or self._entries.get("val", "true") != "true"):
            raise AutotuneError(
                f"{path} is not an Ultralytics data.yaml: it has no train, val or names. Name the file "
                "that you trained with, or a folder of photos."
            )
        if not (self.stated("train") or self.stated(*split.VAL_NAMES)):
            raise AutotuneError(f"{path} names no photos. Add lines such as `val: images/val`.")

    def stated(self, *keys: str) -> list[str]:
        """Return the paths under the first of these keys that has any."""
        for key in keys:
            if value := self._entries.get(key):
                entries = value if isinstance(value, list) else [value]
                if not all(isinstance(entry, str) and entry.strip() for entry in entries):
                    raise AutotuneError(f"{self.path}: {key} must be a path, or a list of paths.")
                return entries
        return []

    def split(self, *keys: str) -> Split | None:
        """Return a split's photos, without labels. None means that the set has no such split."""
        listed: dict[Path, Path] = {}
        warnings, unused = list[str](), list[Path]()
        places = {entry: self._find(entry, warnings) for entry in self.stated(*keys)}
        for entry, place in places.items():
            if place is None:
                if any(places.values()):
                    raise AutotuneError(
                        f"{self.path}: {keys[0]} lists {entry}, which does not exist. Fix or remove it."
                    )
            elif place.is_dir() or is_photo(place):
                files = photos.find_files(place) if place.is_dir() else [place]
                listed |= dict.fromkeys(filter(is_photo, files), place)
                unused += unreadable(files)
            else:
                found, missing = self._read_list(place)
                listed |= {file: file for file in found}
                warnings += split.missing_photos(place, missing)
        return replace(listed_photos(listed), warnings=warnings, unused=unused) if listed else None

    def why_no(self, *keys: str) -> str:
        entries = ", ".join(self.stated(*keys))
        if not entries:
            return f"{self.path} has no {keys[0]} entry"
        top = "".join(f" in {root} or" for root in self.stated("path")[:1])
        return f"{self.path} has no {keys[0]} photos: none are at {entries},{top} beside the file"

    def _find(self, entry: str, warnings: list[str]) -> Path | None:
        folder, written = self.path.absolute().parent, split.as_written(entry)
        whole = split.as_written(next(iter(self.stated("path")), ".")) / written
        # A relative `path` may start at a training repository, or at Ultralytics' datasets folder.
        others = [folder.parent, folder / "datasets", folder.parent / "datasets", Path()]
        inside = list(takewhile(lambda part: part not in ("..", folder.name), reversed(written.parts)))
        stated = chain(
            split.tails(whole, [folder], len(inside)), (b / whole for b in others if whole != written)
        )
        if place := split.first_existing(stated):
            return place
        entries = list(set(map(split.as_written, self.stated("train") + self.stated(*split.VAL_NAMES))))
        if len(entries) < 2 and not written.is_absolute():  # nothing shows that the whole set was moved
            return None
        own = len(written.parts) - split.shared_parts(entries)[written.is_absolute()]
        # Any set has a folder `images`, which holds all its splits.
        if place := split.first_existing(
            split.tails(written, [folder], max(own, 1 + (written.name == "images")))
        ):
            warnings.append(f"{self.path} names {entry}, which does not exist. {place} is used.")
        return place

    def _read_list(self, file: Path) -> tuple[list[Path], list[str]]:
        text = read_text(file, "list of photos", most_bytes=256 << 20)
        lines = (line.strip().strip('"') for line in text.splitlines())
        written = {line: split.as_written(line) for line in lines if line and not line.startswith("#")}
        bases = list(dict.fromkeys([file.parent, self.path.absolute().parent, file.parent.parent]))
        shared, places = split.shared_parts(list(written.values())), {}
        for line, path in written.items():
            own = len(path.parts) - shared[path.is_absolute()]
            places[line] = split.first_existing(split.tails(path, bases, own))
        found = [place for place in places.values() if place and is_photo(place)]
        if places and not found:
            raise AutotuneError(
                f"None of the photos in {file} exist, such as {next(iter(places))[:200]}. Write one path on "
                "each line, relative to that file."
            )
        return found, [line for line, place in places.items() if not place]

    def label_format(self) -> Format:
        names, count = self._names(), self._entries.get("nc")
        count = self._whole(count, "nc") if count else len(names)
        if names and count != len(names):
            raise AutotuneError(f"{self.path}: nc is {count}, but names has {len(names)}. Make them agree.")
        masks = self.stated("masks_dir")
        masks_folder = masks[0] if masks else None
        return Format(names, count, self._keypoints(), masks_folder, self._mapping(), self._sigmas())

    def _sigmas(self) -> list[float]:
        stated, shape = self._entries.get("kpt_oks_sigmas"), self._keypoints()
        if not stated or not shape:
            return []
        with suppress(TypeError, ValueError):
            sigmas = [float(each) for each in stated]
            if len(sigmas) == shape[0] and all(0 < each < math.inf for each in sigmas):
                return sigmas
        raise AutotuneError(
            f"{self.path}: kpt_oks_sigmas must list {shape[0]} numbers above 0, one for each keypoint."
        )

    def _names(self) -> list[str]:
        names = self._entries.get("names") or []
        if isinstance(names, dict):
            numbered = {self._whole(key, "names"): name for key, name in names.items()}
            if gaps := set(range(len(names))) - numbered.keys():
                raise AutotuneError(
                    f"{self.path}: names has no class {min(gaps)}. Number the classes from 0, without gaps."
                )
            names = [numbered[number] for number in range(len(numbered))]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise AutotuneError(f"{self.path}: names must be a list. Write it as `names: [cat, dog]`.")
        return class_names(names)

    def _keypoints(self) -> tuple[int, int] | None:
        if not (shape := self._entries.get("kpt_shape")):
            return None
        sides = [self._whole(side, "kpt_shape") for side in shape] if isinstance(shape, list) else []
        if len(sides) != 2 or sides[1] not in (2, 3) or not sides[0]:
            raise AutotuneError(
                f"{self.path}: kpt_shape must be [points, 2] or [points, 3], such as [17, 3]."
            )
        return sides[0], sides[1]

    def _mapping(self) -> dict[int, int]:
        """Return the class for each value in a mask. A word, such as ignore_label, means no class."""
        mapping = self._entries.get("label_mapping") or {}
        if not isinstance(mapping, dict):
            raise AutotuneError(f"{self.path}: label_mapping must map mask values to classes, as in `7: 0`.")
        return {
            int(value): int(number) if isinstance(number, str) and re.fullmatch(r"\d{1,4}", number) else 255
            for value, number in mapping.items()
            if re.fullmatch(r"\d{1,5}", value)
        }

    def _whole(self, value: object, key: str) -> int:
        if not isinstance(value, str) or not re.fullmatch(r"\d{1,6}", value) or int(value) > _MOST_CLASSES:
            found = f"'{value}'" if isinstance(value, str) else "a list"
            raise AutotuneError(
                f"{self.path}: {key} has {found} where a whole number belongs. Fix that value."
            )
        return int(value)


def _load(path: Path) -> dict[str, Any]:
    """Read the entries with every scalar as text, so that a class called `no` or `007` keeps its name."""
    text = read_text(path, "data.yaml", most_bytes=4 << 20)
    # Text from a web page or a chat has no-break spaces, tabs and code fences.
    text = re.sub("(?m)^```.*", "", text.replace("\xa0", " ").expandtabs(2))
    try:
        entries = yaml.load(text, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        raise AutotuneError(
            f"{path}:{mark.line + 1 if mark else 1}: {getattr(error, 'problem', 'this is not YAML')}. Check "
            "the brackets, indent with spaces, and put Windows paths in single quotes."
        ) from None
    if not isinstance(entries, dict):
        return {}
    return {key.lower(): value for key, value in entries.items() if value not in ("null", "None", "~")}
