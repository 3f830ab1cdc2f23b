"""Checking a study's winner on the chip. When it fails, the next contender is the winner."""

from __future__ import annotations

import threading
from collections import Counter

from autotune.device.chip_runner import find_python
from autotune.device.faults import DeviceError
from autotune.device.meter import Meter
from autotune.findings import Finding, Notify, Severity
from autotune.measurement.chip_check import TRIES, ChipChecker, new_check, with_obstacle
from autotune.render import on_chip
from autotune.study.goal import UNCHECKED
from autotune.study.ranking import RankedTrial, rank
from autotune.study.state import ChipCheck
from autotune.study.store import Store
from autotune.study.trial import TrialResult


class WinnerCheck:
    def __init__(self, store: Store, notify: Notify) -> None:
        self._store, self._study, self._notify = store, store.study, notify
        self._python: list[str] | None = None
        self._no_binding: DeviceError | None = None
        # This run's tries, by trial, HEF and whether it was to be scored.
        self._tries = Counter[tuple[int, str | None, bool]]()
        self._idle_at: object = None

    def try_again(self) -> None:
        """The cause of a mishap may be gone."""
        self._idle_at = None
        for key in list(self._tries):
            if (check := self._study.chip_checks.get(key[0])) and check.could_not_run:
                del self._tries[key]

    def due(self, meter: Meter, *, may_score: bool) -> tuple[TrialResult, bool] | None:
        """The next trial for the chip, and whether it is to be scored. Otherwise it is to be compared."""
        with self._store.lock:  # this is asked several times a second, and ranking is slow
            state = (may_score, len(self._study.measurements), list(self._study.trials.values()))
            if state == self._idle_at:
                return None
            ranking = rank(self._study)
        # As with a rejection, the device may have been fixed since an earlier run.
        rows = [
            row
            for row in ranking.rows
            if row is ranking.winner or row.chip_check == "failed" or UNCHECKED in row.misses
        ]
        rows = [row for row in rows if row.result.has_intact_hef(self._study.files)]
        for row in rows:
            if _is_open(row, meter) and self._may_try(row, score=False):
                return row.result, False
        for row in rows if may_score else ():
            is_unscored = row.chip_check == "passed" and row.chip and not row.chip.score
            if is_unscored and self._may_try(row, score=True):
                return row.result, True
        self._idle_at = state
        return None

    def _may_try(self, row: RankedTrial, *, score: bool) -> bool:
        most = TRIES if row.chip and row.chip.could_not_run else 1
        return self._tries[row.result.trial, row.result.hef_sha256, score] < most

    def check(self, meter: Meter, result: TrialResult, stop: threading.Event, *, score: bool) -> None:
        number, earlier = result.trial, self._study.chip_checks.get(result.trial)
        try:
            check = self._checked(meter, result, stop, score=score)
        except DeviceError as error:
            if error.fault.name != "no_binding":
                raise
            if self._no_binding is None:
                self._notify(Finding("warning", f"{error} FPS is still measured."))
            self._no_binding = error
            check = with_obstacle(earlier if score and earlier else new_check(meter, result, number), error)
        self._tries[number, result.hef_sha256, score] += 1
        # A try that could not tell does not undo what an earlier one found.
        if check.frames or not (earlier and earlier.frames and earlier.hef_hashes == check.hef_hashes):
            self._store.add_chip_check(check)
        if self._no_binding is None and not (check.could_not_run and check == earlier):
            severity: Severity = "warning" if check.mismatches or check.obstacle else "note"
            self._notify(Finding(severity, f"Trial {number}: {on_chip.outcome(check)}"))

    def _checked(self, meter: Meter, result: TrialResult, stop: threading.Event, *, score: bool) -> ChipCheck:
        study = self._study
        if self._no_binding:
            raise self._no_binding
        self._python = self._python or find_python(meter, stop)
        checker = ChipChecker(
            study.spec, study.files.absolute(), study.settings.limits, meter, self._python, stop
        )
        recipe = study.spec.recipe_for(result.params)[0]
        if not score:
            return checker.compare(recipe, result, result.trial)
        count = study.spec.held_out_count
        self._notify(Finding("note", f"Trial {result.trial}: scoring {count} samples on the chip."))
        return checker.with_score(study.chip_checks[result.trial], recipe, result)


def _is_open(row: RankedTrial, meter: Meter) -> bool:
    """Whether to compare it. A HEF that once changed its answer is not cleared by one steady run."""
    check = row.chip
    if check is None or check.setup != (meter.identity, meter.runtime):
        return True
    return row.chip_check != "passed" and not check.is_unsteady
