"""Ranking layers by what their rounding does to the task's answers. A ranking proposes; a trial decides."""

from dataclasses import replace

from autotune.model.quantization.layers import Layer, at_fault, group_of
from autotune.model.quantization.precision import Sensitivity, Suspect
from autotune.model.quantization.probe import ErrorProbe, rounded_in
from autotune.model.quantization.quantizer import Bits, Quantizer, bits_for

_FIRST_PARTS, _LEAST_SPLITS, _MOST_SPLITS = 8, 12, 48
_WORTH_SPLITTING = 0.0125  # of the whole error
_MOST_SUSPECTS = 16
_LEAST_SHARE = 0.01  # of the error that the worst layer leaves
_COST_OF_ANY_GROUP = 0.25  # so that a harmless layer does not come first only because it is cheap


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
