"""Every row of the table of knobs gets these tests."""

import pytest

from autotune.builder.config.schema import Space
from autotune.builder.recipe import knobs
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.commands import stage_of
from autotune.hailo.alls.syntax import parse

CHOICES = [(knob, choice) for knob in knobs.SCRIPT_KNOBS.values() for choice in knob.defaults]
each_choice = pytest.mark.parametrize(
    ("knob", "choice"), CHOICES, ids=lambda value: getattr(value, "name", value)
)


@each_choice
def test_a_choice_is_read_back_from_a_valid_script(knob, choice):
    for before in knob.defaults:
        script = knob.write(knob.write(parse(""), before), choice)

        assert knob.read(script) == choice
        assert check_script(script.text, "written", None) == []


@each_choice
def test_a_knob_changes_only_the_stage_that_it_names(knob, choice):
    stages = set(map(stage_of, knob.write(parse(""), choice).statements))

    assert stages <= {"optimize" if knob.affects == "quantization" else "compile"}


@each_choice
def test_a_search_file_can_state_the_choice_as_json_shows_it(knob, choice):
    assert getattr(Space.model_validate(knobs.as_written({knob.name: choice})), knob.name) == [choice]
