"""What a build gives. A value that is not known is None, never zero."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from autotune.builder.scoring.score import Score
from autotune.builder.stages.cache import StageCache
from autotune.builder.stages.stage import Failure, Input, StageRun, Stored
from autotune.hailo.alls.layer_names import ParsedLayer
from autotune.model.parts import Part
from autotune.values import rounded_down

USUAL_DOUBT = 2.0  # of a rough FPS, as a factor either way; it holds about three times in four
Status = Literal["waiting", "running", "ok", "failed", "pruned", "interrupted"]


class ParsedModel(Stored):
    """A parsed model, in the DFC's names."""

    layers: dict[str, ParsedLayer]
    outputs: list[str]  # the layers that feed the outputs
    scope: str | None = None  # the network's name

    def input_layers(self, tensors: list[str]) -> list[str]:
        """The layer of each of the chip's inputs: the one made from it, or else the next in order."""
        inputs = sorted(name for name, layer in self.layers.items() if layer.type == "input_layer")
        in_order = [*inputs, *(f"input_layer{number}" for number in range(len(inputs) + 1, len(tensors) + 1))]
        return [
            next((name for name in inputs if tensor in self.layers[name].nodes), default)
            for tensor, default in zip(tensors, in_order, strict=False)
        ]

    def input_shapes(self, tensors: list[str]) -> list[list[int] | None]:
        return [
            self.layers[name].shape if name in self.layers else None for name in self.input_layers(tensors)
        ]

    def edges(self) -> ParsedModel:
        """Only the layers that become the HEF's streams."""
        layers = {
            name: layer
            for name, layer in self.layers.items()
            if name in self.outputs or layer.type in ("input_layer", "output_layer")
        }
        return ParsedModel(layers=layers, outputs=self.outputs, scope=self.scope)


class Compiled(Stored):
    """One HEF. In a preview it has no file."""

    net_name: str = ""
    repeats: int = 1  # for each frame
    script: str = ""
    network: ParsedModel | None = None
    contexts: int | None = None
    utilization: dict[str, float] = {}  # by resource, in chips, over all the contexts
    estimated_fps: float | None = None  # of one repeat
    file: Input | None = None


class BuildResult(Stored):
    status: Status
    failure: Failure | None = None
    compiler_version: str | None = None
    seconds: float = 0
    stages: list[StageRun] = []
    notes: list[str] = []

    script: str = ""  # of a split model, the first part's
    nms_config: dict[str, Any] | None = None
    parts: list[Part] = []  # of a split model, as they were built
    host_seconds: float = 0  # of the host steps between those, for each frame

    applied_level: int | None = None
    share_4bit: float | None = None
    weakest_layer: str | None = None
    score: Score = Score()

    compiled: list[Compiled] = []
    contexts: int | None = None  # the most that one HEF has
    estimated_fps: float | None = None  # of whole frames
    fps_doubt: float | None = None  # of a rough estimate, as a factor either way

    @property
    def hef_files(self) -> list[Input]:
        return [each.file for each in self.compiled if each.file]

    @property
    def hefs(self) -> list[str]:
        """Their paths among the study's files."""
        return [file.path for file in self.hef_files]

    @property
    def hef(self) -> str | None:
        return next(iter(self.hefs), None)

    @property
    def hef_hashes(self) -> list[str]:
        return [file.sha256 for file in self.hef_files]

    def has_intact_hef(self, files: Path) -> bool:
        return bool(self.hef) and all(map(StageCache(files).has, self.hef_files))

    def frame_fps(self, fps: Sequence[float]) -> float:
        """The FPS of whole frames, from that of each HEF."""
        if not self.parts:
            return fps[0]
        on_chip = sum(each.repeats / own for each, own in zip(self.compiled, fps, strict=True))
        return 1 / (self.host_seconds + on_chip)

    def stage(self, name: str) -> StageRun | None:
        return next((run for run in reversed(self.stages) if run.name == name), None)


class ChipCheck(Stored):
    """What one build answered on the chip."""

    trial: int
    hef_hashes: list[str]
    host: str
    setup: tuple[str, str]  # the device, and its HailoRT
    frames: int = 0  # that were compared with the emulator
    mismatches: list[str] = []  # one for each output that differs
    is_unsteady: bool = False  # one frame gave two answers
    score: Score | None = None  # on all the validation data
    score_files: dict[str, str] | None = None  # as in the spec, when it was scored
    obstacle: str | None = None  # why it could not be compared, or else why it could not be scored
    could_not_run: bool = False  # the obstacle is a mishap, and not a case that is never checked

    @property
    def summary(self) -> str:
        return f"On {self.host}, the output {'; the output '.join(self.mismatches)}."

    @property
    def outcome(self) -> str:
        if self.mismatches:
            return self.summary
        if not self.frames:
            return f"Its answers were not checked on the chip: {self.obstacle}."
        each = f" of each of its {len(self.hef_hashes)} HEFs" if len(self.hef_hashes) > 1 else ""
        frames = f"{self.frames} frames{each}"
        passed = f"The chip's answers are right: on {self.host}, {frames} give what they should."
        if self.score is None:
            return f"{passed} Its accuracy is the emulator's{f': {self.obstacle}' if self.obstacle else ''}."
        accuracy, agreement = self.score.accuracy, rounded_down(self.score.agreement or 0, 3)
        value = str(accuracy) if accuracy else f"agreement {agreement} on {self.score.stops[-1]} samples"
        return f"{passed} On the chip: {value}."
