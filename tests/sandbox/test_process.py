import ast
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from autotune.hailo.sandbox.beside import survey
from autotune.hailo.sandbox.beside.survey import why_no_isolation
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG, isolated
from autotune.hailo.sandbox.process import memory_bytes, run_sandboxed
from tests import project

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets the warden adopt daemons")
MB = 1 << 20
ENV = {"PATH": os.defpath}
wait_for = partial(project.wait_for, seconds=30)  # well short of a stage's limit, which also ends it
# A plain child, one that ignores SIGTERM, one in its own session, and two daemons.
TREE = """
sleep 300 &
(trap '' TERM; exec sleep 300) &
setsid sleep 300 &
(sleep 300 &)
(setsid sleep 300 &)
touch ready
"""


def run(command, folder, **options):
    command = ["sh", "-c", command] if isinstance(command, str) else command
    return run_sandboxed(command, folder, **{"env": ENV, "seconds": 60, "memory": 2000 * MB, **options})


def python(code):
    return [sys.executable, "-IS", "-c", code]


def console(folder):
    return (folder / CONSOLE_LOG).read_text()


def inside(folder):
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]


def warden_of(folder):
    return next(process for process in inside(folder) if process.parent().ppid() == os.getpid())


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "a stage"
    path.mkdir()
    yield path
    for survivor in inside(path):
        with suppress(psutil.Error):
            survivor.kill()


@pytest.fixture
def bubblewrap():
    if reason := why_no_isolation():
        pytest.skip(reason)


@pytest.fixture(params=["plain", "bubblewrap"])
def shell(request, folder):
    if request.param == "plain":
        return lambda script: ["sh", "-c", script]
    request.getfixturevalue("bubblewrap")
    return lambda script: isolated(["sh", "-c", script], [folder])


def test_status_output_and_closed_stdin(folder, shell):
    ended = run(shell("echo out; echo err >&2; read answer || echo no answer; exit 3"), folder)
    assert (ended.ending, ended.code, console(folder)) == ("exited", 3, "out\nerr\nno answer\n")
    assert [path.name for path in folder.iterdir()] == [CONSOLE_LOG]


def test_a_signal_is_a_negative_code(folder, shell):
    assert run(shell("kill -9 $$"), folder).code == -signal.SIGKILL


def test_a_stage_that_kills_its_own_group_is_only_a_crash(folder):
    ended = run("kill -9 0", folder)
    assert (ended.ending, ended.code) == ("exited", -signal.SIGKILL)


def test_the_environment_is_exactly_the_stages_and_cannot_break_the_warden(folder):
    env = {**ENV, "PYTHONHOME": "/another/python"}
    assert run(["env"], folder, env=env).code == 0
    assert {line.partition("=")[0] for line in console(folder).splitlines()} == {*env, "AUTOTUNE_SANDBOX"}


def test_a_missing_program(folder):
    ended = run(["./absent"], folder)
    assert (ended.ending, "Could not start ./absent" in ended.problem) == ("unstartable", True)


def test_the_verdict_needs_no_disk(folder):
    assert run('rm -r "$PWD"', folder).code == 0


def test_daemons_end_with_a_stage_that_succeeds(folder, shell):
    assert run(shell(TREE), folder).code == 0
    assert inside(folder) == []


def test_timeout(folder, shell):
    ended = run(shell(TREE + "wait"), folder, seconds=0.5)
    assert (ended.ending, ended.code, inside(folder)) == ("timeout", None, [])


def test_stopping_a_stage_that_keeps_forking(folder):
    script = "for i in $(seq 200); do (setsid sleep 300 &); touch ready; sleep 0.01; done; sleep 300"
    ended = run(script, folder, keep_going=lambda cpu: not (folder / "ready").exists())
    assert (ended.ending, inside(folder)) == ("stopped", [])


def test_ctrl_c(folder):
    def interrupt(cpu_seconds):
        wait_for((folder / "ready").exists)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(TREE + "wait", folder, keep_going=interrupt)
    assert inside(folder) == []


