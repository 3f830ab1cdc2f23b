"""Ranking layers by running the model with only some tensors rounded."""

from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from autotune.model.quantization.layers import Layer, Sensitivity, Suspect, at_fault, group_of
from autotune.model.quantization.quantizer import Bits, Quantizer, bits_for
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Array, Prediction, TaskSpec, Tensors
from autotune.runtime.tasks.registry import detects, task_for
from autotune.runtime.tasks.similarity import Unknown
from autotune.values import Size

_LEAST_SCORE = 0.1
_MOST_ERROR = 1e6  # stands for outputs that overflow
_SAMPLES = 4
_FIRST_PARTS, _LEAST_SPLITS, _MOST_SPLITS = 8, 12, 48
_WORTH_SPLITTING = 0.0125  # of the whole error
_MOST_SUSPECTS = 16
_LEAST_SHARE = 0.01  # of the error that the worst layer leaves
_COST_OF_ANY_GROUP = 0.25  # so that a harmless layer does not come first only because it is cheap


class Answers:
    """Compares the model's final outputs with those of the float model, on the most telling samples."""

    def __init__(self, spec: TaskSpec, size: Size | None, outputs: Sequence[Tensors], count: int) -> None:
        self._size, self._task = size, task_for(replace(spec, least_score=_LEAST_SCORE))
        self._compares_boxes, self._decodes = detects(spec), spec.layout.kind not in Unknown.kinds
        self.chosen = list(range(len(outputs)))[:count]
        if self._compares_boxes:
            found = [self._decode(each) for each in outputs]
            self.chosen = sorted(range(len(found)), key=lambda at: -np.sum(found[at].values[:, 4] ** 2))[
                :count
            ]
            if not any(len(each.values) for each in found):
                self._compares_boxes = self._decodes = False
            elif not found[0].parts:  # which box survives NMS flips on the smallest change
                self._task = task_for(replace(spec, least_score=_LEAST_SCORE, iou=1.0))
        self._outputs = [outputs[at] for at in self.chosen]
        self._truth = [self._decode(each) for each in self._outputs if self._decodes]

    def error(self, sample: int, outputs: Tensors) -> float:
        """`sample` is a place in `chosen`."""
        if self._compares_boxes:
            error = _box_error(self._decode(outputs), self._truth[sample])
        elif self._decodes:
            error = _relative_error(self._decode(outputs).values, self._truth[sample].values)
        else:  # each output counts the same, whatever its unit
            error = sum(
                _relative_error(outputs[name], exact) for name, exact in self._outputs[sample].items()
            )
        return min(error, _MOST_ERROR) if np.isfinite(error) else _MOST_ERROR

    def _decode(self, outputs: Tensors) -> Prediction:
        size = self._size or Size(1, 1)
        return self._task.decode(outputs, self._size, (0, 0, size.width, size.height))


def _relative_error(values: Array, exact: Array) -> float:
    if values.shape != exact.shape or not exact.size:
        return float(values.shape != exact.shape)
    exact = exact.astype(np.float32)
    return float(np.mean((values - exact) ** 2) / (exact.var() or np.mean(exact**2) or 1))


def _box_error(found: Prediction, truth: Prediction) -> float:
    """Sum each box's distance to the nearest one of its class on the other side, or to not being found."""
    ours, theirs = found.values[:, None], truth.values[None]
    sides = np.minimum(ours[..., 2:4], theirs[..., 2:4]) - np.maximum(ours[..., :2], theirs[..., :2])
    common = sides.clip(0).prod(axis=2)
    areas = sum((each[..., 2:4] - each[..., :2]).prod(axis=2) for each in (ours, theirs))
    apart = 1 - common / np.maximum(areas - common, 1e-12)
    distances = (ours[..., 4] - theirs[..., 4]) ** 2 + 2 * ours[..., 4] * theirs[..., 4] * apart**2
    distances[ours[..., 5] != theirs[..., 5]] = np.inf
    # A decoder may keep only its best boxes, so a box near the lowest score can go for no reason.
    lowest = truth.values[:, 4].min() if len(truth.values) >= 100 else _LEAST_SCORE
    error = sum(
        np.minimum(distances.min(axis=axis, initial=np.inf), (side.values[:, 4] - lowest).clip(0) ** 2).sum()
        for axis, side in ((1, found), (0, truth))
    )
    for index, nearest in enumerate(distances.argmin(axis=0) if len(found.values) else ()):
        parts = (
            _relative_error(found.parts[name][nearest], part[index]) for name, part in truth.parts.items()
        )
        error += truth.values[index, 4] ** 2 * min(sum(parts), 1)
    return float(error)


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


