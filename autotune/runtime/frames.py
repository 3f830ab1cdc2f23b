"""Turning a photo, a camera frame or arrays into a model's raw input."""

from __future__ import annotations

import io
import mimetypes
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from autotune.errors import AutotuneError
from autotune.runtime import photos
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks.base import Array, Placement, Tensors
from autotune.values import Size

Frame = Any  # a path, a Pillow image, RGB pixels as (height, width, 3) uint8, or arrays by input name


class PreparedFrame(NamedTuple):
    arrays: Tensors  # by input, before any normalization and with an image's channels last
    photo: Size
    placement: Placement
    image: Any = None  # the RGB frame itself, for drawing on


def sample_of(frame: Frame, inputs: Sequence[InputSpec], *, bgr: bool = False) -> PreparedFrame:
    if isinstance(frame, (str, Path)):
        return _from_file(Path(frame), inputs)
    if isinstance(frame, Mapping):
        return _from_arrays(frame, inputs)
    if isinstance(frame, Image.Image):
        return _from_image(frame.convert("RGB"), Size(frame.height, frame.width), inputs)
    if isinstance(frame, np.ndarray) and takes_one_photo(inputs):
        if frame.ndim == 2 and inputs[0].shape[2] == 3:
            raise AutotuneError(
                f"A frame of shape {frame.shape} may be NV12 or YUV420, and this model takes RGB. Convert it "
                "to uint8 of shape (height, width, 3), as cv2.cvtColor does."
            )
        if frame.dtype == np.uint8 and frame.ndim > 1 and frame.size and frame.shape[2:] in ((), (1,), (3,)):
            pixels = frame if frame.shape[2:] == (3,) else np.atleast_3d(frame).repeat(3, axis=2)
            return _from_image(pixels[..., ::-1] if bgr else pixels, Size(*frame.shape[:2]), inputs)
    return _from_arrays({inputs[0].name: frame}, inputs)


def takes_one_photo(inputs: Sequence[InputSpec]) -> bool:
    return len(inputs) == 1 and bool(inputs[0].size and inputs[0].mean)


def _from_file(path: Path, inputs: Sequence[InputSpec]) -> PreparedFrame:
    if (mimetypes.guess_type(path)[0] or "").startswith("video/"):
        raise AutotuneError(f"{path} is a video. Pass Source(path) to Model.answers.")
    try:
        data = path.read_bytes()
        if path.suffix.lower() in (".npy", ".npz"):
            arrays = np.load(io.BytesIO(data))
            return sample_of(arrays if isinstance(arrays, np.ndarray) else dict(arrays), inputs)
        return _from_image(*photos.decode_for(data, inputs[0]), inputs)
    except OSError as error:
        raise AutotuneError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise AutotuneError(f"Cannot use {path}: {str(error).rstrip('.')}. Name another file.") from None


def _from_image(image: Image.Image | Array, photo: Size, inputs: Sequence[InputSpec]) -> PreparedFrame:
    spec = inputs[0]
    if not (spec.size and takes_one_photo(inputs)):
        raise _mismatch(inputs)
    pixels = photos.as_input(image, photo, spec)
    return PreparedFrame({spec.name: pixels}, photo, photos.placement(photo, spec.size, spec.fit), image)


def _from_arrays(given: Mapping[str, Any], inputs: Sequence[InputSpec]) -> PreparedFrame:
    arrays = {spec.name: np.asarray(given.get(spec.name)) for spec in inputs}
    for spec in inputs:
        array = arrays[spec.name]
        if array.shape not in (spec.shape, (1, *spec.shape)) or array.dtype.kind not in "biuf":
            raise _mismatch(inputs)
        if spec.normalized_on_chip and not np.array_equal(array, array.astype(np.uint8)):
            raise AutotuneError(f"{spec.name} takes raw pixels from 0 to 255. Do not normalize them.")
        arrays[spec.name] = array.reshape(spec.shape).copy()  # the caller may fill it again
    size = inputs[0].size or Size(1, 1)
    return PreparedFrame(arrays, size, (0, 0, size.width, size.height))


def _mismatch(inputs: Sequence[InputSpec]) -> AutotuneError:
    if takes_one_photo(inputs):
        return AutotuneError("This model takes a photo, or RGB pixels as uint8 of shape (height, width, 3).")
    wanted = " and ".join(f"{spec.name} of shape {spec.shape}" for spec in inputs)
    return AutotuneError(
        f"This model takes {wanted}. Give one sample as an .npy, or an .npz with these names."
    )
