import json

import pytest

from autotune.builder.stages.cache import Evicted
from autotune.builder.stages.stage import Failure
from tests.stages.test_cache import Machine


def crash():
    raise RuntimeError("cannot read the input")


@pytest.mark.parametrize(
    "ending", [lambda: None, lambda: Failure(stage="optimize", kind="quant_nan", summary=""), crash]
)
def test_nothing_is_kept_of_a_stage_whose_input_was_damaged_while_it_ran(tmp_path, ending):
    machine = Machine(tmp_path)
    data = machine.get("data").file("data.npy")

    def damage(stage):
        (tmp_path / data.path).write_bytes(b"other")
        return ending()

    machine.during = damage

    with pytest.raises(Evicted) as evicted:
        machine.get("optimize", {"data.npy": data})
    assert [folder.name for folder in tmp_path.glob("stages/*")] == [evicted.value.key]


@pytest.mark.parametrize(("has_checksum", "runs"), [(True, 2), (False, 1)])
def test_a_changed_record_is_not_trusted_but_an_earlier_releases_is(tmp_path, has_checksum, runs):
    machine = Machine(tmp_path)
    record = tmp_path / machine.get("parse").folder / "outcome.json"
    stored = json.loads(record.read_text()) | {"reply": {"agreement": 0.99}}
    if not has_checksum:
        del stored["checksum"]
    record.write_text(json.dumps(stored))

    machine.get("parse")

    assert len(machine.runs) == runs