def test_cpu_time_covers_daemons(folder):
    ended = run("(setsid sh -c 'while :; do :; done' &); sleep 300", folder, keep_going=lambda cpu: cpu < 0.1)
    assert (ended.ending, inside(folder)) == ("stopped", [])


def test_the_memory_cap_holds_for_the_sum_of_the_tree(folder):
    code = "import os, time; os.fork(); os.fork(); data = b'x' * (40 << 20); time.sleep(300)"
    ended = run(python(code), folder, memory=100 * MB)
    assert (ended.ending, inside(folder)) == ("memory", [])
    assert ended.peak_bytes > 100 * MB


def test_pages_that_forks_share_count_once(folder):
    code = "import os, time; data = b'x' * (40 << 20); os.fork(); os.fork(); time.sleep(0.5)"
    assert run(python(code), folder, memory=100 * MB).ending == "exited"


def test_the_kernel_is_pointed_at_the_stage(folder):
    run("cat /proc/self/oom_score_adj", folder)
    assert console(folder) == "1000\n"


def test_kill_9_of_autotunes_whole_group(folder, shell):
    code = (
        "import sys, pathlib; from autotune.hailo.sandbox.process import run_sandboxed;"
        f"run_sandboxed(sys.argv[2:], pathlib.Path(sys.argv[1]), env={ENV}, seconds=300, memory=1 << 31)"
    )
    command = [sys.executable, "-c", code, folder, *shell(TREE + "wait")]
    with subprocess.Popen(command, start_new_session=True) as parent:
        try:
            wait_for((folder / "ready").exists)
            assert len(inside(folder)) >= 7
        finally:
            os.killpg(parent.pid, signal.SIGKILL)
    wait_for(lambda: not inside(folder))
    assert console(folder) == ""


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGKILL, "lost"), (signal.SIGTERM, "stopped")])
def test_a_killed_warden(folder, shell, number, ending):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(run, shell(TREE + "wait"), folder)
        wait_for((folder / "ready").exists)
        warden_of(folder).send_signal(number)
    assert future.result().ending == ending
    wait_for(lambda: not inside(folder))


def test_stages_side_by_side_end_apart(folder, tmp_path):
    with ThreadPoolExecutor() as pool:
        other = pool.submit(run, "touch ready; until [ -e done ]; do sleep 0.02; done", folder)
        wait_for((folder / "ready").exists)
        stopped = run("sleep 300", tmp_path, keep_going=lambda cpu: False)
        (folder / "done").touch()
    assert (stopped.ending, other.result().code) == ("stopped", 0)


def test_isolation_allows_only_the_named_folders(bubblewrap, folder, tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    monkeypatch.chdir(tmp_path)
    writable = [folder, Path("link"), Path("absent")]
    run(isolated(["touch", "here", "../link/there", "../outside"], writable), folder)
    assert (folder / "here").exists() and (tmp_path / "real/there").exists()
    assert not (tmp_path / "outside").exists()


def test_isolation_has_only_a_loopback_of_its_own(bubblewrap, folder):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        code = (
            "import socket; own = socket.create_server(('127.0.0.1', 0));"
            "socket.create_connection(own.getsockname());"
            f"print(socket.socket().connect_ex({outside.getsockname()}) != 0)"
        )
        run(isolated(python(code), [folder]), folder)
    assert console(folder) == "True\n"


def test_why_no_isolation(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not installed" in why_no_isolation()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'no user namespaces' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    assert "no user namespaces" in why_no_isolation()


def test_memory_limits():
    assert 0 < memory_bytes("50%") <= psutil.virtual_memory().total / 2
    assert 2e9 <= memory_bytes("2GB") <= 2 << 30


@pytest.mark.parametrize(
    "file", sorted(Path(survey.__file__).parent.glob("*.py")), ids=lambda file: file.name
)
def test_what_runs_beside_a_stage_is_python_3_8_and_needs_no_package(file):
    nodes = list(ast.walk(ast.parse(file.read_text(), feature_version=(3, 8))))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    foreign = {name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names}
    assert all(name.startswith(survey.__package__) for name in foreign)
