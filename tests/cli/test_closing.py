import json
import os
import time
from pathlib import Path

import pytest

from autotune.app.batch import BatchMember
from autotune.app.cli import live
from autotune.app.session import STOPPED
from autotune.output.text.closing import closing_lines
from autotune.search.results.ranking import rank
from tests.project import Project
from tests.studies import ENDED, built, failed, make_study, measured, save


def test_a_batchs_summary_says_how_to_try_the_variants_that_a_limit_held_back(tmp_path, capsys):
    held_back = ENDED.model_copy(update={"limits_needed": {"optimize": 5}})
    done = save(make_study(built()), tmp_path / "small" / "study.db")
    slow = save(make_study(built(), stop_reason=held_back), tmp_path / "large" / "study.db")

    def start(batch):
        batch.members, batch.folder = [BatchMember(study.path, study) for study in (done, slow)], tmp_path

    live.search(start)

    summary = capsys.readouterr().out
    commands = [line.strip() for line in summary.splitlines() if "autotune resume" in line]
    assert commands == [f"autotune resume {slow.path} --limit optimize=5h"]


LONG = "x" * 60
ENDINGS = {
    "a winner": lambda: make_study(
        built(), built(900, size="320x320", comp=2), measurements=[measured(1, 95)]
    ),
    "long names": lambda: make_study(
        built(), built(900, cut=LONG, comp=2), space={"end_nodes": ["heads", LONG]}
    ),
    "a preview": lambda: make_study(built(), compiler="preview"),
    "stopped": lambda: make_study(built(), stop_reason=STOPPED),
    "too inaccurate": lambda: make_study(built(agreement=0.5), built(900, 0.4, comp=1)),
    "nothing built": lambda: make_study(*(failed(summary="A long error. " * 40, comp=n) for n in range(3))),
    "no trial": lambda: make_study(stop_reason=STOPPED),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_a_search_ends_in_eight_lines_of_eighty_columns(case):
    study = ENDINGS[case]()

    lines = closing_lines(study, rank(study), Path("out/report.html"))

    assert len(lines) <= 8 and max(map(len, lines)) <= 80
    assert [line.split()[:2] for line in lines[-2:]] == [["Next", "autotune"], ["Report", "out/report.html"]]


def test_a_command_without_a_study_takes_the_newest(tmp_path):
    project = Project(tmp_path, None)
    assert (project.cli("rank").code, "no study" in project.cli("rank").err) == (2, True)
    for name, fps, age in (("b", 111, 2000), ("a", 222, 1000)):
        path = save(make_study(built(fps)), tmp_path / "results" / name / "study.db").path
        os.utime(path, (time.time() - age,) * 2)

    assert [row["fps"] for row in json.loads(project.cli("rank", "--json").out)] == [222]
    assert "222" in project.cli("show", 0).out
