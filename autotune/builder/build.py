"""Turning a variant into a record, with the study's compiler."""

from __future__ import annotations

from autotune.compilers.dfc.compiler import DfcBuild
from autotune.compilers.preview.fps import rough_fps
from autotune.recipe import knobs
from autotune.recipe.script import write_script
from autotune.stages.chain import Chain, StageFailed, note_recipe, note_score
from autotune.stages.runner import StageRunner
from autotune.stages.stage import StageProgress
from autotune.study.spec import StudySpec
from autotune.study.trial import Failure, FloatScore, TrialResult


class Builder:
    def __init__(self, spec: StudySpec, runner: StageRunner, batch_size: int) -> None:
        self._spec, self._runner, self._batch_size = spec, runner, batch_size
        self._failed_emulations: dict[str, Failure] = {}

    def screen(self, resolution: str, watch: StageProgress) -> FloatScore:
        if self._spec.is_tflite:
            return FloatScore()
        chain = Chain(self._spec, self._runner, watch)
        try:
            prepared = chain.until_done(lambda: chain.prepare(resolution))
        except StageFailed as failed:
            return FloatScore(failure=failed.failure)
        return FloatScore(agreement=prepared.reply["agreement"], folder=prepared.folder)

    def build(self, record: TrialResult, watch: StageProgress) -> None:
        """Fill in the record, which keeps what was learnt even if this raises."""
        chain = Chain(self._spec, self._runner, watch)
        try:
            if self._spec.compiler == "preview":
                chain.until_done(lambda: self._preview(chain, record))
            else:
                chain.until_done(lambda: DfcBuild(chain, record, self._failed_emulations).run())
            record.status = "ok"
        except StageFailed as failed:
            record.failure = failed.failure
            record.status = "pruned" if failed.failure.kind == "below_floor" else "failed"
        finally:
            record.stages, record.notes = list(chain.runs.values()), list(dict.fromkeys(record.notes))

    def _preview(self, chain: Chain, record: TrialResult) -> None:
        spec, resolution = self._spec, record.params[knobs.RESOLUTION]
        note_recipe(record, write_script(spec, record))
        ends = sorted({node for nodes in spec.cuts.values() for node in nodes})
        ranges = chain.host_stage("ranges", resolution, chain.model(resolution), end_nodes=ends)
        share = int(record.params[knobs.COMPRESSION]) / 5
        reply = chain.scoring_stage(
            "preview", record, {"ranges.json": ranges.file("ranges.json")}, share_4bit=share
        ).reply
        note_score(record, reply, "preview")
        record.share_4bit = reply["share_4bit"]
        record.estimated_fps = rough_fps(spec.arch, **reply["cost"], batch_size=self._batch_size)
