"""Which samples are copies of each other, and which show one scene: crops of a photo, or a video's frames."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from autotune.runtime.tasks.base import Array
from autotune.values import Size

_FINE_SIDE = 32
_SIDE = 8
_NOISE = 7  # by which a lossy format moves a value of the thumbnail
_CORNER_SIDE = 160  # of the picture that corners are found in
_NEIGHBOURS, _ALIKE_COLOURS = 4, 0.85  # only the photos that are nearest in colour are compared
_SAME_SHADES = 0.99
_LEAST_SHARED, _LEAST_AREA = 20, 0.1  # corners, and the share of the photo that they span. A logo spans less


@dataclass(frozen=True, eq=False)
class Look:
    colours: Array  # the root of a histogram, so that a product of two says how alike they are
    shades: Array  # a grey thumbnail of mean 0 and length 1, to the same end
    corners: Array  # x and y
    patches: Array | None  # around each corner

    @staticmethod
    def of(image: Image.Image) -> Look:
        scale = _CORNER_SIDE / math.sqrt(image.width * image.height)
        size = [max(1, round(side * scale)) for side in image.size]
        pixels = np.asarray(image.resize((size[0], size[1]), Image.Resampling.BILINEAR))
        counts = cv2.calcHist([pixels], [0, 1, 2], None, [6] * 3, [0, 256] * 3).ravel()
        finder = cv2.ORB.create(200, nlevels=5, edgeThreshold=12, patchSize=21, fastThreshold=10)
        found, patches = finder.detectAndCompute(pixels, None) if min(size) > 32 else ((), None)
        grey = cv2.resize(pixels, (_FINE_SIDE, _FINE_SIDE), interpolation=cv2.INTER_AREA).mean(axis=2).ravel()
        shades = (grey - grey.mean()) / (grey.std() * _FINE_SIDE or 1)
        corners = np.array([each.pt for each in found], np.float32)
        return Look(np.sqrt(counts / counts.sum()), shades.astype(np.float32), corners, patches)

    def shares_a_scene(self, other: Look) -> bool:
        """Whether they hardly differ, or one shift, turn and zoom brings many corners onto their like."""
        if self.shades @ other.shades > _SAME_SHADES:
            return True
        if self.patches is None or other.patches is None:
            return False
        matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(self.patches, other.patches)
        pairs = np.array([(each.queryIdx, each.trainIdx) for each in matches if each.distance < 50])
        if len(pairs) < _LEAST_SHARED:
            return False
        ours = self.corners[pairs[:, 0]]
        fitting = cv2.estimateAffinePartial2D(ours, other.corners[pairs[:, 1]], maxIters=300)[1].ravel() > 0
        return bool(
            fitting.sum() >= _LEAST_SHARED
            and np.ptp(ours[fitting], axis=0).prod() >= _LEAST_AREA * _CORNER_SIDE**2
        )


def scenes_of(looks: Sequence[Look | None]) -> list[int]:
    """Number the scenes in the order of their first samples. A sample that is no picture is a scene."""
    known = {at: look for at, look in enumerate(looks) if look}
    scenes, places = np.arange(len(looks)), list(known)
    colours = np.array([look.colours for look in known.values()])
    for at, look in known.items():
        likeness = colours @ look.colours
        for near in np.argsort(-likeness)[: _NEIGHBOURS + 1]:
            is_open = likeness[near] >= _ALIKE_COLOURS and scenes[at] != scenes[places[near]]
            if is_open and look.shares_a_scene(known[places[near]]):
                scenes[scenes == scenes[at]] = scenes[places[near]]
    numbers: dict[int, int] = {}
    return [numbers.setdefault(scene, len(numbers)) for scene in scenes.tolist()]


@dataclass(frozen=True)
class PhotoIdentity:
    digest: str
    size: Size | None = None
    signature: bytes = b""  # the file's first bytes, which tell its format
    thumbnail: bytes = b""
    detail: bytes = (
        b""  # a finer one, in which a small object shows. It is grey, since lossy formats blur colours
    )
    look: Look | None = None

    @classmethod
    def of(cls, data: bytes, image: Image.Image | None = None, size: Size | None = None) -> PhotoIdentity:
        digest = hashlib.sha256(data).hexdigest()
        if image is None:
            return cls(digest)
        small = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
        if size is None or np.ptp(small, axis=(0, 1)).max() <= 2 * _NOISE:  # blank photos look the same
            return cls(digest, look=Look.of(image))
        detail = image.resize((_FINE_SIDE, _FINE_SIDE), Image.Resampling.BILINEAR).convert("L").tobytes()
        return cls(digest, size, data[:2], small.tobytes(), detail, Look.of(image))


class Seen:
    """A fixed camera's frames look alike too. So within one format, only equal bytes make a copy."""

    def __init__(self) -> None:
        self._digests: set[str] = set()
        self._pictures: dict[Size | None, dict[bytes, tuple[bytearray, list[bytes]]]] = {}

    def __len__(self) -> int:
        return len(self._digests)

    def add(self, sample: PhotoIdentity) -> None:
        self._digests.add(sample.digest)
        by_format = self._pictures.setdefault(sample.size, {})
        thumbnails, details = by_format.setdefault(sample.signature, (bytearray(), []))
        thumbnails.extend(sample.thumbnail)
        details.append(sample.detail)

    def __contains__(self, sample: PhotoIdentity) -> bool:
        for signature, (thumbnails, details) in self._pictures.get(sample.size, {}).items():
            if signature != sample.signature:
                for alike in np.flatnonzero(_differences(sample.thumbnail, bytes(thumbnails)) <= _NOISE):
                    if _differences(sample.detail, details[alike])[0] <= 3 * _NOISE:
                        return True
        return sample.digest in self._digests


def _differences(picture: bytes, joined: bytes) -> Array:
    """The largest difference of a value, against each of the joined pictures."""
    mine = np.frombuffer(picture, np.uint8).astype(np.int16)
    return np.asarray(np.abs(np.frombuffer(joined, np.uint8).reshape(-1, len(mine)) - mine).max(axis=1))
