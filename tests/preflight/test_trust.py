import shutil
from pathlib import Path

import pytest

from autotune.errors import AutotuneError
from autotune.preflight.readiness import allow_stated, require_study
from autotune.search.study.reader import read_study

STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture(autouse=True)
def _new_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.mark.parametrize("command", [["resume"], ["measure", "--device", "local"]])
def test_a_command_that_an_earlier_release_stored_is_shown_and_not_run(project, command):
    shutil.copytree(STORED / "format-2-command", project.study.parent)

    refused = project.cli(*command, project.study)

    assert (refused.code, "touch ran" in refused.err, "--trust" in refused.err) == (2, True, True)


def test_trust_is_remembered_for_that_command_in_that_folder():
    study = read_study(STORED / "format-2-command")
    require_study(study, [], trust=True)
    require_study(study, [], trust=False)

    study.spec = study.spec.model_copy(update={"score_folder": "/elsewhere"})
    with pytest.raises(AutotuneError, match="--trust"):
        require_study(study, [], trust=False)


def test_a_program_that_came_with_the_study_needs_trust(tmp_path):
    study = read_study(shutil.copytree(STORED / "format-2", tmp_path / "received"))
    python = tmp_path / "received" / "env" / "python"
    python.parent.mkdir()
    python.symlink_to("/bin/sh")
    require_study(study, ["/usr/bin/python3", "python3"], trust=False)

    for program in (str(python), "./python", f"{tmp_path}/../{tmp_path.name}/received/env/python"):
        with pytest.raises(AutotuneError, match="--trust"):
            require_study(study, [program], trust=False)

    allow_stated(None, str(python))
    require_study(study, [str(python)], trust=False)
