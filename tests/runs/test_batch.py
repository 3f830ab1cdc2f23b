import os
import signal
from pathlib import Path

import pytest

from autotune.api import batch as batch_module
from autotune.study.reader import read_study
from autotune.study.state import StopReason
from tests.runs.support import small_project, write_search

HOUR = 3600


@pytest.fixture
def batch(tmp_path, monkeypatch):
    """Runs previews whose sessions only pretend: each needs so many hours, or does something else."""
    project = small_project(tmp_path)

    def run(needs, *arguments):
        shares = []

        class Session:
            def __init__(self, store, listener, meter, seconds, sampler):
                self.store, self.name, self.seconds = store, store.study.path.parent.name, seconds

            def run(self):
                shares.append((self.name, round(self.seconds / HOUR, 2)))
                settings, need = self.store.study.settings, needs[self.name]
                total = need() if callable(need) else need * HOUR
                settings.spent = min(total, settings.spent + self.seconds)
                self.store.save_settings()
                self.store.save_stop_reason(
                    StopReason(code="space" if settings.spent == total else "time", message="")
                )
                return self.store.study.stop_reason

        monkeypatch.setattr(batch_module, "Session", Session)
        monkeypatch.setattr(batch_module, "write_report", lambda study: None)
        for name in needs:
            write_search(project, f"{name}.yaml")
        start = ["run", *(f"{name}.yaml" for name in needs), "--preview", "--study", "out", "--hours", 12]
        return project.cli(*(arguments or start)), shares

    return run


def test_unused_time_is_passed_on_until_none_is_left(batch):
    needs = {"a": 99, "b": 4.5, "c": 1}

    _, shares = batch(needs)
    assert shares == [("a", 4), ("b", 4), ("c", 4), ("a", 1.5), ("b", 1.5), ("a", 1)]

    # Finished searches go first, so that the other one gets its time in one piece.
    _, shares = batch({"a": 99, "b": 0, "c": 0}, "resume", "out", "out/a", "--hours", 6)
    assert shares == [("b", 2), ("c", 3), ("a", 6)]


@pytest.mark.parametrize(
    ("fail", "said"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (Path("gone").read_text, "Check the path")],
    ids=["bug", "disk fault"],
)
def test_a_batch_outlives_a_fault_in_its_searches(batch, tmp_path, fail, said):
    result, shares = batch({"a": fail, "b": fail, "c": 1})

    assert shares == [("a", 4), ("b", 6), ("c", 12)]
    assert (result.code, said in result.err, "Summary" in result.out) == (2, True, True)
    codes = [read_study(tmp_path / "out" / name).stop_reason.code for name in "abc"]
    assert codes == ["fault", "fault", "space"]


def test_a_stop_ends_the_whole_batch_and_no_member_looks_crashed(batch, tmp_path):
    result, shares = batch({"a": lambda: os.kill(os.getpid(), signal.SIGTERM) or 0, "b": 1})

    assert (result.code, shares) == (130, [("a", 6)])
    assert "autotune resume out" in result.out
    assert read_study(tmp_path / "out" / "b").stop_reason.code == "interrupted"


def test_a_real_batch_leaves_out_a_broken_file_and_resumes(tmp_path):
    project = small_project(tmp_path)
    write_search(project, "good.yaml", compression_level=[0, 1])
    (tmp_path / "broken.yaml").write_text("model: absent.onnx\n")

    first = project.cli("run", "broken.yaml", "good.yaml", "--preview", "--study", "out", "--trials", 1)
    assert first.code == 2
    assert "broken.yaml: did not start" in first.out.partition("Summary")[2]
    assert "holds several studies" in project.cli("rank", "out").err

    assert project.cli("resume", "out", "--trials", 2).code == 0
    assert [result.status for result in read_study(tmp_path / "out" / "good").trials.values()] == [
        "ok",
        "ok",
    ]
