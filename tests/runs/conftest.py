import shutil

import pytest

from tests.project import Project
from tests.runs.support import small_project
from tests.standins.device import StandinDevice
from tests.standins.dfc import StandinDfc


@pytest.fixture(scope="session")
def first_trial(tmp_path_factory):
    """One trial of three variants. Tests use `finished` or `fresh`, which save them its stages."""
    project = small_project(tmp_path_factory.mktemp("first"), max_utilization=["default", 0.8, 0.9])
    assert project.run("--trials", 1).code == 0
    return project


@pytest.fixture
def fresh(first_trial, tmp_path):
    """The same files with no study. `run` reuses the first trial's stages."""
    folder = tmp_path / "project"
    shutil.copytree(first_trial.folder, folder, ignore=shutil.ignore_patterns("dfc", "out"))
    return Project(folder, StandinDfc.create(folder / "dfc"), reuse=first_trial.study)


@pytest.fixture
def finished(first_trial, fresh):
    """A copy of that study."""
    shutil.copytree(first_trial.study.parent, fresh.study.parent)
    return fresh


@pytest.fixture
def device(tmp_path, monkeypatch):
    device = StandinDevice.create(tmp_path / "device", arch="hailo8l")
    monkeypatch.setenv("PATH", str(device.bin), prepend=":")
    return device