def rank_for_4_bits(quantizer: Quantizer, probe: ErrorProbe) -> Sensitivity:
    """Rank the convs by their error for each weight, least first."""
    counts = quantizer.network.weight_counts
    convs = {
        layer.weights: layer.name
        for layer in quantizer.network.layers
        if layer.weights and layer.type == "conv" and quantizer.bits[layer.weights] != 16
    }
    errors = {name: probe.error({name: 4}) for name in convs}
    total = sum(errors.values()) or 1
    layers = [
        Suspect(
            node=convs[name], group=[convs[name]], error=errors[name] / total, cost=0, weights=counts[name]
        )
        for name in sorted(convs, key=lambda name: errors[name] / counts[name])
    ]
    return Sensitivity(layers=layers, total_weights=sum(counts.values()))


def rank_for_16_bits(quantizer: Quantizer, probe: ErrorProbe, has_nms: bool) -> Sensitivity:
    """Rank the layers that 8 bits hurt, by the error that their groups remove for their cost."""
    network, precision = quantizer.network, quantizer.precision
    errors, alone = _errors(quantizer, probe)
    total = sum(errors.values()) or 1
    least = _LEAST_SHARE * max(total - max(errors.values(), default=0), total * _LEAST_SHARE)
    culprits = {layer: at_fault(network, layer) for layer in errors}
    blame = {
        layer: sum(errors[each] for each in errors if culprits[each] is layer) for layer in network.layers
    }
    suspects = dict.fromkeys(filter(None, (culprits[layer] for layer in alone if errors[layer] > least)))
    groups = {layer: group for layer in suspects if (group := group_of(network, layer, has_nms))}
    operations = sum(layer.operations for layer in network.layers) or 1
    costs = {
        layer: network.extra_operations(set(group), network.wide_tensors(set(group))) / operations
        for layer, group in groups.items()
    }
    found, raised = Sensitivity(total_weights=sum(network.weight_counts.values())), set[Layer]()
    before = probe.error(quantizer.bits) or 1
    while groups and len(found.layers) < _MOST_SUSPECTS:
        gains = {
            layer: sum(blame[each] for each in group if each not in raised) for layer, group in groups.items()
        }
        best = max(groups, key=lambda layer: gains[layer] / (costs[layer] + _COST_OF_ANY_GROUP))
        group = groups[best]
        worst = max((layer for layer in group if layer not in raised), key=lambda layer: blame[layer])
        raised.update(group)
        groups = {layer: each for layer, each in groups.items() if layer not in raised}
        found.layers.append(
            Suspect(
                node=worst.name,
                group=[layer.name for layer in group],
                error=blame[worst] / total,
                cost=costs[best],
                weights=network.weight_counts.get(worst.weights or "", 0),
            )
        )
        names = (*precision.layers_16bit, *(layer.name for layer in raised))
        bits = bits_for(network, quantizer.statistics, replace(precision, layers_16bit=names))
        found.error_left.append(min(probe.error(bits) / before, 1.0))
    return found


def _narrow(layer: Layer, bits: Bits) -> Bits:
    return {name: bits[name] for name in rounded_in(layer) if bits.get(name, 16) < 16}


def _errors(quantizer: Quantizer, probe: ErrorProbe) -> tuple[dict[Layer, float], list[Layer]]:
    """Estimate each layer's error, and list the layers that were measured alone.

    Runs of layers are rounded together, and the worst run is halved until the rest hardly matters.
    """

    def measured(run: tuple[Layer, ...], parts: int) -> dict[tuple[Layer, ...], float]:
        pieces = (run[len(run) * at // parts : len(run) * (at + 1) // parts] for at in range(parts))
        return {
            piece: probe.error({n: b for layer in piece for n, b in _narrow(layer, quantizer.bits).items()})
            for piece in pieces
            if piece
        }

    runs = measured(
        tuple(each for each in quantizer.network.layers if _narrow(each, quantizer.bits)), _FIRST_PARTS
    )
    for splits in range(_MOST_SPLITS):
        # The root favours short runs, so that the probes end at single layers.
        promise = {run: error / len(run) ** 0.5 for run, error in runs.items() if len(run) > 1}
        enough = _WORTH_SPLITTING * sum(runs.values()) if splits >= _LEAST_SPLITS else 0
        if max(promise.values(), default=0) <= enough:
            break
        worst = max(promise, key=lambda run: promise[run])
        del runs[worst]
        runs |= measured(worst, 2)
    errors = {layer: error / len(run) for run, error in runs.items() for layer in run}
    return errors, [run[0] for run in runs if len(run) == 1]
