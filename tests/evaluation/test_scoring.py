"""Matching the emulator's outputs, SNR, and the user's own metric."""

import sys

import numpy as np
import pytest

from autotune.builder.compilers.dfc.emulator import match_outputs
from autotune.builder.scoring.samples import Stacker
from autotune.builder.scoring.score_command import run_score_command
from autotune.builder.scoring.stage import SnrMeter
from autotune.errors import AutotuneError
from autotune.runtime.tasks.base import activated


def tensors(**shapes):
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def test_outputs_are_matched_whatever_their_order_layout_and_activation():
    expected = tensors(boxes=(1, 4, 4, 4), scores=(1, 4, 4, 4), flat=(1, 7, 20), logits=(1, 10))
    emulated = [
        activated(expected["scores"][0], "sigmoid").transpose(1, 2, 0),
        activated(expected["logits"][0], "softmax"),
        expected["flat"].transpose(0, 2, 1),
        expected["boxes"][0].transpose(1, 2, 0),
    ]
    matches = match_outputs(emulated, expected)
    found = [(match.index, match.activation) for match in matches.values()]
    assert found == [(3, "none"), (0, "sigmoid"), (2, "none"), (1, "softmax")]
    for name in ("boxes", "scores", "flat"):
        arranged = matches[name].arranged(emulated[matches[name].index])
        np.testing.assert_allclose(arranged, activated(expected[name], matches[name].activation), atol=1e-4)


def test_without_a_clear_match_the_documented_reading_stands():
    expected, emulated = tensors(a=(1, 3, 3, 3)), [np.ones((3, 3, 3))]
    match = match_outputs(emulated, expected)["a"]
    assert (match.axes, match.activation) == ((2, 0, 1), "none") and match.error > 0.5
    assert match_outputs([np.ones(5)], expected) is None


def test_snr_pools_samples_and_stays_finite():
    meter, ones = SnrMeter(), np.ones(4)
    meter.add("pooled", ones, ones)
    meter.add("pooled", ones, ones + 0.02**0.5)
    meter.add("exact", ones, ones)
    meter.add("ruined", ones, ones * np.nan)
    meter.add("silent", 0 * ones, ones)
    assert meter.decibels() == {"pooled": 20, "exact": 120, "ruined": -120}


@pytest.fixture
def score(tmp_path, tmp_path_factory, monkeypatch):
    stored = tmp_path_factory.mktemp("stored") / "arrays.npz"
    monkeypatch.chdir(tmp_path)

    def run(code, **arrays):
        (tmp_path / "my score.py").write_text(code)
        with Stacker() as stacker:
            stacker.save(stored, arrays)
        return run_score_command(f"'{sys.executable}' 'my score.py'", str(tmp_path), stored)

    return run


def test_the_command_gets_every_output_and_its_last_word_counts(score, tmp_path):
    code = "import sys, numpy\nprint('3 photos, mAP:', numpy.load(sys.argv[1])['file'].sum())"
    assert score(code, file=[0.25, 0.5]) == 0.75
    assert not list(tmp_path.glob("*.npz"))


@pytest.mark.parametrize(
    ("code", "said"),
    [("print(1); 1 / 0", "ZeroDivisionError"), ("print('nan')", "said: nan"), ("", "said: nothing")],
)
def test_a_command_without_a_number_is_quoted(score, code, said):
    with pytest.raises(AutotuneError, match=said):
        score(code)
