import random
import signal

import pytest

from scripts import soak
from tests.project import wait_for
from tests.runs.support import processes_in, running, small_project


@pytest.mark.slow
def test_seeded_kills_lose_nothing_and_repeat_no_stage(tmp_path):
    project = soak.new_project(tmp_path / "project", {"max_utilization": ["default", 0.8]})

    kills = soak.soak_study(project, random.Random(1), kills=4, longest_delay=1.5)

    results, stages = soak.check_whole(project)
    assert kills > 0
    assert sorted(status for _, status in results.elements()) == ["failed", "ok"]
    assert stages == {
        "prepare": 1,
        "data": 2,  # the calibration samples, and the held-out ones
        "parse": 1,
        "optimize": 1,
        "emulate": 1,
        "score": 2,  # in float, and of the emulator
        "compile": 2,
    }


def test_ctrl_c_and_sigterm_stop_cleanly_while_a_closed_terminal_does_not(tmp_path):
    project = small_project(tmp_path, max_utilization=["default", 0.8])
    project.dfc.configure(faults=[{"stage": "compile", "kind": "daemon", "script_has": "0.8"}])

    def stop_with(number, search):
        search.send_signal(number)
        output, _ = search.communicate(timeout=120)
        assert search.returncode == 130, output
        assert "FPS" in output.rpartition("\n\n")[2]
        assert "autotune resume" in output
        assert processes_in(project.folder) == []

    with running(project, *project.run_arguments()) as search:
        wait_for(lambda: project.calls("daemon"), seconds=180)
        for writer in ("resume", "clean"):
            refused = project.cli(writer, project.study)
            assert (refused.code, f"process {search.pid}." in refused.err) == (2, True)
        assert f"process {search.pid}" in project.cli("status", project.study).out
        assert [project.cli(reader, project.study).code for reader in ("rank", "report")] == [0, 0]
        stop_with(signal.SIGINT, search)

    with running(project, "resume", project.study) as search:
        wait_for(lambda: len(project.calls("daemon")) == 2, seconds=180)
        stop_with(signal.SIGTERM, search)

    project.dfc.configure(seconds={"compile": 1})
    with running(project, "resume", project.study) as search:
        search.stdout.close()
        wait_for(lambda: len(project.results()) == 4, seconds=180)
        search.send_signal(signal.SIGHUP)
        # A hang-up that comes after the search has ended may cut its closing lines short.
        assert search.wait(120) in (0, -signal.SIGHUP)

    assert [result.status for result in project.results()] == ["ok", "interrupted", "interrupted", "ok"]
    assert len(project.calls("optimize")) == 1
