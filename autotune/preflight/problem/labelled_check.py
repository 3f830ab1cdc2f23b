"""What labels say about the float model: which preprocessing suits it, and why it scores near zero."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from autotune.builder.config.schema import Preprocessing
from autotune.builder.scoring.samples import StreamedModel, decoded, preprocessed
from autotune.builder.scoring.stage import measure_with_labels
from autotune.data.dataset import Dataset
from autotune.data.labels import names
from autotune.data.metrics.base import Measure
from autotune.data.metrics.labelled import TopClass
from autotune.errors import AutotuneError
from autotune.preflight.problem.preprocessing import written
from autotune.runtime.inputs import BILINEAR, InputSpec
from autotune.runtime.tasks.base import Labels, Prediction, TaskSpec
from autotune.runtime.tasks.registry import class_count, detects, task_name

FULL_MAP = (0.01, 0.6)  # the least score and the IoU of a model's full mAP
_FEW, _MANY = 16, 96  # photos
_ROUNDS = {
    8: 0.3,
    _FEW: 0.6,
    48: 0.85,
    _MANY: 0,
}  # on so many photos, the share of the best score that goes on
_NEAR_ZERO = 0.03
_CLEARLY_BETTER = 1.02
_LINES = {
    "oriented_boxes": "class x1 y1 x2 y2 x3 y3 x4 y4",
    "segmentation": "class x1 y1 x2 y2 x3 y3 ...",
    "pose": "class x_centre y_centre width height x1 y1 visibility1 ...",
}
_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_USUAL = (  # mean and std for RGB
    ((0.0,) * 3, (255.0,) * 3),
    (_IMAGENET_MEAN, _IMAGENET_STD),
    ((127.5,) * 3, (127.5,) * 3),
    ((0.0,) * 3, (1.0,) * 3),
    (_IMAGENET_MEAN, (1.0,) * 3),
)


@dataclass(frozen=True)
class FloatAnswers:
    """The float model's answers for the first labelled photos, with one preprocessing."""

    spec: InputSpec
    task: TaskSpec
    measure: Measure
    predictions: list[Prediction]
    value: float
    numbers: list[int] | None = None  # the model's for each class of the labels, if they go by category id


