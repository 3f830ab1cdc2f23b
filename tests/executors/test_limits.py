"""A limit stops only the work that it is meant for."""

import os
import sys

import psutil
import pytest

from autotune.builder.config.schema import Limits
from autotune.builder.executors.process import StageLost, StageMonitor
from autotune.builder.stages.stage import Stage, StageProgress
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG
from autotune.hailo.sandbox.process import Exit, run_sandboxed

MINUTE, MB = 60, 1 << 20


def compile_for(minutes, folder, *, logs_until):
    """The monitor of a busy compile, and the minute in which it stops that compile, or None."""
    now = 0
    monitor = StageMonitor(Stage("compile", {}, {}), folder, Limits(), StageProgress(), lambda: now)
    for now in range(0, minutes * MINUTE, MINUTE):
        if now <= logs_until * MINUTE:
            with (folder / CONSOLE_LOG).open("a") as log:
                log.write("[info] Searching for a better partition...\n")
        if now >= monitor.hard_limit or not monitor.keep_going(now):
            return monitor, now // MINUTE
    return monitor, None


def test_a_compile_that_makes_progress_may_outlast_the_usual_limit(tmp_path):
    assert compile_for(200, tmp_path, logs_until=200)[1] is None


def test_a_late_compile_whose_logs_have_stopped_times_out(tmp_path):
    monitor, minute = compile_for(300, tmp_path, logs_until=130)

    failure = monitor.outcome(Exit("stopped", None, minute * MINUTE, 0)).failure

    assert (minute, failure.kind, failure.limit[0]) == (191, "timeout", "compile")


def test_a_compile_limit_that_the_user_set_is_hard(tmp_path):
    monitor = StageMonitor(Stage("compile", {}, {}), tmp_path, Limits(compile="2h"), StageProgress())
    assert monitor.hard_limit == 120 * MINUTE


def test_a_stage_that_was_suspended_past_its_limit_did_not_time_out(tmp_path):
    monitor = StageMonitor(Stage("compile", {}, {}), tmp_path, Limits(compile="2s"), StageProgress())

    ended = run_sandboxed(["/bin/sh", "-c", "kill -STOP $$"], tmp_path, env={}, seconds=2, memory=500 * MB)

    assert ended.ending == "timeout"
    with pytest.raises(StageLost):
        monitor.outcome(ended)


def test_the_pages_of_a_mapped_file_do_not_count_as_memory(tmp_path):
    mounts = [each for each in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(each.mountpoint)]
    if max(mounts, key=lambda each: len(each.mountpoint)).fstype == "tmpfs":
        pytest.skip("a file in tmpfs is memory")
    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", 120 * MB)
    code = (
        "import mmap, time; file = open('large'); pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ);"
        "pages[::4096]; time.sleep(1)"
    )

    ended = run_sandboxed([sys.executable, "-IS", "-c", code], tmp_path, env={}, seconds=60, memory=60 * MB)

    assert (ended.ending, ended.code) == ("exited", 0)
