"""Building one recipe. The search, `autotune build` and the self-test all call this."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from autotune.builder.compiler import Compiler
from autotune.builder.job import Job
from autotune.builder.parts import PartJob, as_one, part_jobs
from autotune.builder.result import BuildResult, Compiled, FloatScore, Quantized, Status
from autotune.builder.sensitivity import Kind, rank_layers
from autotune.builder.spec import BuildSpec, Stops
from autotune.evaluation.evaluator import agreement_in
from autotune.quantization.sensitivity import Sensitivity
from autotune.recipe.recipe import Recipe
from autotune.recipe.script import ModelScript
from autotune.stages.chain import Chain
from autotune.stages.runner import StageRunner
from autotune.stages.stage import Failure, Interrupted, StageFailed, StageProgress


@dataclass(frozen=True)
class Builder:
    spec: BuildSpec
    compiler: Compiler
    runner: StageRunner
    batch_size: int = 1

    def score_in_float(
        self, resolution: str, progress: StageProgress, stops: Stops | None = None
    ) -> FloatScore:
        if self.spec.is_tflite:
            return FloatScore()
        job = self._job(progress, stops)
        try:
            rounds = job.chain.until_done(lambda: job.in_float(resolution))
        except StageFailed as failed:
            return FloatScore(failure=failed.failure)
        scored = job.with_accuracy(rounds)
        return FloatScore(
            agreement=agreement_in(scored.metrics),
            accuracy=scored.accuracy,
            stops=job.stops,
            folder=rounds[0].folder,
        )

    def rank_layers(self, recipe: Recipe, progress: StageProgress, kind: Kind) -> Sensitivity:
        """Rank the layers for 16 bits or for 4-bit weights. Raises StageFailed if that fails."""
        job = self._job(progress)
        return job.chain.until_done(lambda: rank_layers(job, recipe, kind))

    def build(
        self,
        recipe: Recipe,
        progress: StageProgress,
        reason_to_skip_compile: Callable[[Quantized], Failure | None] = lambda quantized: None,
        stops: Stops | None = None,
    ) -> BuildResult:
        """A build that fails or is interrupted still returns what its earlier steps gave."""
        job, started = self._job(progress, stops), time.monotonic()
        script: ModelScript | None = None
        quantized, compiled = Quantized(), Compiled()

        def steps() -> Failure | None:
            nonlocal script, quantized, compiled
            script = self.compiler.write_script(job, recipe)
            quantized = self.compiler.quantize(job, recipe, script)
            if self.compiler.makes_hef and (reason := reason_to_skip_compile(quantized)):
                return reason
            compiled = self.compiler.compile(job, recipe, script)
            return None

        def steps_of_parts() -> Failure | None:
            nonlocal script, quantized, compiled
            jobs, extraction = part_jobs(job, recipe)
            parts, built = [(each, self._part_script(each)) for each in jobs], []
            script = replace(parts[0][1], notes=[note for _, each in parts for note in each.notes])
            planned = recipe.model_copy(update={"parts": [each.extracted.part for each in jobs]})
            quantized = self.compiler.quantize_parts(job, planned, parts)
            if self.compiler.makes_hef and (reason := reason_to_skip_compile(quantized)):
                return reason
            for part, own_script in parts:
                with part.blamed():
                    built.append(self.compiler.compile_part(part, own_script))
            compiled = as_one(built, extraction)
            return None

        try:
            failure = job.chain.until_done(steps_of_parts if recipe.is_split else steps)
            status: Status = "pruned" if failure else "ok"
        except StageFailed as failed:
            status, failure = "failed", failed.failure
        except Interrupted:
            status, failure = "interrupted", None
        notes = [*(script.notes if script else ()), *quantized.notes, *compiled.notes]
        return BuildResult(
            **{**dict(quantized), **dict(compiled), "notes": list(dict.fromkeys(notes))},
            status=status,
            stops=job.stops,
            compiler_version=self.spec.compiler_version,
            failure=failure,
            seconds=time.monotonic() - started,
            stages=list(job.chain.runs.values()),
            script=script.script.text if script else "",
            nms_config=script.nms_config if script else None,
        )

    def ask_compiler(self, recipe: Recipe, progress: StageProgress) -> dict[str, float]:
        """Return the compiler's own suspects, as `Compiler.noisy_layers` does, or none if a stage fails."""
        job, compiler = self._job(progress), self.compiler
        if recipe.is_split:
            return {}
        try:
            return job.chain.until_done(
                lambda: compiler.noisy_layers(job, recipe, compiler.write_script(job, recipe))
            )
        except StageFailed:
            return {}

    def _part_script(self, job: PartJob) -> ModelScript:
        with job.blamed():
            script = self.compiler.write_script(job, job.recipe)
        return replace(script, notes=[*job.notes, *script.notes])

    def _job(self, progress: StageProgress, stops: Stops | None = None) -> Job:
        return Job(self.spec, Chain(self.runner, progress), stops or self.spec.first_samples, self.batch_size)
