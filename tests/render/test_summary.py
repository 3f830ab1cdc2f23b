import shlex
import time

import pytest

from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import override
from autotune.builder.result import ChipCheck
from autotune.builder.stages.stage import Failure
from autotune.hailo.device.hailortcli import SMALLER_CHIP
from autotune.hailo.diagnosis.kinds import KINDS
from autotune.hailo.sandbox.process import memory_bytes
from autotune.output.report.effects import effects
from autotune.output.text.advice import raised_limit
from autotune.output.text.comparison import caveats
from autotune.output.text.summary import full_answer
from autotune.output.text.trial_view import trial_lines
from autotune.search.results.comparison import compare
from autotune.search.results.ranking import rank
from autotune.search.study.spec import StopReason
from tests.studies import built, failed, make_study, measured


def closing(study, **flags):
    return "\n".join(full_answer(study, rank(study, override(study.spec.goal, "goal", Flags(**flags)))))


def test_the_winner_comes_with_its_gain_cost_changes_and_next_command():
    study = make_study(
        built(script="keep()\nold()\n"),
        built(agreement=0.96, snr=25, size="512x512", script="keep()\nnew()\n"),
        measurements=[measured(0, 40), measured(1, 60)],
    )
    assert closing(study).splitlines() == [
        "Winner: trial 1, 60.0 FPS (measured), agreement 0.960, SNR 25.0 dB.",
        "1.50x the baseline's 40.0 FPS. The baseline has agreement 0.990, SNR 30.0 dB.",
        "It differs in: resolution 640x640 -> 512x512.",
        "Measured on pi (hailo8l, HailoRT 4.23.0) at batch size 1.",
        "The winner's accuracy was emulated, not checked on the chip.",
        "Next:",
        "  autotune export study.db",
    ]


@pytest.mark.parametrize(
    ("study", "expected"),
    [
        (make_study(built(), built(50)), "It is the baseline"),
        (make_study(failed(), built()), "the baseline was not built (no_valid_partition)"),
        (make_study(built(agreement=0.9), built()), "SNR 30.0 dB, and misses the goal"),
        (make_study(built(), built(), measurements=[measured(1, 40)]), "The speeds do not compare"),
        (make_study(built(), built(), measurements=[measured(1, 40)]), "1 unmeasured HEF could still win"),
        (make_study(built(), built(120, effort="max"), built(180)), "1.50x what compiler_effort max gives"),
        (make_study(built(), built(200, params={"repair": "a16"})), "It differs in: repair a16."),
        (
            make_study(built(), built(), measurements=[measured(0, 40, 44), measured(1, 41)]),
            "a tie with trial 1",
        ),
        (make_study(built(), measurements=[measured(0, 9), measured(0, 8, device="b")]), "kept apart"),
        (
            make_study(built(), measurements=[measured(0, 9, disturbances=["throttling"])]),
            "Warning: trial 0: the chip was throttling.",
        ),
        (make_study(built(script="nms_postprocess(engine=cpu)"), built(200)), "leaves decoding and NMS"),
        (make_study(built(), compiler="preview"), "nothing was compiled"),
        (make_study(built(), stop_reason=None), "The search has not ended"),
    ],
)
def test_what_qualifies_a_win_is_said(study, expected):
    assert expected in closing(study)


def test_without_a_device_the_winner_is_provisional():
    text = closing(make_study(built(), built(200)))
    assert text.startswith("Provisional winner: trial 1")
    assert text.count("rests on the compiler's estimate") == 1
    assert "  autotune measure study.db --device USER@HOST" in text


def test_a_hef_for_the_smaller_chip_draws_one_note_and_no_warning():
    readings = [measured(trial, 40 + trial, disturbances=[SMALLER_CHIP]) for trial in (0, 1)]
    text = closing(make_study(built(), built(), measurements=readings))
    assert (text.count("is for a Hailo-8L"), "Warning" in text) == (1, False)


