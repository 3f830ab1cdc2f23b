"""Remedies are tried in autotune's own quantizer before they cost a trial."""

import pytest

from autotune.model.quantization.layers import Sensitivity, Suspect
from autotune.search.rules.rehearsal import ALL_16BIT, ALL_CLIPPED, best_rehearsed, can_16_bits_help, rehearse
from autotune.search.study.spec import LayerRanking
from autotune.search.study.trial import nodes_with

FOUND = Sensitivity(layers=[Suspect(node, [node], 0.2, 0.1, 10) for node in "abcde"])
ALLOWED = ["16_bit_outputs", "layers_16bit", "layers_clipped"]


def rehearsed(kept, allowed=ALLOWED):
    ranking = LayerRanking(kind="activations", cut="heads", rehearsed={})
    rehearse(
        lambda remedies: ranking.rehearsed.setdefault("+".join(remedies), 0.95 - kept(remedies)),
        FOUND,
        allowed,
    )
    return ranking


def needing(*nodes, clipping=0.0):
    def kept(remedies):
        missing = 0 if ALL_16BIT in remedies else len(set(nodes) - set(nodes_with("layers_16bit", remedies)))
        return 0.99 - 0.1 * missing - clipping * (ALL_CLIPPED not in remedies)

    return kept


@pytest.mark.parametrize(
    ("kept", "best"),
    [
        (needing(), []),
        (needing(clipping=0.1), [ALL_CLIPPED]),
        (needing("b"), ["layers_16bit:a", "layers_16bit:b"]),
        (needing("a", clipping=0.1), [ALL_CLIPPED, "layers_16bit:a"]),
        (needing("unranked"), ["16_bit_outputs", ALL_16BIT]),
    ],
)
def test_the_cheapest_set_that_suffices_is_found(kept, best):
    assert best_rehearsed(rehearsed(kept)) == best


def test_where_16_bits_everywhere_do_not_help_no_group_is_tried():
    ranking = rehearsed(lambda remedies: 0.3)

    assert (best_rehearsed(ranking), can_16_bits_help(ranking), len(ranking.rehearsed)) == ([], False, 4)


def test_a_remedy_that_the_search_forbids_is_not_tried():
    assert ALL_CLIPPED not in "".join(rehearsed(needing(clipping=0.1), ["layers_16bit"]).rehearsed)
