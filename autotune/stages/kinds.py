"""The table of stage kinds. The cache, the executors and the report all read it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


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
        "prepare", "autotune.builder.prepare:Prepare", "prepare", ("*.onnx",), ("*.onnx",), eviction_rank=2
    ),
    StageKind("split", "autotune.builder.prepare:ExtractParts", "prepare", ("part.*.onnx",)),
    StageKind("data", "autotune.builder.data:Data", "prepare", _NPY, _NPY, eviction_rank=1),
    StageKind("parse", None, "parse", _HAR, _HAR, eviction_rank=4, limit="parse"),
    StageKind("optimize", None, "optimize", _HAR, _HAR, eviction_rank=3, uses_gpu=True, is_slow=True),
    StageKind("emulate", None, "score", _NPY, _NPY, uses_gpu=True, is_optional=True),
    StageKind(
        "score",
        "autotune.evaluation.scoring:Scoring",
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
    StageKind("compare", "autotune.measurement.on_device:Compare", "score", ()),
    StageKind("ranges", "autotune.quantization.ranges:Ranges", "optimize", ("ranges.json", "channels.json")),
    StageKind("sensitivity", "autotune.builder.sensitivity:RankLayers", "optimize", ()),
)
STAGE_KINDS = {kind.name: kind for kind in _TABLE}
