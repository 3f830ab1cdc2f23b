"""The demo with seeded weights in place of the download."""

import re

import numpy as np
import pytest

from autotune.app.demo import demo
from autotune.search.results.ranking import read_ranking
from tests.project import Project

pytest.importorskip("sklearn")
hub = pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.numpy")


def narrow_mobilenet_weights(width=32):
    """One block of each kind."""
    random, weights = np.random.default_rng(0), {}

    def add(conv, norm=None, inputs=width, side=1):
        weights[f"{conv}.weight"] = random.normal(0, (2 / inputs) ** 0.5 / side, (width, inputs, side, side))
        weights[f"{conv}.bias"] = np.zeros(width)
        for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{name}"] = np.full(width, value)

    add("conv_stem", "bn1", 3, 3)
    add("blocks.0.0.conv_dw", "blocks.0.0.bn1", 1, 3)
    add("blocks.0.0.conv_pw", "blocks.0.0.bn2")
    add("blocks.2.1.conv_pw", "blocks.2.1.bn1")
    add("blocks.2.1.conv_dw", "blocks.2.1.bn2", 1, 5)
    add("blocks.2.1.conv_pwl", "blocks.2.1.bn3")
    add("blocks.5.0.conv", "blocks.5.0.bn1")
    for conv in ("blocks.2.1.se.conv_reduce", "blocks.2.1.se.conv_expand", "conv_head"):
        add(conv)
    weights |= {"classifier.weight": random.normal(size=(10, width)), "classifier.bias": np.zeros(10)}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def test_the_demo_searches_on_labelled_digits_and_runs_its_export(tmp_path, monkeypatch):
    safetensors.save_file(narrow_mobilenet_weights(), tmp_path / "model.safetensors")
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, file: tmp_path / file)
    monkeypatch.setattr(demo, "_SIDES", (32,))
    monkeypatch.setattr(
        demo,
        "_SEARCH",
        re.sub(r"\[128x128.*", "[32x32]", demo._SEARCH) + "remedies: off\ngoal: {{min_accuracy_kept: 0.1}}",
    )
    result = Project(tmp_path, None).cli("demo", "--preview", "--trials", 1, "--study", "my study.db")

    assert result.code == 0, result
    study, ranking = read_ranking(tmp_path / "my study.db")
    ending = result.out.rpartition("\n\n")[2]
    assert (study.spec.compiler, study.spec.accuracy.basis) == ("preview", "labels")
    assert ranking.winner.score.accuracy.scenes >= 512
    assert ending.startswith("Winner of the preview: trial 0. No HEF was built.")
    assert "rough estimate" in ending and "infer.py" in ending
    assert (tmp_path / re.search(r"Report +(.*)", ending)[1]).is_file()
    assert "autotune run best.onnx" in ending
    assert len(ending.splitlines()) <= 8


def test_a_failed_download_is_explained_and_leaves_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    result = Project(tmp_path, None).cli("demo", "--preview")
    assert (result.code, "(no route)" in result.err, list(tmp_path.iterdir())) == (2, True, [])
