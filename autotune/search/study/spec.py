"""What a study stores besides its trials. Of its spec, only the goal may change later."""

import math
import time
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from autotune.builder.config.schema import Budget, Device, Limits
from autotune.builder.context import Installation
from autotune.builder.recipe import knobs, repairs
from autotune.builder.recipe.knobs import OPTIMIZATION_LEVEL, Params
from autotune.builder.spec import BuildSpec, KeptFile
from autotune.builder.stages.stage import Stored
from autotune.hailo.alls import settings, syntax
from autotune.hailo.alls.syntax import Statement, parse
from autotune.hailo.device.meter import BatchSpeed
from autotune.hailo.sandbox.site import Site
from autotune.model.quantization.layers import Sensitivity
from autotune.search.study.trial import OWN_TUNING, with_repairs

FORMAT = 3
Purpose = Literal["first", "reference", "final", "replaced"]
StopCode = Literal["space", "trials", "time", "interrupted", "fault"]


class EarlierTrial(Stored):
    """It only steers the forecast, and is never shown as a result."""

    params: dict[str, str]
    has_failed: bool
    log_fps: float | None = None
    contexts: int | None = None
    losses: dict[str, float] = {}  # what quantization took, by metric


class StudySpec(BuildSpec):
    arch: str
    seed: int
    default_minimum: str | None = None  # the key in the goal that the user did not state
    remedies: list[str] = []  # the names of those that the search may try
    rewrites: list[str] = []  # the names of those that the study's copy of the model has
    chip_repairs: list[str] = []  # that apply to this model, if the chip and the emulator disagree
    start_nodes: list[str]
    script: str
    nms_config: dict[str, Any] | None
    net_name: str
    space: dict[str, list[str]]
    baseline: dict[str, str]
    against: KeptFile | None = None  # the HEF that the user has now
    is_one_of_several: bool = False  # it was named in one `run` with other models, not by a search file
    earlier_winner: dict[str, str] | None = None  # the parameters of the first trial
    earlier_trials: list[EarlierTrial] = []

    @property
    def base_graph(self) -> tuple[str, str]:
        """The resolution and end nodes that the user's script is taken to be written for."""
        return self.native, next(iter(self.cuts))

    @property
    def labels(self) -> dict[str, list[str]]:
        """Each knob's choices, and then the baseline's, which may lie outside the space."""
        return {knob: list(dict.fromkeys([*each, self.baseline[knob]])) for knob, each in self.space.items()}

    @property
    def space_size(self) -> int:
        names, legal = knobs.legal_combinations(self.space)
        return len(legal) * math.prod(len(each) for knob, each in self.space.items() if knob not in names)

    def with_own_tuning(self, params: Params) -> dict[str, str]:
        """The same, but keeping the script's lines that override the level."""
        return {**params, OWN_TUNING: "yes"} if self.overriding_lines(params) else dict(params)

    def without_tuning(self, params: Params) -> dict[str, str]:
        """The same, but with none of the script's tuning, which is slow."""
        rest = syntax.without(parse(self.script), self.overriding_lines(params))
        needed = len(self.space[OPTIMIZATION_LEVEL]) > 1 and settings.is_tuned(rest)
        return with_repairs(params, [repairs.NO_TUNING] if needed else [])

    def overriding_lines(self, params: Params) -> list[Statement]:
        if OWN_TUNING in params or len(self.space[OPTIMIZATION_LEVEL]) == 1:
            return []
        return settings.overriding_lines(parse(self.script), params[OPTIMIZATION_LEVEL])


def _site(stored: object) -> object:
    """Formats 1 and 2 have only a Python on this machine."""
    return Site(stored) if isinstance(stored, str) else stored


class RunSettings(Stored):
    """What `resume` may change, because no result's meaning depends on it."""

    budget: Budget
    limits: Limits
    device: Device
    jobs: int | None = None
    dfc: Annotated[Site | None, BeforeValidator(_site)] = Field(
        default=None, validation_alias=AliasChoices("dfc", "dfc_python")
    )
    earlier_sites: list[Site] = []  # which may still hold files of this study
    scheduler: str | None = None
    sampler: str = "auto"
    until: float | None = None  # budget.until as a moment
    spent: float = 0  # seconds of budget.hours

    def use(self, installation: Installation) -> None:
        if self.dfc and self.dfc.address and self.dfc not in (installation.site, *self.earlier_sites):
            self.earlier_sites = [*self.earlier_sites, self.dfc]
        self.dfc = installation.site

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
    # How far each set of remedies, joined by +, stays under the minimums in autotune's own quantizer.
    rehearsed: dict[str, float] = {}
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


class AppTiming(Stored):
    """What `infer.py --benchmark` prints."""

    fps: float
    latency_ms: float
    bottleneck: Literal["chip", "host"]
    ms: dict[str, float]  # of each step
    batch_size: int


class Profile(Stored):
    """A contender's speed beyond one figure: by batch size, in a program, and beside the user's own HEF."""

    trial: int
    hef_hashes: list[str]
    device: str
    settings: tuple[str, str]  # the batch size and the frame that were asked for
    by_batch: list[BatchSpeed] = []
    app: AppTiming | None = None
    problem: str | None = None  # why there is no `app`
    against: tuple[float, float] | None = None  # its FPS and the other HEF's, in one interleaved round


OUT_OF_REACH = "One context is out of reach"


class StopReason(Stored):
    """Why the search last stopped."""

    code: StopCode
    message: str
    ruled_out: list[str] = []
    limits_needed: dict[str, int] = {}  # in hours, for the variants that were expected to time out
    one_context: str | None = None  # what it would take, if the winner has several
    flags_needed: list[str] = []  # without which `resume` would stop in the same way
    is_waiting: bool = False  # for its turn in a batch
