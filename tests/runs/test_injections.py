import pytest

from tests.runs.injection import FULL_DISK, Campaign


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    return Campaign(tmp_path_factory.mktemp("injections"), seed=0)


def test_a_search_with_the_dfc_ends_as_if_undisturbed(campaign):
    faults = [
        ("prepare", "truncated"),
        ("data", "flipped"),
        ("parse", "kill stage"),
        ("optimize", "term stage"),
        ("optimize", "deleted"),
        ("emulate", "kill stage"),
        ("emulate", "flipped"),
        ("score", "kill autotune"),
        ("compile", "term autotune"),
        ("compile", "emptied"),
    ]
    before = campaign.hits.total()

    campaign.run("dfc", faults)

    assert campaign.hits.total() - before >= len(faults) / 2  # a quick stage may end before its fault


@pytest.mark.slow
def test_a_preview_stops_at_a_full_disk_and_then_ends_as_if_undisturbed(campaign):
    if not campaign.can_fill_disk:
        pytest.skip("Mounting a tmpfs is not allowed here.")

    campaign.run("preview", [cell for cell in campaign.cells("preview") if cell[1] == FULL_DISK])

    assert any(fault == FULL_DISK for *_, fault in campaign.hits)
