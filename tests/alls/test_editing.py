import re

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from autotune.builder.recipe import knobs
from autotune.hailo.alls import settings, syntax
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.syntax import parse

KNOBS = (
    knobs.OPTIMIZATION_LEVEL,
    knobs.COMPRESSION_LEVEL,
    knobs.MAX_UTILIZATION,
    knobs.COMPILER_EFFORT,
    knobs.FPS_TARGET,
)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f( a = 1 )  # why\ng()\n", "f( a = 2 )  # why\ng()\n"),
        ("f(a=1)\nf(b=1, a=3)", "f(a=2)\nf(b=1, a=2)"),
        ("f(b=1  # why\n)", "f(b=1, a=2  # why\n)"),
        ("f()", "f(a=2)"),
        ("g()\r\n# last", "g()\r\n# last\r\nf(a=2)\r\n"),
        ("", "f(a=2)\n"),
    ],
)
def test_set_argument(before, after):
    assert syntax.set_argument(parse(before), "f", "a", "2").text == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f(a=1, b=2, a=3, c=4)", "f(b=2, c=4)"),
        ("g()\r\n\tf(a=1) \r\nh()", "g()\r\nh()"),
        ("f(a=1)# why\n", "# why\n"),
        ("f(b=1,  # about b\n  a='#')", "f(b=1 # about b\n)"),
        ("f(  # why\n  a=1)\ng()", " # why\ng()"),
    ],
)
def test_remove_arguments(before, after):
    assert syntax.remove_arguments(parse(before), "f", ["a"]).text == after


def test_a_variant():
    base = """# mine
resources_param(max_control_utilization=0.6, strategy=greedy)  # tuned
performance_param(optimization_level=1, fps=30.0)
model_optimization_flavor(batch_size=2)
"""
    params = dict(zip(KNOBS, ("2", "1", "0.9", "0", "30"), strict=True))
    assert knobs.write_settings(parse(base), params).text.splitlines() == [
        "# mine",
        "resources_param(strategy=greedy, max_utilization=0.9)  # tuned",
        "performance_param(fps=30.0, compiler_optimization_level=0)",
        "model_optimization_flavor(batch_size=2, optimization_level=2, compression_level=1)",
        "model_optimization_config(compression_params, auto_4bit_weights_ratio=0.2)",
    ]


@pytest.mark.parametrize(
    ("line", "levels"),
    [
        ("finetune, policy=enabled", "0134"),
        ("finetune, policy=disabled", "2"),
        ("adaround, policy=disabled", "34"),
        ("bias_correction, policy=enabled", "0234"),
        ("mix_precision_search, policy=enabled", ""),
    ],
)
def test_lines_that_override_a_level(line, levels):
    script = parse(f"post_quantization_optimization({line})")
    assert "".join(level for level in settings.LEVELS if settings.overriding_lines(script, level)) == levels


def test_what_a_script_needs():
    script = parse(
        "n = normalization([1, 2], [3, 4], in2)\npost_quantization_optimization(finetune, dataset_size=4000)"
    )
    assert settings.normalizations(script) == [([1, 2], [3, 4], "in2")]
    assert settings.images_wanted(script) == 4000
    assert settings.images_wanted(parse("")) == 1024


LINES = [
    "model_optimization_flavor(~optimization_level=2~,~compression_level=1~)",
    "model_optimization_flavor(~)",
    "model_optimization_config(compression_params~,~auto_4bit_weights_ratio=0.3)",
    "resources_param(~max_utilization=0.0~,~max_apu_utilization=0.8~,~strategy=greedy)",
    "resources_param(max_utilization=0.8~)",
    "context_switch_param(mode=enabled~,~max_utilization=0.7)",
    "performance_param(~fps=60~,~optimization_level=0~)",
    "performance_param(compiler_optimization_level=1~,~optimize_for_batch=8)",
    "allocator_param(timeout=5h)",
]
GAPS = st.sampled_from(["", " ", "\t", "\n", "\r\n", " # note\n"])
SCRIPTS = st.lists(st.sampled_from(LINES), max_size=5).map("~".join)
CHOICES = (
    settings.LEVELS,
    settings.COMPRESSIONS,
    ("default", "0.8", "control=0.9,memory=0.7"),
    settings.EFFORTS,
)
PARAMS = st.fixed_dictionaries(
    dict(zip(KNOBS, map(st.sampled_from, (*CHOICES, ("none", "60"))), strict=True))
)


@hypothesis_settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(SCRIPTS, PARAMS.filter(lambda params: not knobs.conflict(params)), st.data())
def test_any_variant_reads_back_and_keeps_its_comments(layout, params, data):
    text = re.sub("~", lambda _: data.draw(GAPS), layout)
    variant = knobs.write_settings(parse(text), params)
    assert params.items() <= knobs.read_settings(variant).items()
    assert variant.text.count("# note") == text.count("# note")
    assert variant.text.count("timeout=5h") == text.count("timeout=5h")
    assert check_script(variant.text, "variant", None) == []
