"""The coordinator and its rules, on the simulated compiler."""

from collections import Counter
from dataclasses import replace

import pytest
from autotune.search.planner import Planner

from autotune.recipe import knobs
from autotune.recipe.knobs import (
    COMPILER_EFFORT,
    COMPRESSION_LEVEL,
    END_NODES,
    FPS_TARGET,
    MAX_UTILIZATION,
    OPTIMIZATION_LEVEL,
    RESOLUTION,
)
from autotune.recipe.script import write_script
from autotune.render.summary import closing_lines
from autotune.stages.stage import Failure
from autotune.study.ranking import rank
from tests.simulation.compiler import HOUR, KINDS, SPACE, Kind, Model, simulated_study
from tests.simulation.night import Night

EASY = Kind(crash_share=0, last_cut_fails=None, level_0_loss=0.001, contexts=1)
FIXED = {knob: labels[:1] for knob, labels in SPACE.items()}


def night_of(kind=EASY, *, varying=None, seed=0, **study):
    space = None if varying is None else FIXED | varying
    return Night(Model(kind, seed), simulated_study(space=space, seed=seed, **study))


def failing(night, stage, kind, when, **details):
    """Make the simulated compiler fail wherever `when` holds of the record."""
    build = night.builder.build

    def build_or_fail(record, watch):
        build(record, watch)
        if when(record):
            record.status, record.hef, record.estimated_fps, record.contexts = "failed", None, None, None
            record.failure = Failure(stage=stage, kind=kind, summary=kind, **details)
            record.stages = [run for run in record.stages if stage == "compile" or run.name == "parse"]
            record.agreement = record.agreement if stage == "compile" else None

    night.builder.build = build_or_fail
    return night


def test_a_small_space_is_used_up_with_no_repeat_and_nothing_illegal():
    night = night_of(varying={knob: SPACE[knob] for knob in (MAX_UTILIZATION, COMPILER_EFFORT, FPS_TARGET)})

    stop_reason = night.run(hours=1000)

    tried = [tuple(record.params.values()) for record in night.trials]
    assert stop_reason.code == "space"
    assert len(tried) == len(set(tried)) == night.study.spec.space_size == 17
    assert all(knobs.is_legal(record.params) for record in night.trials)


def test_a_space_too_large_to_list_is_searched_without_listing_it():
    extras = {
        f"extra.choice{index}": ["", *(f"allocator_param(seed={n})" for n in range(3))] for index in range(9)
    }
    night = Night(Model(EASY, 0), simulated_study(space=extras, trials=8))

    assert night.study.spec.space_size > 10**8
    assert night.run().reason == "trials"
    assert len({tuple(record.params.values()) for record in night.trials}) == 8


@pytest.mark.parametrize("seed", range(4))
def test_twelve_trials_vary_every_knob_and_try_max(seed):
    night = night_of(seed=seed, trials=12)

    night.run(hours=100)

    assert len(night.trials) == 12
    assert [knob for knob in SPACE if len({record.params[knob] for record in night.trials}) == 1] == []
    assert any(record.params[COMPILER_EFFORT] == "max" for record in night.trials)


def test_a_resumed_search_proposes_what_an_unbroken_one_would():
    unbroken, broken = (night_of(KINDS["nano YOLO"], trials=10) for _ in range(2))

    unbroken.run(hours=100)
    while broken.run(hours=100, until=lambda record: record.counted).reason == "interrupted":
        pass

    assert [record.params for record in broken.trials] == [record.params for record in unbroken.trials]


def test_a_size_that_misses_in_float_is_never_built_and_is_no_trial():
    night = night_of(replace(EASY, float_loss=0.5), varying={RESOLUTION: ["640x640", "320x320"]})

    night.run()

    [screened] = [record for record in night.study.trials.values() if record.role == "screen"]
    assert (screened.status, screened.counted, screened.graph[0]) == ("pruned", False, "320x320")
    assert [record.graph[0] for record in night.trials] == ["640x640"]


