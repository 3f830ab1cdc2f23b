"""Checking a study's winner on the chip. When it fails, the next contender is the winner."""

import threading
from collections import Counter
from concurrent.futures import Future

from autotune.builder.builder import Builder
from autotune.builder.chip.check import TRIES, ChipChecker, new_check, with_obstacle
from autotune.builder.result import ChipCheck
from autotune.builder.stages.stage import StageProgress
from autotune.findings import Finding, Notify
from autotune.hailo.device.faults import PYTHON_FAULTS, DeviceError
from autotune.hailo.device.meter import Meter
from autotune.hailo.device.remote_hef import find_python
from autotune.search.results.goal import UNCHECKED
from autotune.search.results.ranking import RankedTrial, rank
from autotune.search.study.store import Store
from autotune.search.study.trial import TrialResult
from autotune.search.work import Work


class WinnerCheck:
    def __init__(self, store: Store, notify: Notify, stop: threading.Event) -> None:
        self._store, self._study, self._notify, self._stop = store, store.study, notify, stop
        self._has_named_binding = False
        self._tries = Counter[tuple[int, str, bool]]()  # of this run, by trial, HEF and whether to score

    def try_again(self) -> None:
        """The cause of a mishap may be gone."""
        for key in list(self._tries):
            if (check := self._study.chip_checks.get(key[0])) and check.could_not_run:
                del self._tries[key]

    def due(self, meter: Meter, *, may_score: bool) -> Work[ChipCheck] | None:
        ranking = rank(self._study, marks_front=False)
        # As with a rejection, the device may have been fixed since an earlier run.
        for row in ranking.rows:
            if not (row is ranking.winner or row.chip_check == "failed" or UNCHECKED in row.misses):
                continue
            if _is_open(row, meter) and self._may_try(row, score=False):
                return self._check(meter, row.result, score=False)
            is_unscored = row.chip_check == "passed" and row.chip and not row.chip.score
            if may_score and is_unscored and self._may_try(row, score=True):
                return self._check(meter, row.result, score=True)
        return None

    def _may_try(self, row: RankedTrial, *, score: bool) -> bool:
        result, most = row.result, TRIES if row.chip and row.chip.could_not_run else 1
        is_left = bool(result.hef) and self._tries[result.trial, result.hef_hashes[0], score] < most
        return is_left and result.has_intact_hef(self._study.files)

    def _check(self, meter: Meter, result: TrialResult, *, score: bool) -> Work[ChipCheck]:
        study, number, earlier = self._study, result.trial, self._study.chip_checks.get(result.trial)
        builder, result = Builder(study.spec, study.files, study.settings.limits), study.trials[number]
        so_far = earlier if score and earlier else new_check(meter, result, number)

        def run() -> ChipCheck:
            assert result.recipe
            checker = ChipChecker(builder, meter, find_python(meter, self._stop), self._stop)
            if score:
                return checker.with_score(so_far, result.recipe, result)
            return checker.compare(result.recipe, result, number)

        def finish(done: Future[ChipCheck]) -> None:
            try:
                check = done.result()
                if (check.mismatches or check.obstacle) and not (check.could_not_run and check == earlier):
                    self._notify(Finding("warning", f"Trial {number}: {check.outcome}"))
                elif check.score and check.score.accuracy:
                    self._notify(Finding("note", f"Trial {number} on the chip: {check.score.accuracy}"))
            except DeviceError as error:
                if error.fault.name not in PYTHON_FAULTS:
                    raise
                if not self._has_named_binding:
                    self._notify(Finding("warning", f"{error} FPS is still measured."))
                self._has_named_binding, check = True, with_obstacle(so_far, error)
            self._tries[number, result.hef_hashes[0], score] += 1
            # A try that could not tell does not undo what an earlier one found.
            if check.frames or not (earlier and earlier.frames and earlier.hef_hashes == check.hef_hashes):
                self._store.add_chip_check(check)

        return Work("check", number, run, finish, StageProgress(stage="score" if score else "compare"))


def _is_open(row: RankedTrial, meter: Meter) -> bool:
    """Whether to compare it. A HEF that once changed its answer is not cleared by one steady run."""
    check = row.chip
    if check is None or check.setup != (meter.identity, meter.runtime):
        return True
    return row.chip_check != "passed" and not check.is_unsteady
