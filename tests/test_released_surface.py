"""What a released main offered must keep working. Never remove an entry from stored/surface-*.json."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import typer

import autotune
from autotune.app.cli.main import app
from autotune.builder.config.schema import keys_of

STORED = Path(__file__).parent / "stored"
RELEASES = [
    {**json.loads((STORED / f"surface-{number}.json").read_text()), "study": study}
    for number, study in ((1, "format-1"), (2, "format-2-chip"))
]


def entries(section):
    return [entry for release in RELEASES for entry in release[section].items()]


@pytest.mark.parametrize(("name", "flags"), entries("commands"))
def test_a_released_command_keeps_its_flags(name, flags):
    parameters = typer.main.get_command(app).commands[name].params

    assert set(flags) <= {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize(("name", "released"), entries("python"))
def test_a_released_python_name_keeps_its_parameters_and_defaults(name, released):
    assert name in autotune.__all__
    parameters = inspect.signature(getattr(autotune, name)).parameters.values()
    written = [str(each.replace(annotation=each.empty)) for each in parameters]
    positional = [each for each in released if "=" not in each]

    assert set(released) <= set(written)
    assert written[: len(positional)] == positional


@pytest.mark.parametrize(("section", "keys"), entries("search file"))
def test_a_released_key_of_the_search_file_is_still_known(section, keys):
    assert set(keys) <= set(keys_of(None if section == "top" else section))


@pytest.mark.parametrize("released", RELEASES)
def test_released_json_keys_columns_and_exported_files_are_still_there(project, released):
    study = shutil.copytree(STORED / released["study"], project.folder / "stored")
    (project.folder / "compile.log").write_text("hello\n")
    winner = autotune.export(study, project.folder / "winner", with_data=True)
    manifest = json.loads((winner / "manifest.json").read_text())

    def printed(*arguments):
        return json.loads(project.cli(*arguments, "--json").out)

    found = {
        "rank": printed("rank", study)[0],
        "explain": printed("explain", "compile.log"),
        "inspect model": printed("inspect", winner / "model.onnx"),
        "inspect hef": printed("inspect", winner / "model.hef"),
        "manifest": manifest,
        "manifest build": manifest["build"],
        "manifest goal": manifest["goal"],
    }

    assert {name: set(keys) - set(found[name]) for name, keys in released["json"].items()} == {
        name: set() for name in found
    }
    assert set(released["columns"]) <= set(autotune.results(study).columns)
    assert set(released["export"]) <= {file.name for file in winner.iterdir()}
