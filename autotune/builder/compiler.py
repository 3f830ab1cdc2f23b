"""What a compiler must offer. `autotune.compilers.registry` lists those that exist."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from autotune.builder.job import BuildContext, ChipPart
from autotune.builder.result import BuildResult, Compiled
from autotune.findings import Finding
from autotune.recipe.knobs import Knob
from autotune.recipe.recipe import Recipe
from autotune.recipe.script import ModelScript


@dataclass(frozen=True)
class Installation:
    version: str
    python: str | None = None  # the interpreter of its stages, if that is not autotune's own
    findings: list[Finding] = field(default_factory=list)
    has_gpu: bool = False  # one that it can use


class Compiler(Protocol):
    """Each step runs its stages through the context's chain, and raises StageFailed if one fails."""

    name: str
    makes_hef: bool
    reads_tflite: bool
    fps_source: str

    def responds_to(self, knob: Knob) -> bool:
        """Whether the knob changes its results. A search holds the others at the baseline's choice."""

    def find(self, arch: str, python: str | None) -> Installation: ...

    def write_script(self, context: BuildContext, part: ChipPart) -> ModelScript: ...

    def quantize(
        self, context: BuildContext, recipe: Recipe, parts: list[ChipPart], result: BuildResult
    ) -> None:
        """Quantize each part, score the whole pipeline with `context.score`, and fill in the result."""

    def compile(self, context: BuildContext, part: ChipPart, result: BuildResult) -> Compiled: ...

    def noisy_layers(self, context: BuildContext, part: ChipPart) -> dict[str, float]:
        """Return the SNR in dB of the ONNX nodes that its own analysis suspects, worst first.

        No build needs this step. A compiler without such an analysis returns nothing.
        """
