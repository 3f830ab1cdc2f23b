import contextlib
import io
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import autotune

REFERENCE = Path(__file__).parents[2] / "docs" / "python.md"


@pytest.fixture(scope="module")
def example(new_project):
    """The reference's Python example, run on a tiny detector."""
    project, names, printed = new_project(), {}, io.StringIO()
    shutil.copy(project.folder / "model.onnx", project.folder / "best.onnx")
    [code] = re.findall(r"```python\n(.*?)```", REFERENCE.read_text(), re.DOTALL)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(printed):
        patch.chdir(project.folder)
        exec(code, names)
    return SimpleNamespace(
        project=project,
        study=project.folder / names["study"],
        table=names["table"],
        printed=printed.getvalue(),
    )


def test_the_example_ranks_as_the_command_line_does_and_prints_only_its_table(example):
    rows = json.loads(example.project.cli("rank", example.study, "--json").out)
    assert list(example.table["trial"]) == [row["trial"] for row in rows]
    assert list(example.table["fps_source"]) == ["preview", "preview"]
    assert len(example.printed.splitlines()) == 1 + len(rows)


def test_a_preview_s_export_is_marked_as_never_compiled(example):
    folder = example.project.folder / "winner"
    assert json.loads((folder / "manifest.json").read_text())["compiled"] is False
    assert "never compiled" in (folder / "model.alls").read_text()
    assert not (folder / "model.hef").exists()


def test_results_and_export_take_the_goal_s_floors(example, tmp_path):
    assert not autotune.results(example.study, min_fps=1e9)["meets_goal"].any()
    with pytest.raises(autotune.NoWinner):
        autotune.export(example.study, tmp_path / "winner", min_fps=1e9)


def test_bad_input_raises_one_type(example, tmp_path):
    for call in (
        lambda: autotune.run(tmp_path / "none.onnx", calib=tmp_path, arch="hailo8l", preview=True),
        lambda: autotune.resume(example.study, trials=-1),
        lambda: autotune.results(tmp_path / "none.db"),
        lambda: autotune.export(example.study, example.project.folder / "winner"),
        lambda: autotune.explain(tmp_path / "none.log"),
    ):
        with pytest.raises(autotune.AutotuneError):
            call()


def test_explain_gives_the_same_diagnosis_in_python_json_and_text(example, tmp_path):
    log = tmp_path / "compile.log"
    log.write_text("[error] BackendAllocatorException: Compilation failed with unexpected crash\n")
    found = autotune.explain(log)
    assert (found.outcome, found.kind) == ("failure", "compiler_crash")
    assert json.loads(example.project.cli("explain", log, "--json").out) == vars(found)
    text = " ".join(example.project.cli("explain", log).out.split())
    assert all(part in text for part in (found.summary, *found.advice, *found.decisive_lines))


def test_every_public_name_can_be_found():
    assert all(callable(getattr(autotune, name)) and name in dir(autotune) for name in autotune.__all__)
    assert not hasattr(autotune, "rank")
