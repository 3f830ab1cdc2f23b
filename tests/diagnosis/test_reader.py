import json
import re
import tracemalloc
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.errors import AutotuneError
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.commands import COMMANDS
from autotune.hailo.diagnosis.causes import CAUSES
from autotune.hailo.diagnosis.explanation import explain
from autotune.hailo.diagnosis.kinds import KINDS
from autotune.hailo.diagnosis.patterns import PATTERNS
from autotune.hailo.diagnosis.reader import LineSplitter, LogReader, number_of, read_log

GOOD = """[info] Starting Hailo allocation and compilation flow
[info] Single context flow failed: Recoverable single context error
[info] Applying selected partition to 3 contexts...
[info] Resolver passed in 2s with 1,115.9 FPS
[info] Successful Compilation (compilation time: 9s)
"""
BAD = """[info] Starting Hailo allocation and compilation flow
[error] Mapping Failed (allocation time: 2s)
No successful assignments: concat22 errors:
\tAgent infeasible: Memory units capacity exceeded (available: 128, required: 150)
[error] Failed to produce compiled graph
"""


def explained(*chunks, failed=False):
    reader = LogReader()
    for chunk in chunks:
        reader.feed(chunk.encode() if isinstance(chunk, str) else chunk)
    reader.feed(b"", final=True)
    return explain(reader, known_to_have_failed=failed)


def test_a_success():
    assert explained(GOOD).summary == "The network compiled in 3 contexts, at an estimated 1115.9 FPS."


def test_a_failure():
    found = explained(BAD)
    assert (found.kind, found.depends_on, found.failing_layer) == ("layer_infeasible", "graph", "concat22")
    assert found.resources == {"Memory units": {"needed": 150, "available": 128}}


def test_the_last_run_counts():
    assert explained(BAD, GOOD) == explained(GOOD)
    assert explained(GOOD, BAD) == explained(BAD)


def test_successful_mapping_is_not_success():
    assert explained("Successful Mapping\n").outcome == "incomplete"
    assert explained("Successful Mapping\nCompilation failed with unexpected crash").kind == "compiler_crash"


def test_the_exit_status_beats_the_text():
    assert explained(GOOD, failed=True).outcome == "failure"


def test_an_unknown_failure_is_quoted():
    found = explained("step 1\nFluxError: the capacitor is empty\n")
    assert (found.kind, found.decisive_lines) == ("unknown", ["FluxError: the capacitor is empty"])
    assert explained("a\n\nb", failed=True).decisive_lines == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "clean"),
    [
        ("[\x1b[32minfo\x1b[0m] done", "[info] done"),
        ("[31mAgent infeasible[0m", "Agent infeasible"),
        ("e[31mAgent infeasiblee[0m", "Agent infeasible"),
        ("\\e[31mred\\e[0m ^[[2K\u2018a\u2019", "red 'a'"),
        ("took [1m 3s] for [A1]", "took [1m 3s] for [A1]"),
    ],
)
def test_colour_goes_and_text_stays(line, clean):
    assert LineSplitter().feed(line.encode(), final=True) == clean + "\n"


@pytest.mark.parametrize("text", ["2,194.62", "2.194,62", "2194,62", "2194.62"])
def test_numbers_in_any_locale(text):
    assert number_of(text) == 2194.62


def test_a_missing_log(tmp_path):
    with pytest.raises(AutotuneError, match="does not exist"):
        read_log(tmp_path / "absent.log")


@pytest.mark.parametrize("piece", ["conv1, ", "{} SNR: 1 dB\n", "E{}Error: no\n"])
def test_memory_does_not_grow_with_the_log(piece):
    reader = LogReader()
    blocks = ["".join(piece.format(f"{block}x{i}") for i in range(100)) for block in range(50)]
    blocks = [block.encode() * (1 if "\n" in piece else 100) for block in blocks]
    tracemalloc.start()
    try:
        for block in blocks:
            reader.feed(block)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 150_000


PIECES = [pattern.cue for pattern in PATTERNS] + (GOOD + BAD).splitlines()
PIECES += ["2025-01-01 10:00:00 ", "2025-13-45 99:00:00 ", "\x1b[0m", "e[1m", "é", "x" * 70_000, "y " * 2500]
PIECES += ["a SNR: nan dB", "a SNR: inf dB", "Resolver passed with 1,,2. FPS", *"\n\r" * 20]
LOGS = st.builds(
    lambda pieces, encoding: "".join(pieces).encode(encoding),
    st.lists(st.sampled_from(PIECES), max_size=30),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(LOGS | st.binary(), st.lists(st.floats(0, 1), max_size=8), st.booleans())
def test_any_bytes_in_any_chunks_give_one_result(data, shares, failed):
    cuts = sorted([1, 3, *(int(share * len(data)) for share in shares)])
    chunks = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    found = explained(data, failed=failed)
    assert explained(*chunks, failed=failed) == found
    assert json.loads(json.dumps(asdict(found), allow_nan=False))["summary"]


def test_every_pattern_names_a_known_kind():
    assert {p.name for p in PATTERNS if p.signal in ("clue", "verdict")} <= {*KINDS, *CAUSES, None}


@pytest.mark.parametrize("name", KINDS)
def test_advice_uses_only_real_commands(name):
    advice = "\n".join(KINDS[name].advice)
    assert advice
    for call in re.findall(r"\w+\([^()]*\)", advice):
        assert check_script(call, name, None) == []
    assert set(re.findall(r"\w+_param\b", advice)) <= set(COMMANDS)
    assert set(re.findall(r"`autotune (\w+)", advice)) <= {"check", "inspect", "measure", "resume"}


def test_a_stopped_or_killed_run_is_never_permanent():
    passing = ("timeout", "stalled", "interrupted", "killed_silently", "environment", "unknown")
    assert not any(KINDS[name].repeats for name in passing)
