"""One sitting of a search: its compiler, executor, device and clock, set up around the coordinator."""

from __future__ import annotations

import importlib.util
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from autotune.builder.build import Builder
from autotune.device.meter import Meter
from autotune.errors import AutotuneError
from autotune.executors.local import LocalExecutor
from autotune.measurement.scheduler import MeasurementScheduler
from autotune.recipe import knobs
from autotune.render import wording
from autotune.search.budget import MOST_JOBS
from autotune.search.loop import SearchLoop
from autotune.stages.cache import StageCache
from autotune.stages.runner import StageRunner
from autotune.stages.stage import EnvironmentFault, Executor, StageProgress
from autotune.study.progress import Activity, Progress
from autotune.study.ranking import judge, rank
from autotune.study.state import RunSettings, StopReason
from autotune.study.store import Store
from autotune.study.trial import TrialResult

STOPPED = StopReason(reason="interrupted", message="Stopped on request.")
DEVICE_PATIENCE = 30.0  # seconds for which a finished search waits for its device
_SAVE_CLOCK_EVERY = 10.0
_MOST_KEPT_FOR_MEASURING = 0.1  # of the time


@dataclass
class Listener:
    """How a search reaches whoever started it."""

    notify: Callable[[str], None] = lambda message: None
    show: Callable[[Progress], None] = lambda progress: None
    stop: threading.Event = field(default_factory=threading.Event)
    searching: threading.Event = field(default_factory=threading.Event)  # set once there is a study to keep


def require_scheduler(settings: RunSettings) -> None:
    if settings.scheduler:
        if not importlib.util.find_spec("distributed"):
            raise AutotuneError(
                '--scheduler needs Dask. In the autotune checkout, run: pip install ".[dask]"'
            )
        from autotune.executors.dask.client import connect

        connect(settings.scheduler).close()


