"""Finding and decoding photos, and resizing them for a model input."""

from __future__ import annotations

import io
import math
import os
import warnings
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from autotune.errors import AutotuneError
from autotune.runtime.inputs import ANTIALIASED, BILINEAR, InputSpec
from autotune.runtime.tasks.base import Array, View
from autotune.values import Size

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif", ".hif"),
)
MOST_FILES = 2_000_000
MOST_PIXELS = 150_000_000
MOST_FILE_BYTES = 512 << 20
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "HEIF")
_SENSOR_BITS = (8, 10, 12, 14)
_DEEP_COLOUR = (b"\x10\x02", b"\x10\x06")  # in a PNG's header: 16 bits of RGB or RGBA
_LETTERBOX_GREY = 114
_ORIENTATION = 0x0112  # the EXIF tag

warnings.filterwarnings("ignore", module=r"PIL\.")


def find_files(folder: Path) -> list[Path]:
    """List every visible file below `folder`. Links are followed, but each folder is read once."""
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = (
            [] if real in visited else sorted(n for n in folders if not n.startswith((".", "__MACOSX")))
        )
        if real not in visited:
            found += [Path(parent, name) for name in names if not name.startswith(".")]
        visited.add(real)
        if len(found) > MOST_FILES:
            raise AutotuneError(
                f"{folder} contains over {MOST_FILES:,} files. Name a folder that has only the photos."
            )
    return found


def decode(data: bytes, *, at_least: int | None = None) -> tuple[Image.Image, Size]:
    """Decode an upright RGB image, and give its full size. `at_least` lets a JPEG decode smaller and faster.

    Raises ValueError with the reason if the file is not a usable image.
    """
    Image.init()
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        width, height = image.size
        if width * height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        if image.format == "PNG" and data[24:26] in _DEEP_COLOUR:
            image.paste(_in_8_bits(_deep_colours(image, data)))
        if image.getexif().get(_ORIENTATION, 1) != 1:  # the Pillow of Raspberry Pi OS cannot turn in place
            image = ImageOps.exif_transpose(image) or image
        upright = image if image.mode == "RGB" else _as_rgb(image)
        # Pillow turns some formats while loading them, so the result decides which side is the height.
        return upright, Size(*sorted((height, width), reverse=upright.height > upright.width))
    except Image.DecompressionBombError:
        raise ValueError(f"it has over {MOST_PIXELS // 10**6} megapixels") from None
    except Exception:  # Pillow's decoders raise many types on damaged files
        raise ValueError("it is damaged, or is not an image") from None


def decode_for(data: bytes, spec: InputSpec) -> tuple[Image.Image, Size]:
    """Decode a photo with enough detail for this input. A JPEG that decodes smaller is antialiased."""
    return decode(data, at_least=None if spec.resampling == BILINEAR else 2 * max(spec.size or (1,)))


def as_input(image: Image.Image | Array, photo: Size, spec: InputSpec, view: View | None = None) -> Array:
    """Return an RGB image's raw pixels at the input's size, and with its channels."""
    if spec.shape[2] == 1:
        image = (Image.fromarray(image) if isinstance(image, np.ndarray) else image).convert("L")
    is_bgr = False
    if isinstance(image, np.ndarray) and image.strides[2] < 0:  # `frame[..., ::-1]`, which is slow to copy
        image, is_bgr = image[..., ::-1], True
    pixels = fitted(image, photo, Size(*spec.shape[:2]), spec.fit, view, resampling=spec.resampling)
    must_swap = spec.shape[2] == 3 and is_bgr != (spec.channels == "bgr")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if must_swap else pixels


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        image = _in_8_bits(values * 255 if image.mode == "F" and values.max() <= 1 else values)
    return image.convert("RGB")  # alpha is dropped, as the usual training loaders do


def _in_8_bits(values: Array) -> Image.Image:
    """A file of 16 bits does not say how many of them the camera used, so the brightest value decides."""
    bits = next((bits for bits in _SENSOR_BITS if values.max() < 2**bits), 16)
    return Image.fromarray((values * (255 / (2**bits - 1))).round().clip(0, 255).astype(np.uint8))


def _deep_colours(image: Image.Image, png: bytes) -> Array:
    """Pillow keeps only each value's high byte. Decoding in the other byte order gives the low one."""
    packed, at = bytearray(), 8
    while at < len(png):
        end = at + 8 + int.from_bytes(png[at : at + 4], "big")
        if png[at + 4 : at + 8] == b"IDAT":
            packed += png[at + 8 : end]
        at = end + 4
    is_interlaced = png[28]
    low = Image.frombytes(image.mode, image.size, bytes(packed), "zip", f"{image.mode};16L", is_interlaced)
    return np.asarray(np.asarray(image, np.float32) * 256 + np.asarray(low))[..., :3]


def placement(photo: Size, size: Size, fit: str, view: View | None = None) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the photo in the input. A crop extends outside it."""
    scales = size.width / photo.width, size.height / photo.height
    if fit == "square":  # it is padded to a square, which is stretched
        scales = size.width / max(photo), size.height / max(photo)
    elif fit != "stretch":
        scales = ((min if fit == "letterbox" else max)(scales),) * 2
    width, height = max(1, round(photo.width * scales[0])), max(1, round(photo.height * scales[1]))
    usual = (size.width - width) // 2, (size.height - height) // 2, width, height
    return view.placed(usual) if view else usual


def fitted(
    image: Image.Image | Array,
    photo: Size,
    size: Size,
    fit: str,
    view: View | None = None,
    *,
    grey: float = _LETTERBOX_GREY,
    resampling: str = ANTIALIASED,
) -> Array:
    """Scoring and infer.py both resize with this."""
    left, top, width, height = placement(photo, size, fit, view)
    rows, columns = image.shape[:2] if isinstance(image, np.ndarray) else image.size[::-1]
    # Only the visible part is scaled: a crop of a long strip would otherwise take gigabytes.
    x, y = max(0, -left), max(0, -top)
    right, bottom = max(x + 1, min(width, size.width - left)), max(y + 1, min(height, size.height - top))
    box = x * columns / width, y * rows / height, right * columns / width, bottom * rows / height
    if resampling == BILINEAR:
        source = np.asarray(image)[int(box[1]) : math.ceil(box[3]), int(box[0]) : math.ceil(box[2])]
        shown: Array = cv2.resize(source, (right - x, bottom - y), interpolation=cv2.INTER_LINEAR)
    else:
        picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        shown = np.asarray(picture.resize((right - x, bottom - y), Image.Resampling.BILINEAR, box))
    margins = max(0, top), size.height - top - bottom, max(0, left), size.width - left - right
    if min(margins) < 0:  # the photo lies outside
        return np.full((*size, np.atleast_3d(shown).shape[2]), grey, np.uint8)
    if any(margins):
        shown = cv2.copyMakeBorder(shown, *margins, cv2.BORDER_CONSTANT, value=(grey,) * 3)
    return shown.reshape(*size, -1)