class LabelledModel:
    def __init__(
        self,
        model: StreamedModel,
        dataset: Dataset,
        find_task: Callable[[InputSpec], TaskSpec],
        ids: names.Ids,
    ) -> None:
        """With the classes' category `ids`, each reading also tries to number them by those."""
        self._model, self._dataset = model, dataset
        self._labels: Sequence[Labels] = dataset.labels or []
        self._find_task, self.read = cache(find_task), cache(self._read)
        self._ids, self._answers = ids, defaultdict[InputSpec, list[Prediction]](list)

    def _read(self, spec: InputSpec, count: int) -> FloatAnswers | None:
        """None if the labels cannot score what the outputs then look like."""
        try:
            task = self._find_task(spec)
        except AutotuneError:  # a wrong preprocessing can give only zeros
            return None
        if not (measure := measure_with_labels(task_name(task), self._labels)):
            return None
        first = self._dataset.held_out[:count]
        new = first[len(self._answers[spec]) :]
        scaled = replace(spec, resampling=BILINEAR) if detects(task) else spec
        outputs = self._model(preprocessed(self._dataset, new, [scaled]))
        self._answers[spec] += decoded(task, outputs, self._dataset, spec, new)
        predictions = self._answers[spec][:count]

        def reading(numbers: list[int] | None) -> FloatAnswers:
            labels = (self._labels[index] for index in first)
            if numbers:
                labels = (replace(each, classes=np.take(numbers, each.classes)) for each in labels)
            tally = measure.tally(predictions, labels)
            value = float(np.nan_to_num(measure.value(tally)))
            by_class = list(measure.by_class(tally).values()) if numbers else []
            if by_class and 2 * np.count_nonzero(by_class) <= len(by_class):  # one can fit by chance
                value = 0
            return FloatAnswers(spec, task, measure, predictions, value, numbers)

        plain = reading(None)
        by_id = max(map(reading, self._numberings(task)), key=lambda each: each.value, default=plain)
        return by_id if by_id.value > max(2 * plain.value, _NEAR_ZERO) else plain

    def _numberings(self, task: TaskSpec) -> list[list[int]]:
        return names.numberings(self._ids, class_count(task) or 0) if detects(task) else []

    def class_names(self, spec: InputSpec) -> list[str]:
        """Names for a model without any, if it has one class or numbers its classes by category id."""
        with suppress(AutotuneError):  # the check of the layout reports it
            task = self._find_task(spec)
            if detects(task) and class_count(task) == 1:
                return [""]
            reading = self.read(spec, _FEW) if self._numberings(task) else None
            if reading and reading.numbers:
                return names.names_at(reading.numbers, self._dataset.class_names, class_count(task) or 0)
        return []

    def why_other_classes(self, spec: InputSpec, named: int) -> str | None:
        """A message if the labels hold a class that the model lacks. It names so many classes."""
        labels, reading = self._dataset.labels, self.read(spec, _FEW)
        count = (class_count(reading.task) or named) if reading else 0
        if not labels or not count or (highest := labels.highest_class()) < count:
            return None
        if name := "".join(self._dataset.class_names[highest : highest + 1]):
            return (
                f"The labels hold the class '{name}', which is not among the model's {count} classes. Give "
                "it the name and the place that it has in the model, or remove its labels."
            )
        return (
            f"The labels hold class {highest}, but the model has only classes 0 to {count - 1}. Number the "
            "labels as the model does, or give a data.yaml with their class names."
        )

    def best_preprocessing(self, first: InputSpec, stated: Preprocessing) -> FloatAnswers | None:
        """Try the usual few for each unstated part. `first` wins unless another is clearly better."""
        best = self._best(list(_normalizations(first)))
        if best and not stated.channels and first.shape[2] == 3:
            best = self._best([best.spec, _other_channel_order(best.spec)])
        if best and not stated.fit:
            fits = ("letterbox", "stretch") if detects(best.task) else ("stretch", "crop", "letterbox")
            usual = "letterbox" if detects(best.task) else best.spec.fit
            best = self._best([replace(best.spec, fit=fit) for fit in dict.fromkeys([usual, *fits])])
        return best

    def _best(self, specs: list[InputSpec]) -> FloatAnswers | None:
        for count, least in _ROUNDS.items():
            if not (readings := [each for spec in specs if (each := self.read(spec, count))]):
                return None
            top = max(each.value for each in readings)
            specs = [each.spec for each in readings if each.value >= least * top or top < _NEAR_ZERO]
            if len(specs) == 1 or (count >= _FEW and not top):
                break
        return next(each for each in readings if each.spec in specs and each.value * _CLEARLY_BETTER >= top)

    def why_near_zero(self, spec: InputSpec) -> str | None:
        """A message with the likely cause, if the float model scores near zero."""
        for count in (_FEW, _MANY):
            reading = self.read(spec, count)
            if reading is None or not self._is_near_zero(reading):
                return None
        assert reading
        return (
            f"The float model's {reading.measure.name} is only {reading.value:.3f} on "
            f"{len(reading.predictions)} labelled photos. {self._likely_cause(reading)}"
        )

    def _is_near_zero(self, reading: FloatAnswers) -> bool:
        guessing = 1 / (class_count(reading.task) or 1) if isinstance(reading.measure, TopClass) else 0
        return reading.value < max(_NEAR_ZERO, min(1.2 * guessing, 0.4))

    def _likely_cause(self, reading: FloatAnswers) -> str:
        order = (
            "The likely cause is the class order: the labels number the classes differently from the model. "
            "List the classes in the model's order, or give photos without labels to get an estimate."
        )
        if detects(reading.task) and self._without_classes(reading) > max(3 * reading.value, 2 * _NEAR_ZERO):
            return f"Its boxes are in the right places. {order}"
        other = self.best_preprocessing(reading.spec, Preprocessing()) if reading.spec.mean else None
        if other and not self._is_near_zero(other) and other.value > 2 * reading.value:
            spec = other.spec
            return (
                f"The likely cause is the preprocessing: it scores {other.value:.3f} with mean: "
                f"{written(spec.mean)}, std: {written(spec.std)}, channels: {spec.channels} and fit: "
                f"{spec.fit}. Set these under calibration in a search file."
            )
        classes, labelled = class_count(reading.task), len(self._dataset.class_names)
        if classes and labelled and classes != labelled:
            return f"The model has {classes} classes, and the labels have {labelled}. {order}"
        if not detects(reading.task):
            return f"No usual preprocessing does better. {order}"
        line = _LINES.get(task_name(reading.task), "class x_centre y_centre width height")
        return (
            "No usual preprocessing or class order does better, so the likely cause is the label format, or "
            f"the model's weights. A YOLO line is `{line}`, in fractions of the photo, and a COCO bbox "
            "is [left, top, width, height] in pixels. Check that this file scores well where you trained it. "
            "If the labels are for another model, give a folder that holds only the photos."
        )

    def _without_classes(self, reading: FloatAnswers) -> float:
        def predictions() -> Iterator[Prediction]:
            for each in reading.predictions:
                yield replace(each, values=each.values * [1, 1, 1, 1, 1, 0])

        truth = (self._labels[index] for index in range(len(reading.predictions)))
        labels = (replace(each, classes=each.classes * 0) for each in truth)
        return reading.measure.value(reading.measure.tally(predictions(), labels))


def _normalizations(first: InputSpec) -> Iterator[InputSpec]:
    yield first
    for mean, std in _USUAL:
        if first.shape[2] == 1:
            spec = replace(
                first, mean=(round(float(np.mean(mean)), 3),), std=(round(float(np.mean(std)), 3),)
            )
        else:
            spec = replace(first, mean=mean, std=std, channels="rgb")
            spec = _other_channel_order(spec) if first.channels == "bgr" else spec
        if spec != first:
            yield spec


def _other_channel_order(spec: InputSpec) -> InputSpec:
    mean, std = (values and values[::-1] for values in (spec.mean, spec.std))
    return replace(spec, channels="bgr" if spec.channels == "rgb" else "rgb", mean=mean, std=std)
