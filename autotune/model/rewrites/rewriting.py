"""The rewrites in their order, applying those that a model needs, and checking them against it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from autotune.errors import AutotuneError
from autotune.model import onnx_file
from autotune.model.cuts import last_layers
from autotune.model.graph import Graph, ancestors, fold, reads
from autotune.model.rewrites import choices, layers, wrappers
from autotune.model.rewrites.editing import Rule, patched
from autotune.model.rewrites.wrappers import refuse_integers
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import Array, Tensors

_EXACT = 1e-4  # the largest error, as a share of the largest value
_ROUNDING = 0.3  # the RMS of the error, as a share of that of the values. It catches only a gross fault


@dataclass(frozen=True)
class Rewrite:
    name: str
    note: str
    rule: Rule | None = None  # for one node at a time
    everywhere: bool = False  # also after the last learned layer, where the host can run any node
    is_exact: bool = True
    whole: Callable[[Graph], onnx.ModelProto | None] | None = None  # for the model at once


HALF_PRECISION = Rewrite("half_precision", "The model is in half precision, and is widened to float32.")
WRAPPER = Rewrite(
    "wrapper",
    "The model now ends at its table of boxes, without the steps that its exporter put behind it. To keep "
    "them, set outputs.layout: unknown.",
    whole=wrappers.without_wrapper,
)
_TABLE = (
    HALF_PRECISION,
    Rewrite(
        "qdq",
        "The model's QuantizeLinear and DequantizeLinear nodes are stripped, since the DFC quantizes it "
        "again. Its activations are no longer rounded, so its outputs change a little. The float original is "
        "a better start.",
        wrappers.without_pair,
        everywhere=True,
        is_exact=False,
    ),
    Rewrite(
        "fixed_branches", "An If that always takes one branch becomes that branch.", choices.taken_branch
    ),
    Rewrite("nan_guards", "Guards against NaN and infinity are removed.", choices.without_nan_guard),
    Rewrite("constant_masks", "A Where with a constant mask becomes Mul and Add.", choices.mask_as_product),
    Rewrite(
        "where_activations",
        "A Where that is a maximum, a minimum or a leaky Relu becomes an activation.",
        choices.where_as_activation,
    ),
    Rewrite("top_1", "A TopK of the largest channel becomes ReduceMax.", choices.top_1_as_maximum),
    Rewrite(
        "channel_shuffles",
        "Channels that are shuffled over the batch axis, or by GatherElements, are picked directly.",
        layers.as_channel_picks,
    ),
    WRAPPER,
)
REWRITES = {rewrite.name: rewrite for rewrite in _TABLE}


@dataclass
class Rewritten:
    """A model and its rewrites. Its nodes are `graph`, and its file is `model`."""

    model: onnx.ModelProto
    graph: Graph
    names: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # a sentence for each rewrite that it needs, but lacks
    steps: list[tuple[Rewrite, Graph, Graph]] = field(default_factory=list)  # the graph before and after

    def first_differing(self, samples: Sequence[Tensors] | None = None) -> str | None:
        """Name the first rewrite that changes the outputs. Without samples, a made-up input is used."""
        random, graph = np.random.default_rng(0), self.graph
        for rewrite, before, after in self.steps:
            # A quantized model's ranges fit only real data.
            made_up = [{name: random.random(graph.shapes[name]) for name in graph.inputs}] * rewrite.is_exact
            if not _agree(before, after, samples or made_up, exactly=rewrite.is_exact):
                return rewrite.name
        return None


def rewrite(
    model: onnx.ModelProto,
    graph: Graph,
    *,
    was_half: bool = False,
    keep: Collection[str] = (),
    discarded: Collection[str] = (),
) -> Rewritten:
    """Apply each rewrite that `graph`, the folded `model`, needs. The nodes named in `keep` must survive."""
    refuse_integers(graph)
    result = Rewritten(model, graph, [HALF_PRECISION.name] * was_half)
    for each in REWRITES.values():
        before = result.graph
        try:
            after = _applied(each, before)
        except AutotuneError:
            result.left_out.append(f"The rewrite {each.name} is left out: onnxruntime cannot run its result.")
            continue
        if after is before:
            continue
        lost = onnx_file.names(before.origin).intersection(keep) - onnx_file.names(after.origin)
        if lost or each.name in discarded:
            why = f"it would remove the node '{min(lost)}'" if lost else "it changes the model's outputs"
            result.left_out.append(f"The rewrite {each.name} is left out: {why}.")
            continue
        result.model, result.graph = after.origin, after
        result.names.append(each.name)
        result.steps.append((each, before, after))
    return result


def _applied(rewrite: Rewrite, graph: Graph) -> Graph:
    """Repeat the rule until it matches nothing, since one match can uncover another."""
    if rewrite.whole and (model := rewrite.whole(graph)):
        return fold(model, graph.size)
    while rewrite.rule:
        nodes = list(graph.origin.graph.node) if rewrite.everywhere else graph.nodes
        patches = [patch for node in nodes if (patch := rewrite.rule(graph, node))]
        if patches and not rewrite.everywhere:
            body = ancestors(graph.nodes, (name for node in last_layers(graph) for name in reads(node)))
            on_chip = {tuple(node.output) for node in body}
            patches = [patch for patch in patches if tuple(patch.old.output) in on_chip]
        if not patches:
            break
        graph = fold(patched(graph.origin, patches), graph.size)
    return graph


def _agree(before: Graph, after: Graph, samples: Sequence[Tensors], *, exactly: bool) -> bool:
    """Compare at the last learned layers. All after them is unchanged, and may sort or count boxes."""
    ends = [node.output[0] for node in last_layers(after) if node.output[0] in before.shapes] or after.outputs
    # What is not exact was applied everywhere, and may have lost a clip at an output.
    ends += [name for name in after.outputs if not exactly and name not in {*ends, *after.variable}]
    runners = [Runner(graph.between(graph.inputs, ends), optimize=False) for graph in (before, after)]
    for sample in samples:
        try:
            theirs, ours = (run(sample) for run in runners)
        except AutotuneError:
            return False
        if not all(_is_close(ours[end], theirs[end], exactly=exactly) for end in ends):
            return False
    return True


def _is_close(ours: Array, theirs: Array, *, exactly: bool) -> bool:
    if ours.shape != theirs.shape:
        return False
    if exactly:
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        return np.allclose(ours, theirs, rtol=0, atol=_EXACT * largest, equal_nan=True)
    return bool(np.linalg.norm(ours - theirs) <= _ROUNDING * np.linalg.norm(theirs))
