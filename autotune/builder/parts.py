"""Building a split recipe. Each part is a small build of its own, with its own cached stages."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from autotune.alls import editing, settings
from autotune.alls.commands import placements
from autotune.alls.retarget import names_in
from autotune.alls.syntax import Script, parse
from autotune.builder.data import Shapes
from autotune.builder.job import Job, Round
from autotune.builder.part_stages import Extracted, Extraction, ExtractParts, PartData
from autotune.builder.result import BuiltPart, Compiled, Stream
from autotune.evaluation.evaluator import MODEL
from autotune.model.inputs import normalization_lines
from autotune.recipe.recipe import Recipe
from autotune.recipe.remedies import USUAL_CALIBSET
from autotune.recipe.script import ModelScript
from autotune.stages.chain import Inputs
from autotune.stages.stage import Failure, Input, StageFailed, Stored

FRAME_FPS = (
    "FPS is for a whole frame: every run of every HEF, plus {:.2f} ms for the host steps. Those were timed "
    "on the machine that built the HEFs, not on the device. Switching between HEFs is not counted."
)
# These change what the whole model takes or gives.
_FOR_WHOLE_MODEL = (
    *("input_conversion", "resize", "transpose"),
    *("nms_postprocess", "change_output_activation", "logits_layer"),
)
_ONE_LAYER = re.compile(r".*/.*|[a-z_]+\d+")


@dataclass(frozen=True, kw_only=True)
class PartJob(Job):
    """A job whose model is one part, and whose data is what reaches that part."""

    whole: Job
    number: int  # from 1
    extracted: Extracted
    file: Input
    recipe: Recipe
    notes: list[str]

    def model(self, resolution: str) -> Inputs:
        return {MODEL: self.file}

    def data(self, recipe: Recipe, script: Script, held_out: Round | None, shapes: Shapes) -> Inputs:
        """The arrays to calibrate. Held-out samples must come through the quantized parts before."""
        frames = math.ceil(settings.images_used(script) / self.extracted.repeats)
        request = PartData(
            inputs=self.spec.inputs_at(recipe.resolution),
            tensors=self.extracted.inputs,
            shapes=shapes,
            frames=min(frames, self.whole.spec.calibration_count),
        )
        return self.on_host(request, Stored, self.whole.model(recipe.resolution)).files

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this part in a failure."""
        try:
            yield
        except StageFailed as failed:
            summary = f"Part {self.number}: {failed.failure.summary}"
            raise StageFailed(failed.failure.model_copy(update={"summary": summary})) from None


Scripted = Sequence[tuple[PartJob, ModelScript]]


def part_jobs(job: Job, recipe: Recipe) -> tuple[list[PartJob], Extraction]:
    request = ExtractParts(
        inputs=job.spec.inputs_at(recipe.resolution), parts=recipe.parts, on_host=recipe.on_host
    )
    done, jobs = job.on_host(request, Extraction, job.model(recipe.resolution)), []
    if not done.reply.parts:
        summary = f"No split around {recipe.on_host[-1]} leaves enough work for the chip."
        raise StageFailed(Failure(stage="parse", kind="parse_unsupported_op", summary=summary))
    for number, part in enumerate(done.reply.parts, 1):
        script, notes = _own_lines(job, recipe, part)
        held = {
            key: [node for node in getattr(recipe, key) if node in part.nodes]
            for key in ("layers_16bit", "layers_4bit", "layers_clipped")
        }
        own = Recipe(
            arch=recipe.arch,
            net_name=f"{recipe.net_name}_{number}",
            resolution=recipe.resolution,
            start_nodes=[],
            end_nodes=list(dict.fromkeys(part.outputs.values())),
            settings=recipe.settings,
            script=script.text,
            repairs=recipe.repairs,
        ).model_copy(update=held)
        update = {
            "chip_inputs": part.inputs,
            "has_front": True,
            "heads": {},
            "calibration_count": job.spec.calibration_count * part.repeats,
        }
        jobs.append(
            PartJob(
                job.spec.model_copy(update=update),
                job.chain,
                job.stops,
                job.batch_size,
                whole=job,
                number=number,
                extracted=part,
                file=done.files[f"part.{number}.onnx"],
                recipe=own,
                notes=notes,
            )
        )
    return jobs, done.reply


def _own_lines(job: Job, recipe: Recipe, part: Extracted) -> tuple[Script, list[str]]:
    """Return the recipe's script as it applies to one part, and notes on the lines that it loses."""
    script, specs = parse(recipe.script), {spec.name: spec for spec in job.spec.inputs}
    script = editing.without(script, [*script.find("normalization"), *placements(script)])
    lost = [
        line
        for line in script.statements
        if line.command in _FOR_WHOLE_MODEL or any(map(_ONE_LAYER.fullmatch, names_in([line])))
    ]
    notes = [
        f"Dropped `{' '.join(script.source(line).split())}`: it is written for the model in one piece."
        for line in lost
    ]
    normalization = normalization_lines([specs.get(name) for name in part.inputs])
    script = parse(normalization + editing.without(script, lost).text)
    if part.repeats > 1:  # the script counts frames, and the DFC counts slices
        frames = settings.number(script.setting(settings.CONFIG, "calibset_size", "calibration"))
        slices = str(int(frames or USUAL_CALIBSET) * part.repeats)
        script = editing.set_argument(script, settings.CONFIG, "calibset_size", slices, "calibration")
    return script, notes


def frame_fps(parts: Sequence[BuiltPart], fps: Sequence[float], host_seconds: float) -> float:
    """Return the FPS of whole frames, from that of each part's HEF."""
    return 1 / (host_seconds + sum(part.repeats / each for part, each in zip(parts, fps, strict=True)))


def built_part(
    job: PartJob, script: ModelScript, compiled: Compiled, streams: dict[str, Stream] | None = None
) -> BuiltPart:
    return BuiltPart(
        **dict(compiled),
        part=job.extracted.part,
        net_name=job.recipe.net_name,
        repeats=job.extracted.repeats,
        script=script.script.text,
        streams=streams or {},
    )


def share_4bit(parts: Scripted, shares: Sequence[float | None]) -> float | None:
    weights = [job.extracted.parameters for job, _ in parts]
    known = [share * weight for share, weight in zip(shares, weights, strict=True) if share is not None]
    return sum(known) / (sum(weights) or 1) if len(known) == len(parts) else None


def as_one(built: list[BuiltPart], extraction: Extraction) -> Compiled:
    fps, seconds = [part.estimated_fps for part in built if part.estimated_fps], extraction.host_seconds
    contexts = [part.contexts for part in built if part.contexts]
    notes = [*extraction.notes, FRAME_FPS.format(1000 * seconds)]
    return Compiled(
        contexts=max(contexts) if len(contexts) == len(built) else None,
        estimated_fps=frame_fps(built, fps, seconds) if len(fps) == len(built) else None,
        hef=built[0].hef,
        hef_sha256=built[0].hef_sha256,
        parts=built,
        host_seconds=seconds,
        notes=[*notes, *(note for part in built for note in part.notes)],
    )
