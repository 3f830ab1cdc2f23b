"""One build in progress: the stages that every compiler shares, and what a compiler must offer."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from autotune.builder.inputs import SOURCE, Data, Prepare, Shapes, Written
from autotune.builder.recipe.allocation import Allocation
from autotune.builder.recipe.knobs import Knob
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import DECONV_AS_CONV
from autotune.builder.recipe.script import ModelScript
from autotune.builder.result import BuildResult, Compiled
from autotune.builder.scoring import stage
from autotune.builder.scoring.samples import DATA, MODEL, HostRequest
from autotune.builder.scoring.score import OWN_SCORE, Accuracy, Score, Stops, few_classes
from autotune.builder.scoring.score_command import score_files
from autotune.builder.scoring.stage import Backend, ChosenBackend, ScoreCommand, Scoring
from autotune.builder.spec import BuildSpec
from autotune.builder.stages.runner import Chain, Finished, Inputs, ReplyT
from autotune.builder.stages.stage import EnvironmentFault, Input, StageFailed, Stored
from autotune.findings import Finding
from autotune.hailo.alls import settings
from autotune.hailo.alls.settings import conversions_in
from autotune.hailo.alls.syntax import parse
from autotune.hailo.sandbox.site import Site
from autotune.model import onnx_file
from autotune.model.graph import Graph, fold
from autotune.model.parts import Division
from autotune.runtime.inputs import PACKED
from autotune.runtime.tasks.registry import class_count, detects

Round = tuple[int, int]  # where a round of held-out samples starts and stops
BackendFor = Callable[[Round], tuple[Backend, Inputs]]  # with the files that it reads


@dataclass(frozen=True, kw_only=True)
class ChipPart:
    """What one HEF is built from. Most models have one such part."""

    recipe: Recipe
    inputs: list[str]  # tensors
    number: int = 1
    repeats: int = 1
    parameters: int = 1
    file: Input | None = None  # of a split model. Otherwise the compiler gets the whole model
    script: ModelScript = field(default_factory=lambda: ModelScript(parse(""), None))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name a split model's part in a failure."""
        try:
            yield
        except StageFailed as failed:
            if self.file:
                summary = f"Part {self.number}: {failed.failure.summary}"
                failed.failure = failed.failure.model_copy(update={"summary": summary})
            raise


