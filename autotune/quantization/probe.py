"""Running a model with only some tensors rounded, many times and cheaply."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from autotune.model.runtime import Runner
from autotune.quantization.answers import Answers
from autotune.quantization.layers import Layer
from autotune.quantization.quantizer import Bits, Quantizer
from autotune.tasks.base import TaskSpec, Tensors
from autotune.values import Size

_SAMPLES = 4


class ErrorProbe:
    """Each layer is a session of its own, so only the layers behind a rounded one run again."""

    def __init__(
        self, quantizer: Quantizer, task: TaskSpec, size: Size | None, samples: Sequence[Tensors]
    ) -> None:
        self._quantizer, self._network = quantizer, quantizer.network
        graph, cut = self._network.graph, self._network.cut
        fronts = [name for name in cut.starts if name not in graph.inputs]
        whole = Runner(graph.between(graph.inputs, [*graph.outputs, *fronts]))
        results = [whole(sample) for sample in samples]
        outputs = [{name: each[name] for name in graph.outputs} for each in results]
        self._answers = Answers(task, size, outputs, _SAMPLES)
        self._tail = Runner(cut.tail(), light=True) if cut.tail_nodes else None
        self._sessions: dict[tuple[object, ...], Runner] = {}
        self._steps = [
            self._step(layer) for layer in self._network.layers if set(layer.outputs) <= graph.shapes.keys()
        ]
        self._floats = [
            {**samples[at], **{name: results[at][name] for name in fronts}} for at in self._answers.chosen
        ]
        for layers, inputs in self._steps:
            for tensors in self._floats:
                tensors.update(self._session(layers, inputs, {})(tensors))

    def error(self, bits: Bits) -> float:
        """Measure the error of the answers when only these tensors are rounded."""
        changed: set[str] = set()
        plan = []
        for layers, inputs in self._steps:
            own = {name: bits[name] for layer in layers for name in rounded_in(layer) if name in bits}
            if own or changed.intersection(inputs):
                plan.append((self._session(layers, inputs, own), inputs))
                changed.update(layers[-1].outputs)
        last_use = {name: index for index, (_, inputs) in enumerate(plan) for name in inputs}

        def run(sample: int) -> float:
            fresh: Tensors = {}
            tensors = ChainMap(fresh, self._floats[sample])
            for index, (session, inputs) in enumerate(plan):
                fresh.update(session(tensors))
                for name in inputs:
                    if last_use[name] == index and name not in self._network.cut.ends:
                        fresh.pop(name, None)
            return self._answers.error(sample, self._tail(tensors) if self._tail else dict(tensors))

        with ThreadPoolExecutor() as threads:
            return sum(threads.map(run, range(len(self._floats))))

    def _step(self, last: Layer) -> tuple[list[Layer], list[str]]:
        """Join a layer with those before it that give no plain tensor, such as a sequence."""
        layers, inputs = list[Layer](), list[str]()
        for name in last.inputs:
            if name in self._network.graph.shapes:
                inputs.append(name)
            elif name in self._network.layer_of:
                earlier, theirs = self._step(self._network.layer_of[name])
                layers, inputs = layers + earlier, inputs + theirs
        return list(dict.fromkeys([*layers, last])), list(dict.fromkeys(inputs))

    def _session(self, layers: list[Layer], inputs: list[str], bits: Bits) -> Runner:
        key = (layers[-1], *bits.items())
        if key not in self._sessions:
            model = self._quantizer.model(layers, inputs, layers[-1].outputs, bits)
            exact_activations = all(name not in bits for layer in layers for name in layer.tensors)
            self._sessions[key] = Runner(model, optimize=exact_activations, light=True)
        return self._sessions[key]


def rounded_in(layer: Layer) -> list[str]:
    """List the tensors whose rounding belongs to this layer."""
    return [*filter(None, [layer.weights]), *layer.tensors]
