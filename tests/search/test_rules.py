"""The search loop and its rules, on the simulated compiler."""

from collections import Counter
from dataclasses import replace

import pytest

from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import (
    COMPILER_EFFORT,
    COMPRESSION_LEVEL,
    END_NODES,
    FPS_TARGET,
    MAX_UTILIZATION,
    OPTIMIZATION_LEVEL,
    RESOLUTION,
)
from autotune.output.text.summary import full_answer
from autotune.search.results.ranking import rank
from tests.simulation.compiler import HOUR, KINDS, SPACE, Kind, Model, simulated_study
from tests.simulation.search import Search

EASY = Kind(crash_share=0, last_cut_fails=None, level_0_loss=0.001, contexts=1)
FIXED = {knob: labels[:1] for knob, labels in SPACE.items()}


def search_of(kind=EASY, *, varying=None, seed=0, **study):
    space = None if varying is None else FIXED | varying
    return Search(Model(kind, seed), simulated_study(space=space, seed=seed, **study))


def failing(search, stage, kind, when):
    search.executor.fail(stage, kind, when)
    return search


def test_a_small_space_is_used_up_with_no_repeat_and_nothing_illegal():
    search = search_of(varying={knob: SPACE[knob] for knob in (MAX_UTILIZATION, COMPILER_EFFORT, FPS_TARGET)})

    stop_reason = search.run(hours=1000)

    tried = [tuple(result.params.values()) for result in search.trials]
    assert stop_reason.code == "space"
    assert len(tried) == len(set(tried)) == search.study.spec.space_size == 17
    assert all(not knobs.conflict(result.params) for result in search.trials)


def test_a_space_too_large_to_list_is_searched_without_listing_it():
    extras = {
        f"extra.choice{index}": ["", *(f"allocator_param(seed={n})" for n in range(3))] for index in range(9)
    }
    search = Search(Model(EASY, 0), simulated_study(space=extras, trials=8))

    assert search.study.spec.space_size > 10**8
    assert search.run().code == "trials"
    assert len({tuple(result.params.values()) for result in search.trials}) == 8


@pytest.mark.parametrize("seed", range(4))
def test_twelve_trials_vary_every_knob_and_try_max(seed):
    search = search_of(seed=seed, trials=12)

    search.run(hours=100)

    assert len(search.trials) == 12
    assert [knob for knob in SPACE if len({result.params[knob] for result in search.trials}) == 1] == []
    assert any(result.params[COMPILER_EFFORT] == "max" for result in search.trials)


def test_a_resumed_search_proposes_what_an_unbroken_one_would():
    unbroken, broken = (search_of(KINDS["nano YOLO"], trials=10) for _ in range(2))

    unbroken.run(hours=100)
    while broken.run(hours=100, until=lambda result: result.counted).code == "interrupted":
        pass

    assert [result.params for result in broken.trials] == [result.params for result in unbroken.trials]


def test_a_size_that_misses_in_float_is_never_built_and_is_no_trial():
    search = search_of(replace(EASY, float_loss=0.5), varying={RESOLUTION: ["640x640", "320x320"]})

    search.run()

    [screened] = [result for result in search.study.trials.values() if result.role == "screen"]
    assert (screened.status, screened.counted, screened.graph[0]) == ("pruned", False, "320x320")
    assert [result.graph[0] for result in search.trials] == ["640x640"]


def test_end_nodes_are_first_built_cheaply_and_the_baseline_waits_for_that():
    search = search_of(
        KINDS["hard to quantize, no GPU"], baseline={OPTIMIZATION_LEVEL: "2", COMPILER_EFFORT: "max"}
    )

    search.run(hours=20)

    first_builds = {result.params[END_NODES]: result for result in reversed(search.trials)}
    assert len(first_builds) > 1
    assert {
        (r.params[OPTIMIZATION_LEVEL], r.params[COMPILER_EFFORT] == "max") for r in first_builds.values()
    } == {("0", False)}
    assert [(result.role, result.trial) for result in search.trials if result.counted][1] == ("baseline", 0)


@pytest.mark.parametrize(
    "budget", [{"hours": 8}, {"hours": 6}, {"hours": 100, "trials": 8}, {"hours": 100, "trials": 6}]
)
def test_a_costly_baseline_waits_while_an_accurate_hef_exists_and_is_still_built(budget):
    search = search_of(baseline={OPTIMIZATION_LEVEL: "2"}, trials=budget.get("trials"))

    search.run(budget["hours"])

    roles = [result.role for result in search.trials]
    assert roles[0] == "probe" and roles[1] in ("search", "hunt")
    assert (roles.count("baseline"), search.study.trials[0].status) == (1, "ok")


