"""Hold each estimate of the accuracy kept, and the choice of the winner, against the truth from labels.

Usage: python -m scripts.benchmark_accuracy [estimates] [winners] [pictures]
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
from PIL import Image

from autotune.builder.scoring.score import Accuracy
from autotune.builder.scoring.stage import measure_with_labels
from autotune.data.metrics.base import Tallies, Tally, accuracy_kept
from autotune.data.metrics.measures import estimate_for
from autotune.data.metrics.pictures import against_interpolation
from autotune.model.runner import Runner
from autotune.runtime.tasks.base import AGREEMENT, Layout, TaskSpec
from autotune.runtime.tasks.similarity import Dense
from autotune.search.results.goal import safest_first
from scripts.answers import CASES, DATA, PRECISIONS, Case

MINIMUM = 0.95
USABLE = 0.75  # a variant under this is refused whatever its estimate
Variant = tuple[str, str]  # a size, and a precision or none for float


def variants_of(case: Case) -> list[Variant]:
    return [(case.sizes[size], precision) for size, precision in case.variants]


def tallies_of(case: Case, *, with_labels: bool):
    """The measure, and a tally for each variant and for each size in float."""
    truth = [labels for _, labels in case.samples]
    measure = measure_with_labels(case.task, truth) if with_labels else estimate_for(case.task)
    if not with_labels:
        views = zip(*(case.answers(case.sizes[0], "", view)[0] for view in measure.views), strict=True)
        truth = [measure.reference(each, labels.size) for each, labels in zip(views, truth, strict=True)]
    wanted = [*((size, "") for size in case.sizes), *variants_of(case)]
    return measure, {each: measure.tally(case.answers(*each)[0], truth) for each in wanted}


def kept(measure, tallies: dict[Variant, Tally], variant: Variant, against: str, weights) -> float:
    """The share that a variant keeps of the float model at the size `against`."""
    return measure.kept(Tallies(tallies[variant], tallies[against, ""], tallies[variant[0], ""]), weights)


def estimates(cases: list[Case], draws: int) -> None:
    errors, random = defaultdict(list), np.random.default_rng(0)
    for case in cases:
        both = [tallies_of(case, with_labels=known) for known in (True, False)]
        count, native = len(case.samples), case.sizes[0]
        group = f"{case.task}, {'tuned on' if case.is_for_tuning else 'not tuned on'}"
        for variant in [*((size, "") for size in case.sizes[1:]), *variants_of(case)]:
            against = variant[0] if variant[1] else native
            true, guess = (kept(*each, variant, against, np.ones(count)) for each in both)
            print(f"  {case.file:24} {' '.join(variant):38} true {true:.3f}  estimate {guess:.3f}")
            if true > USABLE:
                errors[group, "rounding" if variant[1] else "size"].append(guess - true)
            if (
                case.task == "classification"
                and (true := kept(*both[0], variant, native, np.ones(count))) > USABLE
            ):
                some = (np.bincount(random.choice(count, 128, False), minlength=count) for _ in range(draws))
                errors[group, "both, 128 photos"] += [
                    kept(*both[1], variant, native, each) - true for each in some
                ]
    for (group, cause), found in sorted(errors.items()):
        sizes = f"mean {np.abs(found).mean():.3f}, RMS {np.sqrt(np.square(found).mean()):.3f}"
        print(f"{group}; {cause}: {len(found)} values, error {sizes}, at most too high by {max(found):.3f}")


class Remembering:
    """A bootstrap draws the same weights for each variant, so the float model's values are computed once."""

    def __init__(self, measure) -> None:
        self.measure, self.known = measure, {}

    def kept(self, tallies: Tallies, weights) -> float:
        if (key := weights.tobytes()) not in self.known:
            self.known[key] = self.measure.value(tallies.native, weights)
        return self.measure.value(tallies.variant, weights) / (self.known[key] or np.nan)


