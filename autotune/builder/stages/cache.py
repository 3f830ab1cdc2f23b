"""A study's files: its inputs, and a folder for each finished stage, which appears whole or not at all."""

import fnmatch
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from autotune.builder.stages.stage import REPLY, STAGE_KINDS, EnvironmentFault, Input, Stage, StageResult
from autotune.files import bytes_in, file_hash, link_or_copy, sync, value_hash
from autotune.hailo.sandbox.beside.tree import end_left_over

_OUTCOME = "outcome.json"
_ATTEMPT = "attempt-"
_LEAST_FREE = 256 << 20


class Evicted(Exception):
    """An input is gone or damaged, so the stage that made it must run again."""

    def __init__(self, key: str) -> None:
        self.key = key


class _Intermediate(NamedTuple):
    cost: int  # the place of its kind in the order of eviction
    used: float
    size: int
    path: Path


class StageCache:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._stages, self._work = root / "stages", root / "work"

    def has(self, file: Input) -> bool:
        """Whether the file is there with the content that it was stored with. Nothing else trusts a file."""
        with suppress(OSError):
            return file_hash(self.root / file.path) == file.sha256
        return False

    def is_whole(self, outcome: StageResult) -> bool:
        return all(self.has(outcome.file(name)) for name in outcome.files)

    def record(self, key: str) -> StageResult | None:
        """What a finished stage stored about itself, unless that is lost or damaged."""
        try:
            stored = dict(json.loads((self._stages / key / _OUTCOME).read_bytes()))
            if stored.pop("checksum", None) not in (None, value_hash(stored)):  # format 1 has none
                return None
            return StageResult.model_validate(stored)
        except (OSError, ValueError, TypeError):
            return None

    def find(self, key: str) -> StageResult | None:
        """Only a product that a later stage could ask for, and so bring back, may be missing."""
        outcome, kind = self.record(key), STAGE_KINDS.get(key.partition("-")[0])
        if outcome and kind:
            lasting = (name for pattern in kind.lasting for name in fnmatch.filter(outcome.files, pattern))
            if not all(self.has(outcome.file(name)) for name in lasting):
                return None
        return outcome

    @contextmanager
    def workspace(self, stage: str, inputs: Mapping[str, Input]) -> Iterator[Path]:
        """A fresh folder with the stage's inputs. They are links, so eviction cannot pull them away."""
        folder = self._work / f"{stage}-{uuid.uuid4().hex[:8]}"
        folder.mkdir(parents=True)
        try:
            for name, file in inputs.items():
                self._bring(file, folder / name)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _bring(self, file: Input, target: Path) -> None:
        source = self.root / file.path
        with suppress(FileNotFoundError):
            link_or_copy(source, target)
        # The link is checked, not the source: another trial may make that again at any moment.
        self.require(file, target)
        with suppress(OSError):  # an adopted file may belong to someone else
            os.utime(source)

    def require(self, file: Input, link: Path | None = None) -> None:
        """Raise unless the file, or this link to it, has the content that it was stored with."""
        source = self.root / file.path
        if not self.has(Input(str((link or source).absolute()), file.sha256)):
            if file.path.startswith("stages/"):
                raise Evicted(source.parent.name)
            raise EnvironmentFault(f"{source} is missing or damaged. Copy the study's whole folder again.")

    def keep(self, stage: Stage, folder: Path, outcome: StageResult) -> StageResult:
        """A failure that may not repeat keeps its logs, but under a name that is never looked up."""
        for name in (*stage.inputs, REPLY):
            (folder / name).unlink(missing_ok=True)
        remove_subfolders(folder)
        products = [
            file for pattern in stage.kind.products for file in folder.glob(pattern) if file.is_file()
        ]
        for product in products:
            if outcome.failure:
                product.unlink()
            else:
                outcome.files[product.name] = (file_hash(product), product.stat().st_size)
        lasting = outcome.failure is None or outcome.failure.meaning.repeats
        name = stage.key if lasting else f"{_ATTEMPT}{folder.name}"
        outcome.folder = f"stages/{name}"
        stored = json.loads(outcome.model_dump_json())
        (folder / _OUTCOME).write_text(json.dumps({**stored, "checksum": value_hash(stored)}))
        self._publish(folder, self._stages / name)
        return outcome

    def _publish(self, folder: Path, target: Path) -> None:
        """Everything is on the disk before the rename that makes it count."""
        for file in folder.iterdir():
            if file.is_file():
                sync(file)
        sync(folder)
        self._stages.mkdir(exist_ok=True)
        replaced = self._work / f"replaced-{folder.name}"
        if target.exists():
            target.rename(replaced)
        folder.rename(target)
        sync(self._stages)
        shutil.rmtree(replaced, ignore_errors=True)

    def discard_unfinished(self) -> None:
        """Remove what a killed run left: its processes, its working folders and its partial files."""
        for folder in self._work.glob("*"):
            end_left_over(folder)
        shutil.rmtree(self._work, ignore_errors=True)
        for partial in self.root.glob(".*.partial"):
            with suppress(OSError):
                partial.unlink()

    def discard(self, files: Iterable[Input]) -> None:
        """Delete products that have served their purpose."""
        for file in files:
            (self.root / file.path).unlink(missing_ok=True)

    def clean(self) -> int:
        """Delete all that can be made again, and return the bytes freed."""
        before = bytes_in(self.root)
        self.discard_unfinished()
        self.evict(down_to=0)
        for folder in self._stages.glob("*"):
            remove_subfolders(folder)
        return before - bytes_in(self.root)

    def _intermediates(self) -> list[_Intermediate]:
        """In the order of eviction."""
        found = []
        for kind in STAGE_KINDS.values():
            for path in (p for name in kind.evictable for p in self._stages.glob(f"{kind.name}-*/{name}")):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    found.append(_Intermediate(kind.eviction_rank, status.st_mtime, status.st_size, path))
        return sorted(found)

    def evict(self, *, down_to: int, spare: float = math.inf) -> int:
        """Delete intermediates last used before `spare` until they fit, and return the bytes freed."""
        found = self._intermediates()
        excess = sum(file.size for file in found) - down_to
        return _delete([file for file in found if file.used < spare], excess)

    def require_room(self, needed: int, *, spare: float) -> None:
        """Make room by evicting, or stop the search before the stage can fail for lack of it."""
        needed += _LEAST_FREE
        shortfall = needed - shutil.disk_usage(self.root).free
        if shortfall <= 0:
            return
        idle = [file for file in self._intermediates() if file.used < spare]
        if sum(file.size for file in idle) >= shortfall:  # or hours of work would go for nothing
            _delete(idle, shortfall)
        if (free := shutil.disk_usage(self.root).free) < needed:
            raise EnvironmentFault(
                f"The disk of {self.root} has {free >> 20} MB free, and the next stage needs about "
                f"{needed >> 20} MB. Free some space."
            )

    def adopt(self, other: Path, patterns: Iterable[str] = ("*",)) -> int:
        """Share another study's finished stages. Keys are by content, so only what still applies is found."""
        keys = [each.parent.name for name in patterns for each in other.glob(f"stages/{name}/{_OUTCOME}")]
        keys = [key for key in keys if not key.startswith(_ATTEMPT) and not (self._stages / key).exists()]
        for key in keys:
            partial = self._work / f"adopted-{uuid.uuid4().hex[:8]}"
            shutil.copytree(other / "stages" / key, partial, copy_function=_share)
            self._publish(partial, self._stages / key)
        return len(keys)


def empty_workspace(stage: Stage, folder: Path) -> None:
    """Leave only the inputs, so that one try's logs and products are not taken for the next one's."""
    remove_subfolders(folder)
    for path in folder.iterdir():
        if path.name not in stage.inputs:
            path.unlink()


def remove_subfolders(folder: Path) -> None:
    """No product is a folder, and the DFC's caches can take gigabytes."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)


def _share(source: str, target: str) -> None:
    with suppress(FileNotFoundError):  # the other study may be running, and evicting
        link_or_copy(Path(source), Path(target))


def _delete(files: list[_Intermediate], wanted: int) -> int:
    freed = 0
    for file in files:
        if freed >= wanted:
            break
        file.path.unlink(missing_ok=True)
        freed += file.size
    return freed
