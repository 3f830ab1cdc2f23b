"""The scheduler's policy, on a scripted device. tests/exporter/test_real_study.py uses a real sshd."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from autotune.builder.stages.stage import Input, StageProgress
from autotune.files import file_hash
from autotune.hailo.device.faults import FAULTS, DeviceError
from autotune.hailo.device.meter import Reading
from autotune.search import device_agenda
from autotune.search.loop import SearchLoop
from autotune.search.results.goal import CHANGED_PACE
from autotune.search.results.ranking import rank
from autotune.search.work import Work
from tests.project import wait_for
from tests.studies import built, make_study


class Bench:
    """Plays the device and the store. A HEF runs at half its estimate, times `factor()`."""

    host, identity, arch, runtime = "pi", "a", "hailo8l", "4.23.0"

    def __init__(self, folder, *estimates):
        self.study = make_study(*(built(fps) for fps in estimates))
        self.study.path = folder / "study.db"
        for trial in self.study.trials:
            self.hef(trial).parent.mkdir(parents=True)
            self.hef(trial).write_text(str(trial))
            [compiled] = self.study.trials[trial].compiled
            compiled.file = Input(compiled.file.path, file_hash(self.hef(trial)))
        self.batch_size, self.python, self.messages = 1, None, []
        self.factor, self.fault, self.disturbances = lambda: 1, lambda trial: None, list

    def hef(self, trial):
        return self.study.files / self.study.trials[trial].hef

    def measure(self, hef, stop, *, runs, extras):
        trial = int(hef.read_text())
        if name := self.fault(trial):
            raise DeviceError(FAULTS[name], self.host)
        fps = self.study.trials[trial].estimated_fps / 2 * self.factor()
        return Reading([fps] * runs, {}, self.disturbances())

    @property
    def changes(self):
        return len(self.study.measurements), len(self.study.trials)

    def add_measurement(self, measurement):
        self.study.measurements.append(measurement)

    def follow(self, *, ended=None, stop=None, patience=0.0):
        """Run the real loop. Until `ended` is set, one build is running. Returns the device's fault."""
        waiting = [Work("build", 0, ended.wait, lambda done: None, StageProgress())] if ended else []
        builds = SimpleNamespace(next_work=lambda running: waiting and waiting.pop(), stop=lambda: None)
        agenda = device_agenda.DeviceAgenda(self, lambda finding: self.messages.append(finding.message), None)
        agenda._profiler.due = lambda meter, has_search_ended: None
        with mock.patch.object(device_agenda, "PATIENCE", patience):
            SearchLoop(builds, agenda, stop=stop or threading.Event()).run()
        return agenda.fault

    def taken(self, purpose):
        return [m.trial for m in self.study.measurements if m.purpose == purpose]

    def speeds(self):
        return {row.result.trial: row.fps for row in rank(self.study).rows if row.is_measured}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    def create(*estimates):
        made = Bench(tmp_path, *estimates)
        monkeypatch.setattr(device_agenda, "connect", lambda *_: made)
        monkeypatch.setattr(device_agenda.WinnerCheck, "due", lambda *_, **__: None)  # it has only speeds
        monkeypatch.setattr(device_agenda, "_LONGEST_BACK_OFF", 0.01)
        return made

    return create


def test_the_most_promising_hef_goes_first_and_a_clear_winner_needs_no_final(bench):
    device = bench(100, 300, 200)
    assert device.follow() is None
    assert (device.taken("first"), device.taken("final")) == ([1, 2, 0], [])
    assert device.speeds() == {1: 150, 2: 100, 0: 50}


def test_close_contenders_are_interleaved_once(bench):
    device = bench(100, 300, 295, 290)
    device.follow()
    assert device.taken("final") == [1, 2, 3, 3, 2, 1, 1, 2, 3]
    count = len(device.study.measurements)
    device.follow()
    assert len(device.study.measurements) == count


def test_hefs_are_measured_while_the_search_runs(bench):
    device, ended = bench(100, 200), threading.Event()
    device.study.trials[1].status = "running"
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(device.follow, ended=ended)
        try:
            wait_for(lambda: device.taken("first") == [0])
            device.study.trials[1].status = "ok"
        finally:
            ended.set()
        assert following.result() is None
    assert device.taken("first") == [0, 1]


@pytest.mark.parametrize("name", ["device_busy", "unreachable", "no_driver"])
def test_a_device_that_returns_during_the_search_is_caught_up_with(bench, name):
    device, ended, faults = bench(100, 200), threading.Event(), [name] * 3
    device.fault = lambda trial: faults and faults.pop()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(device.follow, ended=ended)
        try:
            wait_for(lambda: len(device.taken("first")) == 2)
        finally:
            ended.set()
    assert device.speeds() == {1: 100, 0: 50}
    assert sum("No HEF is lost" in message for message in device.messages) == 1


def test_a_finished_search_waits_for_a_busy_device(bench):
    device, faults = bench(100), ["device_busy"]
    device.fault = lambda trial: faults and faults.pop()
    assert device.follow(patience=600) is None
    assert device.speeds() == {0: 50}