def test_every_graph_is_first_built_cheaply_and_the_baseline_waits_for_that():
    night = night_of(
        KINDS["hard to quantize, no GPU"], baseline={OPTIMIZATION_LEVEL: "2", COMPILER_EFFORT: "max"}
    )

    night.run()

    first_builds = {record.graph: record for record in reversed(night.trials)}
    assert len(first_builds) > 1
    assert {
        (r.params[OPTIMIZATION_LEVEL], r.params[COMPILER_EFFORT] == "max") for r in first_builds.values()
    } == {("0", False)}
    assert [(record.role, record.trial) for record in night.trials[:2]][1] == ("baseline", 0)


def test_a_baseline_with_its_own_tuning_is_probed_without_it():
    script = "post_quantization_optimization(finetune, policy=enabled)\n"
    night = night_of(varying={OPTIMIZATION_LEVEL: ["0", "2"]}, script=script)

    night.run()

    assert [(record.role, record.repairs) for record in night.trials[:2]] == [
        ("probe", ["no_tuning"]),
        ("baseline", []),
    ]


def test_an_infeasible_layer_bans_its_graph_and_spares_the_baseline_its_cost():
    varying = {
        OPTIMIZATION_LEVEL: ["0", "2"],
        MAX_UTILIZATION: SPACE[MAX_UTILIZATION],
        END_NODES: ["outputs", "heads"],
    }
    night = night_of(
        replace(EASY, last_cut_fails="layer_infeasible"), varying=varying, baseline={OPTIMIZATION_LEVEL: "2"}
    )

    stop_reason = night.run(hours=100)

    assert [record.role for record in night.trials if record.params[END_NODES] == "outputs"] == ["probe"]
    assert night.study.trials[0].status == "pruned"
    assert any("layer_infeasible" in why for why in stop_reason.ruled_out)
    assert rank(night.study).winner.result.params[END_NODES] == "heads"


def test_a_timeout_or_a_crash_bans_nothing_else():
    for kind in ("timeout", "compiler_crash"):
        night = night_of(varying={MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})
        failing(night, "compile", kind, lambda record: record.params[MAX_UTILIZATION] == "0.9").run(hours=100)

        assert Counter(record.status for record in night.trials) == {"ok": 3, "failed": 1}


def test_a_failed_quantization_is_not_tried_with_other_compile_knobs():
    night = night_of(varying={COMPRESSION_LEVEL: ["0", "2"], MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})

    failing(night, "optimize", "quant_nan", lambda record: record.params[COMPRESSION_LEVEL] == "2").run(
        hours=100
    )

    assert Counter(record.params[COMPRESSION_LEVEL] for record in night.trials) == {"0": 4, "2": 1}


def test_knobs_that_the_compiler_ignores_stop_varying():
    night = night_of(
        replace(EASY, contexts=3),
        varying={FPS_TARGET: ["none", "60", "120"], COMPRESSION_LEVEL: ["0", "1", "2"]},
    )
    build = night.builder.build

    def without_compressing(record, watch):
        build(record, watch)
        record.share_4bit = 0.0

    night.builder.build = without_compressing
    stop_reason = night.run(hours=100)

    assert len(night.trials) == 2
    assert len(stop_reason.ruled_out) == 2


def test_a_compile_is_skipped_only_at_the_best_level():
    kind = replace(EASY, level_0_loss=0.9)
    night = night_of(kind, varying={OPTIMIZATION_LEVEL: ["0", "2"], MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})

    night.run(hours=100)

    assert {(record.params[OPTIMIZATION_LEVEL], record.status) for record in night.trials} == {
        ("0", "ok"),
        ("2", "pruned"),
    }
    assert sum(record.params[OPTIMIZATION_LEVEL] == "2" for record in night.trials) == 1


