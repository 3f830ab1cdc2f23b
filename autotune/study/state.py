"""What a study stores besides its spec and trials."""

from __future__ import annotations

import math
import time
from typing import Literal

from autotune.builder.compiler import Installation
from autotune.config.schema import Budget, Device, Limits
from autotune.quantization.sensitivity import Sensitivity
from autotune.stages.stage import Stored

FORMAT = 3

Purpose = Literal["first", "reference", "final", "replaced"]
StopCode = Literal["space", "trials", "time", "interrupted", "fault"]


class RunSettings(Stored):
    """What `resume` may change, because no result's meaning depends on it."""

    budget: Budget
    limits: Limits
    device: Device
    jobs: int | None = None
    dfc_python: str | None = None
    has_gpu: bool = True  # that the DFC can use
    scheduler: str | None = None
    sampler: str = "auto"
    until: float | None = None  # budget.until as a moment
    spent: float = 0  # seconds of budget.hours

    def use(self, installation: Installation) -> None:
        self.dfc_python, self.has_gpu = installation.python, installation.has_gpu

    def seconds_left(self) -> float:
        by_the_clock = self.until - time.time() if self.until else math.inf
        by_the_hours = self.budget.hours * 3600 - self.spent if self.budget.hours else math.inf
        return min(by_the_clock, by_the_hours)


class LayerRanking(Stored):
    """What an analysis of the layers gave at one cut. It serves every resolution."""

    kind: Literal["activations", "4bit", "compiler"]
    cut: str
    sensitivity: Sensitivity = Sensitivity()  # by autotune's own quantizer
    snr_db: dict[str, float] = {}  # of the compiler's suspects
    problem: str | None = None

    @property
    def key(self) -> str:
        return f"{self.kind} {self.cut}"


class Measurement(Stored):
    number: int
    trial: int
    time: float
    purpose: Purpose
    host: str
    device: str  # tells physical devices apart
    chip: str
    runtime: str
    batch_size: int
    fps: list[float] = []
    extras: dict[str, float] = {}
    disturbances: list[str] = []  # codes
    rejection: str | None = None  # why the device cannot run this HEF
    invalidates: list[int] = []  # the measurements since the last reference, if this one has drifted

    @property
    def setup(self) -> tuple[str, int]:
        return self.device, self.batch_size


class StopReason(Stored):
    """Why the search last stopped."""

    code: StopCode
    message: str
    ruled_out: list[str] = []
    limits_needed: dict[str, int] = {}  # in hours, for the variants that were expected to time out
    flags_needed: list[str] = []  # without which `resume` would stop in the same way
    is_waiting: bool = False  # for its turn in a batch
