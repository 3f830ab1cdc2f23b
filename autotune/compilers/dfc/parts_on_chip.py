"""The stage that scores a split model on the chip. Its host steps run on this machine."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from autotune.builder.data import Shapes
from autotune.builder.part_stages import slices_for_chip
from autotune.compilers.dfc.matching import Match, joined_repeats
from autotune.compilers.dfc.on_chip import ChipReply, OnChip, input_streams, paired_outputs, send
from autotune.data.dataset import Sample
from autotune.device.chip_runner import CHUNK_BYTES, ChipRunner
from autotune.evaluation.evaluator import Evaluator, Scoring
from autotune.evaluation.pipeline import preprocessed
from autotune.model.parts import Part, Step, run_steps, steps_of
from autotune.model.runtime import Tensors

Frames = list[tuple[Tensors, Sample]]  # each one's tensors so far, and its values before normalization


def hef_of_part(number: int) -> str:
    return f"model.{number}.hef"


class ScorePartsOnChip(OnChip, Scoring):
    stage = "chip_parts"
    parts: list[Part]

    def _run(self) -> ChipReply:
        evaluator = Evaluator(self)
        return ChipReply(**dict(evaluator.score(evaluator.pipeline(self._through_the_steps))))

    def _through_the_steps(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        """Frames pass each step in chunks, since every visit to the device sends the HEF again."""
        steps, dataset = steps_of(self.graph, self.parts), self.dataset
        on_chip = (step for step in steps if step.on_chip)
        chips = {step: self.runner(hef_of_part(number)) for number, step in enumerate(on_chip, 1)}
        matches: dict[Step, dict[str, Match]] = {}
        # Every round starts with the same frame, so that all read the outputs in one way.
        [first] = preprocessed(dataset, range(1), self.inputs)
        raw = itertools.chain(*(dataset.samples(each, self.inputs) for each in (range(1), dataset.held_out)))
        waiting = zip(map(dict, itertools.chain([first], samples)), raw, strict=True)
        count = max(1, CHUNK_BYTES // sum(array.nbytes for array in run_steps(steps, first).values()))

        def chunk_by_chunk() -> Iterator[Tensors]:
            while frames := list(itertools.islice(waiting, count)):
                for step in steps:
                    if step.on_chip:
                        self._run_part(step, chips[step], matches.setdefault(step, {}), frames)
                        continue
                    for tensors, _ in frames:
                        tensors |= step.in_float(tensors)
                yield from ({name: tensors[name] for name in self.graph.outputs} for tensors, _ in frames)

        return itertools.islice(chunk_by_chunk(), 1, None)

    def _run_part(self, step: Step, chip: ChipRunner, matches: dict[str, Match], frames: Frames) -> None:
        """Add the part's outputs to each frame. The first call fills `matches`."""
        streams = input_streams(chip, step.inputs, self.input_layers)
        shapes: Shapes = [list(stream.shape) for stream in streams]
        slices = (
            each for frame in frames for each in slices_for_chip(*frame, self.inputs, step.inputs, shapes)
        )
        outputs = send(chip, streams, slices)
        for tensors, _ in frames:
            own = list(itertools.islice(outputs, step.repeats))
            if not matches:
                matches |= paired_outputs(chip, own[0], step.first_repeat_in_float(tensors))
            tensors |= joined_repeats(matches, own)
