import tempfile
from pathlib import Path

import onnx
import pytest

from autotune.builder.compilers.registry import DFC, PREVIEW
from autotune.builder.config.loader import load_search
from autotune.builder.context import Installation
from autotune.preflight.resolve import resolve
from tests import graphs
from tests.project import Project


@pytest.fixture
def user(tmp_path, photos):
    """A project without a DFC, which takes a while to set up."""
    onnx.save(graphs.yolov8(), tmp_path / "model.onnx")
    (tmp_path / "photos").symlink_to(photos)
    return Project(tmp_path, None)


@pytest.fixture
def draft(user):
    """Resolves `lines` after a model, an arch and a calibration entry, which are lines 1 to 3."""

    def spec(lines="", *, model=None, calibration="photos", script=None, preview=False, name="model.onnx"):
        if model:
            onnx.save(model, user.folder / name)
        if script is not None:
            (user.folder / "base.alls").write_text(script)
            lines += "\nscript: base.alls"
        path = user.folder / "search.yaml"
        path.write_text(f"model: {name}\narch: hailo8l\ncalibration: {calibration}\n{lines}\n")
        with tempfile.TemporaryDirectory() as scratch:
            compiler = PREVIEW if preview else DFC
            resolved = resolve(*load_search(path), Path(scratch), compiler, lambda: Installation("3.33.1"))
        return resolved.spec, " ".join(finding.message for finding in resolved.findings)

    return spec
