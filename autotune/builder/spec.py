"""What a build needs besides its recipe: the model, the data and the compiler."""

import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from autotune import values
from autotune.builder.config.schema import Goal
from autotune.builder.scoring.score import OWN_SCORE, AccuracySpec, Score, Stops
from autotune.builder.stages.stage import Input
from autotune.model.heads import Head
from autotune.model.parts import Part
from autotune.model.workload import Workload
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks.base import AGREEMENT, TaskSpec
from autotune.runtime.tasks.registry import detects, task_for

_FIRST_SAMPLES = 128


class KeptFile(BaseModel):
    """autotune's own copy of a user's file."""

    name: str  # under inputs/
    sha256: str
    origin: str
    fingerprint: str  # of the original, to tell when it has changed

    @property
    def input(self) -> Input:
        return Input(f"inputs/{self.name}", self.sha256)


class BuildSpec(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    name: str
    compiler: str
    compiler_version: str
    goal: Goal
    score_folder: str  # where goal.score_command runs
    score_files: dict[str, str] | None = None  # the hashes of the files that it names
    model: KeptFile
    exports: dict[str, KeptFile]  # by resolution
    data: KeptFile
    validation: KeptFile | None = None  # its samples are in the same archive
    script_file: KeptFile | None
    calibration_count: int
    held_out_count: int
    inputs: list[InputSpec]
    native: str  # the model's own resolution
    chip_inputs: list[str]  # tensors
    has_front: bool  # the host computes the chip's inputs
    cuts: dict[str, list[str]]  # end nodes, by the name that a search gives them
    splits: dict[str, list[Part]] = {}  # the cuts that are built as parts
    heads: dict[str, Head]  # the cuts that get a generated NMS
    sigmoid_after: list[str] = []  # the end nodes whose scores a program expects as chances
    program: str | None = None  # that will run the HEF
    workload: Workload | None = None  # at the native resolution and the first cut
    task: TaskSpec
    accuracy: AccuracySpec | None = None  # None if the task has only agreement
    class_names: list[str] = []
    lacks_other_classes: bool = False  # the user's model has more
    outputs: dict[str, Any] = {}  # what the search file states about them

    @property
    def first_samples(self) -> Stops:
        """Scoring starts on a few samples, if it can tell when more are needed."""
        has_interval = self.accuracy and self.accuracy.basis != "score_command"
        return [min(self.held_out_count, _FIRST_SAMPLES) if has_interval else self.held_out_count]

    def more_samples(self, score: Score) -> Stops | None:
        """The next round, while the interval holds the minimum."""
        stops, accuracy, count = score.stops, score.accuracy, self.held_out_count
        is_open = accuracy and accuracy.is_open_at(self.goal.min_accuracy_kept)
        return [*stops, min(2 * stops[-1], count)] if is_open and stops and stops[-1] < count else None

    def class_name(self, number: int) -> str:
        return (self.class_names[number] if 0 <= number < len(self.class_names) else "") or str(number)

    @property
    def is_tflite(self) -> bool:
        return Path(self.model.name).suffix == ".tflite"

    def head_at(self, end_nodes: list[str]) -> Head | None:
        return next((head for name, head in self.heads.items() if self.cuts[name] == end_nodes), None)

    def pixel_share(self, resolution: str) -> float:
        """The number of pixels, as a share of the native resolution's."""
        ours, native = (math.prod(values.size_or_none(each) or ()) for each in (resolution, self.native))
        return ours / native

    def inputs_at(self, resolution: str) -> list[InputSpec]:
        return self.inputs if resolution == self.native else [self.inputs[0].at(values.size(resolution))]

    def metric_meaning(self, name: str) -> str:
        return "your score_command" if name == OWN_SCORE else task_for(self.task).metrics.get(name, name)

    @property
    def agreement_measure(self) -> str:
        return self.metric_meaning(OWN_SCORE if self.goal.score_command else AGREEMENT)

    @property
    def accuracy_measure(self) -> str:
        """A sentence on how accuracy is scored."""
        if self.accuracy is None or self.accuracy.basis == "score_command":
            return f"Agreement is {self.agreement_measure}."
        how = f"the share of the float model's {self.accuracy.metric} against the labels"
        if self.accuracy.basis == "estimate":
            how = "an estimate, from the float model's own answers. With labels (--val) it is measured"
        cut = f" Boxes count from a score of {self.task.least_score:g}, after NMS at IoU {self.task.iou:g}."
        return f"Accuracy kept is {how}.{cut if detects(self.task) else ''}"
