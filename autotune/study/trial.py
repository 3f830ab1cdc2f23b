"""What is known of a trial. Studies store these, so a field may be added but never changed."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from autotune.recipe import knobs

REPAIR = "repair"  # the entry of `params` that names a trial's repairs, if it has any

Role = Literal["baseline", "probe", "search", "repair", "retry", "max", "polish", "screen"]
Status = Literal["waiting", "running", "ok", "failed", "pruned", "interrupted"]


class Stored(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Failure(Stored):
    stage: str
    kind: str
    summary: str
    layer: str | None = None
    lines: list[str] = []
    limit: tuple[str, float] | None = None  # the limit that stopped it, and its value then
    seconds_saved: float = 0  # by the watchdog, against the hard timeout


class StageRun(Stored):
    name: str
    folder: str  # relative to the study's files
    started: float
    seconds: float  # of the run that made it, also when it came from the cache
    cached: bool


class Proposal(Stored):
    params: dict[str, str]
    role: Role = "search"
    why: str = ""
    parent: int | None = None  # the trial that this one repairs
    keeps_tuning: bool = False  # it repairs the baseline, so it keeps the script's own tuning too
    skip_compile_if_inaccurate: bool = (
        False  # no better level is left, so a miss in accuracy skips the compile
    )

    @property
    def graph(self) -> tuple[str, str]:
        return self.params[knobs.RESOLUTION], self.params[knobs.CUT]

    @property
    def is_baseline_or_its_repair(self) -> bool:
        return self.role == "baseline" or self.keeps_tuning

    @property
    def repairs(self) -> list[str]:
        return self.params[REPAIR].split("+") if REPAIR in self.params else []


class TrialResult(Proposal):
    trial: int
    status: Status
    counted: bool = True  # towards --trials
    started: float = 0
    seconds: float = 0
    stages: list[StageRun] = []
    failure: Failure | None = None
    notes: list[str] = []
    script: str = ""
    nms_config: dict[str, Any] | None = None
    applied_level: int | None = None
    share_4bit: float | None = None
    snr_by_output: dict[str, float] = {}
    snr_source: str | None = None
    weakest_layer: str | None = None
    agreement: float | None = None
    map_50_95: float | None = None
    activations: dict[str, str] = {}  # that the script adds, by ONNX tensor
    contexts: int | None = None
    estimated_fps: float | None = None
    hef: str | None = None

    @property
    def snr_db(self) -> float | None:
        return min(self.snr_by_output.values(), default=None)

    def stage(self, name: str) -> StageRun | None:
        return next((run for run in reversed(self.stages) if run.name == name), None)


class FloatScore(Stored):
    """A size's agreement before any quantization."""

    agreement: float | None = None
    failure: Failure | None = None
    folder: str = ""  # of the stage that holds the float answers