class Session:
    def __init__(self, store: Store, listener: Listener, meter: Meter | None, seconds: float) -> None:
        """`seconds` is this study's share of a batch; its own budget holds too."""
        self._store, self._study, self._listener = store, store.study, listener
        settings = self._study.settings
        # Hours are counted on a clock that neither a time server nor a suspend moves.
        self._started, self._spent_before = time.monotonic(), settings.spent
        self._seconds = min(seconds, settings.seconds_left())
        measures = settings.device.host and self._study.spec.compiler == "dfc"
        self._measurer = MeasurementScheduler(store, listener.notify, meter) if measures else None
        self._noted: set[str] = set()
        self._best: str | None = None
        self._ranked_at: tuple[int, int] | None = None  # how many results and measurements `_best` knows

    def run(self) -> StopReason:
        cache = StageCache(self._study.files.absolute())
        cache.discard_unfinished()
        self._store.save_ending(None)
        try:
            ending = self._search(cache)
        except AutotuneError as error:
            ending = StopReason(reason="fault", message=str(error))
        finally:
            cache.discard_unfinished()
            self._save_clock()
        if self._listener.stop.is_set():
            ending = STOPPED.model_copy(update={"ruled_out": ending.ruled_out})
        cache.evict(down_to=self._study.settings.limits.disk)
        with suppress(EnvironmentFault):  # the caller still learns of it
            self._store.save_ending(ending)
        return ending

    def _search(self, cache: StageCache) -> StopReason:
        settings = self._study.settings
        search_ended, over = threading.Event(), threading.Event()
        with ExitStack() as stack:
            executor = self._executor(stack)
            runner = StageRunner(cache, executor, settings.limits.disk)
            coordinator = SearchLoop(
                self._store,
                Builder(self._study.spec, runner, settings.device.batch_size),
                seconds_left=self._seconds_to_build,
                stop=self._listener.stop,
                capacity=executor.capacity,
                on_result=self._announce,
            )
            helpers = stack.enter_context(ThreadPoolExecutor(2))
            stack.callback(over.set)
            heartbeat = helpers.submit(self._keep_time, coordinator, over)
            measuring = helpers.submit(self._measure, over, search_ended)
            ending = coordinator.run(settings.jobs or (MOST_JOBS if settings.scheduler else 1))
            search_ended.set()
            measuring.result()
        heartbeat.result()
        return ending

    def _measure(self, over: threading.Event, search_ended: threading.Event) -> None:
        """A device's fault ends no search: `autotune measure` can make up for it."""
        try:
            if self._measurer and (fault := self._measurer.follow(over, search_ended, DEVICE_PATIENCE)):
                raise fault
        except AutotuneError as error:
            self._listener.notify(str(error))

    def _executor(self, stack: ExitStack) -> Executor:
        settings, spec = self._study.settings, self._study.spec
        if not settings.scheduler:
            return LocalExecutor(settings.jobs or 1, settings.limits, settings.dfc_python)
        from autotune.executors.dask.client import ClusterExecutor

        return stack.enter_context(ClusterExecutor(settings, spec, self._listener.notify))

    def _seconds_left(self) -> float:
        left, until = self._seconds - (time.monotonic() - self._started), self._study.settings.until
        return min(left, until - time.time()) if until else left

    def _seconds_to_build(self) -> float:
        if not self._measurer:
            return self._seconds_left()
        for_measuring = min(self._measurer.seconds_to_finish(), _MOST_KEPT_FOR_MEASURING * self._seconds)
        return self._seconds_left() - max(0, for_measuring)

    def _described(self, trial: int) -> str:
        record = self._study.trials[trial]
        role = f"{record.role}: " if record.role != "search" else ""
        return role + wording.variant(
            self._study.spec, record.params, [knobs.RESOLUTION] if record.role == "screen" else None
        )

    def _announce(self, record: TrialResult) -> None:
        spec = self._study.spec
        self._listener.notify(
            f"Trial {record.trial} ({self._described(record.trial)}): "
            f"{wording.result(judge(spec, spec.goal, record))}"
        )
        for note in record.notes:
            if note not in self._noted:
                self._noted.add(note)
                self._listener.notify(f"Trial {record.trial}: {note}")

    def _save_clock(self) -> None:
        self._study.settings.spent = self._spent_before + time.monotonic() - self._started
        with suppress(EnvironmentFault):  # a full disk is reported by the stage that needs it
            self._store.save_settings()

    def _keep_time(self, coordinator: SearchLoop, over: threading.Event) -> None:
        saved = time.monotonic()
        while True:
            progress = self._progress(coordinator)
            progress.save(self._study.path)
            self._listener.show(progress)
            if time.monotonic() - saved > _SAVE_CLOCK_EVERY:
                saved = time.monotonic()
                self._save_clock()
            if over.wait(0.5):
                return
            if self._listener.stop.is_set() or self._seconds_left() <= 0:
                over.set()

    def _progress(self, coordinator: SearchLoop) -> Progress:
        study = self._study
        with self._store.lock:
            activities = [self._activity(key, watch) for key, watch in list(coordinator.watches.items())]
            ended = [
                record for record in study.trials.values() if record.status not in ("waiting", "running")
            ]
            news = (len(ended), len(study.measurements))
            if news != self._ranked_at:
                self._ranked_at, self._best = news, wording.best_so_far(rank(study))
        if self._measurer and (current := self._measurer.current):
            trial, since = current
            activities.append(
                self._activity(trial, StageProgress(stage="measure", since=since, last_life=since))
            )
        return Progress(
            name=study.spec.name,
            deadline=time.time() + self._seconds_left(),
            done=sum(record.counted for record in ended),
            trials=study.settings.budget.trials,
            best=self._best,
            activities=activities,
        )

    def _activity(self, trial_or_size: int | str, watch: StageProgress) -> Activity:
        trial = trial_or_size if isinstance(trial_or_size, int) else None
        return Activity(
            trial=trial,
            variant=f"size {trial_or_size}" if trial is None else self._described(trial),
            stage=watch.stage,
            since=watch.since,
            progress=watch.progress,
            last_life=watch.last_life,
        )