def searches(case: Case, photos: int, draws: int) -> Iterator[dict[str, tuple]]:
    """Draw validation sets, and yield each rule's winner: its true accuracy, lost FPS and proof."""
    (measure, tallies), random = tallies_of(case, with_labels=True), np.random.default_rng(photos)
    count, native = len(case.samples), case.sizes[0]
    true = {each: kept(measure, tallies, each, native, np.ones(count)) for each in variants_of(case)}
    fps = {each: case.answers(*each)[1] for each in true if true[each] > USABLE}
    best = max((fps[each] for each in fps if true[each] >= MINIMUM), default=None)
    for _ in range(draws):
        drawn, rows, remembering = random.integers(count, size=photos), [], Remembering(measure)
        own = {each: Tally(tuple(tally.records[at] for at in drawn)) for each, tally in tallies.items()}
        for variant in fps:
            if kept(measure, own, variant, native, np.ones(photos)) >= MINIMUM:
                pair = Tallies(own[variant], own[native, ""], own[native, ""])
                value, interval = accuracy_kept(remembering, pair, range(photos))
                accuracy = Accuracy(kept=value, interval=interval, samples=photos, metrics={"": (0, 0)})
                rows.append(
                    SimpleNamespace(variant=variant, accuracy=accuracy, doubt=max(MINIMUM - interval[0], 0))
                )
        outcomes = {}
        for rule, among in (("by the value", rows), ("on evidence", rows and safest_first(rows)[0])):
            if row := max(among, key=lambda row: fps[row.variant], default=None):
                lost = max(1 - fps[row.variant] / best, 0) if best else np.nan
                outcomes[rule] = true[row.variant], lost, row.accuracy.is_proven_at(MINIMUM)
        yield outcomes


def winners(cases: list[Case], draws: int) -> None:
    for photos in (128, 256):
        for is_for_tuning in (True, False):
            own = [each for each in cases if each.is_for_tuning == is_for_tuning and len(each.sizes) > 1]
            found = [each for case in own for each in searches(case, photos, draws)]
            for rule in ("by the value", "on evidence"):
                true, lost, proven = np.array([each[rule] for each in found if rule in each], float).T
                print(
                    f"{photos} photos, {'tuned on' if is_for_tuning else 'not tuned on'}, {rule}: "
                    f"of {len(found)} searches, {len(true)} have a winner, "
                    f"{(true < MINIMUM).sum()} miss, "
                    f"{(true < MINIMUM - 0.02).sum()} by over 0.02. {int(proven.sum())} are proven, and "
                    f"{int(proven[true < MINIMUM].sum())} of those miss. "
                    f"FPS given up: {np.nanmean(lost):.1%}",
                    flush=True,
                )


def pictures(cases: list[Case], draws: int) -> None:
    """A super-resolution model, on photos that were shrunk to a third."""
    case = Case("espcn_x3.onnx", "dense", [], [])
    graph = case.graph("224x224")
    files = sorted(DATA.glob("imagenet/photos/*.jpg"))[:8] + sorted(DATA.glob("coco/images/*/*.jpg"))[:16]
    wanted = [Image.open(file).convert("L").resize((672, 672), Image.Resampling.LANCZOS) for file in files]
    small = [
        np.asarray(each.resize((224, 224), Image.Resampling.BICUBIC), np.float32) / 255 for each in wanted
    ]
    inputs, whole = [{graph.inputs[0]: each[None, None]} for each in small], (0, 0, 224, 224)
    case.inputs = lambda graph, count: ((each, whole) for each in inputs)
    task = Dense(TaskSpec(Layout("dense", tuple(graph.outputs)), 0, 0))
    runs = {
        name: case.quantized(graph, dict(PRECISIONS[name]))[0]
        for name in PRECISIONS
        if "bits" in name[-5:] and "stem" not in name
    }
    outputs = {
        name: [run(each) for each in inputs] for name, run in {"float": Runner(graph.whole()), **runs}.items()
    }
    enlarged = (cv2.resize(each, (672, 672), interpolation=cv2.INTER_CUBIC) for each in small)
    outputs["bicubic"] = [{graph.outputs[0]: each[None, None]} for each in enlarged]
    decoded = {
        name: [task.decode(each, graph.size, whole) for each in found] for name, found in outputs.items()
    }
    for name, found in outputs.items():
        pairs = zip(found, wanted, strict=True)
        error = np.mean(
            [np.square(each[graph.outputs[0]] - np.asarray(true) / 255).mean() for each, true in pairs]
        )
        cosine = task.score(decoded[name], decoded["float"])[AGREEMENT]
        plain = against_interpolation(
            decoded[name], decoded["float"], [(each[..., None], whole) for each in small]
        )
        print(
            f"{name:14} PSNR {-10 * np.log10(error):.2f} dB  "
            f"cosine {cosine:.4f}  agreement {min(cosine, plain):.3f}"
        )


def main() -> None:
    parts = {each.__name__: each for each in (estimates, winners, pictures)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--models", nargs="*", default=[case.file for case in CASES])
    parser.add_argument("--cache", type=Path, default=Case.cache, help="the folder for the models' answers")
    options = parser.parse_args()
    if not DATA.is_dir():
        sys.exit(f"This benchmark needs the reference data in {DATA}.")
    for case in CASES:
        case.cache = options.cache
    for name in options.parts:
        parts[name]([case for case in CASES if case.file in options.models], options.draws)


if __name__ == "__main__":
    main()
