"""Collecting a user's calibration and validation data into a dataset."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import joblib
import numpy as np

from autotune.data import arrays, dataset, sources
from autotune.data.labels.adjusting import made_uniform
from autotune.data.scenes import Look, PhotoIdentity, Seen, scenes_of
from autotune.data.split import NO_RANDOM, BadLabel, Split
from autotune.data.videos import differing_frames
from autotune.errors import AutotuneError
from autotune.files import file_hash, replacing, require_file
from autotune.findings import Finding
from autotune.runtime import photos
from autotune.runtime.inputs import InputSpec
from autotune.runtime.sources import is_video
from autotune.runtime.tasks.base import Array, Labels
from autotune.values import Size

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LEAST_CALIBRATION, _MOSTLY_DISTINCT = 32, 0.8
_MOST_BAD_LABELS = 0.25  # of the photos. More than that are a wrong format, and no slips


def sources_in(path: Path) -> tuple[list[Path], list[Path]]:
    """List the photos and array files that `path` calibrates on, in a fixed order that looks random."""
    split = sources.calibration_split(path)
    return split.photos, split.arrays


def holds_model_ready_floats(path: Path, inputs: Sequence[InputSpec]) -> bool:
    """Return whether the data is already preprocessed: arrays that are not raw pixels."""
    array_files = sources_in(path)[1]
    return bool(array_files) and not arrays.looks_raw(arrays.load_arrays(array_files[0], inputs)[0])


def value_ranges(path: Path, inputs: Sequence[InputSpec]) -> list[str]:
    """Describe the values in each input's arrays."""
    files = sources_in(path)[1]
    found = map(arrays.extremes, arrays.load_arrays(files[0], inputs)) if files else ()
    return [f"{round(ends.min(), 2) + 0:g} to {round(ends.max(), 2):g}" for ends in found]


def collect(
    path: Path,
    inputs: Sequence[InputSpec],
    most_calibration: int,
    target: Path,
    validation: Path | None = None,
) -> list[Finding]:
    """Write the dataset to `target`."""
    if most_calibration:
        calibration, held_out = sources.splits(path, validation)
    else:
        calibration = held_out = sources.validation_split(validation or path)
    _require_fit(calibration, held_out or calibration, inputs)
    with replacing(target) as partial, dataset.writing(partial) as writer:
        collector = _Collector(writer, inputs)
        if held_out:
            collector.hold_out(held_out)
            if not writer.index:
                found = f"{validation or path} contains no usable validation samples."
                raise AutotuneError(" ".join([found, *collector.warnings()]))
            validating = len(writer.index)
            count = most_calibration and collector.calibrate_beside(calibration, held_out, most_calibration)
            needed = "1 is needed besides the validation samples" if most_calibration and not count else None
        else:
            count = collector.add(calibration, most_calibration + dataset.MOST_HELD_OUT)
            validating = dataset.held_out_count(count, most_calibration)
            needed = "2 are needed" if count < 2 else None
        if needed:
            found = f"{path} contains {count} usable samples (without duplicates), and at least {needed}."
            raise AutotuneError(" ".join([found, *collector.warnings(), NO_RANDOM]))
        collector.divide(validating, is_given=bool(held_out))
    return [*collector.counts, *(Finding("warning", text) for text in collector.warnings())]


def _require_fit(calibration: Split, held_out: Split, inputs: Sequence[InputSpec]) -> None:
    takes_a_photo = len(inputs) == 1 and inputs[0].size and inputs[0].shape[2] in (1, 3)
    if (calibration.photos or held_out.photos) and not takes_a_photo:
        shapes = ", ".join(f"{spec.name} (N, {', '.join(map(str, spec.shape))})" for spec in inputs)
        raise AutotuneError(
            f"This model does not take a single photo. Give an .npz with an array per input: {shapes}."
        )
    if calibration.arrays and held_out.photos and not inputs[0].mean:
        raise AutotuneError(
            "The validation data is photos, but the model's preprocessing is unknown. Set calibration.mean "
            "and calibration.std, or give arrays for validation too."
        )


