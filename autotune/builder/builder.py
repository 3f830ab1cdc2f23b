"""Building one recipe, and scoring a model. Every command that runs a stage does it through a Builder."""

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from autotune.builder.compilers.registry import COMPILERS, PREVIEW
from autotune.builder.config.schema import Limits
from autotune.builder.context import BuildContext, ChipPart, Compiler, in_float
from autotune.builder.executors.local import LocalExecutor
from autotune.builder.parts import chip_parts
from autotune.builder.recipe.allocation import Allocation
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.result import BuildResult
from autotune.builder.scoring.score import Score, Stops
from autotune.builder.sensitivity import RankingKind, rank_layers
from autotune.builder.spec import BuildSpec
from autotune.builder.stages.cache import StageCache
from autotune.builder.stages.runner import Chain, StageRunner
from autotune.builder.stages.stage import Executor, Failure, Interrupted, StageFailed, StageProgress
from autotune.findings import Notify
from autotune.hailo.sandbox.site import Site
from autotune.model.quantization.layers import Sensitivity

T = TypeVar("T")


class Builder:
    def __init__(
        self,
        spec: BuildSpec,
        files: Path,
        limits: Limits,
        executor: Executor | None = None,
        *,
        dfc: Site | None = None,
        notify: Notify = lambda finding: None,
        batch_size: int = 1,
        allocation: Allocation | None = None,
    ) -> None:
        """`files` holds the inputs, and gets the stages. Without an `executor`, those run here, in turn."""
        self.spec, self.files = spec, files.absolute()
        executor = executor or LocalExecutor(1, limits, dfc, notify)
        self._runner = StageRunner(StageCache(self.files), executor, limits.disk)
        self._batch_size, self._allocation = batch_size, allocation

    @property
    def compiler(self) -> Compiler:
        """Scoring alone needs none."""
        return COMPILERS[self.spec.compiler]

    def as_preview(self) -> "Builder":
        """The same files and machines, with autotune's own quantizer in place of the compiler."""
        preview = copy.copy(self)
        preview.spec = self.spec.model_copy(update={"compiler": PREVIEW.name})
        return preview

    def run(
        self,
        steps: Callable[[BuildContext], T],
        progress: StageProgress | None = None,
        stops: Stops | None = None,
    ) -> T:
        """Call `steps`, and again if a file that they need has to be made anew. Raises StageFailed."""
        context = self._context(progress or StageProgress(), stops)
        return context.chain.until_done(lambda: steps(context))

    def build(
        self,
        recipe: Recipe,
        progress: StageProgress,
        reason_to_skip_compile: Callable[[Score], Failure | None] = lambda score: None,
        stops: Stops | None = None,
    ) -> BuildResult:
        """A build that fails or is interrupted still returns what its earlier steps gave."""
        context, started, compiler = self._context(progress, stops), time.monotonic(), self.compiler
        result = BuildResult(status="ok", compiler_version=self.spec.compiler_version, notes=recipe.notes)

        def steps() -> None:
            parts = self._with_scripts(context, recipe, result)
            compiler.quantize(context, recipe.model_copy(update={"parts": result.parts}), parts, result)
            if compiler.makes_hef and (reason := reason_to_skip_compile(result.score)):
                result.status, result.failure = "pruned", reason
            else:
                self._compile(context, parts, result)

        try:
            context.chain.until_done(steps)
        except StageFailed as failed:
            result.status, result.failure = "failed", failed.failure
        except Interrupted:
            result.status = "interrupted"
        result.notes = list(dict.fromkeys([*result.notes, *result.score.notes]))
        result.score.stops = context.stops
        result.seconds, result.stages = time.monotonic() - started, list(context.chain.runs.values())
        return result

    def _with_scripts(self, context: BuildContext, recipe: Recipe, result: BuildResult) -> list[ChipPart]:
        unwritten, extraction = chip_parts(context, recipe)
        parts = []
        for part in unwritten:
            with part.blamed():
                parts.append(replace(part, script=self.compiler.write_script(context, part)))
            result.notes += parts[-1].script.notes
        result.script, result.nms_config = parts[0].script.script.text, parts[0].script.nms_config
        result.parts, result.host_seconds = [each.part for each in extraction.parts], extraction.host_seconds
        result.notes += extraction.notes
        return parts

    def _compile(self, context: BuildContext, parts: list[ChipPart], result: BuildResult) -> None:
        compiled = []
        for part in parts:
            with part.blamed():
                own = self.compiler.compile(context, part, result)
            own.net_name = part.recipe.net_name
            own.repeats = part.repeats
            own.script = part.script.script.text
            compiled.append(own)
        result.compiled = compiled
        contexts = [each.contexts or 0 for each in compiled]
        fps = [each.estimated_fps or 0 for each in compiled]
        result.contexts = max(contexts) if all(contexts) else None
        result.estimated_fps = result.frame_fps(fps) if all(fps) else None

    def score_in_float(self, resolution: str, progress: StageProgress, stops: Stops | None = None) -> Score:
        if self.spec.is_tflite:
            return Score()
        try:
            return self.run(lambda context: context.score(resolution, in_float), progress, stops)
        except StageFailed as failed:
            return Score(failure=failed.failure.model_copy(update={"stage": "prepare"}))

    def rank_layers(self, recipe: Recipe, progress: StageProgress, kind: RankingKind) -> Sensitivity:
        """Rank the layers for 16 bits or for 4-bit weights. Raises StageFailed if that fails."""
        return self.run(lambda context: rank_layers(context, recipe, kind), progress)

    def ask_compiler(self, recipe: Recipe, progress: StageProgress) -> dict[str, float]:
        """Return the compiler's own suspects, as `Compiler.noisy_layers` does, or none if a stage fails."""

        def steps(context: BuildContext) -> dict[str, float]:
            [part] = self._with_scripts(context, recipe, BuildResult(status="ok"))
            return self.compiler.noisy_layers(context, part)

        try:
            return {} if recipe.is_split else self.run(steps, progress)
        except StageFailed:
            return {}

    def _context(self, progress: StageProgress, stops: Stops | None) -> BuildContext:
        return BuildContext(
            self.spec,
            Chain(self._runner, progress),
            stops or self.spec.first_samples,
            self._batch_size,
            self._allocation,
        )