def test_a_partition_timeout_is_repaired_by_forced_contexts_and_then_by_effort_0():
    night = night_of(varying={COMPILER_EFFORT: ["1", "0"]})

    failing(night, "compile", "mapping_timeout", lambda record: record.params[COMPILER_EFFORT] == "1").run(
        hours=100
    )

    steps = [(record.role, record.params[COMPILER_EFFORT], record.repairs) for record in night.trials]
    assert steps == [
        ("baseline", "1", []),
        ("repair", "1", ["forced_contexts"]),
        ("repair", "0", ["forced_contexts"]),
    ]


def test_a_repair_never_overrides_a_fixed_knob():
    night = night_of(varying={})

    failing(night, "compile", "mapping_timeout", lambda record: True).run(hours=100)

    assert [record.params[COMPILER_EFFORT] for record in night.trials] == ["1", "1"]


@pytest.mark.parametrize(
    ("kind", "layer", "repair"),
    [
        ("gpu_out_of_memory", None, "small_batch"),
        ("quant_shift_delta", "net/avgpool1", "pool_reduction:avgpool1"),
    ],
)
def test_a_repair_that_works_is_inherited(kind, layer, repair):
    night = night_of(varying={MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})

    failing(night, "optimize", kind, lambda record: repair not in record.repairs, layer=layer).run(hours=100)

    assert [record.status for record in night.trials] == ["failed", "ok", "ok", "ok", "ok"]


def test_a_parse_failure_moves_to_the_next_cut_and_bans_that_cut_at_every_size():
    night = night_of(varying={END_NODES: ["heads", "activated"], RESOLUTION: ["640x640", "480x640"]})

    failing(night, "parse", "parse_unsupported_op", lambda record: record.params[END_NODES] == "heads").run(
        hours=100
    )

    assert [(record.role, record.params[END_NODES]) for record in night.trials] == [
        ("baseline", "heads"),
        ("repair", "activated"),
        ("search", "activated"),
    ]


