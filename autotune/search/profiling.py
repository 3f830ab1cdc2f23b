"""A closer look at the contenders' speed: by batch size, in a program, and beside the user's own HEF."""

import statistics
import threading
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.builder.scoring.samples import DATA
from autotune.builder.stages.stage import StageProgress
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.files import scratch_folder
from autotune.hailo.device.application import PHOTO, time_export
from autotune.hailo.device.faults import PYTHON_FAULTS, DeviceError
from autotune.hailo.device.meter import Meter
from autotune.hailo.device.remote_hef import find_python
from autotune.runtime.frames import takes_one_photo
from autotune.search.results.goal import RUNS, best_batch, measure_frame
from autotune.search.results.ranking import SAME_PACE, RankedTrial, rank
from autotune.search.study.reader import Study
from autotune.search.study.spec import AppTiming, Profile
from autotune.search.study.store import Store
from autotune.search.study.trial import TrialResult
from autotune.search.work import Work

Exporter = Callable[[Study, int, Path], object]  # writes a trial to a folder
CONTENDERS = 3


class Profiler:
    def __init__(self, store: Store, export: Exporter, stop: threading.Event) -> None:
        self._store, self._study, self._export, self._stop = store, store.study, export, stop
        self._tried = set[int]()  # in this run

    def due(self, meter: Meter, *, has_search_ended: bool) -> Work[Profile] | None:
        """What decides the ranking is measured at once. The rest waits for the end of the search."""
        study = self._study
        is_auto, by_app = study.settings.device.batch_size == "auto", study.spec.goal.maximize == "app_fps"
        if not (has_search_ended or is_auto or by_app):
            return None
        measured = [row for row in rank(study, marks_front=False).built if row.speed]
        wanted = [
            row for row in measured if is_auto and _gains_from_batches(row.result) and not row.accuracy_misses
        ]
        if by_app or has_search_ended:
            able = [row for row in measured if row.meets_goal] or measured[: bool(study.spec.against)]
            wanted += _contenders(able)[: None if by_app else CONTENDERS]
        for row in wanted:
            is_open = not row.profile or (not row.app and row.result.trial not in self._tried)
            if is_open and row.result.has_intact_hef(study.files):
                return self._work(meter, study.trials[row.result.trial])
        return None

    def _work(self, meter: Meter, result: TrialResult) -> Work[Profile]:
        study = replace(self._study, **{name: copy(each) for name, each in vars(self._study).items()})

        def finish(done: Future[Profile]) -> None:
            self._store.add_profile(done.result())
            self._tried.add(result.trial)

        run = partial(self._profile, study, meter, result)
        return Work("measure", result.trial, run, finish, StageProgress(stage="measure"))

    def _profile(self, study: Study, meter: Meter, result: TrialResult) -> Profile:
        device = study.settings.device
        found = Profile(
            trial=result.trial,
            hef_hashes=result.hef_hashes,
            device=meter.identity,
            settings=(str(device.batch_size), device.frame),
        )
        measure = partial(measure_frame, files=study.files, built=result, stop=self._stop, runs=1)
        if _gains_from_batches(result):
            found.by_batch = meter.sweep(partial(measure, extras=True))
        if device.batch_size == "auto" and (best := best_batch(found.by_batch, study.spec.goal)):
            meter = replace(meter, batch_size=best.batch_size)
        if study.spec.against:
            other = partial(meter.measure, study.files / study.spec.against.input.path, self._stop, runs=1)
            pairs = [(measure(meter, extras=False).fps[0], other(extras=False).fps[0]) for _ in range(RUNS)]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            found.against = ours, theirs
        try:
            found.app = self._in_a_program(study, meter, result)
        except AutotuneError as error:
            if not isinstance(error, DeviceError):
                found.problem = str(error)
            elif error.fault.name not in PYTHON_FAULTS:  # the check on the chip names those
                raise
        return found

    def _in_a_program(self, study: Study, meter: Meter, result: TrialResult) -> AppTiming:
        if not takes_one_photo(study.spec.inputs):
            raise AutotuneError("Only a model that takes a photo is timed with a camera's frames.")
        python, dataset = find_python(meter, self._stop), Dataset(study.files / "inputs" / DATA)
        with scratch_folder(study.files.absolute()) as scratch:
            self._export(study, result.trial, scratch / "export")
            dataset.picture(dataset.held_out[0]).save(scratch / "export" / PHOTO)
            timing = time_export(meter, python, scratch / "export", study.settings.device.frame, self._stop)
        return AppTiming.model_validate(timing)


def _gains_from_batches(result: TrialResult) -> bool:
    """Only a HEF with several contexts loads its weights again for each batch."""
    return (result.contexts or 1) > 1


def _contenders(able: list[RankedTrial]) -> list[RankedTrial]:
    """The leader, then those that a program may run as fast, with the most accurate first."""
    best = max((row.app.fps for row in able if row.app), default=None)
    rivals = [row for row in able[1:] if best and (row.fps or 0) >= SAME_PACE * best]
    return able[:1] + sorted(rivals, key=lambda row: -(row.score.main_accuracy or 0))
