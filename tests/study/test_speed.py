from autotune.hailo.device.hailortcli import SMALLER_CHIP
from autotune.search.results.goal import DRIFTED, speeds
from tests.studies import make_study, measured


def figures(*measurements, setup=None):
    return speeds(make_study(measurements=measurements).measurements, setup)


def test_the_figure_is_the_median_with_its_spread():
    speed = figures(measured(0, 98, 110, 100, extras={"latency_ms": 4.0}))[0]
    assert (speed.fps, speed.spread, speed.runs, speed.extras) == (100, 12, 3, {"latency_ms": 4.0})
    assert figures() == {}


def test_devices_and_batch_sizes_are_kept_apart():
    readings = measured(0, 10), measured(1, 20), measured(0, 30, device="b"), measured(0, 80, batch_size=8)
    assert {trial: speed.fps for trial, speed in figures(*readings).items()} == {0: 80}
    assert {trial: speed.fps for trial, speed in figures(*readings, setup=("a", 1)).items()} == {0: 10, 1: 20}


def test_the_last_interleaved_round_stands_alone_but_keeps_the_latency():
    finals = [measured(0, fps, purpose="final") for fps in (1, 2, 3, 90, 91, 92)]
    speed = figures(measured(0, 100, 100, 100, extras={"latency_ms": 4.0}), *finals)[0]
    assert (speed.fps, speed.runs, speed.extras) == (91, 3, {"latency_ms": 4.0})


def test_a_spoiled_measurement_is_flagged_until_a_fair_one_replaces_it():
    drifted = measured(0, 100), measured(1, 50), measured(0, 80, purpose="reference", invalidates=[1])
    assert (figures(*drifted)[1].disturbances, figures(*drifted)[0].fps) == ([DRIFTED], 100)
    repeated = figures(*drifted, measured(1, 60))[1]
    assert (repeated.fps, repeated.disturbances) == (60, [])


def test_a_hef_for_the_smaller_chip_is_not_disturbed():
    hot = measured(0, 50, disturbances=[SMALLER_CHIP, "throttling"])
    speed = figures(hot, measured(0, 70, disturbances=[SMALLER_CHIP]))[0]
    assert (speed.fps, speed.disturbances) == (70, [])


def test_a_rejection_stands_only_while_the_hef_has_never_run():
    rejected = measured(0, rejection="No memory.")
    assert (figures(rejected)[0].fps, figures(rejected)[0].rejection) == (None, "No memory.")
    assert figures(rejected, measured(0, 70))[0].rejection is None
