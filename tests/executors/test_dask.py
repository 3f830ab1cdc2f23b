import hashlib
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune.hailo.sandbox.site import Site

pytest.importorskip("distributed")

from autotune.builder.config.schema import Limits
from autotune.builder.executors.dask import client as executor
from autotune.builder.executors.dask import client as worker_pool
from autotune.builder.executors.dask import remote
from autotune.builder.stages.stage import (
    EnvironmentFault,
    Input,
    Interrupted,
    Stage,
    StageProgress,
    StageResult,
)
from autotune.search.study.reader import read_study
from tests import graphs
from tests.project import wait_for
from tests.runs.support import Cluster, processes_in, running, small_project
from tests.standins.dfc import StandinDfc

HAR = {"optimized.har": Input("stages/a/optimized.har", "har", 100)}


def idle(address, *holds, has_gpu=False):
    return worker_pool.Worker(address, has_gpu, state="idle", holds=set(holds))


def chosen(stage, *fit):
    worker = worker_pool._choose(list(fit), stage)
    return worker and worker.address


def hang_on(dfc, text):
    dfc.configure(faults=[{"stage": "compile", "kind": "hang", "script_has": text}])


def compiles(dfc, text):
    starts = (call for call in dfc.calls() if (call["call"], call["event"]) == ("compile", "start"))
    return [call for call in starts if text in call["script"]]


def stored_files(folder):
    """A file that is sent again is a new file."""
    return {path.name: path.stat().st_ino for path in folder.glob("**/autotune/*") if path.is_file()}


@pytest.mark.slow
def test_a_search_outlives_its_worker_its_coordinator_and_its_scheduler(tmp_path):
    project = small_project(tmp_path / "project", max_utilization=["default", 0.8])
    own, other = StandinDfc.create(tmp_path / "own"), StandinDfc.create(tmp_path / "other")
    other.configure(version="3.30.0")
    hang_on(project.dfc, "0.8")
    hang_on(own, "0.8")
    with Cluster(tmp_path / "cluster") as cluster:
        first, unfit = cluster.add_worker("first"), cluster.add_worker("unfit", dfc=other)
        cluster.wait_for_workers(2)
        with running(project, *project.run_arguments("--scheduler", cluster.address)) as search:
            assert any("is left out: it has DFC version 3.30.0" in line for line in search.stdout)
            [doomed] = wait_for(lambda: compiles(project.dfc, "0.8"), seconds=180)
            assert Path(doomed["cwd"]).is_relative_to(cluster.folder / "first")

            # The dead worker's compiler goes, and one that joins repeats that stage alone.
            cluster.add_worker("joiner", dfc=own)
            first.kill()
            wait_for(lambda: not processes_in(cluster.folder / "first"))
            wait_for(lambda: compiles(own, "0.8"), seconds=180)
            assert [call["call"] for call in own.calls()] == ["compile"]
            assert other.calls() == []
            assert [result.status for result in project.results()] == ["ok", "running"]
            unfit.kill()
            sent = stored_files(cluster.folder / "joiner")

            # Well within the lease, so it is the closed connection that ends the compiler.
            search.kill()
            wait_for(lambda: not processes_in(cluster.folder / "joiner"))

        with running(project, "resume", project.study) as search:
            wait_for(lambda: len(compiles(own, "0.8")) == 2, seconds=180)
            assert sent
            assert stored_files(cluster.folder / "joiner") == sent
            cluster.scheduler.send_signal(signal.SIGKILL)
            output, _ = search.communicate(timeout=180)
        assert search.returncode == 2, output
        assert "stopped answering" in output
        assert "Traceback" not in output
        wait_for(lambda: not processes_in(cluster.folder / "joiner"))

    study = read_study(project.study)
    compiled = study.files / study.trials[0].stage("compile").folder
    assert {"model.hef", "console.log", "hailo_sdk.core.log"} <= {path.name for path in compiled.iterdir()}
    project.dfc.configure()
    assert project.cli("resume", project.study, "--scheduler", "none").code == 0
    assert [result.status for result in project.results()] == ["ok", "interrupted", "interrupted", "ok"]
    assert [len(project.calls(name)) for name in ("translate", "optimize")] == [1, 1]


def test_a_stage_goes_to_the_worker_that_holds_most_of_it():
    compiling = Stage("compile", {}, HAR)
    plain, holder, maker = idle("plain"), idle("holder", "har"), idle("maker", compiling.key)

    assert chosen(compiling, plain, holder) == "holder"
    assert chosen(compiling, holder, maker) == "maker"


