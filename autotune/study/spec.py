"""Everything that decides what a study's results mean. It is fixed when the study is created."""

from __future__ import annotations

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from autotune import values
from autotune.config.schema import Goal
from autotune.model.heads import Head
from autotune.model.inputs import InputSpec
from autotune.recipe import knobs
from autotune.tasks.base import Judge

NO_SIZE = "native"  # the resolution of a model that takes no image


class Source(BaseModel):
    """The study's own copy of an input."""

    name: str  # under inputs/
    sha256: str
    origin: str
    fingerprint: str  # of the original, to tell when it has changed


class StudySpec(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    name: str
    arch: str
    compiler: Literal["dfc", "preview"]
    compiler_version: str
    seed: int
    goal: Goal
    score_folder: str  # where goal.score_command runs
    model: Source
    exports: dict[str, Source]
    data: Source
    script_file: Source | None
    calibration_count: int
    held_out_count: int
    inputs: list[InputSpec]
    native: str
    start_nodes: list[str]
    chip_inputs: list[str]  # tensors
    has_front: bool  # the host computes the chip's inputs
    cuts: dict[str, list[str]]
    heads: dict[str, Head]  # the cuts that get a generated NMS
    judge: Judge
    script: str
    nms_config: dict[str, Any] | None
    net_name: str
    space: dict[str, list[str]]
    baseline: dict[str, str]

    @property
    def is_tflite(self) -> bool:
        return self.model.name.endswith(".tflite")

    @property
    def base_graph(self) -> tuple[str, str]:
        """The size and cut that the user's layer names are taken to mean."""
        return self.native, next(iter(self.cuts))

    @property
    def space_size(self) -> int:
        caps, efforts, targets = (self.space[knob] for knob in (knobs.CAPS, knobs.EFFORT, knobs.FPS_TARGET))
        exhaustive = sum(effort in knobs.EXHAUSTIVE_EFFORTS for effort in efforts)
        together = len(caps) * len(targets) * len(efforts)
        legal = together - exhaustive * (len(caps) * len(targets) - ("default" in caps and "none" in targets))
        return math.prod(map(len, self.space.values())) // together * legal

    def size_of(self, resolution: str) -> values.Size | None:
        return None if resolution == NO_SIZE else values.size(resolution)

    def pixel_share(self, resolution: str) -> float:
        """Against the native size."""
        return math.prod(self.size_of(resolution) or ()) / math.prod(self.size_of(self.native) or ())

    def inputs_at(self, resolution: str) -> list[InputSpec]:
        return self.inputs if resolution == self.native else [self.inputs[0].at(self.size_of(resolution))]
