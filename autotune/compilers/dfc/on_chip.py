"""The two stages that run a HEF on the device: comparing it with the emulator, and scoring it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from autotune.builder.data import Data
from autotune.compilers.dfc.matching import Match, match_outputs
from autotune.compilers.dfc.scoring import score_cut
from autotune.device.chip import ChipStream
from autotune.device.chip_runner import ChipRunner, Frame
from autotune.device.faults import DeviceError
from autotune.device.hailortcli import HEF_NAME
from autotune.device.meter import Meter
from autotune.evaluation.chip_sample import CHIP_SAMPLE, ChipSample
from autotune.evaluation.evaluator import CutScoring, Evaluator, HostRequest, Scored
from autotune.evaluation.pipeline import preprocessed
from autotune.inference.comparison import UNSTEADY, box_mismatch, box_rows, sure_boxes, value_mismatch
from autotune.model.cuts import cut_at
from autotune.model.runtime import Array, Runner, Tensors
from autotune.tasks.base import Layout
from autotune.tasks.detection import NMS_OUTPUT


class ChipReply(Scored):
    fault: tuple[str, str] | None = None  # the name of the device's fault, and its details
    obstacle: str | None = None  # why autotune cannot tell
    mismatches: list[str] = []
    is_unsteady: bool = False
    finds_no_boxes: bool = False
    frames: int = 0


class Obstacle(Exception):
    pass


class OnChip(HostRequest):
    meter: Meter
    python: list[str]
    feed: Data  # what the emulator got
    chip_inputs: list[str]  # tensors
    input_layers: dict[str, str] = {}  # by tensor, as the emulator was fed

    @cached_property
    def chip(self) -> ChipRunner:
        return self.runner(HEF_NAME)

    def runner(self, hef: str) -> ChipRunner:
        return ChipRunner(self.meter, self.python, Path(hef), threading.Event())

    def run(self) -> ChipReply:
        try:
            return self._run()
        except DeviceError as error:
            return ChipReply(fault=(error.fault.name, error.detail))
        except Obstacle as obstacle:
            return ChipReply(obstacle=str(obstacle))

    def _run(self) -> ChipReply:
        raise NotImplementedError

    def _outputs(self, ranges: Iterable[range]) -> Iterator[Frame]:
        """The chip's outputs for these held-out samples, in the HEF's order."""
        streams = input_streams(self.chip, self.chip_inputs, self.input_layers)
        feed = self.feed.model_copy(update={"shapes": [list(stream.shape) for stream in streams]})
        return send(self.chip, streams, itertools.chain.from_iterable(map(feed.frames, ranges)))


def input_streams(chip: ChipRunner, tensors: list[str], layers: Mapping[str, str]) -> list[ChipStream]:
    """Each tensor's stream: that of its parsed layer, or else the next in order."""
    streams = sorted(chip.streams[0], key=lambda stream: (len(stream.name), stream.name))
    if len(streams) != len(tensors):
        raise Obstacle(f"the HEF has {len(streams)} inputs, and the model {len(tensors)}")
    by_layer = {stream.name.rpartition("/")[2]: stream for stream in streams}
    return [
        by_layer.get(layers.get(tensor, ""), default)
        for tensor, default in zip(tensors, streams, strict=True)
    ]


def send(chip: ChipRunner, streams: list[ChipStream], frames: Iterable[Frame]) -> Iterator[Frame]:
    def fitted(array: Array, stream: ChipStream) -> Array:
        if _sides(array.shape) != _sides(stream.shape):
            raise Obstacle(f"the HEF takes the shape {stream.shape}, and the model {array.shape}")
        return array.reshape(stream.shape)

    names = [stream.name for stream in streams]
    return chip.run(names, (list(map(fitted, frame, streams)) for frame in frames))


def paired_outputs(chip: ChipRunner, frame: Frame, in_float: Tensors) -> dict[str, Match]:
    if (matches := match_outputs(frame, in_float)) is None:
        raise Obstacle(f"the chip's outputs {_shapes(chip.streams[1])} are not those of the end nodes")
    return matches


