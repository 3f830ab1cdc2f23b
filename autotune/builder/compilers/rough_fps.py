"""A rough FPS without a compiler, from the figures that Hailo publishes for its Model Zoo.

The nearest models of the same kind say whether it fits one context. A curve for that regime gives the time
of a frame, and the same models correct the curve. docs/benchmarks.md has the error on models left out.
"""

import csv
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autotune.builder.result import USUAL_DOUBT
from autotune.model.workload import Workload
from autotune.samplers.gaussian_process import Floats

_DOUBT_OF_A_MATCH = 1.3
_MATCH = 0.85  # the likeness from which a Zoo model counts as the same network
_FLAT = 1.1  # one context gains less than this from a batch
_SCALES = np.array([1.5, 3, 3])  # of the logarithms of parameters, operations a value, and input values
_MOST_CORRECTION = 0.7  # by one model, as a logarithm
_TRANSFORMERS = ("transformer", "hybrid")
_FIRST_GUESS = np.log([0.06, 0.6, 0.24, 0.09, 0.5, 0.5, 0.14, 4, 0.2, 2, 0.2, 8])


class Published(NamedTuple):
    model: str
    family: str
    workload: Workload
    fps: float
    fps_at_8: float


class RoughFps(NamedTuple):
    fps: float
    doubt: float
    fits_one_context: bool


def published(arch: str) -> list[Published]:
    """For this chip, or the nearest one that has a table."""
    chip = {"hailo8": "hailo8", "hailo8r": "hailo8", "hailo8l": "hailo8l"}.get(arch, "hailo10h")
    lines = Path(__file__).with_name("zoo_fps.csv").read_text().splitlines()
    units = {"parameters": 1e6, "operations": 1e9, "inputs": 1e6}
    return [
        Published(
            row["model"],
            row["family"],
            Workload(row["kind"], *(float(row[name]) * unit for name, unit in units.items())),
            float(row[chip]),
            float(row[f"{chip}_batch8"]),
        )
        for row in csv.DictReader(line for line in lines if not line.startswith("#"))
        if row[chip]
    ]


class _Table:
    def __init__(self, workloads: Sequence[Workload]) -> None:
        sizes = np.array([(each.parameters, each.operations, each.inputs) for each in workloads], float)
        self.parameters, self.operations, self.inputs = (sizes.clip(1) / [1e6, 1e9, 1e6]).T
        self.kinds = np.array([each.kind for each in workloads])
        self.is_transformer = np.isin(self.kinds, _TRANSFORMERS)
        self.attends = self.is_transformer | (self.kinds == "detector_with_attention")
        self.places = np.log([self.parameters, self.operations / self.inputs, self.inputs]).T / _SCALES

    def likeness(self, other: "_Table", across_kinds: float) -> Floats:
        distance = np.linalg.norm(self.places[:, None] - other.places, axis=2)
        close = np.exp(-distance) * (self.kinds[:, None] == other.kinds)
        return np.asarray(
            close + across_kinds * np.exp(-distance / 2) * (self.attends[:, None] == other.attends)
        )

    def log_fps(self, curve: Floats, is_single: Floats | bool, batch_size: int) -> Floats:
        """With several contexts, the weights are loaded once for each batch."""
        c, operations, inputs = np.exp(curve), self.operations, self.inputs
        single = c[0] * operations + c[1] * inputs + c[2]
        several = c[3] * operations + c[4] * inputs + c[5] + (c[6] * self.parameters + c[7]) / batch_size
        attending = c[8] * operations + c[4] * inputs + c[9] + (c[10] * self.parameters + c[11]) / batch_size
        milliseconds = np.where(is_single, single, np.where(self.is_transformer, attending, several))
        return np.asarray(np.log(1000 / milliseconds))


def _at_batch_size(size: int, at_1: float, at_8: float) -> float:
    """The Zoo publishes only these two."""
    return float(np.interp(-1 / size, [-1, -1 / 8], [at_1, at_8]))


class Estimator:
    def __init__(self, rows: Sequence[Published]) -> None:
        from scipy.optimize import least_squares  # slow to import

        self._zoo = zoo = _Table([row.workload for row in rows])
        self._log_fps = dict(zip((1, 8), np.log([(row.fps, row.fps_at_8) for row in rows]).T, strict=True))
        self._is_single = self._log_fps[8] - self._log_fps[1] < np.log(_FLAT)
        self._curve = least_squares(self._errors, _FIRST_GUESS, loss="soft_l1", f_scale=0.3, ftol=1e-4).x
        self._votes = np.linalg.solve(zoo.likeness(zoo, 1) + 0.3 * np.eye(len(rows)), 2 * self._is_single - 1)

    def _errors(self, curve: Floats) -> Floats:
        known = self._log_fps.items()
        return np.concatenate([fps - self._zoo.log_fps(curve, self._is_single, size) for size, fps in known])

    def estimate(self, model: Workload, variant: Workload, batch_size: int) -> RoughFps:
        """Only the curve tells a model's variants apart, so less work never looks slower."""
        ours, built, zoo = _Table([model]), _Table([variant]), self._zoo
        is_single = bool(ours.likeness(zoo, 1)[0] @ self._votes > 0)
        peers = self._is_single == is_single
        among = zoo.likeness(zoo, 0.5)[np.ix_(peers, peers)] + 0.1 * np.eye(peers.sum())
        errors = self._errors(self._curve).reshape(2, -1)[:, peers].clip(-_MOST_CORRECTION, _MOST_CORRECTION)
        at_1, at_8 = errors @ np.linalg.solve(among, ours.likeness(zoo, 0.5)[0, peers])
        correction = at_1 if is_single else _at_batch_size(batch_size, at_1, at_8)
        fps = float(np.exp(built.log_fps(self._curve, is_single, batch_size)[0] + correction))
        if (likeness := built.likeness(zoo, 0)[0]).max() <= _MATCH:
            return RoughFps(fps, USUAL_DOUBT, is_single)
        # The range must hold what Hailo publishes for that model, which the curve can miss by far.
        known = [self._log_fps[size][likeness.argmax()] for size in (1, 8)]
        gap = np.exp(abs(np.log(fps) - _at_batch_size(batch_size, *known)))
        return RoughFps(fps, max(_DOUBT_OF_A_MATCH, 1.1 * float(gap)), is_single)


@cache
def estimator(arch: str) -> Estimator:
    return Estimator(published(arch))
