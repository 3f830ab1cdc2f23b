import gc
import os

import onnx
import pytest

from tests import graphs
from tests.project import Project
from tests.standins.dfc import StandinDfc


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the modules and tests


@pytest.fixture(autouse=True, scope="session")
def _plain_machine(tmp_path_factory):
    """Results must not depend on this machine's GPUs, images or terminal. Small models need one thread."""
    no_engine = f"unix://{tmp_path_factory.mktemp('engine')}/absent"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "CUDA_VISIBLE_DEVICES": "-1",
            "OPENBLAS_NUM_THREADS": "1",
            "COLUMNS": "80",
            "DOCKER_HOST": no_engine,
            "CONTAINER_HOST": no_engine,
            "XDG_STATE_HOME": str(tmp_path_factory.mktemp("state")),
        }.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    graphs.write_photos(folder, count=40)
    return folder


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, photos):
    def create(model=None):
        folder = tmp_path_factory.mktemp("project")
        onnx.save(model or graphs.yolov8(), folder / "model.onnx")
        os.symlink(photos, folder / "photos")
        return Project(folder, StandinDfc.create(folder / "dfc"))

    return create


@pytest.fixture
def project(new_project):
    return new_project()
