"""A search whose compile hangs, watched in a real terminal and from outside."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time

import pytest

from autotune.app.cli import screen
from autotune.search.study.reader import holder
from autotune.search.work import Activity, Progress
from tests.project import COMMAND, wait_for

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@pytest.fixture
def tmux(tmp_path):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed (apt install tmux)")

    def call(*arguments):
        command = ["tmux", "-S", "socket", "-f", os.devnull, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    yield call
    call("kill-server")


def test_a_search_in_a_terminal_and_its_status_before_and_after_a_kill(project, tmux):
    project.dfc.configure(faults=[{"stage": "parse", "kind": "hang"}])
    project.write_search()
    command = shlex.join(["env", "-u", "COLUMNS", "NO_COLOR=1", *COMMAND, *map(str, project.run_arguments())])
    tmux("new-session", "-d", "-x", 80, "-y", 40, "-c", project.folder, f"{command}; sleep 600")
    try:
        wait_for(lambda: "trial 0: parse for" in tmux("capture-pane", "-p"), 180)
        screen = wait_for(lambda: "trial 0: parse for" in (text := tmux("capture-pane", "-p", "-e")) and text)
        assert screen.count("model: 0 trials done") == 1
        assert not COLOUR.search(screen)
        running = project.cli("status", project.study).out
        assert f"alive, running as process {holder(project.study)}" in running
        assert "trial 0: parse for" in running
        assert "No trial has finished" in project.cli("rank", project.study).out
    finally:
        if process := holder(project.study):
            os.kill(int(process), signal.SIGKILL)
    wait_for(lambda: holder(project.study) is None)
    killed = project.cli("status", project.study).out
    assert all(
        part in killed for part in ("not running. It was killed", "Cut off: trial 0", "autotune resume")
    )


@pytest.fixture
def progress():
    now = time.time()
    compiling = Activity(
        trial=7,
        variant="size 320x320",
        stage="compile",
        since=now,
        last_life=now,
        progress="\x1b[2J" + "x" * 300,
    )
    return Progress(name="[red]m", deadline=now, done=3, trials=9, best="trial 2", activities=[compiling])


@pytest.mark.parametrize("width", [45, 160])
def test_the_view_fits_the_terminal(progress, width):
    console = screen.Console(width=width, color_system=None)
    with console.capture() as captured:
        console.print(screen._view(progress))
    lines = captured.get().splitlines()
    assert len(lines) == 4 and max(map(len, lines)) <= width
    assert "[red]m: 3 of 9" in lines[1]
    assert "\x1b" not in captured.get()


def test_a_log_gets_a_timestamped_progress_report_now_and_then(progress, capsys, monkeypatch):
    with screen.following() as listener:
        monkeypatch.setattr(screen, "_PLAIN_EVERY", float("inf"))
        listener.show(progress)
        monkeypatch.setattr(screen, "_PLAIN_EVERY", 0)
        listener.show(progress)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2
    assert all(re.match(r"\d\d:\d\d:\d\d ", line) for line in lines)