@pytest.mark.parametrize(("name", "patience"), [("unreachable", 0), ("no_driver", 600)])
def test_a_device_that_stays_away_costs_no_hef(bench, name, patience):
    device = bench(100, 200)
    device.fault = lambda trial: name
    assert device.follow(patience=patience).fault.name == name
    ranking = rank(device.study)
    assert (ranking.winner.fps_source, len(ranking.unmeasured_rivals)) == ("compiler", 2)


def test_a_stop_ends_measuring(bench):
    device, stop = bench(100, 200), threading.Event()
    device.fault = lambda trial: stop.set()
    assert device.follow(stop=stop) is None
    assert device.taken("first") == [1]


def test_a_rejected_hef_fails_alone_and_gets_another_try_in_a_later_run(bench):
    device = bench(100, 200)
    device.fault = lambda trial: trial == 1 and "resources"
    assert device.follow() is None
    assert (rank(device.study).row(1).failure.kind, device.speeds()) == ("device_rejected", {0: 50})
    device.fault = lambda trial: None
    device.follow()
    assert device.speeds() == {1: 100, 0: 50}


def test_a_page_size_fault_of_one_hef_does_not_hold_up_the_others(bench):
    device = bench(100, 300, 200)
    device.fault = lambda trial: trial == 1 and "desc_page_size"
    assert device.follow().fault.name == "desc_page_size"
    assert device.speeds() == {2: 100, 0: 50}
    assert [row.result.trial for row in rank(device.study).unmeasured_rivals] == [1]


def test_what_drift_spoils_is_measured_again(bench):
    device = bench(400, 200, 100)
    device.factor = lambda: 0.5 if len(device.study.measurements) >= 2 else 1
    device.follow()
    assert device.speeds() == {0: 100, 1: 50, 2: 25}
    assert any("drifted by -50%" in message for message in device.messages)


def test_lasting_drift_does_not_hand_the_win_to_an_early_hef(bench):
    device = bench(100, 200, 220)
    device.study.trials[2].status = "running"
    device.follow()
    device.study.trials[2].status, device.factor = "ok", lambda: 0.7
    device.follow()
    assert rank(device.study).winner.result.trial == 2


def test_a_throttled_measurement_is_repeated_once_and_stays_flagged(bench):
    device = bench(100)
    device.disturbances = lambda: ["throttling"]
    device.follow()
    assert device.taken("first") == [0, 0]
    assert rank(device.study).winner.speed.disturbances == ["throttling"]


def test_going_back_to_a_device_brings_its_figures_back(bench):
    device = bench(100, 200)
    for identity, factor in (("a", 1), ("b", 3), ("a", 1)):
        device.identity, device.factor = identity, lambda factor=factor: factor
        device.follow()
        assert device.speeds() == {1: 100 * factor, 0: 50 * factor}


def test_a_hef_that_was_deleted_is_neither_reference_nor_finalist(bench):
    device = bench(200, 199, 198)
    device.study.trials[2].status = "running"
    device.follow()
    device.hef(0).unlink()
    device.study.trials[2].status = "ok"
    assert device.follow() is None
    assert set(device.speeds()) == {0, 1, 2}


def test_a_device_that_slows_in_the_final_round_does_not_crown_the_slowest_hef(bench):
    device = bench(260, 300, 295)
    device.factor = lambda: 0.8 if device.taken("reference") else 1
    device.follow()
    assert rank(device.study).winner.result.trial == 1
    assert any("changed speed" in message for message in device.messages)


@pytest.mark.parametrize("second_step", range(1, 22, 2))
@pytest.mark.parametrize("first_step", range(8))
def test_a_device_that_slows_twice_at_any_moment_crowns_the_fastest_hef(bench, first_step, second_step):
    device = bench(200, 260, 300, 290, 240, 180)

    def pace():
        run = len(device.taken("final"))
        return 1 if run < first_step or not run else 0.8 if run < first_step + second_step else 0.65

    device.factor = pace
    device.follow()
    assert rank(device.study).winner.result.trial == 2


def test_a_device_that_never_stops_slowing_is_flagged_until_it_is_mended(bench):
    device = bench(260, 300, 295)
    device.factor = lambda: 0.98 ** len(device.taken("final"))
    device.follow()
    assert all(row.speed.disturbances == [CHANGED_PACE] for row in rank(device.study).rows)

    device.factor = lambda: 1
    device.follow()
    assert device.speeds() == {0: 130, 1: 150, 2: 147.5}
    assert not any(row.speed.disturbances for row in rank(device.study).rows)


def test_a_new_hef_on_a_recovered_device_meets_the_finalists_of_a_slow_one(bench):
    device = bench(300, 295, 280)
    device.study.trials[2].status = "running"
    device.factor = lambda: 0.7 if device.taken("reference") else 1
    device.follow()
    device.study.trials[2].status, device.factor = "ok", lambda: 1
    device.follow()
    assert rank(device.study).winner.result.trial == 0
