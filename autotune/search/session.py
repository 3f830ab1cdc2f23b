"""One run of a search: its compiler, executor, device and clock, set up around the search loop."""

from __future__ import annotations

import importlib.util
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from autotune.builder.build import Builder
from autotune.compilers.registry import COMPILERS
from autotune.device.faults import DeviceError
from autotune.device.meter import Meter
from autotune.errors import AutotuneError
from autotune.executors.local import LocalExecutor
from autotune.findings import Finding, Notify
from autotune.measurement.scheduler import MeasurementScheduler
from autotune.recipe import knobs
from autotune.render import wording
from autotune.search.budget import MOST_JOBS
from autotune.search.history import History
from autotune.search.loop import LAYERS, SearchLoop
from autotune.search.proposer import Proposer
from autotune.search.repairs import repairs_to_try
from autotune.search.turns import Turn
from autotune.stages.cache import StageCache
from autotune.stages.runner import StageRunner
from autotune.stages.stage import EnvironmentFault, Executor, StageProgress
from autotune.study.outdated import lacks_chip_sample
from autotune.study.progress import Activity, Progress
from autotune.study.ranking import check_trial, rank
from autotune.study.state import RunSettings, StopReason
from autotune.study.store import Store
from autotune.study.trial import TrialResult

STOPPED = StopReason(code="interrupted", message="Stopped on request.")
SAMPLERS: dict[str, Callable[..., BaseSampler] | None] = {
    "auto": None,
    "tpe": TPESampler,
    "random": RandomSampler,
}
DEVICE_PATIENCE = 30.0  # seconds for which a finished search waits for its device
_SAVE_CLOCK_EVERY = 10.0
_MOST_KEPT_FOR_MEASURING = 0.1  # of the time


@dataclass
class Listener:
    """How a search reaches whoever started it."""

    notify: Notify = lambda finding: None
    show: Callable[[Progress], None] = lambda progress: None
    stop: threading.Event = field(default_factory=threading.Event)
    searching: threading.Event = field(default_factory=threading.Event)  # set once there is a study to keep


def require_scheduler(settings: RunSettings, notify: Notify) -> None:
    if settings.scheduler:
        if not importlib.util.find_spec("distributed"):
            raise AutotuneError(
                '--scheduler needs Dask. In the autotune checkout, run: pip install ".[dask]"'
            )
        from autotune.executors.dask.client import connect

        sent = f"The model and your photos go to the Dask cluster at {settings.scheduler}."
        if settings.scheduler.startswith(("tls://", "wss://")):
            notify(Finding("note", sent))
        else:
            risk = "That link has no encryption and no authentication. Use tls://, or an SSH tunnel."
            notify(Finding("warning", f"{sent} {risk}"))
        connect(settings.scheduler).close()


