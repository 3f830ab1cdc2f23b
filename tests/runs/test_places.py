"""The compiler behind a real sshd, and in a container."""

import contextlib
import hashlib
import json
import os
import shlex
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from autotune.builder.compilers.dfc.installation import DfcNotFound, find_dfc
from autotune.errors import AutotuneError
from autotune.hailo.sandbox import site as sites
from autotune.hailo.sandbox.process import run_sandboxed
from autotune.hailo.sandbox.site import Site, Unreachable
from autotune.search.study.reader import read_study
from tests.project import wait_for
from tests.runs.support import processes_in, running, small_project
from tests.standins.dfc import StandinDfc
from tests.standins.places import SUITE, placed

MB = 1 << 20
ELSEWHERE = pytest.mark.parametrize("place", ["ssh", "docker"], indirect=True)
OVER_SSH, IN_DOCKER = (pytest.mark.parametrize("place", [name], indirect=True) for name in ("ssh", "docker"))
DAEMONS = "(setsid sleep 300 &); (trap '' TERM; exec sleep 300) & echo ready; "


@pytest.fixture
def project(tmp_path):
    return small_project(tmp_path / "a, b", max_utilization=["default", 0.85])


@pytest.fixture
def place(request, project, monkeypatch):
    with placed(project, request.param) as server:
        monkeypatch.setenv("PATH", f"{server.bin}:{os.environ['PATH']}")
        yield server


@pytest.fixture
def run(project, place):
    """Runs a shell script in the place. Its folder here is `run.folder`."""
    site = find_dfc(Site("".join(map(str, project.place[3:])), project.place[1])).site

    def run(script, **options):
        return run_sandboxed(
            ["sh", "-c", script],
            run.folder,
            site=site,
            **{"env": {}, "seconds": 60, "memory": 500 * MB, **options},
        )

    run.folder = project.folder / "files" / "work" / "stage"
    run.folder.mkdir(parents=True)
    return run


def said(folder):
    return (folder / "console.log").read_text() if (folder / "console.log").exists() else ""


def files_there(place):
    return [path for path in place.folder.glob(".cache/autotune/**/*") if path.is_file()]


def standings(project):
    rows = json.loads(project.cli("rank", project.study, "--json").out)
    return [[row[key] for key in ("params", "status", "fps", "agreement", "rank")] for row in rows]


@pytest.fixture(scope="module")
def local_standings(tmp_path_factory):
    project = small_project(tmp_path_factory.mktemp("local"), max_utilization=["default", 0.85])
    project.run()
    return standings(project)


@ELSEWHERE
def test_a_search_that_is_cut_off_ends_as_the_local_one(project, place, local_standings):
    project.dfc.configure(faults=[{"stage": "compile", "kind": "hang", "times": 1}])
    with ThreadPoolExecutor() as pool:
        cut = pool.submit(lambda: wait_for(lambda: project.calls("compile")) and place.cut(1.5))
        searched = project.run()

    assert (cut.exception(), searched.code, "autotune waits" in " ".join(searched.out.split())) == (
        None,
        0,
        True,
    )
    assert standings(project) == local_standings
    assert (len(project.calls("optimize")), processes_in(project.folder)) == (1, [])
    assert project.cli("export", project.study).code == 0


@OVER_SSH
def test_hars_stay_there_until_clean_and_are_then_made_again(project, place, monkeypatch, tmp_path):
    assert project.run("--trials", 1).code == 0
    study = read_study(project.study)
    assert list(study.files.rglob("*.har")) == []
    assert {path.stat().st_mode & 0o077 for path in files_there(place)} == {0}

    with monkeypatch.context() as stranger:
        stranger.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
        carried = place.carried.total()
        refused, left = project.cli("resume", project.study), project.cli("clean", project.study)
        assert ("--trust" in refused.err, "@box" in left.err, place.carried.total()) == (
            True,
            True,
            carried,
        )

    (place.folder / "none").mkdir()
    (place.folder / "none" / "python3").symlink_to(Path(sys.executable).resolve())
    moved = project.dfc.folder.rename(tmp_path / "moved")
    assert (project.cli("clean", project.study).code, files_there(place)) == (0, [])
    moved.rename(project.dfc.folder)
    assert project.cli("resume", project.study, "--trials", 2).code == 0
    assert ([each.status for each in project.results()], len(project.calls("optimize"))) == (["ok", "ok"], 2)

    assert (
        project.cli("resume", project.study, "--dfc", "local", "--dfc-python", project.dfc.python).code == 0
    )
    assert (project.cli("clean", project.study).code, files_there(place)) == (0, [])


