import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.output.text.table import COLUMNS
from autotune.search.study.reader import locked
from tests.project import COMMAND, Project
from tests.studies import built, failed, make_study, save

REFERENCE = Path(__file__).parents[2] / "docs" / "python.md"


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("user"), None)
    crash = failed("compiler_crash", lines=["\x1b]0;title\x07\x1b[2J[bold]crash"], comp=2)
    trials = built(100, 0.99, 30), built(300, 0.96, 18, size="320x320"), built(200, 0.98, 25, comp=1), crash
    save(make_study(*trials), project.study)
    return project


def winner(user, *flags):
    first = json.loads(user.cli("rank", "out", "--json", *flags).out)[0]
    return first["trial"] if first["meets_goal"] else None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--min-agreement 0.97", 2),
        ("--min-snr 28", 0),
        ("--maximize accuracy", 0),
        ("--maximize accuracy --min-fps 150", 2),
        ("--min-fps 1000", None),
    ],
)
def test_goal_flags_re_rank_without_changing_the_study(user, flags, expected):
    assert (winner(user, *flags.split()), winner(user)) == (expected, 1)


def test_rank_states_the_goal_and_fits_80_columns(user):
    result = user.cli("rank", "out", "--min-snr", "20")
    assert result.out.startswith(
        "Goal: the highest FPS with agreement of at least 0.95, SNR of at least 20 dB."
    )
    assert max(map(len, result.out.splitlines())) <= 80


def test_csv_is_printed_alone(user):
    lines = user.cli("rank", "out", "--csv").out.splitlines()
    assert [line.split(",")[0] for line in lines] == ["trial", "1", "2", "0", "3"]


def test_a_log_cannot_steer_the_terminal(user):
    shown = user.cli("show", "out", 3).out
    assert "[bold]crash" in shown
    assert not {"\x1b", "\x07"} & set(shown)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rank out/stduy.db --json", "Did you mean 'study.db'?"),
        ("rank out --json --csv", "Choose one"),
        ("rank out --min-agreement 7", "--min-agreement"),
        ("rank out --maximize fsp", "Did you mean 'fps'?"),
        ("show out 9", "has no trial 9"),
        ("export out --trial 3", "did not build"),
        ("export out -o out/study.db", "is a file"),
        ("measure out", "--device"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_creates_nothing(user, arguments, message):
    result = user.cli(*arguments.split())
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert os.listdir(user.folder) == ["out"]


def test_status_tells_a_finished_study_from_one_in_use(user):
    assert user.cli("status", "out").out.startswith("The search is not running. No further")
    with locked(user.study):
        assert user.cli("status", "out").out.startswith(f"Process {os.getpid()} is alive")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_json_that_does_not_fit_on_the_disk_is_an_error(user):
    with open("/dev/full", "w") as full:
        ran = subprocess.run([*COMMAND, "rank", user.study, "--json"], stdout=full, stderr=subprocess.PIPE)
    assert (ran.returncode, b"No space left" in ran.stderr) == (2, True)


def test_help_and_rank_leave_the_heavy_libraries_alone(user):
    def imported(*arguments):
        command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return {line.rpartition("|")[2].strip() for line in log.splitlines()}

    assert not imported("--help") & {"numpy", "pydantic", "pandas", "optuna"}
    assert not imported("rank", user.study) & {"pandas", "optuna", "scipy"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("autotune re", {"resume", "report"}),
        ("autotune rank out --min-", {"--min-fps", "--min-snr", "--min-agreement", "--min-accuracy-kept"}),
    ],
)
def test_the_shell_completes_commands_and_flags(typed, offered):
    asking = {"_AUTOTUNE_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    ran = subprocess.run(COMMAND, env={**os.environ, **asking}, capture_output=True, text=True)
    assert set(ran.stdout.split()) == offered


def test_the_manual_names_every_json_key():
    assert set(COLUMNS) - set(re.findall(r"`(\w+)`", REFERENCE.read_text())) == set()
