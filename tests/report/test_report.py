import shutil

import pytest

from autotune.builder.stages.stage import StageRun
from autotune.errors import AutotuneError
from autotune.output.report import charts
from autotune.output.report.html import write_batch_report, write_report
from autotune.search.results.comparison import compare
from autotune.search.results.ranking import rank
from autotune.search.study.spec import StopReason
from tests.studies import built, failed, make_study, measured, model_study, save, scored

MARKUP = '</script></pre><img id="planted" src=x onerror="window.planted=1">{{7*7}}'


def stage(name, started, seconds=60, cached=False):
    return StageRun(name=name, folder="stages/x", started=started, seconds=seconds, cached=cached)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("chromium is not on PATH (apt install chromium)")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def visit(browser, tmp_path_factory):
    def open_report(study=None, *, path=None):
        path = path or write_report(study, tmp_path_factory.mktemp("report") / "report.html")
        page, troubles = browser.new_context(offline=True).new_page(), []
        page.set_default_timeout(30_000)
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))
        page.goto(path.as_uri())
        assert troubles == []
        return page

    return open_report


@pytest.fixture(scope="module")
def page(visit):
    unbuilt = failed("no_valid_partition", MARKUP, [MARKUP], stages=[stage("compile", 200)])
    unbuilt["failure"].seconds_saved = 5400
    study = make_study(
        built(900, script="old()", stages=[stage("optimize", 0), stage("compile", 60)]),
        built(100, cut=MARKUP, script=MARKUP, stages=[stage("optimize", 120, 600, cached=True)]),
        built(1000, 0.5, size="320x320"),
        unbuilt,
        built(80, comp=1),
        measurements=[measured(1, 95), measured(4, 9)],
        name=MARKUP,
        space={"end_nodes": ["heads", MARKUP]},
        goal={"min_fps": 5},
        stop_reason=StopReason(code="space", message=MARKUP, ruled_out=[MARKUP]),
    )
    return visit(study)


def test_the_report_holds_the_whole_story(page):
    assert page.inner_text("#verdict").startswith("Provisional winner: trial 1.")
    assert page.locator("#tiles b").all_text_contents()[:2] == ["95.0", "0.990"]
    assert page.inner_text("#diff .removed") == "-old()"
    assert "Confirmed fix" in page.inner_text(".cause")
    assert "The cache saved 10m 00s, and the watchdog up to 1h 30m" in page.inner_text("body")
    assert page.locator("#effects tr.first").count() == 3
    assert page.locator("#timeline i").count() == 3
    assert {"winner", "baseline", "minimum"} <= set(page.locator(".chart text").all_text_contents())
    assert [page.locator(f".chart g{kind} circle").count() for kind in ("", ".estimated")] == [4, 2]


@pytest.mark.parametrize("width", [390, 1280])
def test_nothing_is_wider_than_the_screen(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    edges = page.evaluate("[...document.querySelectorAll('table')].map(t => t.getBoundingClientRect().right)")
    assert max(*edges, page.evaluate("document.documentElement.scrollWidth")) <= width


def test_names_and_log_text_stay_text(page):
    for place in ("h1", ".cause pre", "#diff .added", "#trials", ".chart"):
        assert MARKUP in page.text_content(place)
    assert (page.locator("#planted").count(), page.evaluate("window.planted")) == (0, None)


def test_sorting_is_numeric_and_keeps_measurements_apart_from_estimates(page):
    def after_click(heading):
        page.get_by_role("button", name=heading).first.click()
        return [int(cell) for cell in page.locator("#trials tbody td:nth-child(2)").all_text_contents()]

    assert after_click("FPS") == [4, 1, 0, 2, 3]
    assert after_click("FPS") == [1, 4, 2, 0, 3]


def test_a_search_in_which_nothing_builds_has_a_report(visit):
    page = visit(
        make_study(failed(summary="At conv1.", lines=["[error] a"]), failed(summary="At conv9.", comp=1))
    )
    assert "nothing built" in page.inner_text("#answer")
    assert "Next step" in page.inner_text("#answer")
    assert all(part in page.inner_text(".cause") for part in ("At conv1.", "At conv9.", "[error] a"))


@pytest.mark.parametrize("trials", [(), (built(None, None, None),), (built(status="interrupted"), built())])
def test_a_report_can_be_written_whatever_is_missing(trials, tmp_path):
    page = write_report(make_study(*trials, stop_reason=None), tmp_path / "new" / "r.html").read_text()
    assert "<h1>best on hailo8l</h1>" in page
    assert ">None<" not in page


def test_a_report_replaces_only_a_report(tmp_path):
    (tmp_path / "best.onnx").write_text("mine")
    with pytest.raises(AutotuneError, match="is no report"):
        write_report(make_study(), tmp_path / "best.onnx")
    assert (tmp_path / "best.onnx").read_text() == "mine"


def test_a_ruined_trial_does_not_set_the_scale():
    study = make_study(built(), built(agreement=0.96), built(agreement=0.0))
    axis = charts.trade_off(study, rank(study), "agreement", "", 0.95).x
    assert 0.9 < axis.low < 0.95


def test_the_timeline_leaves_out_the_day_between_two_runs():
    study = make_study(built(stages=[stage("compile", 1000)]), built(stages=[stage("compile", 90_000)]))
    assert [bar.start for [bar] in charts.timeline(study).values()] == [0, 60]


def test_a_batchs_report_has_a_chart_only_where_accuracy_compares(visit, tmp_path):
    small = model_study("n #1", scored(90, 0.39, 0.4), scored(80, 0.385, 0.4), scored(150, 0.3, 0.4))
    large = model_study(MARKUP, scored(20, 0.49, 0.5))
    blind = [
        model_study(
            name,
            built(),
            arch="hailo8",
            accuracy=None,
            default_minimum=None,
            goal={"min_accuracy_kept": None},
        )
        for name in "ab"
    ]
    small.path = tmp_path / small.path
    write_report(small)

    page = visit(path=write_batch_report(tmp_path, compare([small, large, *blind])))

    series = ("#hailo8l g.series0", "#hailo8l g.series1", "#hailo8 .chart")
    assert [page.locator(each).count() for each in series] == [3, 1, 0]
    assert "Accuracy does not compare" in page.inner_text("#hailo8")
    assert MARKUP in page.inner_text("#hailo8l table")
    assert page.locator("#planted").count() == 0
    page.click("#hailo8l tr.winner a")
    assert page.inner_text("h1") == "n #1 on hailo8l"


def test_a_users_report_html_stays_and_the_report_takes_another_name(tmp_path):
    study = save(make_study(built()), tmp_path / "study.db")
    (tmp_path / "report.html").write_text("<h1>My training report</h1>")

    assert write_report(study) == write_report(study) == tmp_path / "autotune-report.html"
    assert (tmp_path / "report.html").read_text() == "<h1>My training report</h1>"
