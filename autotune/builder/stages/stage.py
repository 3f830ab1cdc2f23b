"""One step of a build: the table of its kinds, what it reads, what came of it, and who may run it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from pydantic import BaseModel, ConfigDict

from autotune.errors import AutotuneError
from autotune.files import value_hash
from autotune.hailo.diagnosis.causes import NOISE_ANALYSIS, meaning_of
from autotune.hailo.diagnosis.kinds import Kind

REQUEST, REPLY = "request.json", "reply.json"  # in a stage's working folder
_REVISION = 1  # raise it when a stage computes something new from the same inputs


@dataclass(frozen=True)
class StageKind:
    name: str
    request: str | None  # `module:Class`, whose run() does the work; None is for the DFC's worker
    step: str  # what users see it as, in a failure and in the report
    products: tuple[str, ...]  # patterns of the files that it makes
    evictable: tuple[str, ...] = ()  # the products that may be deleted, since they can be made again
    lasting: tuple[str, ...] = ()  # the products that are read after the build; without them it runs again
    eviction_rank: int = 0  # the lowest goes first
    limit: Literal["parse", "optimize", "compile"] = (
        "optimize"  # which, like most stages, grows with the data
    )
    uses_gpu: bool = False
    is_slow: bool = False  # too slow to be tried again at once after a crash
    is_optional: bool = False  # a build goes on without it

    @property
    def needs_dfc(self) -> bool:
        return self.request is None


_NPY, _HAR = ("*.npy",), ("*.har",)
_TABLE = (
    StageKind(
        "prepare", "autotune.builder.inputs:Prepare", "prepare", ("*.onnx",), ("*.onnx",), eviction_rank=2
    ),
    StageKind("split", "autotune.builder.inputs:ExtractParts", "prepare", ("part.*.onnx",)),
    StageKind("data", "autotune.builder.inputs:Data", "prepare", _NPY, _NPY, eviction_rank=1),
    StageKind("parse", None, "parse", _HAR, _HAR, eviction_rank=4, limit="parse"),
    StageKind("optimize", None, "optimize", _HAR, _HAR, eviction_rank=3, uses_gpu=True, is_slow=True),
    StageKind("emulate", None, "score", _NPY, _NPY, uses_gpu=True, is_optional=True),
    StageKind(
        "score",
        "autotune.builder.scoring.stage:Scoring",
        "score",
        ("*.npz",),
        evictable=("control.npz",),
        lasting=("chip_sample.npz",),
        eviction_rank=2,
        is_optional=True,
    ),
    StageKind("analyze", None, "score", (), uses_gpu=True, is_slow=True, is_optional=True),
    StageKind(
        "compile",
        None,
        "compile",
        ("*.hef", "*.auto.alls"),
        lasting=("*.hef",),
        limit="compile",
        is_slow=True,
    ),
    StageKind("compare", "autotune.builder.chip.check:Compare", "score", ()),
    StageKind("ranges", "autotune.builder.sensitivity:Ranges", "optimize", ("ranges.json", "channels.json")),
    StageKind("sensitivity", "autotune.builder.sensitivity:RankLayers", "optimize", ()),
)
STAGE_KINDS = {kind.name: kind for kind in _TABLE}


class Interrupted(Exception):
    """The stage was stopped for a reason that says nothing about its variant."""


class EnvironmentFault(AutotuneError):
    """Nothing can build until the machine is fixed. The study stays resumable."""


class Stored(BaseModel):
    """A value that studies keep. A field may be added with a default; any other change needs a migration."""

    model_config = ConfigDict(defer_build=True, populate_by_name=True)


class Failure(Stored):
    stage: str
    kind: str
    summary: str
    cause: str | None = None  # which of the kind's causes the log showed
    layer: str | None = None
    node: str | None = None  # the ONNX node that the compiler cannot handle
    lines: list[str] = []
    lacking: dict[str, float] = {}  # each resource that ran out: what was needed, over what was allowed
    limit: tuple[str, float] | None = None  # the limit that stopped it, and its value then
    seconds_saved: float = 0  # by the watchdog, against the hard timeout

    @property
    def meaning(self) -> Kind:
        return meaning_of(self.kind, self.cause, self.lines)

    @property
    def is_from_outside(self) -> bool:
        """Whether the machine caused it, so that it says nothing about the recipe."""
        killed = self.kind == "killed_silently" and not self.limit and self.cause != NOISE_ANALYSIS
        return killed or self.meaning.depends_on == "machine"


class StageFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class StageRun(Stored):
    name: str
    folder: str  # relative to the study's files
    started: float
    seconds: float  # of the run that made it, also when it came from the cache
    cached: bool


class Request(Stored):
    """A stage's settings. They are part of its key, so a changed field makes cached stages run again."""

    stage: ClassVar[str]

    @property
    def label(self) -> str:
        """What users see it as."""
        return self.stage

    @property
    def is_heavy(self) -> bool:
        """Whether it is worth sending to a cluster."""
        return STAGE_KINDS[self.stage].needs_dfc

    def settings(self) -> dict[str, Any]:
        """As JSON. A field at its default is left out, so that adding one changes no stored key."""
        fields = type(self).model_fields
        unset = {name for name, value in self if name in fields and value == fields[name].default}
        return self.model_dump(mode="json", by_alias=True, exclude=unset)