def test_gpus_are_kept_for_optimizing():
    compiling, optimizing = Stage("compile", {}, HAR), Stage("optimize", {}, HAR)
    plain, holder, gpu = idle("plain"), idle("holder", "har"), idle("gpu", has_gpu=True)

    assert chosen(compiling, gpu, plain) == "plain"
    assert chosen(optimizing, holder, gpu) == "gpu"
    assert chosen(optimizing, plain) == "plain"
    gpu.state = "busy"
    assert chosen(optimizing, plain, gpu) is None


def two_workers(notify):
    pool = worker_pool.Workers(None, None, notify)
    pool._workers = {name: idle(name) for name in "ab"}
    return pool


def test_a_silent_worker_gets_no_stage():
    pool, stage = two_workers(print), Stage("compile", {}, {})

    silent = pool.take(stage, StageProgress())
    pool.recheck(silent)
    pool.give_back(silent)
    other = pool.take(stage, StageProgress())
    assert other is not silent
    assert pool.count() == 1


def test_only_unfit_workers_stop_the_search(monkeypatch):
    monkeypatch.setattr(worker_pool, "_JOIN_SECONDS", 0)
    said, stage = [], Stage("compile", {}, {})
    pool = two_workers(said.append)

    for worker in pool._workers.values():
        pool.leave_out(worker, "its disk is full")
    with pytest.raises(EnvironmentFault, match="No Dask worker can run"):
        pool.take(stage, StageProgress())
    assert all("its disk is full" in finding.message for finding in said)

    # A fit worker that has left may come back, so the stage waits until the search ends.
    pool._workers["c"] = worker_pool.Worker("c", False, state="busy")
    pool._update({"a": {}, "b": {}})
    progress = StageProgress(lambda: progress.detail == "waiting for a worker")
    with pytest.raises(Interrupted):
        pool.take(stage, progress)


def test_files_travel_in_chunks_and_a_worker_keeps_a_finished_stage(tmp_path, monkeypatch):
    machine, runs = SimpleNamespace(local_directory=tmp_path / "worker"), []

    def run_stage(stage, folder, *_):
        runs.append((folder / "big.har").read_bytes())
        (folder / "model.hef").write_bytes(runs[-1][::-1])
        (folder / "console.log").touch()
        return StageResult()

    def run(function, *arguments, **_):
        return {"address": function(*arguments, dask_worker=machine)}

    monkeypatch.setattr(remote, "CHUNK_BYTES", 4)
    monkeypatch.setattr(remote, "get_worker", lambda: machine)
    monkeypatch.setattr(remote, "run_stage", run_stage)
    monkeypatch.setattr(
        executor._RemoteRun, "_compute", lambda _, stage, limits: remote.run("t", stage, {}, None)
    )
    (tmp_path / "big.har").write_bytes(b"0123456789")
    content = hashlib.sha256(b"0123456789").hexdigest()
    stage = Stage("compile", {}, {"big.har": Input("stages/a/big.har", content, 10)})
    pool = worker_pool.Workers(None, None, print)
    visit = executor._RemoteRun(
        SimpleNamespace(run=run), pool, worker_pool.Worker("address", False), StageProgress()
    )

    for _ in range(2):
        visit.run(stage, tmp_path, None)
        assert (tmp_path / "model.hef").read_bytes() == b"9876543210"
        (tmp_path / "model.hef").unlink()
    assert runs == [b"0123456789"]

    remote.evict(tmp_path / "worker" / "autotune", 0, keep={content})
    assert list(stored_files(tmp_path / "worker")) == [content]


@pytest.mark.parametrize(("on_worker", "in_dfc"), [("1", None), ("6", "6")])
def test_dasks_limit_on_threads_does_not_reach_the_dfc(tmp_path, monkeypatch, on_worker, in_dfc):
    dfc = StandinDfc.create(tmp_path / "dfc")
    monkeypatch.setenv("OMP_NUM_THREADS", on_worker)
    store, model = tmp_path / "store", graphs.classifier().SerializeToString()
    store.mkdir()
    file = Input("model.onnx", hashlib.sha256(model).hexdigest(), len(model))
    (store / file.sha256).write_bytes(model)
    request = {
        "model": "model.onnx",
        "arch": "hailo8l",
        "net_name": "net",
        "start_nodes": [],
        "end_nodes": [],
    }
    job = SimpleNamespace(token="job", progress=StageProgress())

    remote._run(job, store, Stage("parse", request, {"model.onnx": file}), Limits(), Site(str(dfc.python)))

    assert [call["omp_num_threads"] for call in dfc.calls()] == [in_dfc] * 2


def test_a_mistyped_scheduler_is_refused_before_a_study_is_made(tmp_path):
    project = small_project(tmp_path)

    result = project.run("--preview", "--scheduler", "tpc://127.0.0.1")

    assert result.code == 2
    assert "No Dask scheduler answers" in result.err
    assert not project.study.parent.exists()
