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
    runs_on_workers: bool = True  # of a cluster
    is_slow: bool = False  # too slow to be tried again at once after a crash
    is_optional: bool = False  # a build goes on without it

    @property
    def needs_dfc(self) -> bool:
        return self.request is None


_TABLE = (
    StageKind(
        "prepare",
        "autotune.builder.prepare:Prepare",
        "prepare",
        products=("model.onnx", "*.npz"),
        evictable=("control.npz", "model.onnx"),
        eviction_rank=2,
        runs_on_workers=False,
    ),
    StageKind("float", "autotune.builder.prepare:ScoreInFloat", "prepare", ("*.npz",), runs_on_workers=False),
    StageKind(
        "data",
        "autotune.builder.data:Data",
        "prepare",
        ("*.npy",),
        ("*.npy",),
        eviction_rank=1,
        runs_on_workers=False,
    ),
    StageKind(
        "split",
        "autotune.builder.part_stages:ExtractParts",
        "prepare",
        ("part.*.onnx",),
        runs_on_workers=False,
    ),
    StageKind(
        "activations",
        "autotune.builder.part_stages:PartData",
        "prepare",
        ("*.npy",),
        ("*.npy",),
        eviction_rank=1,
        runs_on_workers=False,
    ),
    StageKind("parse", None, "parse", ("*.har",), ("*.har",), eviction_rank=4, limit="parse"),
    StageKind(
        "optimize", None, "optimize", ("*.har",), ("*.har",), eviction_rank=3, uses_gpu=True, is_slow=True
    ),
    StageKind("emulate", None, "score", ("*.npy",), ("*.npy",), uses_gpu=True, is_optional=True),
    StageKind(
        "score",
        "autotune.compilers.dfc.scoring:Score",
        "score",
        ("*.npz",),
        lasting=("chip_sample*",),
        runs_on_workers=False,
        is_optional=True,
    ),
    StageKind(
        "feed",
        "autotune.compilers.dfc.part_scoring:Feed",
        "score",
        ("*.npy",),
        ("*.npy",),
        runs_on_workers=False,
        is_optional=True,
    ),
    StageKind(
        "score_parts",
        "autotune.compilers.dfc.part_scoring:ScoreParts",
        "score",
        ("*.npz",),
        lasting=("chip_sample*",),
        runs_on_workers=False,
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
    StageKind("compare", "autotune.compilers.dfc.on_chip:Compare", "score", (), runs_on_workers=False),
    StageKind(
        "chip", "autotune.compilers.dfc.on_chip:ScoreOnChip", "score", ("*tally.npz",), runs_on_workers=False
    ),
    StageKind(
        "chip_parts",
        "autotune.compilers.dfc.parts_on_chip:ScorePartsOnChip",
        "score",
        ("*tally.npz",),
        runs_on_workers=False,
    ),
    StageKind(
        "ranges",
        "autotune.quantization.ranges:Ranges",
        "optimize",
        ("ranges.json", "channels.json"),
        runs_on_workers=False,
    ),
    StageKind("preview", "autotune.compilers.preview.stages:Preview", "optimize", ("*.npz",)),
    StageKind(
        "preview_parts", "autotune.compilers.preview.part_scoring:PreviewParts", "optimize", ("*.npz",)
    ),
    StageKind(
        "sensitivity", "autotune.builder.sensitivity:RankLayers", "optimize", (), runs_on_workers=False
    ),
)
PREDICTING = ("score", "preview", "score_parts", "preview_parts")  # these keep a variant's predictions
FOR_ANY_CHIP = tuple(kind.name for kind in _TABLE if not kind.needs_dfc and kind.step != "score")
STAGE_KINDS = {kind.name: kind for kind in _TABLE}
