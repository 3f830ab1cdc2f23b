import pytest

from autotune.builder.recipe import knobs
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.syntax import parse


@pytest.mark.parametrize(("size", "choices"), [(1, None), (4, ["default", "4"]), ("auto", ["default", "8"])])
def test_a_batch_above_1_adds_its_knob(draft, size, choices):
    spec, _ = draft(f"device: {{batch_size: {size}}}")
    assert spec.space.get(knobs.OPTIMIZE_FOR_BATCH) == choices


def test_the_zoos_partition_is_written_read_and_taken_back():
    zoo = knobs.write_settings(parse("allocator_param(timeout=1h)\n"), {knobs.PARTITION: "zoo"})
    plain = knobs.write_settings(zoo, {knobs.PARTITION: "default"})

    assert [knobs.read_settings(each)[knobs.PARTITION] for each in (zoo, plain)] == ["zoo", "default"]
    assert (plain.text.split(), check_script(zoo.text, "zoo", None)) == (["allocator_param(timeout=1h)"], [])