@OVER_SSH
def test_a_file_travels_once_unless_it_is_damaged_there(run, place):
    (run.folder / "data").write_bytes(data := os.urandom(3 * MB))
    inputs, sent = {"data": hashlib.sha256(data).hexdigest()}, []
    for is_damaged in (False, False, True):
        if is_damaged:
            os.truncate(files_there(place)[0], 5)
        before = place.carried["up"]
        assert run("wc -c <data", inputs=inputs).code == 0
        sent.append((place.carried["up"] - before) // MB)
        assert int(said(run.folder)) == 3 * MB
        (run.folder / "console.log").unlink()

    assert (sent, place.carried["down"] // MB) == ([3, 0, 3], 0)


@ELSEWHERE
def test_limits_hold_and_end_every_process(run, project):
    hungry = f"{Path(sys.executable).resolve()} -IS -c \"import time; a = b'x' * (80 << 20); time.sleep(99)\""

    late, large = run(DAEMONS + "wait", seconds=0.5), run(DAEMONS + hungry, memory=60 * MB)
    busy = run(DAEMONS + "while :; do :; done", keep_going=lambda cpu_seconds: cpu_seconds < 0.1)

    assert [each.ending for each in (late, large, busy)] == ["timeout", "memory", "stopped"]
    assert (large.peak_bytes > 60 * MB, processes_in(project.folder)) == (True, [])


@OVER_SSH
def test_logs_arrive_while_they_grow_and_rotate(run):
    script = "mkdir b.logs; echo one >a.log; sleep 0.6; mv a.log a.log.1; echo two >a.log; echo out; sleep 99"

    ended = run(
        script, keep_going=lambda _: said(run.folder) != "out\n" or not (run.folder / "a.log.1").exists()
    )

    logs = {path.name: path.read_text() for path in run.folder.glob("a.*")}
    assert (ended.ending, logs) == ("stopped", {"a.log.1": "one\n", "a.log": "two\n"})


@OVER_SSH
def test_a_dead_network_ends_the_stage_there(run, place, project, monkeypatch):
    short = sites._program().replace(b"LEASE_SECONDS = 90", b"LEASE_SECONDS = 1")
    monkeypatch.setattr(sites, "_program", lambda: short)

    def fall_silent(cpu_seconds):
        if said(run.folder):
            wait_for(lambda: not processes_in(project.folder), seconds=20)
        return True

    with contextlib.suppress(Unreachable):
        run(DAEMONS + "wait", keep_going=fall_silent)

    assert (said(run.folder), files_there(place)) == ("ready\n", [])


@OVER_SSH
def test_the_next_stage_ends_what_a_killed_warden_left(run, project):
    with pytest.raises(Unreachable):
        run(DAEMONS + "sleep 0.3; kill -9 $PPID; wait")
    assert processes_in(project.folder)

    run("true")

    assert processes_in(project.folder) == []


@ELSEWHERE
def test_a_build_outlives_a_cut_and_leaves_no_photos_there_when_it_is_killed(project, place):
    local, project.place = project.place, None
    assert project.run("--preview").code == project.cli("export", project.study).code == 0
    project.dfc.configure(faults=[{"stage": "optimize", "kind": "daemon"}])

    with running(
        project, "build", "winner", "model.onnx", "--calib", "photos", "-o", "next", *local
    ) as build:
        wait_for(lambda: project.calls("daemon"))
        place.cut(0.2)
        wait_for(lambda: len(project.calls("daemon")) == 2)
        time.sleep(1.5)  # for the connection that guards the files
        build.send_signal(signal.SIGKILL)

    wait_for(
        lambda: (
            not processes_in(project.folder) and {file.suffix for file in files_there(place)} <= {"", ".har"}
        ),
        seconds=20,
    )
    wait_for(lambda: not list(place.folder.glob("containers/*")), seconds=20)
    assert len(project.calls("translate")) == 1


@IN_DOCKER
def test_clean_removes_a_container_that_never_learned_of_the_kill(project, place):
    project.dfc.configure(faults=[{"stage": "parse", "kind": "hang"}])
    with running(project, *project.run_arguments()):
        wait_for(lambda: project.study.exists())
        place.configure(keeps_input_open=True)
        wait_for(lambda: project.calls("translate"))
    time.sleep(0.5)
    assert place.containers()

    project.cli("clean", project.study)

    assert place.containers() == []
    wait_for(lambda: not processes_in(project.folder), seconds=20)


@IN_DOCKER
def test_a_container_has_the_callers_id_and_sees_only_its_stage(run, project, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    run(f'id -u; ls "{project.folder}"; echo "$SECRET$HOME"')
    assert said(run.folder).split() == [str(os.getuid()), "files", "/tmp"]


@IN_DOCKER
def test_hailos_image_is_found_if_exactly_one_suits_the_chip(project, place, tmp_path):
    newer, twin = StandinDfc.create(tmp_path / "newer"), StandinDfc.create(tmp_path / "twin")
    place.add_image("ubuntu:22.04", twin)
    with pytest.raises(DfcNotFound, match=r"needs DFC 5\.x"):
        find_dfc(arch="hailo10h")

    newer.configure(version="5.1.0")
    place.add_image("hailo_ai_sw_suite_2025-10:1", newer)
    assert find_dfc(arch="hailo8l").site.address == f"docker://{SUITE}"

    place.add_image("hailo_ai_sw_suite_2024-10:1", twin)
    with pytest.raises(AutotuneError, match=f"(?s)Choose one.*--dfc docker://{SUITE}"):
        find_dfc(arch="hailo8l")


@IN_DOCKER
@pytest.mark.parametrize("has_toolkit", [True, False])
def test_a_gpu_is_passed_on_or_the_fix_is_named(place, monkeypatch, has_toolkit):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    shutil.copy(place.folder / "nvidia" / "nvidia-smi", place.bin)
    place.configure(has_toolkit=has_toolkit)

    found = find_dfc(Site(address=f"podman://{SUITE}")).for_arch("hailo8l")

    assert (found.has_gpu, "Container Toolkit" in str(found.findings)) == (has_toolkit, not has_toolkit)


@IN_DOCKER
@pytest.mark.parametrize(
    ("address", "python", "is_running", "words"),
    [
        ("docker://absent", None, True, "never pulls"),
        (f"docker://{SUITE}", "/no/python", True, "--dfc-python"),
        (f"docker://{SUITE}", None, False, "engine does not answer"),
        ("docker://--privileged", None, True, "no place for a compiler"),
        ("apptainer://suite", None, True, "no place for a compiler"),
        (SUITE, None, True, "Give docker://IMAGE"),
        ("-oProxyCommand=x", None, True, "no place for a compiler"),
    ],
)
def test_a_place_that_cannot_be_used_is_named_with_its_fix(place, address, python, is_running, words):
    place.configure(is_running=is_running)
    with pytest.raises(AutotuneError, match=words):
        find_dfc(Site(python, address))


@OVER_SSH
def test_on_a_box_the_compiler_is_found_by_its_folder_or_its_command(project, place):
    (place.folder / "none").mkdir()
    (place.folder / "none" / "python3").symlink_to(Path(sys.executable).resolve())
    (place.folder / "env").symlink_to(project.dfc.folder)
    with pytest.raises(AutotuneError, match="--dfc-python"):
        find_dfc(Site(address="box"))
    (place.folder / "none" / "hailo").symlink_to(project.dfc.folder / "bin" / "hailo")

    assert {find_dfc(Site(python, "box")).version for python in (None, "~/env")} == {"3.33.1"}


@IN_DOCKER
def test_a_wrapper_around_a_container_is_refused(project, place):
    wrapper = project.folder / "python"
    start = f"run --rm -i --init --pull never --name wrapped --entrypoint {sys.base_prefix}/bin/python3"
    wrapper.write_text(f'#!/bin/sh\nexec docker {start} {SUITE} "$@"\n')
    wrapper.chmod(0o755)

    with pytest.raises(AutotuneError, match="--dfc docker://IMAGE in its place"):
        find_dfc(Site(str(wrapper)))


@OVER_SSH
def test_a_wrapper_that_shares_the_files_but_not_the_processes_is_refused(project, place):
    wrapper = project.folder / "python"
    far = f"cd ${{PWD@Q}}; {shlex.quote(str(project.dfc.python))} ${{*@Q}}"
    wrapper.write_text(f'#!/bin/bash\nexec ssh box "{far}"\n')
    wrapper.chmod(0o755)

    with pytest.raises(AutotuneError, match="--dfc user@box in its place"):
        find_dfc(Site(str(wrapper)))


def test_a_wrapper_that_only_sets_variables_is_used(project):
    wrapper = project.folder / "python"
    wrapper.write_text(f'#!/bin/sh\n# not docker exec\nA=1 "{project.dfc.python}" "$@"\n')
    wrapper.chmod(0o755)

    assert find_dfc(Site(str(wrapper))).version == "3.33.1"
