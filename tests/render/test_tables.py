import csv
import io
import json

import pytest

from autotune.output.text import table
from autotune.output.text.terminal_table import ranking_lines
from autotune.search.results.comparison import compare
from autotune.search.results.ranking import rank
from tests.studies import built, failed, make_study, measured

DESIGNED_KEYS = (
    "trial rank status meets_goal pareto params fps fps_source snr_db agreement contexts seconds hef failure"
)


def text(study, width=80):
    return ranking_lines(study, rank(study), width)


def test_a_json_row_has_the_designed_keys_and_a_search_file_s_types():
    study = make_study(built(caps=0.9, level=2), failed())
    good, bad = json.loads(json.dumps([table.json_row(study, row) for row in rank(study).rows]))
    assert set(good) >= set(DESIGNED_KEYS.split())
    assert list(good) == list(table.COLUMNS)
    assert (good["params"]["optimization_level"], good["params"]["max_utilization"]) == (2, 0.9)
    assert bad["failure"] == {
        "stage": "compile",
        "kind": "no_valid_partition",
        "summary": "No partition fits.",
    }
    assert [bad[key] for key in ("rank", "fps", "fps_source", "snr_db", "hef")] == [None] * 5


@pytest.mark.parametrize("trials", [(), (failed(),), (built(), failed())])
def test_the_frame_has_the_same_types_whatever_is_missing(trials):
    study = make_study(*trials)
    frame = table.frame(compare([study]))
    assert {column: str(frame[column].dtype) for column in table.COLUMNS} == table.COLUMNS
    assert len(table.csv(compare([study])).splitlines()) == len(trials) + 1


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\t=1", "a\r=1"])
def test_no_csv_cell_or_heading_is_a_formula(name):
    extra = f"extra.{name}"
    space = {"end_nodes": [name], extra: [""]}
    study = make_study(built(snr=-3, cut=name, params={extra: ""}), space=space)
    header, row = csv.reader(io.StringIO(table.csv(compare([study])), newline=""))
    cells = dict(zip(header, row, strict=True))
    assert cells.pop("snr_db") == "-3.0"
    assert not [cell for cell in [*header, *cells.values()] if cell.lstrip().startswith(tuple("=+-@"))]
    assert json.loads(cells["params"])["end_nodes"] == name


def test_only_knobs_that_varied_get_a_column():
    study = make_study(built(), built(200, size="320x320"), failed(level=2))
    assert text(study)[0].split() == ["#", "trial", "FPS", "from", "SNR", "agree", "ctx", "resolution"]
    assert text(study)[-1] == "  trial 2 failed, no_valid_partition: resolution 640x640, optimization_level 2"


@pytest.mark.parametrize("width", [40, 60, 80, 160])
@pytest.mark.parametrize("cut", ["outputs", "a_very_long_name_for_a_cut_" * 4])
def test_the_table_fits_and_loses_no_trial(width, cut):
    caps, extra = "control=0.9,compute=0.85,memory=0.8", "extra.partial_row_buffers"
    changes = {"size": "320x320", "level": 2, "comp": 1, "effort": 0, "caps": caps, "cut": cut}
    study = make_study(
        built(params={extra: ""}),
        built(12345.6, **changes, params={extra: "line()", "repair": "a16_output"}),
        failed(**changes, params={extra: "line()"}),
        space={"end_nodes": ["heads", cut], "max_utilization": ["default", caps], extra: ["", "line()"]},
    )
    lines = text(study, width)
    assert max(map(len, lines)) <= width
    assert all(part in "".join(lines) for part in ("12345.6", "100.0", "320x320", "trial 2 failed"))


def test_each_figure_shows_its_source_and_unknown_is_not_zero():
    hot = measured(1, 40, disturbances=["throttling"])
    study = make_study(
        built(), built(), built(None, snr=None), built(status="interrupted"), measurements=[hot]
    )
    lines = text(study)
    assert [line.split()[1:] for line in lines[1:4]] == [
        ["1", "*!", "40.0", "meas", "30.0", "0.990", "1"],
        ["0", "*b", "100.0", "est", "30.0", "0.990", "1"],
        ["2", "?", "?", "0.990", "1"],
    ]
    assert "? unknown" in " ".join(lines)
    assert lines[-1] == "  trial 3 interrupted: resolution 640x640"
