"""One run of a search: its compiler, executor, device and clock, set up around the search loop."""

import importlib.util
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from autotune.app.listener import Listener
from autotune.builder.builder import Builder
from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.executors.local import LocalExecutor
from autotune.builder.recipe import knobs
from autotune.builder.stages.cache import StageCache
from autotune.builder.stages.stage import EnvironmentFault, Executor
from autotune.errors import AutotuneError
from autotune.findings import Finding, Notify
from autotune.hailo.device.meter import Meter
from autotune.output.export.trial import export_plain
from autotune.output.text import wording
from autotune.search.budget import MOST_JOBS, Turn
from autotune.search.build_agenda import BuildAgenda, Room, UnreachableGoal
from autotune.search.device_agenda import DeviceAgenda
from autotune.search.loop import SearchLoop
from autotune.search.proposer import Proposer
from autotune.search.results.ranking import check_trial, rank
from autotune.search.study.spec import RunSettings, StopReason
from autotune.search.study.store import Store
from autotune.search.study.trial import TrialResult
from autotune.search.work import Activity, Progress, Work

STOPPED = StopReason(code="interrupted", message="Stopped on request.")
SAMPLERS: dict[str, Callable[..., BaseSampler] | None] = {
    "auto": None,
    "tpe": TPESampler,
    "random": RandomSampler,
}
_SHOW_EVERY, _SAVE_CLOCK_EVERY = 0.4, 10.0  # seconds
_MOST_KEPT_FOR_MEASURING = 0.1  # of the time


def require_scheduler(settings: RunSettings, notify: Notify) -> None:
    if settings.scheduler:
        if not importlib.util.find_spec("distributed"):
            raise AutotuneError(
                '--scheduler needs Dask. In the autotune checkout, run: pip install ".[dask]"'
            )
        from autotune.builder.executors.dask.client import connect

        sent = f"The model and your photos go to the Dask cluster at {settings.scheduler}."
        if settings.scheduler.startswith(("tls://", "wss://")):
            notify(Finding("note", sent))
        else:
            risk = "That link has no encryption and no authentication. Use tls://, or an SSH tunnel."
            notify(Finding("warning", f"{sent} {risk}"))
        connect(settings.scheduler).close()