def test_a_search_in_which_nothing_builds_ends_with_causes_and_one_step():
    stop_reason = StopReason(code="space", message="", ruled_out=[f"Family {at}." for at in range(10)])
    text = closing(
        make_study(failed("compiler_crash", "It crashed."), failed(), failed(), stop_reason=stop_reason)
    )
    assert text.index("no_valid_partition (trials 1, 2)") < text.index(
        "compiler_crash (trial 0): It crashed."
    )
    assert "Family 7.\n  and 2 more." in text
    assert text.count("Next step") == 1
    assert text.endswith("  autotune show study.db 1")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "below_floor"])
def test_every_kind_of_failure_leads_to_its_own_first_fix(kind):
    assert KINDS[kind].advice[0].partition(": ")[2] in closing(
        make_study(failed(kind, cut="outputs", effort="max"))
    )


@pytest.mark.parametrize(
    ("choices", "step"),
    [
        ({"cut": "outputs", "effort": "max"}, "head convolutions"),
        ({"effort": "max"}, "without max"),
        ({}, "a higher max_utilization"),
        ({"caps": 0.9}, "other end nodes or another model"),
    ],
)
def test_the_next_step_is_one_that_the_search_has_not_taken(choices, step):
    assert step in closing(make_study(failed(**choices)))


@pytest.mark.parametrize(
    ("trial", "goal", "flags"),
    [
        (built(agreement=0.9499), {}, {}),
        (built(123456.78, snr=-3.21), {"min_fps": 200000, "min_snr_db": 20}, {}),
        (built(agreement=0.9), {}, {"min_agreement": "0.8", "min_fps": "500"}),
    ],
)
def test_the_command_that_accepts_the_closest_gives_a_winner(trial, goal, flags):
    study = make_study(trial, goal=goal)
    [command] = [line for line in closing(study, **flags).splitlines() if line.startswith("  autotune rank")]
    pairs = (word.removeprefix("--").split("=") for word in shlex.split(command)[3:])
    assert "winner: trial 0" in closing(study, **{name.replace("-", "_"): value for name, value in pairs})


def test_a_trial_without_a_score_is_offered_only_as_unverified():
    said = closing(make_study(built(agreement=None)))
    assert ("export study.db -o unverified --trial 0" in said, "autotune rank" in said) == (True, False)


def test_a_ceiling_that_no_flag_lifts_leads_to_exporting_the_closest():
    assert "export study.db -o closest --trial 0" in closing(
        make_study(built(contexts=3), goal={"max_contexts": 1})
    )


def test_a_goal_that_needs_a_device_leads_to_measuring():
    text = closing(make_study(built(), goal={"max_latency_ms": 10}))
    assert "Next step: measure" in text
    assert "autotune measure" in text


@pytest.mark.parametrize(
    ("reason", "until", "flags"),
    [
        ("interrupted", None, ""),
        ("interrupted", -60, " --hours 4"),
        ("time", None, " --hours 4"),
        ("trials", None, " --trials 20"),
        ("trials", 7200, " --trials 20 --hours 4"),
    ],
)
def test_the_resume_command_brings_what_is_used_up(reason, until, flags):
    study = make_study(
        built(), budget={"hours": 8, "trials": 10}, stop_reason=StopReason(code=reason, message="")
    )
    study.settings.until = until and time.time() + until
    assert closing(study).endswith(f"  autotune resume study.db{flags}")


def test_show_gives_figures_with_their_sources():
    readings = [
        measured(0, 30, device="b", host="other"),
        measured(0, 40, 41, 42, extras={"latency_ms": 7.5}),
    ]
    study = make_study(built(map_50_95=0.8, snr_source="emulator", script="line()"), measurements=readings)
    lines = {line.strip() for line in trial_lines(study, rank(study), 0)}
    assert lines >= {
        "Measured FPS: 41.0, with a spread of 2.0 over 3 runs",
        "Latency: 7.50 ms",
        "The compiler's estimate: 100.0 FPS",
        "map_50_95: 0.800 (mAP50-95 against the float model's boxes; emulator)",
        "SNR of conv1: 30.0 dB (emulator)",
        "other, batch 1, first: 30.0 FPS",
        "line()",
    }


