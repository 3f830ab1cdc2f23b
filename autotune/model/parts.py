"""A model as a pipeline: parts that run on the chip, with host steps between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

from autotune.errors import AutotuneError
from autotune.model.cuts import cut_at
from autotune.model.graph import Graph, ancestors, label, reads
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Tensors

_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "Resize": 3}  # the input that states the output's shape
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Part:
    """One HEF. It is named by ONNX nodes, so it outlives retraining and resizing."""

    starts_after: list[str]  # the nodes whose outputs it takes, or inputs of the model
    end_nodes: list[str]


@dataclass(frozen=True, eq=False)
class Step:
    graph: Graph
    nodes: list[NodeProto]
    inputs: list[str]
    outputs: list[str]
    on_chip: bool
    repeats: int = 1  # for each frame, since the chip takes a batch one slice at a time

    def shape(self, tensor: str) -> tuple[int, ...]:
        """Return the tensor's shape in one repeat."""
        shape = self.graph.shapes[tensor]
        return (1, *shape[1:]) if self.repeats > 1 else shape

    def model(self) -> onnx.ModelProto:
        """Build the model of one repeat."""
        nodes, constants = [NodeProto.FromString(node.SerializeToString()) for node in self.nodes], []
        for node in nodes:
            node.name, at = label(node), _SHAPE_INPUT.get(node.op_type, len(node.input))
            if self.repeats > 1 and at < len(node.input) and node.input[at]:
                node.input[at] = f"{node.output[0]}.shape"
                shape = np.array(self.shape(node.output[0]), np.int64)
                constants.append(numpy_helper.from_array(shape, node.input[at]))
        ports = {
            name: self.shape(name) for name in (*self.inputs, *self.outputs) if name in self.graph.shapes
        }
        graph = replace(self.graph, shapes=self.graph.shapes | ports)
        model = graph.assemble(nodes, self.inputs, self.outputs, *constants)
        needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        model.ir_version = min(model.ir_version, max(needed, 4))  # an older DFC reads no later one
        return model

    def slices(self, tensors: Tensors) -> list[Tensors]:
        """Return the inputs of each repeat."""
        return [{name: tensors[name][at : at + 1] for name in self.inputs} for at in range(self.repeats)]

    @cached_property
    def in_float(self) -> Runner:
        """Runs all repeats at once."""
        return Runner(self.graph.assemble(self.nodes, self.inputs, self.outputs), for_stream=True)

    def first_repeat_in_float(self, tensors: Tensors) -> Tensors:
        return {name: values[:1] for name, values in self.in_float(tensors).items()}

    def require_separate_slices(self, tensors: Tensors) -> None:
        """Raise if running the slices one by one changes the outputs."""
        together = self.in_float(tensors)
        for name, values in joined(list(map(Runner(self.model()), self.slices(tensors)))).items():
            scale = _TOLERANCE * np.abs(np.nan_to_num(together[name])).max()
            if not np.allclose(values, together[name], atol=scale, equal_nan=True):
                raise AutotuneError(
                    f"The part that ends at '{name}' mixes the {self.repeats} slices of its batch, so the "
                    "chip cannot run them one by one. End it before the node that mixes them."
                )


@dataclass(frozen=True)
class Division:
    """What runs on the chip: the nodes between the start and end nodes, or else several parts."""

    start_nodes: list[str]
    end_nodes: list[str]
    parts: list[Part]

    def steps(self, graph: Graph) -> list[Step]:
        if self.parts:
            return steps_of(graph, self.parts)
        cut = cut_at(graph, self.end_nodes, self.start_nodes)
        steps = [Step(graph, cut.body_nodes, cut.starts, cut.ends, on_chip=True)]
        if front := ancestors(graph.nodes, cut.starts, graph.inputs):
            steps.insert(0, Step(graph, front, graph.inputs, cut.starts, on_chip=False))
        if cut.tail_nodes:
            steps.append(Step(graph, cut.tail_nodes, cut.ends, graph.outputs, on_chip=False))
        return steps


def joined(slices: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([each[name] for each in slices]) for name in slices[0]}


def steps_of(graph: Graph, parts: Sequence[Part]) -> list[Step]:
    """List the pipeline's steps in order. A host step computes what the next part needs, and no more."""
    known, groups = set(graph.inputs), list[tuple[list[NodeProto], Part | None]]()

    def add(wanted: Sequence[str], part: Part | None) -> None:
        if nodes := ancestors(graph.nodes, wanted, known):
            groups.append((nodes, part))
            known.update(name for node in nodes for name in node.output)
        elif part:
            raise AutotuneError(f"The part that ends at {part.end_nodes} holds no node. Correct `parts`.")

    for part in parts:
        add(_outputs_of(graph, part.starts_after), None)
        add(_outputs_of(graph, part.end_nodes), part)
    add(graph.outputs, None)
    steps: list[Step] = []
    needed = set(graph.outputs)
    for nodes, owner in reversed(groups):
        made = [name for node in nodes for name in node.output if name]
        read = dict.fromkeys(name for node in nodes for name in reads(node))
        inputs = [name for name in read if name in known and name not in made]
        # The DFC gives every output of an end node.
        ends = _outputs_of(graph, owner.end_nodes) if owner else []
        outputs = [name for name in made if name in needed or name in ends]
        if owner and len({graph.shapes[name][:1] for name in (*inputs, *outputs)}) > 1:
            raise AutotuneError(
                f"The part that ends at {owner.end_nodes} changes the size of the batch. Correct `parts`."
            )
        repeats = graph.shapes[inputs[0]][0] if owner else 1
        steps.insert(0, Step(graph, nodes, inputs, outputs, owner is not None, repeats))
        needed.update(inputs)
    constant = [name for name in graph.outputs if name in graph.constants]
    return steps + [Step(graph, [], [], constant, on_chip=False)] * bool(constant)


def _outputs_of(graph: Graph, names: Sequence[str]) -> list[str]:
    nodes = (graph.node(name) for name in names if name not in graph.inputs)
    return [name for node in nodes for name in node.output if name in graph.shapes]


def run_steps(steps: Sequence[Step], sample: Tensors) -> Tensors:
    """Run one frame in float, and return every tensor that passes between steps."""
    tensors = dict(sample)
    for step in steps:
        tensors |= step.in_float(tensors)
    return tensors