@dataclass(frozen=True)
class Input:
    path: str  # relative to the study's files
    sha256: str
    size: int | None = None


@dataclass(frozen=True)
class Stage:
    name: str
    request: dict[str, Any]
    inputs: dict[str, Input]  # by their names in the working folder
    texts: dict[str, str] = field(default_factory=dict)  # small files to write there
    identity: tuple[Any, ...] = ()  # what else decides the result, such as the script without its comments
    compiler_version: str | None = None  # the worker refuses to run with another
    is_heavy: bool = False

    @property
    def kind(self) -> StageKind:
        return STAGE_KINDS[self.name]

    @cached_property
    def key(self) -> str:
        contents = {name: file.sha256 for name, file in self.inputs.items()}
        return f"{self.name}-{value_hash(_REVISION, self.request, contents, self.identity)}"


class StageResult(Stored):
    reply: dict[str, Any] = {}
    failure: Failure | None = None
    seconds: float = 0
    peak_bytes: int = 0
    files: dict[str, tuple[str, int]] = {}  # each product's hash and size
    folder: str = ""

    def file(self, name: str) -> Input:
        return Input(f"{self.folder}/{name}", *self.files[name])


@dataclass
class StageProgress:
    """A running trial's link to the search loop: whether to go on, and where it stands."""

    should_stop: Callable[[], bool] = lambda: False
    stage: str = "starting"
    since: float = field(default_factory=time.time)
    detail: str | None = None
    last_life: float = field(default_factory=time.time)
    entered: Callable[[str], None] = lambda stage: None  # told of each new stage

    def enter(self, stage: str, detail: str | None = None) -> None:
        if stage != self.stage:
            self.entered(stage)
        self.stage, self.detail = stage, detail
        self.since = self.last_life = time.time()


class Executor(Protocol):
    keeps_hars: bool  # where its stages run, so that none need be here

    def capacity(self) -> int:
        """How many trials can make progress at once."""

    def execute(self, stage: Stage, folder: Path, progress: StageProgress) -> StageResult:
        """Run the stage, whose inputs lie in `folder`, and leave its products and logs there."""


class LogFacts(Stored):
    """What the stage's logs say. The executor adds them to the reply."""

    contexts: int | None = None
    utilization: dict[str, float] = {}
    estimated_fps: float | None = None
    snr_db: dict[str, float] = {}
    optimization_level: int | None = None
    warnings: list[str] = []
