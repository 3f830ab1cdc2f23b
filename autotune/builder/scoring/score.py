"""A score: how well a pipeline answers. A value that is not known is None, never zero."""

import math
from typing import Literal

from autotune.builder.stages.stage import Failure, Stored
from autotune.runtime.tasks.base import AGREEMENT
from autotune.values import rounded_down

Stops = list[int]  # where each round of held-out samples ends
Pair = tuple[float, float]  # the variant's value, and the float model's
FEWEST_FOR_PROOF, FEWEST_ADVISED = 128, 256  # labelled samples
OWN_SCORE = "score_command"  # the name of that command's metric


class AccuracySpec(Stored):
    basis: Literal["labels", "estimate", "score_command"]
    task: str
    metric: str


class Accuracy(Stored):
    kept: float
    interval: Pair | None = None  # 90%
    samples: int
    scenes: int | None = None  # among the samples. Crops or frames of one scene count once
    kept_so_far: dict[int, float] = {}  # after each earlier round, by its number of samples
    metrics: dict[str, Pair] = {}  # with labels; the main one comes first
    by_class: dict[int, Pair] = {}
    samples_by_class: dict[int, int] = {}

    @property
    def is_estimate(self) -> bool:
        return self.interval is not None and not self.metrics

    @property
    def name(self) -> str:
        return "estimated accuracy kept" if self.is_estimate else "accuracy kept"

    @property
    def kept_by_samples(self) -> dict[int, float]:
        """Rounds take the samples in one order, so two values at one number are from the same samples."""
        return {**self.kept_so_far, self.samples: self.kept}

    def is_open_at(self, minimum: float | None) -> bool:
        """Whether more samples could put it on the other side of the minimum."""
        return bool(minimum and self.interval and self.interval[0] < minimum <= self.interval[1])

    def is_proven_at(self, minimum: float) -> bool:
        """An estimate has an error of its own, and few samples give an interval that is too narrow."""
        is_enough = bool(self.metrics) and (self.scenes or self.samples) >= FEWEST_FOR_PROOF
        return is_enough and self.interval is not None and self.interval[0] >= minimum

    def margin(self, samples: int | None = None) -> float:
        """How far the interval reaches under the value, or how far it would with so many samples."""
        return (
            (self.kept - self.interval[0]) * (self.samples / (samples or self.samples)) ** 0.5
            if self.interval
            else 0
        )

    def samples_to_prove(self, minimum: float) -> int | None:
        """About how many in all, if the value stays. None if it lies too near to the minimum."""
        spare, margin = self.kept - minimum, self.margin()
        if spare <= margin / 4:
            return None
        return math.ceil(
            self.samples * max((margin / spare) ** 2, FEWEST_FOR_PROOF / (self.scenes or self.samples))
        )

    def __str__(self) -> str:
        """The share kept, with its interval. Trials may differ in their number of samples."""
        interval = (
            f" ({rounded_down(self.interval[0], 3)} to {self.interval[1]:.3f})" if self.interval else ""
        )
        return f"{self.name} {rounded_down(self.kept, 3)}{interval} on {self.samples} samples"


class Score(Stored):
    source: str = "float"  # the backend that ran the model
    stops: Stops = []
    metrics: dict[str, float] = {}  # against the float model's answers, on the first round
    accuracy: Accuracy | None = None
    snr_by_output: dict[str, float] = {}
    snr_source: str | None = None
    # How the chip's outputs were read, by ONNX tensor: what the script adds, and the chip's order of axes.
    activations: dict[str, str] = {}
    output_axes: dict[str, list[int]] = {}
    facts: list[dict[str, float]] = []  # what the backend found out about each part, for its compiler
    folder: str = ""  # of the stage that holds the first round's answers
    notes: list[str] = []
    failure: Failure | None = None

    @property
    def agreement(self) -> float | None:
        """The value that min_agreement applies to."""
        return self.metrics.get(OWN_SCORE, self.metrics.get(AGREEMENT))

    @property
    def accuracy_kept(self) -> float | None:
        return self.accuracy.kept if self.accuracy else None

    @property
    def main_accuracy(self) -> float | None:
        """What trials are compared by: the accuracy kept where the task has one, and otherwise agreement."""
        return self.agreement if self.accuracy is None else self.accuracy.kept

    @property
    def snr_db(self) -> float | None:
        """The SNR of the worst output."""
        return min(self.snr_by_output.values(), default=None)

    def value(self, name: str) -> float | None:
        """The value that the goal's `min_<name>` applies to."""
        return {"agreement": self.agreement, "accuracy_kept": self.accuracy_kept, "snr_db": self.snr_db}[name]


def on_same_samples(first: Score, second: Score) -> tuple[float | None, float | None]:
    """The main accuracy of both, on the most samples that both have had."""
    if first.accuracy and second.accuracy:
        ours, theirs = first.accuracy.kept_by_samples, second.accuracy.kept_by_samples
        if shared := ours.keys() & theirs.keys():
            return ours[max(shared)], theirs[max(shared)]
    return first.main_accuracy, second.main_accuracy


def few_classes(accuracy: Accuracy, classes: int | None) -> list[str]:
    seen = len(accuracy.samples_by_class)
    if not seen or seen >= min(classes or 0, accuracy.samples) / 3:
        return []
    return [
        f"Warning: the samples show only {seen} of the model's {classes:,} classes, so the accuracy kept "
        "says nothing about the others. If you need those, give photos of them."
    ]
