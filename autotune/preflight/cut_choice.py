"""The cuts that a search tries: the proposed ones, some of those by name, or the user's own."""

from __future__ import annotations

from autotune.config.loader import Origin
from autotune.config.schema import UNNAMED_CUT
from autotune.errors import AutotuneError, suggestion
from autotune.findings import Finding
from autotune.model import support
from autotune.model.cuts import cut_at, is_learned
from autotune.model.graph import Graph, label
from autotune.model.parts import Part
from autotune.model.split import describe, end_nodes_of, plan_split, propose
from autotune.recipe import knobs

Cuts = dict[str, list[str]]
Splits = dict[str, list[Part]]


def choose_cuts(
    graph: Graph, asked: Cuts | None, start_nodes: list[str], origin: Origin
) -> tuple[Cuts, Splits, list[Finding]]:
    """Return the cuts, the parts of those that are splits, and findings."""
    findings: list[Finding] = []
    if not asked:
        with origin.blame("model"):
            cuts, splits = _proposed(graph, start_nodes)
    elif picked := _picked_by_name(graph, asked, start_nodes, origin):
        cuts, splits = picked
    else:
        (cuts, findings), splits = _own(graph, asked, start_nodes, origin), {}
        for name, nodes in cuts.items():
            if parts := _in_slices(graph, nodes, start_nodes):
                cuts[name], splits[name] = end_nodes_of(parts), parts
    for parts in splits.values():
        note, warning = describe(graph, parts)
        findings += [Finding("note", note), *([Finding("warning", warning)] if warning else [])]
    return cuts, splits, findings


def _in_slices(graph: Graph, end_nodes: list[str], start_nodes: list[str]) -> list[Part]:
    """Plan the parts of a cut that starts at a batch. Any other cut has none."""
    cut = cut_at(graph, end_nodes, start_nodes)
    if all(graph.shapes[name][:1] in ((), (1,)) for name in cut.starts):
        return []
    return plan_split(graph, set(map(label, graph.nodes)) - set(map(label, cut.body_nodes)))


def _own(graph: Graph, asked: Cuts, start_nodes: list[str], origin: Origin) -> tuple[Cuts, list[Finding]]:
    cuts, findings = Cuts(), []
    for name, nodes in asked.items():
        key = ("space", knobs.END_NODES) if name == UNNAMED_CUT else ("space", knobs.END_NODES, name)
        labels = []
        for index, node in enumerate(nodes):
            with origin.blame(*key, index):
                labels.append(label(graph.node(node)))
        with origin.blame(*key):
            cut = cut_at(graph, nodes, start_nodes)
        if twin := next((other for other, theirs in cuts.items() if set(theirs) == set(labels)), None):
            findings.append(Finding("note", f"end_nodes {name} is the same as {twin}, and is tried once."))
            continue
        cuts[name] = list(dict.fromkeys(labels))
        if left := sum(is_learned(graph, node) for node in cut.tail_nodes):
            warning = (
                f"end_nodes {name} leaves {left} learned layers to the host. Its FPS does not count them."
            )
            findings.append(Finding("warning", warning))
    return cuts, findings


def _proposed(graph: Graph, start_nodes: list[str]) -> tuple[Cuts, Splits]:
    cuts, splits = propose(graph, start_nodes)
    if cuts:
        return cuts, splits
    reasons = "".join(f" {reason}" for reason in support.node_warnings(graph, graph.nodes))
    raise AutotuneError(
        f"No end nodes keep every learned layer and avoid what the DFC refuses, and no part of the model is "
        f"worth a HEF, so the chip will not help.{reasons} "
        "Name start_nodes and space.end_nodes in a search file."
    )


def _picked_by_name(
    graph: Graph, asked: Cuts, start_nodes: list[str], origin: Origin
) -> tuple[Cuts, Splits] | None:
    """`end_nodes: [heads, outputs]` names cuts as `inspect` shows them, unless nodes have those names."""
    names = asked.get(UNNAMED_CUT, []) if len(asked) == 1 else []
    nodes = [label(node) for node in graph.nodes]
    if not names or set(names) & {*nodes, *graph.producers}:
        return None
    proposed, splits = propose(graph, start_nodes)
    for index, name in enumerate(names):
        if name.lower() not in proposed:
            hint = suggestion(name, ["auto", *proposed, *nodes]) or " `autotune inspect` lists usable ones."
            with origin.blame("space", knobs.END_NODES, index):
                raise AutotuneError(f"The model has no node '{name}'.{hint}")
    cuts = {name.lower(): proposed[name.lower()] for name in names}
    return cuts, {name: parts for name, parts in splits.items() if name in cuts}
