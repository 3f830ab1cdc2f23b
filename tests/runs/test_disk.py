import os
import re
import shutil
import tempfile
from types import SimpleNamespace

from autotune.app import studies
from autotune.files import scratch_folder
from autotune.search.study.reader import read_study
from tests.runs.support import write_search


def left_over(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"left by a kill")
    os.utime(path, (0, 0))
    return path


def test_inputs_are_staged_beside_the_study_and_not_in_tmpdir(fresh, tmp_path, monkeypatch):
    small, move, staged = tmp_path / "small", studies.move_inputs, []
    small.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(small))
    monkeypatch.setattr(studies, "move_inputs", lambda *paths: (staged.append(paths[0]), move(*paths)))

    assert fresh.run("--trials", 1).code == 0

    assert [folder.parents[1] for folder in staged] == [fresh.folder]
    assert [*small.iterdir(), *fresh.folder.glob(".autotune-*")] == []


def test_a_full_disk_while_staging_is_reported_with_its_folder(fresh, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(studies, "resolve", full)

    refused = fresh.run()

    assert (refused.code, str(fresh.folder) in "".join(refused.err.split())) == (2, True)


def test_clean_removes_what_a_kill_left(finished):
    files = read_study(finished.study).files
    left = [
        left_over(path)
        for path in (
            finished.folder / ".autotune-abcd1234" / ".autotune-scratch",
            finished.folder / ".autotune-abcd1234" / "files" / "data.zip",
            finished.study.parent / ".autotune-0123456789ab.partial",
            files / ".0123456789ab.partial",
            next(files.glob("stages/optimize-*")) / "bias_correction_cache_0" / "conv1.npz",
        )
    ]

    assert finished.cli("clean", finished.study).code == 0

    assert [path for path in left if path.exists()] == []


def test_clean_spares_a_scratch_folder_in_use_and_the_users_own(finished):
    own = left_over(finished.folder / ".export-notes" / "todo.txt")
    with scratch_folder(finished.folder) as scratch:
        in_use = left_over(scratch / "model.hef")

        finished.cli("clean", finished.study)

        assert (own.exists(), in_use.exists()) == (True, True)


def checked(project):
    return " ".join(project.cli("check", "search.yaml", "--dfc-python", project.dfc.python).out.split())


def test_check_estimates_more_disk_for_larger_inputs(fresh):
    def gigabytes(resolution):
        write_search(fresh, optimization_level=1, resolution=resolution)
        return float(re.search(r"needs about ([\d.]+) GB", checked(fresh))[1])

    # Bias correction alone took 3.57 GB at 640x640 for 64 samples in a real log. Here are 16.
    assert gigabytes("native") < 0.2 < 1 < gigabytes("640x640") < 2


def test_check_warns_when_the_search_will_not_fit(fresh, monkeypatch):
    write_search(fresh, optimization_level=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))

    assert re.search(r"(?i)warning\W+Disk: .* Free some space", checked(fresh))
