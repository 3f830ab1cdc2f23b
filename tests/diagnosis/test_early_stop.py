"""The replay behind the decision to let a compile finish."""

import pytest

from scripts.benchmark_early_stop import PATIENCES, Compile, judge, read
from tests.shared import DATA, index, needs_data


def test_a_margin_from_other_models_wrongly_stops_one_that_jumps_after_a_pause(capsys):
    steady = Compile("steady", "a", [(10, 100), (20, 110)], search_end=900, end=1000, final=110)
    late = Compile("late", "b", [(10, 100), (200, 200)], search_end=900, end=1000, final=200)

    judge([steady, late], allowance=1.25)

    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("2 min", "4 min"))]
    assert [row.split()[4] for row in rows] == ["1", "1", "0", "0"]
    assert late.seconds_saved(PATIENCES["2 min"], 1.25, leader=126) == 870
    assert late.seconds_saved(PATIENCES["2 min"], 1.25, leader=125) == 0


@needs_data
@pytest.mark.parametrize("name", ["ok-yolo11n-5ctx", "ok-yolov8-960", "ok-max-single-ladder"])
def test_the_last_best_of_a_real_log_is_its_final_estimate(name):
    [facts] = [case["facts"] for case in index("logs") if case["id"] == name]

    [whole] = read(DATA / "logs" / f"{name}.log")

    assert whole.bests[-1][1] == pytest.approx(facts["estimated_fps"], rel=0.01)
    assert whole.end == pytest.approx(facts["duration_s"], abs=1)
