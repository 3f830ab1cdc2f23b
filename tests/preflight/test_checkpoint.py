"""A .pt file goes through the user's own yolo command."""

import os
import shutil

import pytest

from tests.runs.support import small_project

RUN = ("run", "search.yaml", "--preview", "--study", "s")


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = small_project(tmp_path)
    shutil.copy(tmp_path / "model.onnx", tmp_path / "best.pt")
    search = tmp_path / "search.yaml"
    search.write_text(search.read_text().replace("model.onnx", "best.pt"))
    (tmp_path / "best.onnx").write_text("mine")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    return project


def install_yolo(project, body):
    (project.folder / "yolo").write_text(f"#!/bin/sh\nmodel=${{2#model=}}\n{body}\n")
    (project.folder / "yolo").chmod(0o755)


def test_run_and_build_export_a_copy_once(project):
    install_yolo(
        project, f'echo "$1 $YOLO_AUTOINSTALL" >>{project.folder}/calls; cp $model ${{model%.pt}}.onnx'
    )

    searched = project.cli(*RUN)
    assert searched.code == project.cli("export", "s").code == 0, searched
    assert project.cli("build", "winner", "best.pt", "--calib", "photos", "--preview", "-o", "next").code == 0

    assert [(project.folder / name).read_text() for name in ("best.onnx", "calls")] == [
        "mine",
        "export false\n",
    ]


@pytest.mark.parametrize(
    ("body", "words"),
    [(None, "best.pt format=onnx"), ("echo No module named models; exit 1", "No module")],
)
def test_without_a_working_yolo_the_error_says_what_to_do(project, body, words):
    if body:
        install_yolo(project, body)

    refused = project.cli(*RUN)

    assert (refused.code, words in " ".join(refused.err.split())) == (2, True)