class Session:
    def __init__(
        self,
        store: Store,
        listener: Listener,
        meter: Meter | None,
        turn: Turn,
        sampler: BaseSampler | None,
    ) -> None:
        """`turn` is this study's part of a batch's time. `sampler` is the caller's own, if any."""
        self._store, self._study, self._listener = store, store.study, listener
        settings = self._study.settings
        # Hours are counted on a clock that neither a time server nor a suspend moves.
        self._started, self._spent_before = time.monotonic(), settings.spent
        self._turn, self._seconds = turn, min(turn.limit, settings.seconds_left())
        self._compiler, self._sampler = COMPILERS[self._study.spec.compiler], sampler
        measures = settings.device.host and self._compiler.makes_hef
        self._scheduler = MeasurementScheduler(store, listener.notify, meter) if measures else None
        self._noted: set[str] = set()
        self._has_lost_device = False
        self._has_warned = False  # of a trial without a score
        self._best: str | None = None
        self._ranked_at: object = None  # the results, measurements and checks that `_best` knows

    def run(self) -> StopReason:
        cache = StageCache(self._study.files.absolute())
        cache.discard_unfinished()
        self._store.save_stop_reason(None)
        try:
            stop_reason = self._search(cache)
        except AutotuneError as error:
            stop_reason = StopReason(code="fault", message=str(error))
        finally:
            cache.discard_unfinished()
            self._save_clock()
        if self._listener.stop.is_set():
            stop_reason = STOPPED.model_copy(update={"ruled_out": stop_reason.ruled_out})
        cache.evict(down_to=self._study.settings.limits.disk)
        with suppress(EnvironmentFault):  # the caller still learns of it
            self._store.save_stop_reason(stop_reason)
        return stop_reason

    def _search(self, cache: StageCache) -> StopReason:
        settings = self._study.settings
        search_ended, over = threading.Event(), threading.Event()
        with ExitStack() as stack:
            executor = self._executor(stack)
            local = executor if isinstance(executor, LocalExecutor) else None
            overlaps = local is not None and local.has_cores_to_overlap()
            runner = StageRunner(cache, executor, settings.limits.disk)
            loop = SearchLoop(
                Proposer(self._store, self._sampler or self._named_sampler(), self._listener.notify),
                Builder(self._study.spec, self._compiler, runner, settings.device.batch_size),
                seconds_left=self._seconds_to_build,
                stop=self._listener.stop,
                capacity=executor.capacity,
                may_overlap=local.may_overlap if local else lambda: False,
                on_result=self._announce,
                seconds_to_plan=lambda: self._turn.seconds_to_plan(time.monotonic() - self._started),
            )
            has_spare_slot = not (settings.jobs or settings.scheduler) and self._compiler.makes_hef
            lanes = settings.jobs or (MOST_JOBS if settings.scheduler else 1 + (has_spare_slot and overlaps))
            helpers = stack.enter_context(ThreadPoolExecutor(2))
            stack.callback(over.set)
            heartbeat = helpers.submit(self._keep_time, loop, over)
            mended = set[int]()
            while True:
                failed = self._mismatches()
                search_ended.clear()
                measuring = helpers.submit(self._measure, over, search_ended)
                stop_reason = loop.run(lanes, screens_while_compiling=has_spare_slot and lanes == 1)
                search_ended.set()
                measuring.result()
                if not self._scheduler or stop_reason.code == "fault":
                    break
                self._settle(loop, over, search_ended)
                may_go_on = stop_reason.code == "space" and self._mismatches() - failed
                if not (self._mend(mended) or (may_go_on and any(repairs_to_try(History(self._study))))):
                    break
            if self._scheduler and stop_reason.code != "fault" and not self._has_lost_device:
                # Also when the time is up: a winner that was never checked may be wrong.
                self._measure(self._listener.stop, search_ended, only_check=True)
        heartbeat.result()
        return stop_reason

    def _mismatches(self) -> set[int]:
        return {trial for trial, check in self._study.chip_checks.items() if check.mismatches}

    def _mend(self, mended: set[int]) -> bool:
        """Have the emulator's lost outputs made again, once for each trial. Returns whether any were lost."""
        study = self._study
        checks = (check for check in study.chip_checks.values() if check.could_not_run)
        lost = {each.trial for each in checks if lacks_chip_sample(study, study.trials[each.trial])} - mended
        for trial in lost:
            self._store.revise(study.trials[trial].model_copy(update={"outdated": True}))
        mended |= lost
        return bool(lost)

    def _settle(self, loop: SearchLoop, over: threading.Event, search_ended: threading.Event) -> None:
        """The device may have named another winner, and more samples may then name a third."""
        while True:
            before = rank(self._study).winner
            loop.settle()
            after = rank(self._study).winner
            if after is None or (before and before.result.trial == after.result.trial):
                return
            self._measure(over, search_ended)

    def _named_sampler(self) -> BaseSampler | None:
        # With the seed of the run before, it would propose the same variants again.
        kind, seed = SAMPLERS[self._study.settings.sampler], self._study.spec.seed + self._store.trial_count()
        return kind and kind(seed=seed % 2**32)

    def _measure(
        self, over: threading.Event, search_ended: threading.Event, *, only_check: bool = False
    ) -> None:
        """A device's fault ends no search: `autotune measure` can make up for it."""
        if self._scheduler is None:
            return
        try:
            fault = self._scheduler.follow(over, search_ended, DEVICE_PATIENCE, only_check=only_check)
        except AutotuneError as error:
            fault = error
        self._has_lost_device = isinstance(fault, DeviceError)
        if fault:
            self._listener.notify(Finding("warning", str(fault)))

    def _executor(self, stack: ExitStack) -> Executor:
        settings, spec = self._study.settings, self._study.spec
        if not settings.scheduler:
            return LocalExecutor(
                settings.jobs, settings.limits, settings.dfc_python, use_gpu=settings.has_gpu
            )
        from autotune.executors.dask.client import ClusterExecutor

        return stack.enter_context(ClusterExecutor(settings, spec, self._listener.notify))

    def _seconds_left(self) -> float:
        left, until = self._seconds - (time.monotonic() - self._started), self._study.settings.until
        return min(left, until - time.time()) if until else left

    def _seconds_to_build(self) -> float:
        if not self._scheduler:
            return self._seconds_left()
        for_measuring = min(self._scheduler.seconds_to_finish(), _MOST_KEPT_FOR_MEASURING * self._seconds)
        return self._seconds_left() - max(0, for_measuring)

    def _described(self, trial: int) -> str:
        result = self._study.trials[trial]
        role = f"{result.role}: " if result.role != "search" else ""
        return role + wording.variant(
            self._study.spec, result.params, [knobs.RESOLUTION] if result.role == "screen" else None
        )

    def _announce(self, result: TrialResult) -> None:
        spec, name = self._study.spec, f"Trial {result.trial}"
        outcome = wording.outcome(check_trial(spec, spec.goal, result))
        self._listener.notify(Finding("note", f"{name} ({self._described(result.trial)}): {outcome}"))
        if result.status == "ok" and result.agreement is None and not self._has_warned:
            self._has_warned = True
            unverified = (
                "got no score, so it cannot win. The search goes on, and lists such HEFs as unverified."
            )
            self._listener.notify(Finding("warning", f"{name} {unverified}"))
        for note in wording.notes(result):
            if note not in self._noted:
                self._noted.add(note)
                self._listener.notify(Finding("note", f"{name}: {note}"))

    def _save_clock(self) -> None:
        self._study.settings.spent = self._spent_before + time.monotonic() - self._started
        with suppress(EnvironmentFault):  # a full disk is reported by the stage that needs it
            self._store.save_settings()

    def _keep_time(self, loop: SearchLoop, over: threading.Event) -> None:
        saved = time.monotonic()
        while True:
            progress = self._progress(loop)
            progress.save(self._study.path)
            self._listener.show(progress)
            if time.monotonic() - saved > _SAVE_CLOCK_EVERY:
                saved = time.monotonic()
                self._save_clock()
            if over.wait(0.5):
                return
            if self._listener.stop.is_set() or self._seconds_left() <= 0:
                over.set()

    def _progress(self, loop: SearchLoop) -> Progress:
        study = self._study
        with self._store.lock:
            activities = [self._activity(key, running) for key, running in list(loop.running.items())]
            ended = [
                result for result in study.trials.values() if result.status not in ("waiting", "running")
            ]
            scored = [(result.stops, result.outdated) for result in ended]
            news = (scored, len(study.measurements), list(study.chip_checks.values()))
            if news != self._ranked_at:
                self._ranked_at, self._best = news, wording.best_so_far(rank(study))
        if self._scheduler and (current := self._scheduler.current):
            trial, since = current
            activities.append(
                self._activity(trial, StageProgress(stage="measure", since=since, last_life=since))
            )
        return Progress(
            name=study.spec.name,
            deadline=time.time() + self._seconds_left(),
            done=sum(result.counted for result in ended),
            trials=study.settings.budget.trials,
            best=self._best,
            activities=activities,
        )

    def _activity(self, key: int | str, running: StageProgress) -> Activity:
        trial = key if isinstance(key, int) else None
        about = "ranking the layers" if key == LAYERS else f"resolution {key}"
        return Activity(
            trial=trial,
            variant=about if trial is None else self._described(trial),
            stage=running.stage,
            since=running.since,
            progress=running.detail,
            last_life=running.last_life,
        )
