import json
import os
import shutil
import signal
from pathlib import Path

import onnx
import pytest
import yaml

import autotune
from autotune.app import batch as batch_module
from autotune.app.studies import member_names
from autotune.builder.compilers import preview as preview
from autotune.search.study.reader import read_study
from autotune.search.study.spec import StopReason
from tests import graphs
from tests.labelled import write_set
from tests.runs.support import small_project, write_search

HOUR = 3600


@pytest.fixture
def batch(tmp_path, monkeypatch):
    """Runs previews whose sessions only pretend: each needs so many hours, or does something else."""
    project = small_project(tmp_path)

    def run(needs, *arguments):
        shares = []

        class Session:
            def __init__(self, store, listener, meter, turn, sampler):
                self.store, self.name, self.seconds = store, store.study.path.parent.name, turn.share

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
            search = project.folder / f"{name}.yaml"  # with a goal of its own, so that they are no rivals
            search.write_text(search.read_text().replace("min_agreement: 0", f"min_agreement: 0.{ord(name)}"))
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
    assert (result.code, said in result.err, "To continue the whole batch" in result.out) == (2, True, True)
    codes = [read_study(tmp_path / "out" / name).stop_reason.code for name in "abc"]
    assert codes == ["fault", "fault", "space"]


def test_a_member_that_was_waiting_when_its_batch_died_says_so(batch, tmp_path):
    def die():
        shutil.copytree(tmp_path / "out" / "b", tmp_path / "left")  # as a kill would leave it
        return 0

    batch({"a": die, "b": 1})
    said = batch({}, "status", "left")[0].out

    assert ("It was killed" in said, "waits" in said, "autotune resume" in said) == (True, False, True)
    assert batch({}, "report", "left", "-o", "left.html")[0].code == 0
    assert "waits for its turn" not in (tmp_path / "left.html").read_text()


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
    assert "broken.yaml" in first.out.partition("did not start")[2]
    assert "holds several studies" in project.cli("show", "out", 0).err
    assert "broken.yaml" in project.cli("rank", "out").out.partition("never started")[2]

    assert project.cli("clean", "out").code == 0
    assert project.cli("resume", "out", "--trials", 2).code == 0
    assert [result.status for result in read_study(tmp_path / "out" / "good").trials.values()] == [
        "ok",
        "ok",
    ]


def test_files_of_one_name_are_told_apart_by_the_folders_that_differ():
    paths = ["runs/n/weights/best.onnx", "runs/s/weights/best.onnx", "last.onnx", "a/x.yaml", "a/old/x.yaml"]

    assert list(member_names([*map(Path, paths)]).values()) == ["n-best", "s-best", "last", "x", "old-x"]


def test_two_models_on_two_chips_from_the_run_to_the_export(new_project):
    project = new_project()
    for name, model in {"v8": graphs.yolov8(), "v5": graphs.yolov5()}.items():
        (project.folder / name).mkdir()
        onnx.save(model, project.folder / name / "best.onnx")
    data, out = write_set(project.folder / "set", train=4, val=8), project.folder / "out"
    flags = ["--calib", data, "--preview", "--trials", 1, "--resolution", "native", "--maximize", "accuracy"]

    ended = project.cli(
        "run",
        "v8/best.onnx",
        "v5/best.onnx",
        "--arch",
        "Hailo 8,",
        "hailo8l",
        "--arch=HAILO8",
        "--study",
        out,
        *flags,
    )

    assert ended.code == 0
    assert "autotune export" in ended.out.partition("Best on hailo8l:")[2]
    table = autotune.results(out, arch="hailo8l")
    assert (sorted(table.model), list(table["rank"])) == (["v5-best", "v8-best"], [1, 2])
    assert table.metric_value.is_monotonic_decreasing
    first, second = (read_study(out / f"v8-best-{arch}") for arch in ("hailo8", "hailo8l"))
    assert {run.cached for run in second.trials[0].stages} == {True}
    assert False in {run.cached for run in first.trials[0].stages}
    assert first.spec.goal.min_accuracy_kept is None
    assert "at least 0.95" in project.cli("rank", first.path, "--maximize", "fps").out
    assert 'href="v5-best-hailo8/report.html"' in (out / "report.html").read_text()
    assert "--arch hailo8 or --arch hailo8l" in project.cli("export", out).err
    assert str(out / "v5-best-hailo8") in project.cli("export", out, "--trial", 0).err
    assert "Choose from: hailo8, hailo8l" in project.cli("rank", out, "--arch", "hailo10h").err
    assert project.cli("export", out, "--arch", "hailo8l", "--min-fps", "1e9").code == 1
    winner = autotune.export(out, project.folder / "winner", arch="hailo8l")
    assert json.loads((winner / "manifest.json").read_text())["fps"] == table.fps[0]
    assert 0 < yaml.safe_load((winner / "recipe.yaml").read_text())["goal"]["min_accuracy_kept"] <= 0.95
    assert "Name one chip" in project.cli("check", "--arch", "hailo8,hailo8l").err


@pytest.mark.slow
def test_a_device_measures_only_the_studies_of_its_own_chip(fresh, device):
    batch = fresh.study.with_suffix("")

    def sources():
        return dict(autotune.results(batch)[["arch", "fps_source"]].values)

    device.configure(arch="hailo8")
    ended = fresh.run("--arch", "hailo8,hailo8l,hailo10h", "--device", "local", "--trials", 1)

    assert "for hailo10h is left out: DFC 3.33.1" in ended.out
    assert ended.out.count("the FPS for hailo8l are the compiler's estimates") == 1
    assert sources() == {"hailo8": "device", "hailo8l": "compiler"}
    assert fresh.cli("resume", batch, "--device", "local").code == 0
    assert not read_study(batch / "search-hailo8l").measurements

    device.configure(arch="hailo8l")
    assert "it measures nothing for hailo8." in fresh.cli("measure", batch, "--device", "local").out
    assert sources() == {"hailo8": "device", "hailo8l": "device"}
