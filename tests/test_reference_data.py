from pathlib import Path

from tests.shared import needs_data


def test_no_test_skips_for_lack_of_the_reference_data_where_it_is_provided():
    """A moved folder or a wrong path would otherwise switch those tests off in silence."""
    [skips] = needs_data.args

    assert skips is not (Path(__file__).resolve().parents[2] / "shared").exists()