class Compare(OnChip):
    stage = "compare"
    layers: list[str]  # that feed the emulator's outputs, in its order
    nodes: list[list[str]]  # the ONNX nodes of each
    threshold: float  # of the score, behind NMS

    def _run(self) -> ChipReply:
        sample = ChipSample.load(Path(CHIP_SAMPLE))
        order, streams = self._pairs(sample), self.chip.streams[1]
        *frames, again = self._answers(sample)
        reply = ChipReply(frames=len(frames))
        for at, emulated, noise in zip(order, sample.outputs, sample.noise, strict=True):
            on_chip = np.stack([frame[at] for frame in frames])
            if not np.array_equal(frames[0][at], again[at], equal_nan=True):
                how: str | None = UNSTEADY
                reply.is_unsteady = True
            elif sample.float_boxes is None:
                step = streams[at].step or 0
                how = value_mismatch(on_chip.reshape(emulated.shape), emulated, noise, step)
            else:
                ours, theirs = (list(map(box_rows, each)) for each in (on_chip, emulated))
                if not sure_boxes(ours + theirs, self.threshold):
                    return ChipReply(finds_no_boxes=True)
                how = box_mismatch(ours, theirs, sample.box_noise(self.threshold), self.threshold)
            reply.mismatches += [f"{streams[at].name} {how}"] if how else []
        return reply

    def _answers(self, sample: ChipSample) -> Iterator[Frame]:
        """The first frame comes again after the others, since some faults depend on earlier frames."""
        if not sample.inputs:
            return self._outputs(range(at, at + 1) for at in [*sample.indices, sample.indices[0]])
        frames = list(zip(*sample.inputs.values(), strict=True))
        return send(
            self.chip, input_streams(self.chip, list(sample.inputs), self.input_layers), [*frames, frames[0]]
        )

    def _pairs(self, sample: ChipSample) -> list[int]:
        """For each of the emulator's outputs, the chip's: of its shape, and then by name, node or place."""
        streams, shapes = self.chip.streams[1], [output.shape[1:] for output in sample.outputs]
        if sample.float_boxes is not None and [stream.is_nms for stream in streams] == [True]:
            return [0]
        names = list(zip(self.layers, self.nodes, strict=True)) if len(self.layers) == len(shapes) else []

        def evidence(pair: tuple[int, int]) -> tuple[bool, bool, bool]:
            (layer, nodes), stream = names[pair[0]] if names else ("", []), streams[pair[1]]
            by_node = not set(nodes).isdisjoint(stream.nodes)
            return stream.name.rpartition("/")[2] == layer, by_node, pair[0] == pair[1]

        pairs: dict[int, int] = {}
        every = itertools.product(range(len(shapes)), range(len(streams)))
        for index, at in sorted(every, key=evidence, reverse=True):
            if (
                index not in pairs
                and at not in pairs.values()
                and _sides(shapes[index]) == _sides(streams[at].shape)
            ):
                pairs[index] = at
        if not len(pairs) == len(shapes) == len(streams):
            raise Obstacle(f"the chip's outputs are {_shapes(streams)}, and the emulator's {shapes}")
        return [pairs[index] for index in range(len(shapes))]


class ScoreOnChip(OnChip, CutScoring):
    stage = "chip"

    def _run(self) -> ChipReply:
        evaluator, streams = Evaluator(self), self.chip.streams[1]
        if streams[0].is_nms:
            evaluator.task = replace(self.task, layout=Layout(NMS_OUTPUT, (NMS_OUTPUT,)))
            found = ({NMS_OUTPUT: frame[0]} for frame in self._outputs([self.dataset.held_out]))
            return ChipReply(**dict(evaluator.score(evaluator.pipeline(lambda _: found))))
        graph, cut = self.graph, cut_at(self.graph, self.end_nodes, self.start_nodes)
        outputs = self._outputs([range(1), self.dataset.held_out])  # every round reads them in one way
        [first] = preprocessed(self.dataset, range(1), self.inputs)
        in_float = Runner(graph.between(graph.inputs, cut.ends))(first)
        matches = paired_outputs(self.chip, next(outputs), in_float)
        return ChipReply(**dict(score_cut(evaluator, cut, matches, outputs)))


def _sides(shape: Sequence[int]) -> list[int]:
    return [side for side in shape if side != 1]


def _shapes(streams: list[ChipStream]) -> list[tuple[int, ...]]:
    return [stream.shape for stream in streams]
