"""The demo with seeded weights in place of the download."""

import numpy as np
import pytest

from autotune.demo import resnet
from autotune.study.reader import read_study
from tests.project import Project

data = pytest.importorskip("skimage.data")
hub = pytest.importorskip("huggingface_hub")


def narrow_resnet18_weights(width=8):
    random, weights = np.random.default_rng(0), {}

    def add(conv, norm, inputs, side):
        weights[f"{conv}.weight"] = random.normal(0, (2 / inputs) ** 0.5 / side, (width, inputs, side, side))
        for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{name}"] = np.full(width, value)

    add("conv1", "bn1", 3, 7)
    for layer in (1, 2, 3, 4):
        add(f"layer{layer}.0.downsample.0", f"layer{layer}.0.downsample.1", width, 1)
        for block in (f"layer{layer}.0", f"layer{layer}.1"):
            add(f"{block}.conv1", f"{block}.bn1", width, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, 3)
    weights |= {"fc.weight": random.normal(size=(1000, width)), "fc.bias": np.zeros(1000)}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def test_the_demo_searches_and_says_what_to_type_next(tmp_path, monkeypatch):
    monkeypatch.setattr(resnet, "_download_weights", narrow_resnet18_weights)
    monkeypatch.setattr(resnet, "_CROPS_EACH", 3)
    result = Project(tmp_path, None).cli("demo", "--preview", "--trials", 1)
    assert result.code == 0, result
    assert all(
        part in result.out for part in ("Winner: trial 0", "autotune export", "autotune run best.onnx")
    )
    [folder] = (tmp_path / "results").iterdir()
    assert read_study(folder).spec.compiler == "preview"
    assert (folder / "report.html").is_file()


def test_a_failed_download_is_explained_and_leaves_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    result = Project(tmp_path, None).cli("demo", "--preview")
    assert (result.code, "(no route)" in result.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("photo", resnet._PHOTOS)
def test_scikit_image_documents_each_photo_as_free(photo):
    notes = getattr(data, photo.partition(".")[0]).__doc__
    assert "CC0" in notes or "public domain" in notes