@dataclass(frozen=True)
class BuildContext:
    spec: BuildSpec
    chain: Chain
    stops: Stops
    batch_size: int = 1  # that FPS is estimated for
    allocation: Allocation | None = None  # to replay, if it fits

    def on_host(self, request: HostRequest, reply: type[ReplyT], inputs: Inputs) -> Finished[ReplyT]:
        return self.chain.run(request, reply, {DATA: self.spec.data.input, **inputs})

    def model(self, resolution: str, repairs: Sequence[str] = ()) -> Inputs:
        """Only the compiler needs `repairs`. They change neither the outputs nor the end nodes."""
        spec = self.spec
        if spec.is_tflite:
            return {spec.model.name: spec.model.input}
        request = Prepare(inputs=spec.inputs_at(resolution), deconv_as_conv=DECONV_AS_CONV in repairs)
        return self.chain.run(request, Stored, {SOURCE: spec.exports.get(resolution, spec.model).input}).files

    def graph(self, resolution: str) -> Graph | None:
        """None for a TFLite model."""
        if self.spec.is_tflite:
            return None
        self.chain.cache.require(file := self.model(resolution)[MODEL])
        return fold(onnx_file.read_onnx(self.chain.files / file.path))

    def calibration(self, part: ChipPart, shapes: Shapes) -> Inputs:
        """The arrays to calibrate on. `shapes` are as parsed."""
        samples = part.recipe.calibration_samples or settings.images_used(part.script.script)
        request, inputs = self.data_request(part, shapes)
        request.calibration = min(math.ceil(samples / part.repeats), self.spec.calibration_count)
        return self.on_host(request, Written, inputs).files

    def data_request(self, part: ChipPart, shapes: Shapes) -> tuple[Data, Inputs]:
        spec, recipe, script = self.spec, part.recipe, part.script.script
        is_computed = not set(part.inputs) <= {each.name for each in spec.inputs}
        takes_images = not is_computed and all(each.size for each in spec.inputs)
        request = Data(
            inputs=spec.inputs_at(recipe.resolution),
            tensors=part.inputs,
            repeats=part.repeats,
            conversions=[] if is_computed else conversions_in(script),
            outer_size=settings.outer_size(script) if PACKED.keys() & conversions_in(script) else None,
            shapes=None if takes_images or not any(shapes) else shapes,
        )
        return request, self.model(recipe.resolution, recipe.repairs) if is_computed else {}

    def score(
        self,
        resolution: str,
        backend_for: BackendFor,
        division: Division | None = None,
        *,
        has_nms: bool = False,
    ) -> Score:
        """The first round's score, with the accuracy over all the rounds."""
        rounds = self._rounds(resolution, backend_for, division, has_nms=has_nms)
        score, accuracy = rounds[0].reply, rounds[-1].reply.accuracy
        if accuracy:
            earlier = (each.reply.accuracy for each in rounds[:-1])
            accuracy.kept_so_far = {each.samples: each.kept for each in earlier if each}
        if OWN_SCORE in score.metrics and self.spec.accuracy:
            floats = self._rounds(self.spec.native, in_float)[0].reply.metrics[OWN_SCORE]
            accuracy = (
                Accuracy(kept=score.metrics[OWN_SCORE] / floats, samples=self.stops[0])
                if floats > 0
                else None
            )
        score.accuracy, score.stops, score.folder = accuracy, self.stops, rounds[0].folder
        score.notes += few_classes(accuracy, class_count(self.spec.task)) if accuracy else []
        score.snr_source = score.source if score.snr_by_output else None
        return score

    def _rounds(
        self,
        resolution: str,
        backend_for: BackendFor,
        division: Division | None = None,
        *,
        has_nms: bool = False,
    ) -> list[Finished[Score]]:
        """Score each round of samples. A round gets the tallies of those before it."""
        spec, command, rounds = self.spec, self._command(), list[Finished[Score]]()
        for samples in itertools.pairwise([0, *self.stops]):
            if rounds and not set(stage.TALLIES) <= rounds[-1].files.keys():
                break  # it could not be scored
            inputs = (
                {stage.EARLIER + name: rounds[-1].files[name] for name in stage.TALLIES} if rounds else {}
            )
            if not spec.is_tflite:
                inputs |= self.model(resolution)
                if division or resolution != spec.native:
                    inputs |= self._reference(samples, resolution if division else spec.native)
            backend, files = backend_for(samples)
            request = Scoring(
                inputs=spec.inputs_at(resolution),
                samples=samples,
                task=spec.task,
                command=command,
                accuracy=None if command else spec.accuracy,
                division=division,
                has_nms=has_nms,
                is_native=resolution == spec.native,
                backend=ChosenBackend.of(backend),
            )
            rounds.append(self.on_host(request, Score, inputs | files))
            self.chain.cache.discard(file for name, file in files.items() if name.endswith(".npy"))
        return rounds

    def _reference(self, samples: Round, resolution: str) -> Inputs:
        """The float model's answers at its native resolution, and for an estimate also at `resolution`."""
        spec, so_far = self.spec, replace(self, stops=[stop for stop in self.stops if stop <= samples[1]])
        files, views = so_far._rounds(spec.native, in_float)[-1].files, stage.views_for(spec.accuracy)
        others = [stage.view_file(index) for index in range(len(views))]
        if spec.goal.score_command:
            others.append(stage.CONTROL)
        found = {stage.REFERENCE: files[stage.PREDICTIONS], **{name: files[name] for name in others}}
        if views and detects(spec.task) and resolution != spec.native:
            found[stage.RESIZED] = so_far._rounds(resolution, in_float)[-1].files[stage.PREDICTIONS]
        return found

    def _command(self) -> ScoreCommand | None:
        line, folder = self.spec.goal.score_command, self.spec.score_folder
        if not line:
            return None
        files = score_files(line, folder)
        stored = files if self.spec.score_files is None else self.spec.score_files
        if changed := [path for path, sha256 in stored.items() if files.get(path) != sha256]:
            raise EnvironmentFault(
                f"{changed[0]}, which score_command names, has changed, so new scores would not compare with "
                "the old. `autotune resume` scores every trial again. A file that the command itself writes "
                "must not be named in it."
            )
        return ScoreCommand(line=line, folder=folder, files=list(stored.values()))


def in_float(samples: Round) -> tuple[Backend, Inputs]:
    return Backend(), {}


@dataclass(frozen=True)
class Installation:
    version: str
    site: Site | None = None  # of its stages, if autotune does not run them itself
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

    def find(self, arch: str, wanted: Site) -> Installation: ...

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
