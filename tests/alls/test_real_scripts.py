import re

import pytest

from autotune.builder.recipe import knobs
from autotune.hailo.alls import settings
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.commands import essence
from autotune.hailo.alls.layer_names import Renaming, retarget, scope_in
from autotune.hailo.alls.syntax import parse, read_script_text
from tests.shared import DATA, index, needs_data

pytestmark = needs_data
KNOBS = (
    knobs.OPTIMIZATION_LEVEL,
    knobs.COMPRESSION_LEVEL,
    knobs.MAX_UTILIZATION,
    knobs.COMPILER_EFFORT,
    knobs.FPS_TARGET,
)
VARIANTS = [("0", "0", "default", "max", "none"), ("2", "3", "0.85", "0", "120")]
SEARCHED = {settings.FLAVOR, "resources_param", "performance_param", "context_switch_param"}


@pytest.fixture(scope="module")
def scripts():
    paths = [DATA / "alls" / case["file"] for case in index("alls")]
    return {path: parse(read_script_text(path), path.name) for path in paths}


def untouchable(script):
    others = [s for s in script.statements if s.command not in SEARCHED and s.feature != "compression_params"]
    return [script.source(statement) for statement in others], re.findall(r"#[^\r\n]*", script.text)


def test_all_print_back_unchanged(scripts):
    assert len(scripts) == 346
    assert sum(len(script.statements) for script in scripts.values()) == 15903
    for path, script in scripts.items():
        assert str(script).encode() == path.read_bytes(), path
        ends = [0, *(at for s in script.statements for at in (s.start, s.end)), None]
        between = "\n".join(script.text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True))
        assert not re.sub(r"#.*", "", between).strip(), path


def test_the_statements_hold_every_token(scripts):
    for path, script in scripts.items():
        printed = essence(script, "optimize", "compile", "placement")
        assert re.sub(r"\s", "", printed) == re.sub(r"#.*|\s", "", script.text), path


def test_the_only_findings_are_7_missing_nms_files(scripts):
    reports = [check_script(script.text, path.name, path.parent) for path, script in scripts.items()]
    reports = list(filter(None, reports))
    assert len(reports) == 7
    for [finding] in reports:
        assert re.search(r"The NMS file .* does not exist", finding.message)


@pytest.mark.parametrize("values", VARIANTS)
def test_a_variant_changes_only_the_searched_settings(scripts, values):
    params = dict(zip(KNOBS, values, strict=True))
    for path, script in scripts.items():
        if (
            len(script.statements) < 500 or path.name == "stdc1.alls"
        ):  # the generated giants are alike, and slow
            variant = knobs.write_settings(script, params)
            assert knobs.read_settings(variant) == knobs.read_settings(script) | params, path
            assert untouchable(variant) == untouchable(script), path
            assert check_script(variant.text, path.name, None) == [], path


def test_the_baseline_keeps_every_compile_line(scripts):
    for path, script in scripts.items():
        params = {knobs.OPTIMIZATION_LEVEL: "2", knobs.COMPRESSION_LEVEL: "0", **knobs.read_settings(script)}
        baseline = knobs.write_settings(script, params)
        assert essence(baseline, "compile") == essence(script, "compile"), path
        assert knobs.write_settings(baseline, params).text == baseline.text, path


def test_retargeting_to_the_same_graph_changes_nothing(scripts):
    for path, script in scripts.items():
        same = Renaming({}, {}, scope_in(script, []) or "net")
        assert retarget(script, same) == (script, []), path
