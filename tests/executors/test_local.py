import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from types import SimpleNamespace

import pytest

from autotune.app.batch import Batch
from autotune.app.listener import Listener
from autotune.builder.config.flags import Options
from autotune.builder.config.schema import Limits
from autotune.builder.executors import local
from autotune.builder.executors.process import StageLost
from autotune.builder.stages.stage import (
    EnvironmentFault,
    Failure,
    Interrupted,
    Stage,
    StageProgress,
    StageResult,
)
from autotune.hailo.sandbox.beside import survey
from autotune.hailo.sandbox.site import Hardware, Site
from tests.project import wait_for
from tests.runs.support import small_project

KILLED = StageResult(failure=Failure(stage="compile", kind="killed_silently", summary=""))


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Starts a stage on three jobs and two GPUs. Each try of it runs until the test gives it a result."""
    jobs, over = {}, threading.Event()

    def run_stage(stage, folder, limits, progress, python, gpu):
        job = jobs[folder]
        assert list(folder.iterdir()) == []
        (folder / "console.log").touch()
        job.tries.append(gpu)
        result = job.results.get()
        if isinstance(result, Exception):
            raise result
        return result

    def start(name):
        folder = tmp_path / str(len(jobs))
        folder.mkdir()
        job = jobs[folder] = SimpleNamespace(
            tries=[], results=Queue(), progress=StageProgress(over.is_set), stop=over.set
        )
        job.future = pool.submit(executor.execute, Stage(name, {}, {}), folder, job.progress)
        wait_for(lambda: job.tries or job.progress.detail)
        return job

    monkeypatch.setattr(local, "run_stage", run_stage)
    monkeypatch.setattr(local.psutil, "virtual_memory", lambda: SimpleNamespace(available=64 << 30))
    executor = local.LocalExecutor(3, Limits(memory="10GB"), Site("python", hardware=Hardware(["0", "1"])))
    with ThreadPoolExecutor(8) as pool:
        yield start
        over.set()
        for job in jobs.values():
            job.results.put(Interrupted())


def test_each_gpu_takes_one_optimization_and_compiles_take_none(submit):
    first, second, third, compiling, fourth = map(submit, ["optimize"] * 3 + ["compile"] * 2)
    assert [job.tries for job in (first, second, third, compiling, fourth)] == [["0"], ["1"], [], ["-1"], []]
    assert (third.progress.detail, fourth.progress.detail) == ("waiting for a GPU", "waiting for its turn")

    second.results.put(StageResult())
    compiling.results.put(StageResult())
    assert wait_for(lambda: third.tries) == ["1"]


def test_a_stage_waits_for_memory_and_can_be_stopped_meanwhile(submit):
    measured = submit("compile")
    measured.results.put(StageResult(peak_bytes=6 << 30))
    measured.future.result()

    running, waiting = submit("compile"), submit("compile")
    assert (running.tries, waiting.progress.detail) == (["-1"], "waiting for memory")
    waiting.stop()
    assert isinstance(waiting.future.exception(), Interrupted)


def test_a_memory_kill_in_company_is_tried_once_more_alone(submit):
    victim, neighbour = submit("compile"), submit("compile")
    victim.results.put(KILLED)
    wait_for(lambda: victim.progress.detail)
    latecomer = submit("parse")
    assert (len(victim.tries), latecomer.tries) == (1, [])

    neighbour.results.put(StageResult())
    wait_for(lambda: len(victim.tries) == 2)
    assert latecomer.tries == []
    victim.results.put(KILLED)
    assert victim.future.result() is KILLED

    latecomer.results.put(KILLED)
    assert (latecomer.future.result(), len(latecomer.tries)) == (KILLED, 1)


def test_a_stage_that_is_ended_from_outside_is_retried_and_blames_no_variant(submit):
    job = submit("compile")
    for _ in range(3):
        job.results.put(StageLost())

    assert (type(job.future.exception()), len(job.tries)) == (EnvironmentFault, 3)


def test_two_jobs_share_one_optimization(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    project = small_project(tmp_path, max_utilization=["default", 0.8])

    assert project.run("--jobs", 2).code == 0

    first, second = project.results()
    assert (first.status, second.status) == ("ok", "ok")
    assert second.started < first.started + first.seconds
    assert [call["cuda_visible_devices"] for call in project.calls("optimize")] == ["0"]
    assert [call["cuda_visible_devices"] for call in project.calls("compile")] == ["-1", "-1"]


@pytest.mark.parametrize(
    ("jobs", "cores", "gpu", "peak", "overlaps"),
    [
        (None, 4, "0", 4, True),
        (None, 8, "-1", 4, True),
        (None, 4, "-1", 4, False),
        (None, 2, "0", 4, False),
        (None, 16, "0", 20, False),
        (1, 16, "0", 4, False),
    ],
)
def test_stages_overlap_by_default_only_where_cores_and_memory_clearly_allow_it(
    tmp_path, monkeypatch, jobs, cores, gpu, peak, overlaps
):
    site = Site("python", hardware=Hardware([gpu] * (gpu != "-1"), cores))
    monkeypatch.setattr(local, "run_stage", lambda *_: StageResult(peak_bytes=peak << 30))
    monkeypatch.setattr(local.psutil, "virtual_memory", lambda: SimpleNamespace(available=32 << 30))
    executor = local.LocalExecutor(jobs, Limits(memory="64GB"), site)
    assert not executor.may_overlap()  # the memory of an optimization is still unknown

    executor.execute(Stage("optimize", {}, {}), tmp_path, StageProgress())

    assert executor.may_overlap() == overlaps


def test_by_default_sizes_are_scored_and_the_next_trial_is_optimized_during_a_compile(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "physical_cores", lambda: 8)
    monkeypatch.setattr(local, "_LARGE_COMPILE", 0)
    project = small_project(tmp_path, resolution=["native", "24x24"])
    project.dfc.configure(faults=[{"stage": "compile", "kind": "hang"}])
    listener = Listener()
    options = Options(study=project.study, dfc_python=str(project.dfc.python))

    with ThreadPoolExecutor(1) as pool:
        search = pool.submit(Batch(listener).start, [tmp_path / "search.yaml"], options)
        try:
            wait_for(lambda: len(project.calls("optimize", "end")) == 2 or search.done(), seconds=120)
            compiles = project.calls("compile"), project.calls("compile", "end")
        finally:
            listener.stop.set()

    assert (search.exception(), *map(len, compiles)) == (None, 1, 0)