class _Collector:
    def __init__(self, writer: dataset.DatasetWriter, inputs: Sequence[InputSpec]) -> None:
        self._writer, self._inputs = writer, inputs
        self._warnings: list[str] = []
        self._skipped: list[str] = []
        self._validating = Seen()
        self.counts: list[Finding] = []
        self.looks: list[Look | None] = []  # of each sample that was written

    def warnings(self) -> list[str]:
        skipped = list(dict.fromkeys(self._skipped))
        more = [f"Skipped {len(skipped) - 5} more unusable images."] * (len(skipped) > 5)
        return [*dict.fromkeys(self._warnings), *skipped[:5], *more]

    def add(
        self,
        split: Split,
        most: int,
        admits: Callable[[Path, int, PhotoIdentity], bool] = lambda *sample: True,
    ) -> int:
        """Add different samples, and return how many. `admits` gets each one's file, bytes and identity."""
        self._warnings += split.warnings
        before = len(self._writer.index)
        pictures = (p for p in self._photos(split) if admits(p[0], len(p[1]), p[3]))
        for file, data, size, identity in islice(pictures, most):
            self._writer.add_photo(split.name(file), data, size)
            self.looks.append(identity.look)
        samples = (s for s in _array_samples(split.arrays, self._inputs) if admits(s[0], 0, s[3]))
        for _, name, sample, identity in islice(samples, most):
            self._writer.add_arrays(name, sample)
            self.looks.append(identity.look)
        return len(self._writer.index) - before

    def hold_out(self, split: Split) -> None:
        """Add the validation samples and their labels."""
        self._warnings += split.warnings
        most, writer, labels = sources.MOST_VALIDATION, self._writer, []
        taken, faults = list[Path](), list[BadLabel]()
        for file, data, size, identity in islice(self._photos(split), most):
            self._validating.add(identity)
            if split.read_labels:
                try:
                    found = split.read_labels(file, size)
                except BadLabel as fault:  # Ultralytics also leaves such a photo out
                    faults.append(fault)
                    continue
                if found.class_map is not None:  # written at once, since they are large
                    writer.add_class_map(len(writer.index), found.class_map)
                labels.append(replace(found, class_map=None))
            writer.add_photo(split.name(file), data, size)
            self.looks.append(identity.look)
            taken.append(file)
        if len(faults) > _MOST_BAD_LABELS * len(self._validating):
            raise faults[0]
        if faults:
            self._warnings.append(
                f"Skipped {len(faults):,} photos with a bad label. The first is {faults[0]}"
            )
        for _, name, sample, identity in _array_samples(split.arrays, self._inputs):
            self._validating.add(identity)
            if len(writer.index) < most:
                writer.add_arrays(name, sample)
                self.looks.append(identity.look)
        total = len(split.photos) or len(self._validating)
        if total > most == len(writer.index) + len(faults):
            self._warnings.append(f"Validation uses {most:,} of the {total:,} samples, which is the limit.")
        if labels:
            self.counts.append(_counted(split, taken, labels))
        labels, warnings = made_uniform(labels)
        self._warnings += warnings
        writer.describe(labels, split.class_names, split.class_ids)

    def calibrate_beside(self, split: Split, held_out: Split, most: int) -> int:
        """Add the calibration samples that do not validate, or that the user listed as both."""
        both, by_bytes = _listed_as_both(split, held_out), defaultdict(list)
        for photo in filter(os.path.isfile, held_out.photos[sources.MOST_VALIDATION :]):  # never decoded
            by_bytes[photo.stat().st_size].append(photo)
        shared, left_out = [], []

        @cache
        def hashes(length: int) -> set[str]:
            return {file_hash(photo) for photo in by_bytes[length] if os.access(photo, os.R_OK)}

        def admits(file: Path, length: int, identity: PhotoIdentity) -> bool:
            if file in both:
                shared.append(file)
            elif identity in self._validating or identity.digest in hashes(length):
                left_out.append(file)
                return False
            return True

        count = self.add(split, most, admits)
        if shared:
            self._warnings.append(
                f"{len(shared):,} samples both calibrate and validate, because they are listed as both. "
                "Accuracy after quantization may look a little higher than it is on new samples."
            )
        if left_out:
            self._warnings.append(
                f"{len(left_out):,} calibration samples are also validation samples, such as "
                f"{split.name(left_out[0])}. They do not calibrate."
            )
        return count

    def divide(self, validating: int, *, is_given: bool) -> None:
        """Hold about so many samples out. Each scene stays on one side, if that leaves enough for both."""
        scenes, samples = scenes_of(self.looks), range(len(self.looks))
        held_out = list(samples[:validating])
        if not is_given:
            sizes, room, taken = Counter(scenes), validating, set()
            for scene in (scene for scene in sizes if sizes[scene] <= room):
                taken.add(scene)
                room -= sizes[scene]
            if 2 * room <= validating:
                held_out = [at for at in samples if scenes[at] in taken]
        held, others = {scenes[at] for at in held_out}, sorted(set(samples) - set(held_out))
        calibration = [at for at in others if scenes[at] not in held]
        if len(calibration) < min(len(others), _LEAST_CALIBRATION):
            calibration = others
        if len(held) < _MOSTLY_DISTINCT * len(held_out):
            self._warnings.append(
                f"The {len(held_out):,} held-out samples show only {len(held):,} different scenes. Many "
                "are crops or frames of the same one. Each scene counts once. Give more varied photos."
            )
        self._writer.divide(held_out, calibration, [scenes[at] for at in held_out])

    def _photos(self, split: Split) -> Iterator[tuple[Path, bytes, Size, PhotoIdentity]]:
        """Yield each usable photo once, with its bytes and size."""
        if split.photos and is_video(split.photos[0]):
            for name, data in differing_frames(split.photos, self._skipped):
                image, size = photos.decode(data, at_least=128)
                yield name, data, size, PhotoIdentity.of(data, image, size)
            return
        seen = Seen()
        with joblib.Parallel(n_jobs=-1, prefer="threads") as parallel:
            for start in range(0, len(split.photos), 32):
                batch = split.photos[start : start + 32]
                examined = list(zip(batch, parallel(map(joblib.delayed(_examine), batch)), strict=True))
                self._skipped += [
                    f"Skipped {split.name(f)}: {why}." for f, why in examined if isinstance(why, str)
                ]
                for file, found in examined:
                    # A copy of a held-out photo among the calibration ones would make the scores too high.
                    if not isinstance(found, str) and found[2] not in seen:
                        seen.add(found[2])
                        yield file, found[0], found[1], found[2]


