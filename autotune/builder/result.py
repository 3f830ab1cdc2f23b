"""What a build gives. A value that is not known is None, never zero."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from autotune.builder.spec import Stops
from autotune.evaluation.accuracy import Accuracy
from autotune.evaluation.evaluator import Scored, agreement_in
from autotune.model.parts import Part
from autotune.stages.cache import StageCache
from autotune.stages.stage import Failure, Input, StageRun, Stored
from autotune.tasks.base import Metric

Status = Literal["waiting", "running", "ok", "failed", "pruned", "interrupted"]


class Quantized(Stored):
    applied_level: int | None = None
    share_4bit: float | None = None
    metrics: list[Metric] = []
    accuracy: Accuracy | None = None
    snr_by_output: dict[str, float] = {}
    snr_source: str | None = None
    weakest_layer: str | None = None
    activations: dict[str, str] = {}  # that the script adds, by ONNX tensor
    output_axes: dict[str, list[int]] = {}  # each ONNX tensor's axes after the batch, in the chip's order
    notes: list[str] = []

    @staticmethod
    def scored(reply: Scored, source: str) -> Quantized:
        return Quantized(
            metrics=[Metric(name, value, source) for name, value in reply.metrics.items()],
            accuracy=reply.accuracy.model_copy(update={"source": source}) if reply.accuracy else None,
            snr_by_output=reply.snr_db,
            snr_source=source if reply.snr_db else None,
            activations=reply.activations,
            output_axes=reply.output_axes,
            notes=reply.notes,
        )

    def metric(self, name: str) -> float | None:
        return next((metric.value for metric in self.metrics if metric.name == name), None)

    @property
    def agreement(self) -> float | None:
        return agreement_in({metric.name: metric.value for metric in self.metrics})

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


def on_same_samples(first: Quantized, second: Quantized) -> tuple[float | None, float | None]:
    """The main accuracy of both, on the most samples that both have had."""
    if first.accuracy and second.accuracy:
        ours, theirs = first.accuracy.kept_by_samples, second.accuracy.kept_by_samples
        if shared := ours.keys() & theirs.keys():
            return ours[max(shared)], theirs[max(shared)]
    return first.main_accuracy, second.main_accuracy


class Stream(Stored):
    name: str | None  # in the HEF
    shape: list[int] | None  # as parsed


class _OneHef(Stored):
    contexts: int | None = None
    estimated_fps: float | None = None
    hef: str | None = None  # relative to the study's files
    hef_sha256: str | None = None
    notes: list[str] = []


class BuiltPart(_OneHef):
    part: Part
    net_name: str
    repeats: int  # for each frame; its estimated FPS is that of one repeat
    script: str
    streams: dict[str, Stream] = {}  # by ONNX tensor


class Compiled(_OneHef):
    """Of a split model, `hef` is the first part's, and the FPS is that of whole frames."""

    parts: list[BuiltPart] = []
    host_seconds: float = 0  # of the host steps between the parts, for each frame

    @property
    def _each(self) -> list[_OneHef]:
        return [*self.parts] or [self]

    @property
    def hefs(self) -> list[str]:
        return [each.hef for each in self._each if each.hef]

    @property
    def hef_hashes(self) -> list[str | None]:
        return [each.hef_sha256 for each in self._each]


class BuildResult(Quantized, Compiled):
    status: Status
    failure: Failure | None = None
    compiler_version: str | None = None
    seconds: float = 0
    stops: Stops = []  # of the rounds of samples that scored it
    stages: list[StageRun] = []
    script: str = ""
    nms_config: dict[str, Any] | None = None

    def has_intact_hef(self, files: Path) -> bool:
        if self.hef is None:
            return False
        cache, path = StageCache(files), Path(self.hef)
        if self.hef_sha256:
            return all(cache.has(Input(str(each.hef), str(each.hef_sha256))) for each in self._each)
        # Format 1 kept the hash only beside the HEF.
        if cache.knows(path.parent.name):
            return cache.find(path.parent.name) is not None
        return (files / path).is_file() and (files / path).stat().st_size > 0

    def has_intact_scores(self, files: Path) -> bool:
        """Whether the emulator's outputs that were kept for the chip are still there."""
        runs = (run for run in self.stages if run.name in ("score", "score_parts"))
        return all(StageCache(files).find(Path(run.folder).name) for run in runs)

    def stage(self, name: str) -> StageRun | None:
        return next((run for run in reversed(self.stages) if run.name == name), None)


class FloatScore(Stored):
    """The score at one resolution before any quantization."""

    agreement: float | None = None
    accuracy: Accuracy | None = None
    stops: Stops = []
    failure: Failure | None = None
    folder: str = ""  # of the stage that holds the float predictions

    @property
    def accuracy_kept(self) -> float | None:
        return self.accuracy.kept if self.accuracy else None
