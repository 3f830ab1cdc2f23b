"""An export's model.alls as the script of a new search, at another resolution."""

import json

import pytest

from autotune.hailo.alls.syntax import HEADER
from autotune.hailo.device.hef import read_hef


@pytest.fixture(scope="module")
def folder(new_project):
    project = new_project()
    project.write_search(goal={"min_agreement": 0})
    for name, more in (("first", []), ("second", ["--script", "first/model.alls", "--resolution", "96x128"])):
        arguments = ["--study", f"{name}.db", "--dfc-python", project.dfc.python, *more]
        ran = project.cli("run", "search.yaml", *arguments)
        assert ran.code == 0, ran.out + ran.err
        assert project.cli("export", f"{name}.db", "-o", name).code == 0
    return project.folder


def header_and_rest(export):
    lines = (export / "model.alls").read_text().splitlines()
    return [line for line in lines if HEADER in line], [line for line in lines if HEADER not in line]


@pytest.mark.slow
def test_the_old_header_does_not_pile_up(folder):
    old, new = (header_and_rest(folder / name)[0] for name in ("first", "second"))

    assert len(new) == len(old)
    assert [line for line in new if "resolution" in line] == [f"{HEADER} resolution: 96x128 (height x width)"]


def test_no_command_is_written_twice(folder):
    assert header_and_rest(folder / "second")[1] == header_and_rest(folder / "first")[1]


def test_the_nms_follows_the_new_resolution(folder):
    old, new = (json.loads((folder / name / "nms_config.json").read_text()) for name in ("first", "second"))

    assert (old["image_dims"], new) == ([64, 64], {**old, "image_dims": [96, 128]})
    assert read_hef(folder / "second" / "model.hef").inputs[0].shape == [96, 128, 3]
