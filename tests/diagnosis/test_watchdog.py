import os
import time

import pytest

from autotune.hailo.diagnosis.watchdog import CORE_LOG, Watchdog
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG
from autotune.hailo.sandbox.process import run_sandboxed

FAILED = "Iteration failed on: Failed to resolve prepost\n"
VALID = "Partition is Valid\n"


def write(path, text):
    with path.open("a") as log:
        log.write(text)


def minute_of_stop(dog, each_minute, minutes=range(120), cpu_share=1.0):
    for minute in minutes:
        if each_minute:
            write(dog.folder / CORE_LOG, each_minute)
        if dog.reason_to_stop(minute * 60, minute * 60 * cpu_share):
            return minute
    return None


@pytest.fixture
def dog(tmp_path):
    return Watchdog(tmp_path, 1800, 0)


@pytest.mark.parametrize(
    ("each_minute", "cpu_share", "stop"),
    [
        (FAILED, 1, 30),
        ("Searching (best: 0)\n", 1, 30),
        ("Searching (best: 0,5)\n", 1, None),
        ("Iteration #1 - Contexts: 2\n" + FAILED, 1, None),
        ("wording of a newer compiler\n", 0, None),
        ("", 1, None),
        ("", 0.001, 31),
    ],
)
def test_only_positive_evidence_stops_a_compile(dog, each_minute, cpu_share, stop):
    assert minute_of_stop(dog, each_minute, cpu_share=cpu_share) == stop


def test_a_count_of_failures_stops_nothing(dog):
    assert minute_of_stop(dog, FAILED * 100, range(29)) is None


@pytest.mark.parametrize("log", [CORE_LOG, CONSOLE_LOG])
def test_one_valid_partition_in_either_log_is_enough(dog, log):
    write(dog.folder / log, VALID)
    assert minute_of_stop(dog, FAILED) is None


def test_any_log_growing_is_life(dog):
    for minute in range(60):
        write(dog.folder / "acceleras.log", ".")
        assert dog.reason_to_stop(minute * 60, 0) is None


def test_lines_written_just_before_a_rotation_count(dog):
    minute_of_stop(dog, FAILED, range(5))
    write(dog.folder / CORE_LOG, VALID)
    (dog.folder / CORE_LOG).rename(dog.folder / "hailo_sdk.core.1.log")
    assert minute_of_stop(dog, FAILED * 10, range(5, 120)) is None


def test_lost_lines_restart_the_clock(dog):
    minute_of_stop(dog, FAILED, range(20))
    (dog.folder / CORE_LOG).write_text("")
    assert minute_of_stop(dog, FAILED, range(20, 120)) == 50


def test_progress_and_explanations(dog):
    write(dog.folder / CONSOLE_LOG, "loading\nCompilation failed with unexpected crash")
    dog.reason_to_stop(1, 1)
    assert dog.progress == "loading"
    assert [found.kind for found in dog.explanations(2, failed=True)] == ["compiler_crash", "unknown"]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (f"while :; do printf '{FAILED}' >>{CORE_LOG}; sleep 0.05; done", "every partition failed"),
        ("sleep 300", "no log growth"),
    ],
    ids=["failing", "lifeless"],
)
def test_a_real_process_is_stopped(tmp_path, script, reason):
    dog = Watchdog(tmp_path, 0.3, time.monotonic())

    def keep_going(cpu_seconds):
        found = dog.reason_to_stop(time.monotonic(), cpu_seconds)
        return reason not in (found or "")

    options = {"env": {"PATH": os.defpath}, "seconds": 60, "memory": 1 << 30, "keep_going": keep_going}
    assert run_sandboxed(["sh", "-c", script], tmp_path, **options).ending == "stopped"
