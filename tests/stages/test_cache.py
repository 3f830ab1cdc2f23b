import errno
import math
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from autotune.builder.stages import cache as cache_module
from autotune.builder.stages.cache import Evicted, StageCache
from autotune.builder.stages.runner import StageRunner
from autotune.builder.stages.stage import EnvironmentFault, Failure, Stage, StageProgress, StageResult
from tests.project import wait_for

PRODUCTS = {"data": "data.npy", "parse": "parsed.har", "optimize": "optimized.har", "compile": "model.hef"}
SIZE = 1000


class Machine:
    """An executor whose products, like the DFC's, differ from run to run."""

    def __init__(self, root, disk_limit=1 << 30):
        root.mkdir(exist_ok=True)
        self.cache, self.runs, self.during = StageCache(root), [], lambda stage: None
        self.runner = StageRunner(self.cache, self, disk_limit)

    keeps_hars = False

    def execute(self, stage, folder, progress):
        self.runs.append(stage.name)
        (folder / PRODUCTS[stage.name]).write_bytes(bytes([len(self.runs)]) * SIZE)
        (folder / "console.log").write_text("words")
        return StageResult(failure=self.during(stage))

    def get(self, name, inputs=None, *, progress=None, again=False, spare=math.inf, **request):
        stage = Stage(name, request, inputs or {})
        return self.runner.outcome(stage, progress or StageProgress(), again=again, spare=spare)[0]

    def products(self):
        return sorted(
            path.name for path in self.cache.root.glob("stages/*/*") if path.name in PRODUCTS.values()
        )


def test_trials_that_need_one_stage_share_one_run(tmp_path):
    machine, progresses, release = Machine(tmp_path), [StageProgress(), StageProgress()], threading.Event()
    machine.during = lambda stage: release.wait(60) and None
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(machine.get, "optimize", progress=progress) for progress in progresses]
        wait_for(lambda: any(progress.detail == "shared with another trial" for progress in progresses))
        release.set()

    assert futures[0].result() == futures[1].result() == machine.get("optimize")
    assert machine.runs == ["optimize"]


@pytest.mark.parametrize(("kind", "runs"), [("no_valid_partition", 1), ("timeout", 2)])
def test_a_failure_keeps_its_log_and_is_remembered_only_if_it_would_repeat(tmp_path, kind, runs):
    machine = Machine(tmp_path)
    machine.during = lambda stage: Failure(stage="compile", kind=kind, summary="")

    outcomes = [machine.get("compile") for _ in range(2)]

    assert (len(machine.runs), machine.products()) == (runs, [])
    assert all((tmp_path / outcome.folder / "console.log").exists() for outcome in outcomes)


@pytest.mark.parametrize("name", ["outcome.json", "model.hef"])
def test_a_stage_with_a_file_cut_short_runs_again(tmp_path, name):
    machine = Machine(tmp_path)
    os.truncate(tmp_path / machine.get("compile").folder / name, 10)

    assert machine.cache.is_whole(machine.get("compile"))
    assert (len(machine.runs), list((tmp_path / "work").iterdir())) == (2, [])


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO])
def test_a_disk_fault_stops_the_search_and_leaves_no_half_stage(tmp_path, monkeypatch, number):
    def sync(path):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(cache_module, "sync", sync)

    with pytest.raises(EnvironmentFault, match=os.strerror(number)):
        Machine(tmp_path).get("parse")
    assert list(tmp_path.glob("*/*")) == []


def test_a_failure_on_a_full_disk_is_not_held_against_the_variant(tmp_path, monkeypatch):
    def stall(stage):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        return Failure(stage="compile", kind="stalled", summary="")

    machine = Machine(tmp_path)
    machine.during = stall

    with pytest.raises(EnvironmentFault, match="0 MB free"):
        machine.get("compile")


def test_eviction_takes_the_cheapest_first_and_never_a_hef(tmp_path):
    machine = Machine(tmp_path, disk_limit=2 * SIZE)
    for name in ("compile", "parse", "optimize", "data"):
        machine.get(name)

    assert machine.products() == ["model.hef", "optimized.har", "parsed.har"]
    assert machine.cache.evict(down_to=0) == 2 * SIZE
    assert machine.products() == ["model.hef"]


def test_a_new_trial_does_not_evict_what_an_older_one_is_using(tmp_path):
    machine = Machine(tmp_path, disk_limit=0)
    machine.get("optimize", spare=0)

    def start_a_new_trial(stage):
        if stage.name == "compile":
            machine.get("data")

    machine.during = start_a_new_trial
    machine.get("compile", spare=0)

    assert "optimized.har" in machine.products()


def test_room_is_made_only_if_it_is_enough(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    for name in ("optimize", "data"):
        machine.get(name)

    def disk_usage(path):
        return SimpleNamespace(free=cache_module._LEAST_FREE + SIZE * (2 - len(machine.products())))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with pytest.raises(EnvironmentFault, match="Free some space"):
        machine.cache.require_room(3 * SIZE, spare=math.inf)
    assert machine.products() == ["data.npy", "optimized.har"]
    machine.cache.require_room(SIZE, spare=math.inf)
    assert machine.products() == ["optimized.har"]


def test_an_evicted_file_is_made_once_and_never_taken_for_the_old_one(tmp_path):
    machine = Machine(tmp_path)
    old = {"optimized.har": machine.get("optimize").file("optimized.har")}
    machine.cache.evict(down_to=0)
    with pytest.raises(Evicted):
        machine.get("compile", old)

    new = machine.get("optimize", again=True)
    with pytest.raises(Evicted):
        machine.get("compile", old)

    assert machine.get("optimize", again=True) == new
    assert machine.runs == ["optimize", "optimize"]


def test_adopted_stages_outlive_the_study_that_made_them(tmp_path):
    old, new = Machine(tmp_path / "old"), Machine(tmp_path / "new")
    made = old.get("parse")
    old.during = lambda stage: Failure(stage="compile", kind="timeout", summary="")
    old.get("compile")

    assert [new.cache.adopt(old.cache.root) for _ in range(2)] == [1, 0]

    shutil.rmtree(old.cache.root)
    assert (new.get("parse", again=True), new.runs) == (made, [])
