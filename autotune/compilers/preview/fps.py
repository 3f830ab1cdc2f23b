"""The preview's FPS: a curve fitted to the Hailo Model Zoo's published tables.

On model families left out of the fit it is typically off by 1.5 times, and one time in ten by 5 times.
It cannot tell script variants of one graph apart.
"""

from __future__ import annotations

from typing import NamedTuple


class _Fit(NamedTuple):
    most_in_one_context: float  # millions of parameters
    single: tuple[float, float, float]  # ms for each billion operations, each million inputs, and fixed
    several: tuple[float, float, float]
    reload: tuple[float, float]  # ms a batch for each million parameters, and fixed


_FITS = {
    "hailo8": _Fit(16.9, (0.0554, 1.03, 0.273), (0.116, 0, 0), (0.167, 0)),
    "hailo8l": _Fit(1.67, (0.167, 1.63, 0.355), (0.161, 1.83, 0.254), (0.221, 0.254)),
    "hailo10h": _Fit(7.19, (0.0902, 1.97, 0.321), (0.103, 1.34, 0), (0.0806, 0)),
}


def fitted_arch(arch: str) -> str:
    """The nearest chip that has a published table."""
    return arch if arch in _FITS else "hailo8" if arch == "hailo8r" else "hailo10h"


def rough_fps(arch: str, parameters: float, operations: float, input_values: float, batch_size: int) -> float:
    fit = _FITS[fitted_arch(arch)]
    fits_once = parameters / 1e6 <= fit.most_in_one_context
    per_operation, per_input, fixed = fit.single if fits_once else fit.several
    milliseconds = per_operation * operations / 1e9 + per_input * input_values / 1e6 + fixed
    if not fits_once:
        milliseconds += (fit.reload[0] * parameters / 1e6 + fit.reload[1]) / batch_size
    return 1000 / milliseconds