class Session:
    def __init__(
        self, store: Store, listener: Listener, meter: Meter | None, turn: Turn, sampler: BaseSampler | None
    ) -> None:
        """`turn` is this study's part of a batch's time. `sampler` is the caller's own, if any."""
        self._store, self._study, self._listener = store, store.study, listener
        settings = self._study.settings
        # Hours are counted on a clock that neither a time server nor a suspend moves.
        self._started, self._spent_before = time.monotonic(), settings.spent
        self._turn, self._seconds = turn, min(turn.limit, settings.seconds_left())
        self._compiler, self._sampler = COMPILERS[self._study.spec.compiler], sampler
        measures = settings.device.host and self._compiler.makes_hef
        self._device = DeviceAgenda(store, listener.notify, export_plain, meter) if measures else None
        self._announced, self._warned = dict[int, tuple[str, bool]](), set[str]()
        self._saved = self._shown = -math.inf  # when the clock and the progress last were
        self._best: str | None = None
        self._ranked_at = -1  # the change of the study that `_best` knows

    def run(self) -> StopReason:
        cache = StageCache(self._study.files.absolute())
        cache.discard_unfinished()
        self._store.save_stop_reason(None)
        try:
            stop_reason = self._search()
        except AutotuneError as error:
            flags = [error.flag] if isinstance(error, UnreachableGoal) else []
            stop_reason = StopReason(code="fault", message=str(error), flags_needed=flags)
        finally:
            cache.discard_unfinished()
            self._save_clock()
        if self._listener.stop.is_set():
            stop_reason = STOPPED.model_copy(update={"ruled_out": stop_reason.ruled_out})
        cache.evict(down_to=self._study.settings.limits.disk)
        with suppress(EnvironmentFault):  # the caller still learns of it
            self._store.save_stop_reason(stop_reason)
        return stop_reason

    def _search(self) -> StopReason:
        study, settings, stop = self._study, self._study.settings, self._listener.stop
        with ExitStack() as stack:
            executor = self._executor(stack)
            builds = BuildAgenda(
                Proposer(self._store, self._sampler or self._named_sampler(), self._listener.notify),
                Builder(
                    study.spec,
                    study.files,
                    settings.limits,
                    executor,
                    batch_size=settings.device.usual_batch_size,
                ),
                self._room(executor),
                stop=stop,
                seconds_left=self._seconds_to_build,
                seconds_to_plan=lambda: self._turn.seconds_to_plan(time.monotonic() - self._started),
                on_result=self._announce,
            )
            SearchLoop(
                builds,
                self._device,
                stop=stop,
                is_out_of_time=lambda: self._seconds_left() <= 0,
                on_tick=self._tick,
            ).run()
        if self._device and self._device.fault:
            self._listener.notify(Finding("warning", str(self._device.fault)))
        return builds.stop_reason()

    def _room(self, executor: Executor) -> Room:
        jobs = self._study.settings.jobs
        if isinstance(executor, LocalExecutor) and not jobs and self._compiler.makes_hef:
            return Room(may_overlap=executor.may_overlap, screens_while_compiling=True)
        return Room(capacity=lambda: min(executor.capacity(), jobs or MOST_JOBS))

    def _named_sampler(self) -> BaseSampler | None:
        # With the seed of the run before, it would propose the same variants again.
        kind, seed = SAMPLERS[self._study.settings.sampler], self._study.spec.seed + self._store.trial_count()
        return kind and kind(seed=seed % 2**32)

    def _executor(self, stack: ExitStack) -> Executor:
        settings, spec = self._study.settings, self._study.spec
        if not settings.scheduler:
            return LocalExecutor(
                settings.jobs, settings.limits, settings.dfc, self._listener.notify, patience=math.inf
            )
        from autotune.builder.executors.dask.client import Cluster, ClusterExecutor

        cluster = Cluster(
            settings.scheduler, settings.dfc.python if settings.dfc else None, spec.compiler_version
        )
        has_command = bool(spec.goal.score_command)
        return stack.enter_context(
            ClusterExecutor(cluster, settings.limits, has_command, self._listener.notify)
        )

    def _seconds_left(self) -> float:
        left, until = self._seconds - (time.monotonic() - self._started), self._study.settings.until
        return min(left, until - time.time()) if until else left

    def _seconds_to_build(self) -> float:
        if not self._device:
            return self._seconds_left()
        for_measuring = min(self._device.seconds_to_finish(), _MOST_KEPT_FOR_MEASURING * self._seconds)
        return self._seconds_left() - max(0, for_measuring)

    def _described(self, trial: int) -> str:
        result = self._study.trials[trial]
        role = f"{result.role}: " if result.role != "search" else ""
        return role + wording.variant(
            self._study.spec, result.params, [knobs.RESOLUTION] if result.role == "screen" else None
        )

    def _announce(self, result: TrialResult) -> None:
        spec = self._study.spec
        row, earlier = check_trial(spec, spec.goal, result), self._announced.get(result.trial)
        self._announced[result.trial] = outcome = result.status, bool(row.accuracy_misses)
        # A size inside one that has missed gets no score of its own.
        is_implied = (
            result.role == "screen"
            and not result.score.metrics
            and row.failure is not None
            and row.failure.kind == "below_floor"
        )
        if outcome != earlier and not is_implied:
            self._listener.notify(Finding("note", wording.trial_line(spec, row, is_again=bool(earlier))))
        asked = result.params[knobs.OPTIMIZATION_LEVEL]
        if result.status == "ok" and result.score.agreement is None:
            self._warn_once(
                f"A HEF without a score cannot win. To see why it has none: autotune show {result.trial}",
                "score",
            )
        if result.applied_level is not None and result.applied_level < int(asked):
            self._warn_once(f"The DFC ran optimization level {result.applied_level}, not {asked}.", "level")

    def _warn_once(self, message: str, about: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            self._listener.notify(Finding("warning", message))

    def _save_clock(self) -> None:
        self._study.settings.spent = self._spent_before + time.monotonic() - self._started
        with suppress(EnvironmentFault):  # a full disk is reported by the stage that needs it
            self._store.save_settings()

    def _tick(self, running: list[Work[Any]]) -> None:
        now = time.monotonic()
        if now - self._shown >= _SHOW_EVERY:
            self._shown, progress = now, self._progress(running)
            progress.save(self._study.path)
            self._listener.show(progress)
        if now - self._saved > _SAVE_CLOCK_EVERY:
            self._saved = now
            self._save_clock()

    def _progress(self, running: list[Work[Any]]) -> Progress:
        study = self._study
        if self._ranked_at != self._store.changes:
            self._ranked_at = self._store.changes
            self._best = wording.best_so_far(rank(study, marks_front=False))
        ended = (result for result in study.trials.values() if result.status not in ("waiting", "running"))
        return Progress(
            name=study.spec.name,
            started=time.time() - (time.monotonic() - self._started),
            deadline=time.time() + self._seconds_left(),
            done=sum(result.counted for result in ended),
            trials=study.settings.budget.trials,
            best=self._best,
            activities=[self._activity(work) for work in running if work.kind != "connect"],
        )

    def _activity(self, work: Work[Any]) -> Activity:
        trial, running = work.about if isinstance(work.about, int) else None, work.progress
        about = "ranking the layers" if work.kind == "rank_layers" else f"resolution {work.about}"
        return Activity(
            trial=trial,
            variant=about if trial is None else self._described(trial),
            stage=running.stage,
            since=running.since,
            progress=running.detail,
            last_life=running.last_life,
        )
