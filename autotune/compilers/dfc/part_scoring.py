"""The stages between the emulations of a split model: feeding the next part, and scoring the last."""

from __future__ import annotations

from functools import cached_property, partial

from autotune.builder.part_stages import PartData, PartsScoring
from autotune.compilers.dfc.matching import FAITHFUL_ERROR, Match, joined_repeats, match_outputs
from autotune.evaluation.chip_sample import ChipSample, file_of_part
from autotune.evaluation.evaluator import Scored
from autotune.evaluation.pipeline import preprocessed
from autotune.evaluation.storage import Rows
from autotune.model.parts import Part, Step, run_steps, steps_of
from autotune.model.runtime import Tensors
from autotune.stages.stage import Stored

_UNREADABLE = "Agreement is unknown: autotune cannot read the emulator's outputs for a part."


class _Unreadable(Exception):
    pass


class _Replay:
    """Gives each part's emulated outputs, one frame after the other."""

    def __init__(self, steps: list[Step], outputs: list[int], frames: int) -> None:
        self.matches: dict[Step, dict[str, Match]] = {}
        self._floats, self._rounded, self._next = {}, {}, {}
        on_chip = (step for step in steps if step.on_chip)
        for number, (step, count) in enumerate(zip(on_chip, outputs, strict=False), 1):
            self._floats[step], self._rounded[step] = (
                [Rows(f"{number}.{kind}.{index}.npy") for index in range(count)]
                for kind in ("float", "quantized")
            )
            self._next[step] = 0
            if {len(rows) for rows in (*self._floats[step], *self._rounded[step])} != {frames * step.repeats}:
                raise _Unreadable

    def keep_for_chip(self) -> None:
        for number, step in enumerate(self._floats, 1):
            fed = {name: Rows(f"{number}.held_out.{index}.npy") for index, name in enumerate(step.inputs)}
            ChipSample.keep(self._floats[step], self._rounded[step], file=file_of_part(number), inputs=fed)

    def __call__(self, step: Step, tensors: Tensors) -> Tensors:
        if step not in self.matches:
            expected = step.first_repeat_in_float(tensors)
            if not (matches := match_outputs([rows[0] for rows in self._floats[step]], expected)):
                raise _Unreadable
            self.matches[step] = matches
        start, rounded, matches = self._next[step], self._rounded[step], self.matches[step]
        self._next[step] += step.repeats
        return joined_repeats(
            matches, ([rows[at] for rows in rounded] for at in range(start, start + step.repeats))
        )


class Fed(Stored):
    problem: str | None = None


class Feed(PartData):
    """The held-out samples as they reach a part, through the quantized parts before it."""

    stage = "feed"
    parts: list[Part]  # up to this one
    outputs: list[int]  # how many the emulator gave for each part before it

    def run(self) -> Fed:
        steps, indices = steps_of(self.graph, self.parts), self.dataset.held_out
        before = steps[: max(index for index, step in enumerate(steps) if step.on_chip)]
        try:
            frame = partial(run_steps, before, chip=_Replay(steps, self.outputs, len(indices)))
            self.save("held_out", indices, map(frame, preprocessed(self.dataset, indices, self.inputs)))
        except _Unreadable:
            return Fed(problem=_UNREADABLE)
        return Fed()


class ScoreParts(PartsScoring):
    stage = "score_parts"
    outputs: list[int]

    @cached_property
    def replay(self) -> _Replay:
        return _Replay(self.steps, self.outputs, len(self.dataset.held_out))

    def chip(self, step: Step, tensors: Tensors) -> Tensors:
        return self.replay(step, tensors)

    def run(self) -> Scored:
        try:
            scored = super().run()
        except _Unreadable:
            return Scored(notes=[_UNREADABLE])
        if not self.dataset.held_out.start:
            self.replay.keep_for_chip()
        matches = (pair for each in self.replay.matches.values() for pair in each.items())
        if strays := [name for name, match in matches if match.error > FAITHFUL_ERROR]:
            scored.notes.append(
                f"The DFC's float model differs from the ONNX at {', '.join(strays)}. "
                "Check `autotune inspect` for dropped operators."
            )
        return scored