@pytest.mark.parametrize("study", [{"trials": 2}, {"script": "allocator_param(seed=1)\n"}])
def test_the_baseline_follows_its_probe_in_a_short_search_or_with_the_users_script(study):
    search = search_of(baseline={OPTIMIZATION_LEVEL: "2"}, **study)

    search.run(hours=2)

    assert [result.role for result in search.trials[:2]] == ["probe", "baseline"]


def test_one_crash_does_not_shut_out_a_size_whose_end_nodes_have_built():
    search = search_of(replace(EASY, float_loss=0), trials=4)
    crashed = []
    failing(search, "compile", "compiler_crash", lambda p: p[RESOLUTION] == "256x320" and not crashed)

    search.run(hours=100, until=lambda result: result.status == "failed" and crashed.append(result))

    assert crashed
    assert rank(search.study).winner.result.resolution == "256x320"


def test_an_inaccurate_variant_is_not_compiled_once_an_accurate_one_exists():
    search = search_of(
        replace(EASY, level_0_loss=0.03),
        varying={OPTIMIZATION_LEVEL: ["0", "2"], COMPRESSION_LEVEL: ["0", "1", "2"]},
    )

    search.run(hours=100)

    missed = [result for result in search.trials if result.score.agreement < 0.95]
    assert "0" in {result.params[OPTIMIZATION_LEVEL] for result in missed}
    assert {result.status for result in missed} == {"pruned"}


def test_a_graph_that_keeps_timing_out_gets_forced_contexts_though_it_builds_at_effort_0():
    search = search_of(varying={MAX_UTILIZATION: SPACE[MAX_UTILIZATION], COMPILER_EFFORT: ["0", "1"]})
    failing(
        search,
        "compile",
        "mapping_timeout",
        lambda p: p[COMPILER_EFFORT] == "1" and "forced" not in p["repair"],
    )

    search.run(hours=100)

    assert rank(search.study).winner.result.repairs == ["forced_contexts"]
    assert sum(result.status == "failed" for result in search.trials) == 2


def test_a_baseline_with_its_own_tuning_is_probed_without_it():
    script = "post_quantization_optimization(finetune, policy=enabled)\n"
    search = search_of(varying={OPTIMIZATION_LEVEL: ["0", "2"]}, script=script)

    search.run()

    assert [(result.role, "finetune" in result.script) for result in search.trials[:2]] == [
        ("probe", False),
        ("baseline", True),
    ]


def test_an_infeasible_layer_bans_its_graph_and_spares_the_baseline_its_cost():
    varying = {
        OPTIMIZATION_LEVEL: ["0", "2"],
        MAX_UTILIZATION: SPACE[MAX_UTILIZATION],
        END_NODES: ["outputs", "heads"],
    }
    search = search_of(
        replace(EASY, last_cut_fails="layer_infeasible"), varying=varying, baseline={OPTIMIZATION_LEVEL: "2"}
    )

    stop_reason = search.run(hours=100)

    assert {result.role for result in search.trials if result.params[END_NODES] == "outputs"} == {"probe"}
    assert [name for name, params in search.executor.ran if params.get(END_NODES) == "outputs"].count(
        "optimize"
    ) == 1
    assert search.study.trials[0].status == "pruned"
    assert any("layer_infeasible" in why for why in stop_reason.ruled_out)
    assert rank(search.study).winner.result.params[END_NODES] == "heads"


@pytest.mark.parametrize(("kind", "tries"), [("timeout", 1), ("compiler_crash", 2)])
def test_a_failure_that_may_not_repeat_bans_nothing_else(kind, tries):
    search = search_of(varying={MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})
    failing(search, "compile", kind, lambda params: params[MAX_UTILIZATION] == "0.9").run(hours=100)

    assert Counter(result.status for result in search.trials) == {"ok": 3, "failed": tries}


def test_a_failed_quantization_is_not_tried_with_other_compile_knobs():
    search = search_of(varying={COMPRESSION_LEVEL: ["0", "2"], MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})

    failing(search, "optimize", "quant_negative_slope", lambda params: params[COMPRESSION_LEVEL] == "2").run(
        hours=100
    )

    assert Counter(result.params[COMPRESSION_LEVEL] for result in search.trials) == {"0": 4, "2": 1}