def _counted(split: Split, taken: Sequence[Path], labels: Sequence[Labels]) -> Finding:
    """A photo without objects needs no label file. So only the user can tell whether one is lost."""
    formats = Counter(file.suffix[1:].upper() for file in taken).most_common()
    kinds = f" ({', '.join(f'{count:,} {name}' for name, count in formats)})" if len(formats) > 1 else ""
    objects = sum(len(each.classes) for each in labels)
    without_file = [file for file in taken if file in split.unlabelled]
    bare = sum(not len(each.classes) for each in labels) if objects else len(without_file)
    skipped = set(split.photos[: sources.MOST_VALIDATION]) - set(taken)
    unused = [*split.unused, *sorted(skipped)]
    line = (
        f"Validation in {split.root}: {len(taken):,} photos{kinds}, {objects or len(taken) - bare:,} labels."
    )
    if bare > len(without_file):
        line += f" Photos without labels: {bare:,}."
    if without_file:
        line += f" Photos with no label file: {len(without_file):,}, such as {split.name(without_file[0])}."
        line += " That is right only if they show no object."
    if unused:
        line += f" Files left unused: {len(unused):,}, such as {unused[0]}."
    return Finding("warning" if without_file or split.unused else "note", line)


def _listed_as_both(calibration: Split, held_out: Split) -> set[Path]:
    """Return the calibration files that were named for validation too."""
    real_folder = cache(lambda folder: Path(os.path.realpath(folder)))

    def entries(split: Split) -> Iterator[tuple[Path, Path, Path]]:
        for file in split.photos or split.arrays:
            real, entry = real_folder(file.parent) / file.name, split.listed.get(file, split.root)
            yield file, real, real if entry == file else real_folder(entry)

    validating = {real: entry for _, real, entry in entries(held_out)}
    common = {
        file: (entry, validating[real]) for file, real, entry in entries(calibration) if real in validating
    }
    if len(common) == len(calibration.photos or calibration.arrays):
        return set(common)
    # A calibration folder that only contains the validation photos does not list them.
    return {file for file, (mine, theirs) in common.items() if mine not in theirs.parents}


def _examine(file: Path) -> tuple[bytes, Size, PhotoIdentity] | str:
    try:
        if not file.is_file() or file.stat().st_size > photos.MOST_FILE_BYTES:
            return "it is not a regular file, or is over 512 MB"
        data = file.read_bytes()
        if data.startswith(_LFS_POINTER):
            return "it is a Git LFS pointer, not the photo itself. Run `git lfs pull` in its repository"
        image, size = photos.decode(data, at_least=128)
        return data, size, PhotoIdentity.of(data, image, size)
    except (OSError, ValueError) as error:
        return str(error)


def _array_samples(
    files: list[Path], inputs: Sequence[InputSpec]
) -> Iterator[tuple[Path, str, list[Array], PhotoIdentity]]:
    """Yield each sample once, with its file and name."""
    seen = Seen()
    for file in files:
        require_file(file, "calibration data")
        found = arrays.load_arrays(file, inputs)
        conversions = [arrays.raw_conversion(a, spec, file) for a, spec in zip(found, inputs, strict=True)]
        # Samples are often saved in order of time or class, so a shuffle keeps the held-out part typical.
        for index in np.random.RandomState(0).permutation(len(found[0])):
            sample = [
                _stored(arrays.read_sample(array, index) * scale + offset, spec, file)
                for array, (scale, offset), spec in zip(found, conversions, inputs, strict=True)
            ]
            picture = (
                dataset.as_image(sample[0]).convert("RGB")
                if inputs[0].size and inputs[0].shape[2] in (1, 3)
                else None
            )
            if (
                identity := PhotoIdentity.of(b"".join(array.tobytes() for array in sample), picture)
            ) not in seen:
                seen.add(identity)
                yield file, f"{file.name}[{index}]", sample, identity


def _stored(sample: Array, spec: InputSpec, file: Path) -> Array:
    arrays.require_finite(sample, file)
    if spec.mean and spec.size and spec.shape[2] in (1, 3):
        return np.asarray(sample.round().clip(0, 255), np.uint8)
    if sample.shape != spec.shape:
        raise AutotuneError(
            f"{file} has samples of shape {sample.shape}, and input '{spec.name}' needs {spec.shape}. "
            "Only raw pixels with a known mean and std can be resized."
        )
    return sample.astype(np.float32)
