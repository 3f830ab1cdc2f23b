"""What the default space and script gain for some kinds of model."""

import pytest

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import PARTIAL_ROW_BUFFERS, WIDTH_SPLITTER_DEFUSE
from autotune.builder.recipe.script import write_script
from autotune.model.cuts import cut_at, propose_cuts
from autotune.model.graph import fold
from autotune.preflight.space.script_knobs import allocator_knobs, has_one_to_one_head
from autotune.search.study.recipes import recipe_for
from tests import graphs

SCALE = "scale = normalization([0, 0, 0], [255, 255, 255])\n"
LINE = "allocator_param(width_splitter_defuse=disabled)"
PLAIN = "{data: photos, mean: [0, 0, 0], std: [255, 255, 255]}"


@pytest.mark.parametrize(
    ("model", "suited", "one_to_one"),
    [
        (graphs.yolov8(), [WIDTH_SPLITTER_DEFUSE], False),
        (graphs.yolov5(), [WIDTH_SPLITTER_DEFUSE], False),
        (graphs.one_to_one(), [WIDTH_SPLITTER_DEFUSE], True),
        (graphs.one_to_one(top_k=False), [WIDTH_SPLITTER_DEFUSE], False),
        (graphs.transformer(), [PARTIAL_ROW_BUFFERS], False),
        (graphs.classifier(), [], False),
        (graphs.segmenter(classes=4), [], False),
    ],
    ids=range(7),
)
def test_a_kind_is_told_from_the_graph(model, suited, one_to_one):
    graph = fold(model)
    cut = cut_at(graph, next(iter(propose_cuts(graph).values())))

    assert (allocator_knobs(cut), has_one_to_one_head(cut)) == (suited, one_to_one)


def test_a_yolo_searches_the_zoos_line_and_its_baseline_leaves_it_out(draft):
    spec, _ = draft("space: {resolution: native, optimization_level: 0}")

    def script(**changes):
        return write_script(recipe_for(spec, spec.baseline | changes), 32).script.text

    assert spec.space[WIDTH_SPLITTER_DEFUSE] == ["default", "disabled"]
    assert PARTIAL_ROW_BUFFERS not in spec.space | spec.baseline
    assert "allocator_param" not in script()
    assert LINE in script(width_splitter_defuse="disabled")
    assert knobs.as_written(spec.baseline)[WIDTH_SPLITTER_DEFUSE] == "default"
    assert draft("space: {resolution: native}", preview=True)[0].space[WIDTH_SPLITTER_DEFUSE] == ["default"]


@pytest.mark.parametrize(
    ("space", "script"),
    [
        ("compiler_effort: [0, 1]", None),
        (f'extra: {{mine: ["", "{LINE}"]}}', None),
        ("", SCALE + LINE),
        ("", SCALE + LINE.replace("disabled", "enabled")),
    ],
)
def test_the_knob_stays_out_where_the_user_has_decided(draft, space, script):
    spec, _ = draft(f"space: {{resolution: native, {space}}}", script=script)

    assert WIDTH_SPLITTER_DEFUSE not in spec.space | spec.baseline


def test_a_listed_knob_is_searched_on_any_model_from_the_scripts_own_choice(draft):
    listed = "space: {resolution: native, partial_row_buffers: [default, disabled]}"

    spec, _ = draft(listed, script=SCALE + "allocator_param(enable_partial_row_buffers=disabled)")

    assert spec.baseline[PARTIAL_ROW_BUFFERS] == "disabled"
    other = recipe_for(spec, spec.baseline | {PARTIAL_ROW_BUFFERS: "default"})
    assert "allocator_param" not in write_script(other, 32).script.text


@pytest.mark.parametrize("script", [None, SCALE])
def test_a_one_to_one_head_gets_16_bit_outputs_unless_there_is_a_script(draft, script):
    spec, _ = draft(model=graphs.one_to_one(), calibration=PLAIN, script=script)

    assert ("a16_w16" in spec.script) == (script is None)