def test_knobs_that_the_compiler_ignores_stop_varying():
    search = search_of(
        replace(EASY, contexts=3),
        varying={FPS_TARGET: ["none", "60", "120"], COMPRESSION_LEVEL: ["0", "1", "2"]},
    )
    search.executor.compresses = False
    stop_reason = search.run(hours=100)

    assert len(search.trials) == 2
    assert len(stop_reason.ruled_out) == 2


def test_while_nothing_is_accurate_a_compile_is_skipped_only_at_the_best_level():
    kind = replace(EASY, level_0_loss=0.9)
    search = search_of(
        kind, varying={OPTIMIZATION_LEVEL: ["0", "2"], MAX_UTILIZATION: SPACE[MAX_UTILIZATION]}
    )

    search.run(hours=100)

    assert {(result.params[OPTIMIZATION_LEVEL], result.status) for result in search.trials} == {
        ("0", "ok"),
        ("2", "pruned"),
    }
    assert sum(result.params[OPTIMIZATION_LEVEL] == "2" for result in search.trials) == 1


def test_a_partition_timeout_is_repaired_by_forced_contexts_and_then_by_effort_0():
    search = search_of(varying={COMPILER_EFFORT: ["1", "0"]})

    failing(search, "compile", "mapping_timeout", lambda params: params[COMPILER_EFFORT] == "1").run(
        hours=100
    )

    steps = [(result.role, result.params[COMPILER_EFFORT], result.repairs) for result in search.trials]
    assert steps == [
        ("baseline", "1", []),
        ("repair", "1", ["forced_contexts"]),
        ("repair", "0", ["forced_contexts"]),
    ]


def test_a_repair_never_overrides_a_fixed_knob():
    search = search_of(varying={})

    failing(search, "compile", "mapping_timeout", lambda params: True).run(hours=100)

    assert [result.params[COMPILER_EFFORT] for result in search.trials] == ["1", "1"]


@pytest.mark.parametrize(
    ("kind", "repair"),
    [
        ("gpu_out_of_memory", "small_batch"),
        ("quant_shift_delta", "pool_reduction:avgpool1"),
    ],
)
def test_a_repair_that_works_is_inherited(kind, repair):
    search = search_of(varying={MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})

    failing(search, "optimize", kind, lambda params: repair.partition(":")[0] not in params["repair"]).run(
        hours=100
    )

    assert [result.status for result in search.trials] == ["failed", "ok", "ok", "ok", "ok"]


def test_a_parse_failure_moves_to_the_next_cut_and_bans_that_cut_at_every_size():
    search = search_of(varying={END_NODES: ["heads", "activated"], RESOLUTION: ["640x640", "480x640"]})

    failing(search, "parse", "parse_unsupported_op", lambda params: params[END_NODES] == "heads").run(
        hours=100
    )

    assert [(result.role, result.params[END_NODES]) for result in search.trials] == [
        ("baseline", "heads"),
        ("repair", "activated"),
        ("search", "activated"),
    ]


