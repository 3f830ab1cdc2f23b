"""Could a compile be stopped once its best estimate so far cannot beat the leader? A replay of real logs.

A rule stops a compile when it has waited for its patience, and best x margin x allowance is under the leader.
The allowance is for a device that ranks differently. A stop is wrong if final x allowance reaches the leader.
Each model is judged with the smallest margin that is safe on the other models, times a safety factor.

Usage: python scripts/benchmark_early_stop.py LOGS [--allowance 1.25]
"""

import argparse
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.hailo.diagnosis.reader import LineSplitter, number_of, read_log, seconds_of, split_prefix

# How long a rule waits after an improvement, given the seconds from the start to that improvement.
PATIENCES = {
    "none": lambda _: 0,
    "1 min": lambda _: 60,
    "2 min": lambda _: 120,
    "4 min": lambda _: 240,
    "6 min": lambda _: 360,
    "10 min": lambda _: 600,
    "half the time so far": lambda seconds: seconds / 2,
    "the time so far": lambda seconds: seconds,
    "the search's end": lambda _: math.inf,
}
SAFETY_FACTORS = (1, 1.25)
LEADS = (1.3, 1.5, 2, 3)  # the leader, over the compile's final estimate
RESULT = re.compile(r"(?:Resolver passed .* with|^FPS:) ([\d.,]*\d)")


@dataclass
class Compile:
    name: str
    model: str = ""
    bests: list[tuple[float, float]] = field(default_factory=list)  # seconds and FPS of each improvement
    search_end: float = math.inf
    end: float = 0
    final: float | None = None
    is_max: bool = False

    def note(self, seconds, fps):
        if not self.bests or fps > self.bests[-1][1]:
            self.bests.append((seconds, fps))

    def chances(self, patience):
        """Each time at which the patience has run out, with the best estimate at that time."""
        untils = [seconds for seconds, _ in self.bests[1:]] + [self.end]
        for (seconds, fps), until in zip(self.bests, untils, strict=True):
            if (ready := max(seconds, min(seconds + patience(seconds), self.search_end))) < until:
                yield ready, fps

    def margin_needed(self, patience):
        return max([1, *(self.final / fps for _, fps in self.chances(patience))])

    def seconds_saved(self, patience, factor, leader):
        return next((self.end - at for at, fps in self.chances(patience) if fps * factor < leader), 0)


def read(path):
    """The whole compile and, under max, its search at each cap as if that were a compile of its own."""
    whole, caps = Compile(path.stem), []
    start = cap_start = candidate = None
    for line in LineSplitter().feed(path.read_bytes(), final=True).splitlines():
        stamp, message = split_prefix(line)
        if stamp:
            start = start or seconds_of(stamp)
            whole.end = seconds_of(stamp) - start
        whole.is_max |= "Performry Iteration" in message
        if "Finding the best partition" in message:
            cap_start = whole.end
            caps.append(Compile(f"{path.stem}, cap {len(caps) + 1}"))
        elif found := re.match(r"(\w+)_context_\d+ info", message):
            whole.model = found[1]
        elif message.startswith("Unikorn FPS: "):  # `Fast Unikorn FPS` is on another scale
            candidate = number_of(message.split()[-1])
        elif message == "Partition is Valid" and caps:
            whole.note(whole.end, candidate)
            caps[-1].note(whole.end - cap_start, candidate)
        elif "Applying selected partition" in message and caps:
            whole.search_end, caps[-1].search_end = whole.end, whole.end - cap_start
        elif found := RESULT.search(message):
            if caps:
                caps[-1].final, caps[-1].end = number_of(found[1]), whole.end - cap_start
            elif whole.is_max:
                whole.note(whole.end, number_of(found[1]))
    run = read_log(path).run
    whole.final = run.estimated_fps if run.succeeded else None
    if start is None or not whole.bests:
        return []
    finished = [replace(cap, model=whole.model) for cap in caps if whole.is_max and cap.final]
    return [whole, *finished]


def untimed_growth(path):
    """A console has no times, but its percentages give the last estimate over the first."""
    text = path.read_text(errors="replace")
    steps = re.findall(r"Performance improved by ([\d.,]+)%", text)
    return math.prod(1 + number_of(step) / 100 for step in steps) if steps else None


def list_compiles(compiles):
    for each in compiles:
        final = f"{each.final:.1f} FPS" if each.final else "no result"
        print(f"{each.name}{' (max)' * each.is_max}: {final} after {each.end:.0f} s")
        print("  seconds:FPS", *(f"{seconds:.0f}:{fps:.1f}" for seconds, fps in each.bests))
        if each.final:
            first, last = (each.final / each.bests[index][1] for index in (0, -1))
            print(f"  final over first {first:.2f}, over last {last:.3f}")
        else:
            print(f"  last over first {each.bests[-1][1] / each.bests[0][1]:.2f}")


def judge(compiles, allowance):
    total = sum(each.end for each in compiles)
    models = {each.model for each in compiles}
    print(f"\n{len(compiles)} searches of {len(models)} models. Allowance {allowance:g}.")
    print("Time saved is the share of these compiles' time, if the leader is so many times faster.")
    leads = "".join(f"{lead:>6g}x" for lead in LEADS)
    print(f"{'patience':<22}{'safety':>6}{'margins':>13}{'wrong':>6}{'worst':>7}{leads}")
    for name, patience in PATIENCES.items():
        for safety in SAFETY_FACTORS:
            margins = {
                model: safety * max(each.margin_needed(patience) for each in compiles if each.model != model)
                for model in models
            }

            def saved(each, lead, patience=patience, margins=margins):
                return each.seconds_saved(patience, margins[each.model] * allowance, each.final * lead)

            # A faster leader only stops more, so the fastest that could still lose stands for every leader.
            wrong = sum(saved(each, allowance) > 0 for each in compiles)
            worst = max(each.margin_needed(patience) / margins[each.model] for each in compiles)
            shares = "".join(f"{sum(saved(each, lead) for each in compiles) / total:>7.0%}" for lead in LEADS)
            span = f"{min(margins.values()):.2f}-{max(margins.values()):.2f}"
            print(f"{name:<22}{safety:>6g}{span:>13}{wrong:>6}{worst:>7.2f}{shares}")
    print("worst: the margin that a left-out search needed, over the one that it got")
    risk = 1 - 0.05 ** (1 / len(models))
    print(
        f"No wrong stop on {len(models)} models shows only that under {risk:.0%} would have one (95% sure)."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", type=Path, help="a folder of compiler logs")
    parser.add_argument("--allowance", type=float, default=1.25, help="an assumption; no source measures it")
    arguments = parser.parse_args()
    logs = {path: read(path) for path in sorted(arguments.logs.glob("*.log"))}
    compiles = [each for found in logs.values() for each in found]
    list_compiles(compiles)
    for path, found in logs.items():
        if not found and (growth := untimed_growth(path)):
            print(f"{path.stem} (no times): last over first {growth:.2f}")
    # A later cap can jump by any factor, so no rule is applied to a whole run of max.
    finished = [each for each in compiles if each.final and not each.is_max]
    if len({each.model for each in finished}) < 2:
        parser.error("leaving one model out needs finished core logs of two models or more")
    judge(finished, arguments.allowance)


if __name__ == "__main__":
    main()
