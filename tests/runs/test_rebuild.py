"""`build` repeats the winner's allocation where that can still hold."""

import json
import shutil
from unittest import mock

import onnx
import pytest
import yaml
from onnx import numpy_helper

from autotune.app import single_build
from tests.runs.support import small_project


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    project = small_project(tmp_path_factory.mktemp("project"))
    assert project.run().code == project.cli("export", project.study).code == 0
    model = onnx.load(project.folder / "model.onnx")
    weights = model.graph.initializer[0]
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) * 0.9, weights.name))
    onnx.save(model, project.folder / "retrained.onnx")
    return project


def build(project, tmp_path, *more, model="retrained.onnx", **dfc):
    project.dfc.configure(**dfc)
    before = len(project.calls("compile"))
    built = project.cli(
        "build", "winner", model, "--calib", "photos", "-o", tmp_path / "next", *project.compiler, *more
    )
    assert built.code == 0, built
    return " ".join(built.out.split()), [
        "context(" in call["script"] for call in project.calls("compile")[before:]
    ]


def test_a_retrained_model_gets_the_saved_allocation_and_both_speeds(exported, tmp_path):
    said, replays = build(exported, tmp_path)
    assert (replays, "with the recipe's saved allocation" in said, "1.00 times its speed" in said) == (
        [True],
        True,
        True,
    )


def test_a_refused_allocation_is_followed_by_a_normal_compile(exported, tmp_path):
    fault = {"stage": "compile", "kind": "compiler_crash", "script_has": "context("}
    said, replays = build(exported, tmp_path, faults=[fault])
    assert (replays, "the compiler refused it" in said) == ([True, False], True)


def test_another_compiler_version_compiles_normally(exported, tmp_path):
    said, replays = build(exported, tmp_path, version="3.30.0")
    assert (replays, "that is for DFC 3.33.1" in said, "newer DFC is likely" in said) == ([False], True, True)


def test_a_recipe_keeps_its_batch_size_and_may_outgrow_its_one_context(exported, tmp_path):
    winner = shutil.copytree(exported.folder / "winner", tmp_path / "winner")
    for name, change in (("recipe.yaml", {"repairs": ["one_context"]}), ("manifest.json", {"batch_size": 8})):
        (winner / name).write_text(json.dumps(yaml.safe_load((winner / name).read_text()) | change))
    exported.dfc.configure(contexts=2)
    flags = ["--calib", "photos", "-o", tmp_path / "next", *exported.compiler]

    with mock.patch.object(single_build, "Builder", wraps=single_build.Builder) as builder:
        built = exported.cli("build", winner, "retrained.onnx", *flags)

    assert (built.code, "Trying several" in built.out) == (0, True), built
    assert builder.call_args.kwargs["batch_size"] == 8
    assert yaml.safe_load((tmp_path / "next" / "recipe.yaml").read_text())["repairs"] == []