def test_too_many_tensors_between_contexts_raises_the_caps():
    night = night_of(replace(EASY, least_cap=0.9), trials=2)

    night.run()

    assert [(record.status, record.params[MAX_UTILIZATION]) for record in night.trials] == [
        ("failed", "default"),
        ("ok", "0.9"),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_night_ends_on_time_with_the_winner_at_full_accuracy(seed):
    night = night_of(KINDS["nano YOLO"], seed=seed)

    stop_reason = night.run(hours=8)

    assert stop_reason.code == "time"
    assert 7 * HOUR < night.builder.now < 8.25 * HOUR  # a simulated stage is not cut short at the deadline
    assert rank(night.study).winner.result.params[OPTIMIZATION_LEVEL] == "2"


def test_maximizing_accuracy_keeps_the_fps_floor():
    kind = replace(KINDS["nano YOLO"], crash_share=0)
    night = night_of(kind, goal={"maximize": "accuracy", "min_fps": 230, "min_agreement": 0.8})

    night.run()

    ranking = rank(night.study)
    assert ranking.baseline.fps < 230 <= ranking.winner.fps
    assert ranking.winner.result.params[OPTIMIZATION_LEVEL] == "2"


def test_running_trials_are_not_proposed_again():
    night = night_of(varying={MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})

    for _ in range(4):
        night.store.add(Planner(night.study, HOUR).next_variant(), "running", 0)

    assert sorted(record.params[MAX_UTILIZATION] for record in night.study.trials.values()) == sorted(
        SPACE[MAX_UTILIZATION]
    )
    assert Planner(night.study, HOUR).next_variant() is None


def test_a_bug_is_raised_and_blames_no_variant():
    night = night_of()
    night.builder.build = lambda record, watch: 1 / 0

    with pytest.raises(ZeroDivisionError):
        night.run()

    assert (night.study.trials[0].status, night.study.trials[0].counted) == ("interrupted", False)


def test_a_miss_at_the_best_level_spares_a_level_that_passed():
    night = night_of(varying={OPTIMIZATION_LEVEL: ["0", "2"], MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})
    night.builder.model.agreement = lambda params: 0.99 if params[OPTIMIZATION_LEVEL] == "0" else 0.9

    night.run(hours=100)

    assert Counter((r.params[OPTIMIZATION_LEVEL], r.status) for r in night.trials) == {
        ("0", "ok"): 4,
        ("2", "pruned"): 1,
    }


def test_the_baseline_is_still_tried_after_a_probe_that_only_crashed():
    night = night_of(varying={OPTIMIZATION_LEVEL: ["0", "2"]}, baseline={OPTIMIZATION_LEVEL: "2"})

    failing(night, "compile", "compiler_crash", lambda record: record.role == "probe").run(hours=100)

    assert [(record.role, record.status) for record in night.trials] == [
        ("probe", "failed"),
        ("baseline", "ok"),
    ]


def test_a_repair_that_builds_is_not_given_up_for_missing_the_floor():
    sizes = SPACE[RESOLUTION][:4]
    night = night_of(
        replace(EASY, level_0_loss=0.5, float_loss=0),
        varying={OPTIMIZATION_LEVEL: ["0", "1"], RESOLUTION: sizes},
    )
    failing(night, "optimize", "quant_shift_delta", lambda record: not record.repairs, layer="avgpool1")

    night.run(hours=100)

    assert {record.graph[0] for record in night.trials if record.status == "ok"} == set(sizes)


def test_a_repair_of_the_baseline_keeps_its_tuning():
    night = night_of(
        varying={OPTIMIZATION_LEVEL: ["0", "2"]},
        script="post_quantization_optimization(finetune, policy=enabled)",
    )

    failing(night, "optimize", "gpu_out_of_memory", lambda record: record.role == "baseline").run(hours=100)

    [repair] = [record for record in night.trials if record.role == "repair"]
    assert "finetune, policy=enabled, batch_size=2" in write_script(night.study.spec, repair).script.text


def test_max_is_not_started_when_it_would_outlast_its_limit():
    night = night_of(
        replace(EASY, compile_seconds=HOUR),
        varying={COMPILER_EFFORT: ["1", "max"], MAX_UTILIZATION: SPACE[MAX_UTILIZATION]},
    )

    night.run(hours=100)

    assert {record.params[COMPILER_EFFORT] for record in night.trials} == {"1"}


def test_a_line_that_the_compiler_keeps_refusing_ends_the_search():
    night = night_of()

    stop_reason = failing(night, "script", "script_syntax", lambda record: True).run(hours=100)

    assert (len(night.trials), stop_reason.code) == (2, "space")


def test_side_by_side_trials_probe_different_graphs():
    night = night_of()

    for _ in range(4):
        night.store.add(Planner(night.study, HOUR).next_variant(), "running", 0)

    assert len({record.graph for record in night.study.trials.values()}) == 4


def test_variants_expected_to_time_out_are_named_with_the_limit_that_lets_them_run():
    night = night_of(varying={OPTIMIZATION_LEVEL: ["0", "2"]})
    limits = night.study.settings.limits
    night.study.settings.limits = limits.model_copy(update={"optimize": HOUR / 4})

    night.study.stop_reason = stop_reason = night.run(hours=1000)

    assert {record.params[OPTIMIZATION_LEVEL] for record in night.trials} == {"0"}
    assert "limits.optimize" in stop_reason.ruled_out[0]
    hours = stop_reason.limits_needed["optimize"]
    assert f"--limit optimize={hours}h" in closing_lines(night.study, rank(night.study))[-1]

    night.study.settings.limits = limits.model_copy(update={"optimize": hours * HOUR})
    assert night.run(hours=1000).limits_needed == {}
    assert night.trials[-1].params[OPTIMIZATION_LEVEL] == "2"