def test_show_gives_a_failure_s_diagnosis():
    study = make_study(failed(lines=["[error] No valid partition"]), built(status="running"))
    lines = {line.strip() for line in trial_lines(study, rank(study), 0)}
    assert lines >= {*KINDS["no_valid_partition"].advice, "[error] No valid partition"}
    assert trial_lines(study, rank(study), 1)[0] == "Trial 1 (search): running"


def test_a_knob_s_effect_is_found_though_no_two_trials_differ_in_it_alone():
    def found(*trials):
        study = make_study(built(100), *trials)
        return {each.choice: each.fps for each in effects(study, rank(study)) if each.fps}

    apart = found(
        built(300, size="512x512", comp=2), built(150, size="512x512"), built(200, size="320x320", comp=2)
    )
    together = found(built(400, size="320x320", comp=2))

    assert {name: (round(each.value, 3), each.is_shared) for name, each in apart.items()} == {
        "512x512": (1.5, False),
        "2": (2, False),
        "320x320": (1, False),
    }
    assert together["320x320"].value * together["2"].value == pytest.approx(4)
    assert together["320x320"].is_shared and together["2"].is_shared


def test_the_advised_memory_limit_is_no_more_than_the_machine_has():
    failure = Failure(
        stage="compile", kind="killed_silently", summary="", limit=("memory", memory_bytes("80%"))
    )
    advised = memory_bytes(raised_limit(failure).removeprefix("memory="))
    assert advised == pytest.approx(memory_bytes("100%"), rel=0.01)


def closing_after_chip(*checks, **spec_fields):
    """Of three trials, the fastest first. Each check is the fields of one trial's."""
    study = make_study(built(300), built(200, caps=0.8), built(100, caps=0.9), **spec_fields)
    for trial, fields in enumerate(checks):
        study.chip_checks[trial] = ChipCheck(
            trial=trial, hef_hashes=["0"], host="pi", setup=("a", "4"), **fields
        )
    [comparison] = compare([study])
    return " ".join([*full_answer(study, rank(study)), *caveats(comparison)])


WRONG, HUNG, RIGHT = {"frames": 4, "mismatches": ["conv1 differs"]}, {"obstacle": "it hung"}, {"frames": 4}


@pytest.mark.parametrize(
    ("checks", "said"),
    [
        ([HUNG], ["winner: trial 0", "not checked on the chip: it hung"]),
        ([WRONG, HUNG, RIGHT], ["winner: trial 2", "Trial 1 cannot win (unverified)"]),
        (
            [WRONG, HUNG],
            ["Unverified winner: trial 2", "may be wrong there too", "its best trial was not checked"],
        ),
        ([WRONG, HUNG, HUNG], ["No trial meets the goal", "Unverified: trials 0, 1, 2"]),
    ],
)
def test_after_a_mismatch_only_a_checked_hef_is_a_verified_winner(checks, said):
    text = closing_after_chip(*checks)
    assert [part for part in said if part not in text] == []


@pytest.mark.parametrize("checks", [[RIGHT], [WRONG, RIGHT], [WRONG] * 3])
def test_an_untried_repair_is_named_after_a_mismatch(checks):
    text = closing_after_chip(*checks, chip_repairs=["deconv_as_conv"])
    assert text.count("deconv_as_conv is not yet tried") == (WRONG in checks)


@pytest.mark.parametrize(("snr", "said"), [(3.0, "8 bits wreck this model"), (30, "normalization")])
def test_the_snr_tells_the_two_causes_of_no_agreement_apart(snr, said):
    study = make_study(built(agreement=0.01, snr=snr))
    assert said in " ".join(full_answer(study, rank(study)))
