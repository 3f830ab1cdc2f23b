"""Reading calibration data from .npy or .npz files. Data with an unclear layout or scale is refused."""

import math
import mmap
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import psutil

from autotune.errors import AutotuneError, suggestion
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks.base import Array

_RAW_FROM = 16  # raw pixels reach well above this, and normalized ones stay well below
_USUAL = ((0, 255), (127.5, 127.5))  # mean and std
_ZIP_NAME_LENGTHS = 26  # where a member's header gives the lengths of its name and extra field
_DAMAGE = (
    *(ValueError, OSError, EOFError, MemoryError, SyntaxError, RuntimeError),
    *(struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def load_arrays(path: Path, inputs: Sequence[InputSpec]) -> list[Array]:
    """Load one array of samples per input, with any image as NHWC."""
    arrays = _read(path)
    names = [spec.name for spec in inputs]
    if len(inputs) == 1 and names[0] not in arrays:
        images = [
            array for array in arrays.values() if array.ndim >= len(inputs[0].shape) or len(arrays) == 1
        ]
        arrays = {names[0]: images[0]} if len(images) == 1 else arrays
    for name in names:
        if name not in arrays:
            raise AutotuneError(
                f"{path} has no array named '{name}'. Save an .npz with one array per input, named "
                f"{', '.join(names)}.{suggestion(name, arrays)}"
            )
    found = [_in_layout(arrays[spec.name], spec, path, resizable=len(inputs) == 1) for spec in inputs]
    if len({len(array) for array in found}) > 1:
        raise AutotuneError(
            f"The arrays in {path} have different lengths. Give each input the same number of samples."
        )
    return found


def _read(path: Path) -> dict[str, Array]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"array": loaded}
        with loaded, zipfile.ZipFile(path) as archive:
            members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
            packed = {name for name, member in members.items() if member.compress_type != zipfile.ZIP_STORED}
            if sum(members[name].file_size for name in packed) > psutil.virtual_memory().total // 2:
                raise AutotuneError(
                    f"{path} unpacks to over half of this machine's memory. Keep about 1,200 samples, or "
                    "save it with numpy.savez, which does not compress."
                )
            return {n: np.asarray(loaded[n]) if n in packed else _mapped(path, m) for n, m in members.items()}
    except _DAMAGE:
        raise AutotuneError(
            f"{path} is damaged, or contains pickled objects, which autotune never loads. "
            "Save plain number arrays with numpy.save or numpy.savez."
        ) from None


def _mapped(path: Path, member: zipfile.ZipInfo) -> Array:
    """Memory-map an uncompressed member of an .npz. numpy itself would load all of it."""
    with path.open("rb") as file:
        file.seek(member.header_offset + _ZIP_NAME_LENGTHS)
        file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        is_first_format = np.lib.format.read_magic(file) == (1, 0)
        header = (
            np.lib.format.read_array_header_1_0 if is_first_format else np.lib.format.read_array_header_2_0
        )
        shape, by_columns, dtype = header(file)
        if dtype.hasobject or math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if by_columns else "C")


def read_sample(array: Array, index: int) -> Array:
    """Copy one sample, then release the file's mapped pages, which count as used memory."""
    sample, owner = np.array(array[index]), cast(object, array)
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
    return sample


def _in_layout(array: Array, spec: InputSpec, path: Path, *, resizable: bool) -> Array:
    wrong = AutotuneError(
        f"{path} has {array.dtype} of shape {array.shape}, but input '{spec.name}' needs numbers of shape "
        f"(N, {', '.join(map(str, spec.shape))})."
    )
    if array.dtype.kind not in "uifb" or not array.size:
        raise wrong
    if spec.is_batch and array.ndim in (4, 5):  # frames, or all their slices in a row
        if array.shape[-3:] != spec.shape[1:]:
            array = np.moveaxis(array, -1, -3)
        if array.ndim == 4 and len(array) >= (batch := spec.shape[0]):
            array = array[: len(array) // batch * batch].reshape(-1, batch, *array.shape[1:])
    if spec.size is None:
        leading = max(0, array.ndim - len(spec.shape))
        if array.shape[leading:] != spec.shape or math.prod(array.shape[1:leading]) > 1:
            raise wrong
        return array.reshape(-1, *spec.shape)
    channels = spec.shape[2]
    if array.ndim == 5 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 2 and channels == 1:
        array = array[None]
    if array.ndim == 3:
        array = (
            array[..., None] if channels == 1 and 1 not in (array.shape[0], array.shape[2]) else array[None]
        )
    if array.ndim != 4:
        raise wrong
    fitting = [a for a in (array, array.transpose(0, 2, 3, 1)) if a.shape[3] == channels]
    exact = [a for a in fitting if a.shape[1:] == spec.shape]
    choices = exact or (fitting if resizable else [])
    if len(choices) == 2 and channels > 1:
        raise AutotuneError(
            f"{path} has shape {array.shape}, which could be NHWC or NCHW. Give photos instead."
        )
    if not choices:
        raise wrong
    return choices[0]


def extremes(array: Array) -> Array:
    """Return the minimum and maximum of each channel, over some of the samples."""
    ends = []
    for index in range(0, len(array), max(1, len(array) // 32)):
        channels = np.atleast_1d(read_sample(array, index)).T
        ends += [[(channel.min(), channel.max()) for channel in channels]]
    found = np.array(ends, float)
    return np.array([found[..., 0].min(0), found[..., 1].max(0)])


def looks_raw(array: Array) -> bool:
    if array.dtype == np.uint8:
        return True
    ends = extremes(array)
    return bool(ends.min() >= 0 and _RAW_FROM <= ends.max() <= 255.5)


def require_finite(values: Array, path: Path) -> None:
    if not np.isfinite(values).all():
        raise AutotuneError(f"{path} contains NaN or infinite values. Remove those samples.")


def raw_conversion(array: Array, spec: InputSpec, path: Path) -> tuple[Array, Array]:
    """Return the scale and offset that turn these samples into 0-255 pixels."""
    if not (spec.mean and spec.std) or looks_raw(array):
        return np.ones(1), np.zeros(1)
    mean, std, ends = np.array(spec.mean), np.array(spec.std), extremes(array)
    require_finite(ends, path)
    low, high, undone = ends.min(), ends.max(), ends * std + mean
    fits = undone.min() >= -1 and _RAW_FROM <= undone.max() <= 256
    # Values within 0 to 1, or -1 to 1, may come from one of those two usual scalings instead of this one.
    usual = next(((m, s) for m, s in _USUAL if -m / s <= low and high <= (255 - m) / s), None)
    is_usual = (
        usual is not None and np.allclose(mean, usual[0], atol=1) and np.allclose(std, usual[1], atol=1)
    )
    if fits and (usual is None or is_usual or _is_whole(read_sample(array, 0) * std + mean)):
        return std, mean
    raise AutotuneError(
        f"{path} has values from {low:.3g} to {high:.3g}. Those are neither 0-255 pixels nor clearly "
        f"normalized with mean {list(spec.mean)} and std {list(spec.std)}. Save the images as raw 0-255."
    )


def _is_whole(pixels: Array) -> bool:
    return len(np.unique(pixels.round())) > 8 and bool(np.allclose(pixels, pixels.round(), rtol=0, atol=0.01))
