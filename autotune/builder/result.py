"""What a build gives. A value that is not known is None, never zero."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from autotune.alls.retarget import Layer
from autotune.evaluation.score import Score
from autotune.model.parts import Part
from autotune.stages.cache import StageCache
from autotune.stages.stage import Failure, Input, StageRun, Stored

Status = Literal["waiting", "running", "ok", "failed", "pruned", "interrupted"]


class ParsedModel(Stored):
    """A parsed model, in the DFC's names."""

    layers: dict[str, Layer]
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
