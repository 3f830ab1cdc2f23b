import os
from pathlib import Path

import pytest

from autotune.errors import AutotuneError
from autotune.files import remove_left_over, scratch_folder
from autotune.output.export.target import hashes_in, record_in, swap_in, write_record


def staged(folder, **files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    write_record(folder, hashes_in(folder))
    return folder


@pytest.fixture
def earlier(tmp_path):
    folder = staged(tmp_path / "release", **{"a": "old", "lib/b": "old", "gone/c": "old"})
    (folder / "mine").write_text("mine")
    return folder


def test_only_recorded_files_are_replaced_and_removed(earlier, tmp_path):
    swap_in(staged(tmp_path / "new", **{"a": "new", "lib/b": "new"}), earlier, force=True)

    assert set(hashes_in(earlier)) == {"a", "lib/b", "mine", "manifest.json"}
    assert ((earlier / "a").read_text(), (earlier / "gone").exists()) == ("new", False)
    assert not list(tmp_path.glob("release.*"))


def test_a_file_that_the_user_has_edited_is_kept_beside_it(earlier, tmp_path):
    (earlier / "a").write_text("edited")

    [said] = swap_in(staged(tmp_path / "new", a="new"), earlier, force=True)

    assert (tmp_path / "release.earlier" / "a").read_text() == "edited"
    assert "release.earlier" in said


@pytest.mark.parametrize("failing", range(4))
def test_a_swap_that_fails_at_any_step_leaves_the_folder_as_it_was(earlier, tmp_path, monkeypatch, failing):
    new, before, replace = (
        staged(tmp_path / "new", **{"a": "new", "d": "", "e/f": ""}),
        hashes_in(earlier),
        Path.replace,
    )
    left = iter(range(failing, -100, -1))

    def unreliable(source, target):
        if source.is_relative_to(new) and next(left) == 0:
            raise OSError("full")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(OSError, match="full"):
        swap_in(new, earlier, force=True)

    assert hashes_in(earlier) == before


def test_a_manifest_cannot_claim_files_outside_its_folder(earlier, tmp_path):
    (tmp_path / "other").write_text("mine")
    os.symlink(tmp_path, earlier / "link")
    write_record(earlier, {"../other": None, str(tmp_path / "other"): None, "link/other": None})

    assert set(record_in(earlier)) == {"manifest.json"}


def test_a_file_where_a_folder_must_go_is_in_the_way(tmp_path):
    (tmp_path / "release").mkdir()
    (tmp_path / "release" / "lib").write_text("mine")

    with pytest.raises(AutotuneError, match="did not write"):
        swap_in(staged(tmp_path / "new", **{"lib/b": "new"}), tmp_path / "release", force=True)


@pytest.mark.parametrize("name", [".export-20261231", ".autotune-build-20261231"])
def test_a_users_folder_is_never_taken_for_scratch(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "best.onnx").write_text("mine")

    with scratch_folder(tmp_path):
        assert remove_left_over(tmp_path) == 0

    assert [path.name for path in tmp_path.iterdir()] == [name]