def test_too_many_tensors_between_contexts_raises_the_caps():
    search = search_of(replace(EASY, least_cap=0.9), trials=2)

    search.run()

    assert [(result.status, result.params[MAX_UTILIZATION]) for result in search.trials] == [
        ("failed", "default"),
        ("ok", "0.9"),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_search_ends_on_time_with_the_winner_at_full_accuracy(seed):
    search = search_of(KINDS["nano YOLO"], seed=seed)

    stop_reason = search.run(hours=8)

    assert stop_reason.code == "time"
    assert 7 * HOUR < search.executor.now < 8.25 * HOUR  # a simulated stage is not cut short at the deadline
    assert rank(search.study).winner.result.params[OPTIMIZATION_LEVEL] == "2"


def test_maximizing_accuracy_keeps_the_fps_minimum():
    kind = replace(KINDS["nano YOLO"], crash_share=0)
    search = search_of(kind, goal={"maximize": "accuracy", "min_fps": 230, "min_agreement": 0.8})

    search.run()

    ranking = rank(search.study)
    assert ranking.baseline.fps < 230 <= ranking.winner.fps
    assert ranking.winner.result.params[OPTIMIZATION_LEVEL] == "2"


def test_running_trials_are_not_proposed_again():
    search = search_of(varying={MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})

    for _ in range(4):
        search.start_one()

    assert sorted(result.params[MAX_UTILIZATION] for result in search.study.trials.values()) == sorted(
        SPACE[MAX_UTILIZATION]
    )
    assert search.start_one() is None


def test_a_bug_is_raised_and_blames_no_variant():
    search = search_of()
    search.executor.fail("compile", "unknown", lambda params: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        search.run()

    assert (search.study.trials[0].status, search.study.trials[0].counted) == ("interrupted", False)


def test_a_miss_at_the_best_level_spares_a_level_that_passed():
    search = search_of(varying={OPTIMIZATION_LEVEL: ["0", "2"], MAX_UTILIZATION: SPACE[MAX_UTILIZATION]})
    search.executor.model.agreement = lambda params: 0.99 if params[OPTIMIZATION_LEVEL] == "0" else 0.9

    search.run(hours=100)

    assert Counter((r.params[OPTIMIZATION_LEVEL], r.status) for r in search.trials) == {
        ("0", "ok"): 4,
        ("2", "pruned"): 1,
    }


def test_the_baseline_is_still_tried_after_a_probe_that_only_crashed():
    search = search_of(varying={OPTIMIZATION_LEVEL: ["0", "2"]}, baseline={OPTIMIZATION_LEVEL: "2"})

    failing(search, "compile", "compiler_crash", lambda params: params[OPTIMIZATION_LEVEL] == "0").run(
        hours=100
    )

    assert [(result.role, result.status) for result in search.trials] == [
        ("probe", "failed"),
        ("probe", "failed"),
        ("baseline", "ok"),
    ]


def test_a_repair_that_builds_is_not_given_up_for_missing_the_minimum():
    sizes = SPACE[RESOLUTION][:4]
    search = search_of(
        replace(EASY, level_0_loss=0.5, float_loss=0),
        varying={OPTIMIZATION_LEVEL: ["0", "1"], RESOLUTION: sizes},
    )
    failing(search, "optimize", "quant_shift_delta", lambda params: not params["repair"])

    search.run(hours=100)

    assert {result.graph[0] for result in search.trials if result.score.agreement is not None} == set(sizes)


def test_a_repair_of_the_baseline_keeps_its_tuning():
    search = search_of(
        varying={OPTIMIZATION_LEVEL: ["0", "2"]},
        script="post_quantization_optimization(finetune, policy=enabled)",
    )

    failing(
        search,
        "optimize",
        "gpu_out_of_memory",
        lambda params: "finetune, policy=enabled)" in params["script"] and params[OPTIMIZATION_LEVEL] == "0",
    ).run(hours=100)

    [repair] = [result for result in search.trials if result.role == "repair"]
    assert "finetune, policy=enabled, batch_size=2" in repair.script


def test_max_is_not_started_when_it_would_outlast_its_limit():
    search = search_of(
        replace(EASY, compile_seconds=HOUR),
        varying={COMPILER_EFFORT: ["1", "max"], MAX_UTILIZATION: SPACE[MAX_UTILIZATION]},
    )

    search.run(hours=100)

    assert {result.params[COMPILER_EFFORT] for result in search.trials} == {"1"}


def test_a_line_that_the_compiler_keeps_refusing_ends_the_search():
    search = search_of()

    stop_reason = failing(search, "optimize", "script_syntax", lambda params: True).run(hours=100)

    assert (len(search.trials), stop_reason.code) == (2, "space")


def test_side_by_side_trials_probe_different_graphs():
    search = search_of()

    for _ in range(4):
        search.start_one()

    assert len({result.graph for result in search.study.trials.values()}) == 4


def test_variants_expected_to_time_out_are_named_with_the_limit_that_lets_them_run():
    search = search_of(varying={OPTIMIZATION_LEVEL: ["0", "2"]})
    limits = search.study.settings.limits
    search.study.settings.limits = limits.model_copy(update={"optimize": HOUR / 4})

    search.study.stop_reason = stop_reason = search.run(hours=1000)

    assert {result.params[OPTIMIZATION_LEVEL] for result in search.trials} == {"0"}
    assert "limits.optimize" in stop_reason.ruled_out[0]
    hours = stop_reason.limits_needed["optimize"]
    assert f"--limit optimize={hours}h" in full_answer(search.study, rank(search.study))[-1]

    search.study.settings.limits = limits.model_copy(update={"optimize": hours * HOUR})
    assert search.run(hours=1000).limits_needed == {}
    assert search.trials[-1].params[OPTIMIZATION_LEVEL] == "2"
