"""What every task offers, the values that describe one, and the activations of scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from autotune.values import Size

Array = NDArray[Any]
Tensors = dict[str, Array]
Placement = tuple[int, int, int, int]  # the photo's left, top, width and height inside the input
AGREEMENT = "agreement"
_LEAST_CHANCE = 1e-6


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one sample. Places are in fractions of the photo's width and height."""

    # Agreement compares these. A detector has a row for each box: x1, y1, x2, y2, score and class.
    values: Array
    # What else the task gives:
    #   masks      (boxes, height, width) booleans, on a grid that covers the photo exactly
    #   keypoints  (boxes, points, 3): x, y and confidence
    #   corners    (boxes, 4, 2) of oriented boxes
    #   classes    (height, width) class numbers of a semantic map, on a grid that covers the photo exactly
    #   best       the best class at each place of unknown outputs that hold class scores
    parts: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Labels:
    """The true answer for one sample. Places are in fractions, as in a prediction."""

    size: Size  # of the photo
    classes: Array  # of each object; a classifier's sample has one
    boxes: Array | None = None  # (objects, 4): x1, y1, x2, y2
    crowd: Array | None = None  # which objects stand for a crowd, and so are ignored
    areas: Array | None = None  # in pixels, where the labels state them
    masks: Sequence[Any] | None = None  # for each object, COCO's polygons in pixels, or its RLE
    keypoints: Array | None = None  # (objects, points, 3): x, y and visibility
    corners: Array | None = None  # (objects, 4, 2)
    class_map: Array | None = None  # (height, width); 255 is ignored
    sigmas: Array | None = None  # how far each keypoint may be off, where the labels state it
    chances: Array | None = None  # of each class, where the float model takes the place of labels


@dataclass(frozen=True)
class Layout:
    """Where a model's outputs hold its answer."""

    kind: str  # one of some task's `kinds`
    outputs: tuple[str, ...]  # those that hold the answer; boxes come before scores
    classes: int = 0
    fractions: bool = False  # boxes are in fractions of the input, not pixels
    centred: bool = True  # boxes are a centre and a size, not two corners
    background: bool = False  # class 0 is no object
    channels_first: bool = True  # of a map; of a yolov8 or undecoded table, that each box is a column
    task: str = ""  # the name of a task, if not the first one that decodes this kind
    strides: tuple[int, ...] = ()  # of the grids that undecoded boxes are relative to
    pieces: int = 1  # so many outputs in a row hold the same values, each for one stride
    per_cell: int = 1  # boxes of a grid's cell
    anchors: tuple[tuple[float, ...], ...] = ()  # for each stride: width, height, width... in pixels
    offset: float = 0.5  # where in its cell distances start, in strides
    bins: int = 1  # of the distribution over each distance; 1 is the distance itself
    bin_values: tuple[float, ...] = ()  # their distances, if not 0, 1, 2 and so on
    logits: bool = False  # the scores lack their sigmoid, or their softmax if there is a background
    variances: tuple[float, ...] = ()  # that scale an SSD's offsets: of the centre, and of the size
    columns: tuple[int, ...] = ()  # of chosen boxes: where x1, y1, x2, y2, score and class are
    counted: bool = False  # the last output says how many of the chosen boxes are real
    prototypes: str = ""  # the output that masks are mixed from
    keypoints: int = 0
    class_axes: tuple[int | None, ...] = ()  # of unknown outputs: along which axis each holds class scores


@dataclass(frozen=True)
class Stated:
    """What the user or the model's metadata says about the outputs."""

    layout: str = ""  # a kind, or the name of a task that has no boxes
    task: str = ""
    classes: int = 0
    keypoints: int = 0
    strides: tuple[int, ...] = ()
    anchors: tuple[tuple[float, ...], ...] = ()
    variances: tuple[float, ...] = (0.1, 0.2)


@dataclass(frozen=True)
class TaskSpec:
    """What a study stores of its task. The thresholds are those of the HEF's NMS."""

    layout: Layout
    least_score: float
    iou: float


class Task(Protocol):
    name: ClassVar[str]
    kinds: ClassVar[tuple[str, ...]]  # the layouts that it decodes
    metrics: ClassVar[Mapping[str, str]]  # by name, what each one measures
    compares_resolutions: ClassVar[bool]
    shrinks_with_input: ClassVar[bool]  # a smaller input gives a smaller result, which no score shows

    def __init__(self, spec: TaskSpec) -> None: ...

    @staticmethod
    def recognize(
        outputs: Tensors, input_shape: tuple[int, ...], metadata: Mapping[str, str]
    ) -> Layout | None:
        """The layout of these outputs, if they belong to this task. An image's channels come last."""

    def decode(self, outputs: Tensors, size: Size | None, placement: Placement) -> Prediction:
        """The prediction for one sample, in the photo's own coordinates."""

    def score(self, predictions: Sequence[Prediction], truth: Sequence[Prediction]) -> dict[str, float]:
        """The metrics that can be computed, by name."""


@dataclass(frozen=True)
class View:
    """Another place for the photo in the input: scaled about its centre, then shifted."""

    scale: float = 1.0
    right: float = 0.0  # in fractions of the photo's width
    down: float = 0.0  # and of its height

    def placed(self, usual: Placement) -> Placement:
        """Return the photo's place in this view. It may extend outside the input."""
        left, top, width, height = usual
        new_width, new_height = (max(1, round(side * self.scale)) for side in (width, height))
        left += round((width - new_width) / 2 + self.right * width)
        top += round((height - new_height) / 2 + self.down * height)
        return left, top, new_width, new_height


def sigmoid(values: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(values / 2))


def softmax(values: Array) -> Array:
    weights = np.exp(values - values.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def logits_of(values: Array, activation: str) -> Array:
    """Undo a sigmoid, or a softmax up to a constant."""
    chances = values.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
    return np.asarray(np.log(chances / (1 - chances) if activation == "sigmoid" else chances))


def are_chances(values: Array) -> bool:
    return bool(values.size and values.min() >= -1e-4 and values.max() <= 1 + 1e-4)


def are_whole(values: Array) -> bool:
    return bool((values == values.round()).all())


def sums_to_one(values: Array, axis: int) -> bool:
    return (
        values.shape[axis] > 1 and are_chances(values) and bool(np.allclose(values.sum(axis), 1, atol=1e-3))
    )


def are_rare(scores: Array) -> bool:
    """Whether each column is low in most rows, as a detector's scores are, with or without a sigmoid."""
    if not scores.size:
        return False
    typical = np.median(scores[:: 1 + len(scores) // 2000], axis=0).max()
    return bool(typical < (0.2 if are_chances(scores) else -1.4))


def activated(values: Array, activation: str, axis: int = -1) -> Array:
    if activation == "softmax":
        weights = np.exp(values - values.max(axis, keepdims=True))
        return np.asarray(weights / weights.sum(axis, keepdims=True))
    return sigmoid(values) if activation == "sigmoid" else values
