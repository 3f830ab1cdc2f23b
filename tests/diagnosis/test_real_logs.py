import re
from dataclasses import replace

import pytest

from autotune.hailo.diagnosis.explanation import explain
from autotune.hailo.diagnosis.reader import LineSplitter, LogReader, read_log, seconds_of, split_prefix
from autotune.hailo.diagnosis.watchdog import CORE_LOG, Watchdog
from tests.shared import DATA, index, needs_data

pytestmark = needs_data
CASES = index("logs")
WITHOUT_VERDICT = {"ok-yolo11n-client", "ok-yolov8l-client-silent", "killed-oom-segformer"}
each_log = pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])


def path_of(name):
    return DATA / "logs" / f"{name}.log"


def explain_bytes(data, block=1 << 20):
    reader = LogReader()
    for at in range(0, len(data), block):
        reader.feed(data[at : at + block])
    reader.feed(b"", final=True)
    return explain(reader)


@each_log
def test_verdict_and_facts_match_the_label(case):
    found = explain(read_log(path_of(case["id"])))
    if case["id"] in WITHOUT_VERDICT:
        assert found.outcome == "incomplete"
    else:
        assert (found.outcome, found.kind, found.stage) == (case["outcome"], case["kind"], case["stage"])
    for fact in ("contexts", "estimated_fps", "snr_db", "failing_layer", "recommended_end_nodes"):
        if case["facts"][fact] is not None:
            assert getattr(found, fact) == case["facts"][fact], fact
    assert found.optimization_level == case["facts"]["optimization_level"]


@each_log
def test_encoding_line_ends_and_block_size_change_nothing(case):
    original = path_of(case["id"]).read_bytes()
    text = original.decode(errors="replace")
    expected = explain_bytes(original)
    assert explain_bytes(text.replace("\n", "\r\n").encode("utf-16"), block=997) == expected
    pasted = explain_bytes(text.replace("\x1b", "").replace("'", "\u2019").encode())
    assert replace(pasted, progress=None) == replace(expected, progress=None)


@each_log
def test_watchdog_stops_only_the_hopeless_runs(case):
    stop = explain(read_log(path_of(case["id"]))).watchdog_stop_s
    if case["id"] == "map-timeout-prepost":
        assert 30 * 60 <= stop <= 45 * 60
    elif case["id"] != "inc-prepost-retry":
        assert stop is None


@pytest.mark.parametrize("case", [c for c in CASES if c["outcome"] == "success"], ids=lambda case: case["id"])
def test_a_good_run_never_looks_failed_on_the_way(case):
    reader = LogReader()
    for line in path_of(case["id"]).read_bytes().splitlines(keepends=True):
        reader.feed(line)
        assert explain(reader).outcome != "failure", line


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("map-timeout-prepost", "ok-mars-run1"),
        ("ok-max-multi-100min", "map-infeasible-concat22"),
        ("ok-yolo11n-5ctx", "ok-tiny-single"),
        ("crash-context-placements", "map-matmul-core"),
        ("ok-mlp-cli", "parse-yolov10n"),
        ("map-timeout-prepost-console", "map-memory-units"),
        ("crash-addshortcut", "quant-nan"),
        ("parse-yolov10n", "nms-wrong-layer"),
        ("crash-map-at", "usage-not-quantized"),
        ("map-timeout-yolo11", "env-wrong-arch"),
    ],
)
def test_the_last_of_several_runs_is_explained(first, last):
    both = explain_bytes(path_of(first).read_bytes() + b"\n" + path_of(last).read_bytes())
    alone = explain(read_log(path_of(last)))
    assert (both.kind, both.contexts, both.estimated_fps) == (alone.kind, alone.contexts, alone.estimated_fps)


def test_resources_needed_against_available():
    assert explain(read_log(path_of("map-memory-units"))).resources["Memory units"]["available"] == 128


def coloured(escape):
    return lambda text: re.sub(r"(?m)^.+$", lambda line: f"{escape}[1;32m{line[0]}{escape}[0m", text).encode()


def with_decimal_commas(text):
    swap = str.maketrans(".,", ",.")
    figure = r"(?<=[ |])-?\d[\d,]*\.\d+(?= *(?:FPS|dB|%|\||\)))"
    return re.sub(figure, lambda number: number[0].translate(swap), text).encode()


DISGUISES = {
    "colour": coloured("\x1b"),
    "lost escape": coloured(""),
    "escape as e": coloured("e"),
    "escape as ^[": coloured("^["),
    "decimal commas": with_decimal_commas,
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-16 appended": lambda text: b"PS> \n" + text.encode("utf-16-le", "replace"),
    "emptied while open": lambda text: bytes(501) + text.encode(),
}


def facts(found):
    """Without the fields that quote the log."""
    return replace(found, progress=None, decisive_lines=[], summary="", warnings=len(found.warnings))


@each_log
def test_no_disguise_changes_the_facts(case):
    text = LineSplitter().feed(path_of(case["id"]).read_bytes(), final=True)
    expected = facts(explain_bytes(text.encode()))
    for name, disguise in DISGUISES.items():
        assert facts(explain_bytes(disguise(text))) == expected, name


@each_log
def test_a_live_watchdog_agrees_with_the_replay(case, tmp_path):
    data = path_of(case["id"]).read_bytes()
    dog, now, reason = None, None, None
    with (tmp_path / CORE_LOG).open("wb", buffering=0) as log:
        for line in data.splitlines(keepends=True):
            stamp = split_prefix(line.decode(errors="replace"))[0]
            if stamp and (now is None or seconds_of(stamp) > now + 20):
                now = seconds_of(stamp)
                dog = dog or Watchdog(tmp_path, 1800, now)
                reason = reason or dog.reason_to_stop(now, cpu_seconds=now)
            log.write(line)
    assert (reason is None) == (explain_bytes(data).watchdog_stop_s is None)
