"""The preview's FPS on Model Zoo rows that were left out of its fit: python -m scripts.benchmark_rough_fps"""

import numpy as np

from autotune.builder.compilers.rough_fps import Estimator, published


def left_out(arch, *, with_relatives):
    """The estimated and the published FPS of each row, without that network or without its whole family."""
    rows, pairs = published(arch), []
    key = (lambda row: row.workload) if with_relatives else (lambda row: row.family)
    for name in dict.fromkeys(map(key, rows)):
        tested, others = ([row for row in rows if (key(row) == name) == side] for side in (True, False))
        if not with_relatives or tested[0].family in {row.family for row in others}:
            estimator = Estimator(others)
            pairs += [(estimator.estimate(row.workload, row.workload, 1).fps, row.fps) for row in tested]
    return np.array(pairs).T


def errors(estimated, true):
    """The median and 80th percentile of the error, and the share of clear pairs in the right order."""
    faster, slower = np.nonzero(true[:, None] > 1.5 * true)
    factors = np.exp(np.abs(np.log(estimated / true)))
    return *np.percentile(factors, [50, 80]), np.mean(estimated[faster] > estimated[slower])


if __name__ == "__main__":
    print("| Chip | Left out | Median error | 80th percentile | Right order |")
    for arch in ("hailo8", "hailo8l", "hailo10h"):
        for name, with_relatives in (("the model", True), ("its family", False)):
            figures = errors(*left_out(arch, with_relatives=with_relatives))
            print(f"| {arch} | {name} |", " | ".join(f"{each:.2f}" for each in figures), "|", flush=True)
