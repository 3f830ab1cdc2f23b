"""Checking a study's winner on the chip. When it fails, the next contender is the winner."""

from __future__ import annotations

import threading

from autotune.device.chip_runner import find_python
from autotune.device.faults import DeviceError
from autotune.device.meter import Meter
from autotune.findings import Finding, Notify, Severity
from autotune.measurement.chip_check import ChipChecker
from autotune.render import on_chip
from autotune.study.goal import UNCHECKED
from autotune.study.ranking import RankedTrial, rank
from autotune.study.store import Store
from autotune.study.trial import TrialResult


class WinnerCheck:
    def __init__(self, store: Store, notify: Notify) -> None:
        self._store, self._study, self._notify = store, store.study, notify
        self._python: list[str] | None = None
        self._has_no_binding = False
        # What this run has tried, by trial and HEF.
        self._compared: set[tuple[int, str | None]] = set()
        self._scored: set[tuple[int, str | None]] = set()
        self._idle_at: object = None

    def due(self, meter: Meter, *, may_score: bool) -> tuple[TrialResult, bool] | None:
        """The next trial for the chip, and whether it is to be scored. Otherwise it is to be compared."""
        with self._store.lock:  # this is asked several times a second, and ranking is slow
            state = (may_score, len(self._study.measurements), list(self._study.trials.values()))
            if self._has_no_binding or state == self._idle_at:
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
            if (row.result.trial, row.result.hef_sha256) not in self._compared and _is_open(row, meter):
                return row.result, False
        for row in rows if may_score else ():
            is_unscored = row.chip_check == "passed" and row.chip and not row.chip.score
            if is_unscored and (row.result.trial, row.result.hef_sha256) not in self._scored:
                return row.result, True
        self._idle_at = state
        return None

    def check(self, meter: Meter, result: TrialResult, stop: threading.Event, *, score: bool) -> None:
        study, number = self._study, result.trial
        try:
            self._python = self._python or find_python(meter, stop)
        except DeviceError as error:
            if error.fault.name != "no_binding":
                raise
            self._has_no_binding = True
            self._notify(Finding("warning", f"{error} FPS is still measured."))
            return
        checker = ChipChecker(
            study.spec, study.files.absolute(), study.settings.limits, meter, self._python, stop
        )
        recipe = study.spec.recipe_for(result.params)[0]
        if score:
            count = study.spec.held_out_count
            self._notify(Finding("note", f"Trial {number}: scoring {count} samples on the chip."))
            check = checker.with_score(study.chip_checks[number], recipe, result)
        else:
            check = checker.compare(recipe, result, number)
        (self._scored if score else self._compared).add((number, result.hef_sha256))
        earlier = study.chip_checks.get(number)
        # A try that could not tell does not undo what an earlier one found.
        if check.frames or not (earlier and earlier.frames and earlier.hef_hashes == check.hef_hashes):
            self._store.add_chip_check(check)
        severity: Severity = "warning" if check.mismatches or check.obstacle else "note"
        self._notify(Finding(severity, f"Trial {number}: {on_chip.outcome(check)}"))


def _is_open(row: RankedTrial, meter: Meter) -> bool:
    """Whether to compare it. A HEF that once changed its answer is not cleared by one steady run."""
    check = row.chip
    if check is None or check.setup != (meter.identity, meter.runtime):
        return True
    return row.chip_check != "passed" and not check.is_unsteady
