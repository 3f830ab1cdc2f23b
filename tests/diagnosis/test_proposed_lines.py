"""Script lines that the compiler proposes: as advice, and as a repair."""

import pytest

from autotune.builder.recipe import repairs
from autotune.hailo.alls.syntax import parse
from tests.diagnosis.test_reader import explained
from tests.simulation import executor
from tests.simulation.compiler import SPACE, Kind, Model, simulated_study
from tests.simulation.search import Search

ERROR = (
    "AccelerasUnsupportedError: layer net/{layer} does not support shift delta. Use "
    "quantization_param([layer_name], force_range_in=[range_min, range_max], force_range_index=index) so:\n"
    "quantization_param([net/{layer}], force_range_in=[0.001, 24.000], force_range_index=0)\n"
)
LINE = "quantization_param([net/matmul3], force_range_in=[0.000, 24.000], force_range_index=0)"


@pytest.mark.parametrize("line_break", ["\n", " ", "\nmore words\n\n"])
def test_the_lines_are_the_first_advice_and_hold_0(line_break):
    found = explained(ERROR.format(layer="matmul3").replace(":\n", f":{line_break}"))
    assert found.advice[0].startswith("Unconfirmed") and found.advice[0].endswith(f": {LINE}")
    assert found.depends_on == "quantization" and "24.000" in found.decisive_lines[-1]


def test_any_error_of_the_optimizer_may_propose_lines():
    found = explained(f"AccelerasNumerizationError: Shift delta in net/conv1 is too large. Try:\n{LINE}\n")
    assert LINE in found.advice[0] and found.depends_on == "quantization"


@pytest.mark.parametrize(
    "log",
    [
        f"BackendScriptParserException: Parsing failed at:\n{LINE}",
        f"AccelerasOddError: please remove {LINE}",
        f"AccelerasOddError: no\n[info] Script:\n{LINE}",
        f"Starting Model Optimization\n{LINE}",
        "AccelerasOddError: use quantization_param([layer_name], precision_mode=a16_w16)",
        "AccelerasOddError: use quantization_param(conv1 conv2)",
        "AccelerasOddError: use quantization_param(conv1, force_range_in=os.system)",
    ],
)
def test_quoted_lines_templates_and_nonsense_are_no_proposal(log):
    found = explained(log, failed=True)
    assert "proposes" not in found.advice[0] and LINE not in found.decisive_lines


def test_the_repair_follows_its_layer_and_can_stand_in_a_recipe():
    repair = repairs.parse_repair(repairs.of_line(LINE))
    moved = repairs.with_layer(repair, "matmul5")
    assert repairs.apply_repair(parse(""), moved, {}).text.strip() == LINE.replace("net/matmul3", "matmul5")


def searched(monkeypatch, cured_by):
    fixed = {knob: labels[:1] for knob, labels in SPACE.items()}
    kind = Kind(crash_share=0, last_cut_fails=None, level_0_loss=0.001, contexts=1)
    search = Search(Model(kind, 0), simulated_study(space=fixed))
    for layer, end in cured_by.items():
        cure = f"[{layer}], force_range_in=[0.000, {end}"
        monkeypatch.setitem(executor._LOGS, layer, ERROR.format(layer=layer))
        search.executor.fail("optimize", layer, lambda params, cure=cure: cure not in params["script"])
    search.run(hours=100)
    return search.trials


def test_a_search_adds_the_lines_layer_by_layer_and_widens_those_that_fail_again(monkeypatch):
    trials = searched(monkeypatch, {"matmul1": 24, "matmul2": 48, "matmul3": 24})
    assert [result.status for result in trials] == [*["failed"] * 4, "ok"]
    assert trials[-1].script.count("force_range_in=") == 3


def test_a_search_gives_up_lines_that_do_not_help(monkeypatch):
    assert [result.status for result in searched(monkeypatch, {"matmul1": 999})] == ["failed"] * 3
