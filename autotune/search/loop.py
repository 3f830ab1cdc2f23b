"""The search loop. It alone starts and ends trials; builders and executors do the work."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

import joblib

from autotune.recipe import knobs
from autotune.search.history import History
from autotune.search.planner import Planner
from autotune.search.rules import sizes_that_miss_in_float
from autotune.stages.stage import EnvironmentFault, Interrupted, StageProgress
from autotune.study.state import Reason, StopReason
from autotune.study.store import Store
from autotune.study.trial import Failure, FloatScore, Proposal, TrialResult
from autotune.values import format_seconds

_HEADROOM = 1.5  # of an advised limit over the forecast
_ENDINGS = {
    "space": "Every variant has been tried or ruled out.",
    "trials": "The study has reached its number of trials, {trials}.",
    "time": "The time is used up: no further trial could finish.",
    "interrupted": "Stopped on request.",
}


class Builds(Protocol):
    def screen(self, resolution: str, watch: StageProgress) -> FloatScore: ...

    def build(self, record: TrialResult, watch: StageProgress) -> None: ...


class SearchLoop:
    planner = Planner

    def __init__(
        self,
        store: Store,
        builder: Builds,
        *,
        seconds_left: Callable[[], float],
        stop: threading.Event,
        capacity: Callable[[], int] = lambda: 1,
        on_result: Callable[[TrialResult], None] = lambda record: None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._store, self._study, self._builder = store, store.study, builder
        self._seconds_left, self._stop, self._capacity = seconds_left, stop, capacity
        self._on_result, self._clock = on_result, clock
        self._turn = threading.Condition(store.lock)
        self._error: BaseException | None = None
        self._idle_until_change = False
        self._last_planner: Planner | None = None
        self.watches: dict[int | str, StageProgress] = {}  # by trial, or by the size being screened

    def run(self, lanes: int) -> StopReason:
        """Returns once no trial is running. A bug is raised after the other lanes have stopped."""
        self._guarded(self._screen_sizes)
        joblib.Parallel(n_jobs=lanes, backend="threading", batch_size=1)(
            joblib.delayed(self._guarded)(self._lane) for _ in range(lanes)
        )
        if isinstance(self._error, EnvironmentFault):
            return StopReason(reason="fault", message=str(self._error))
        if self._error:
            raise self._error
        return self._ending()

    def _should_stop(self) -> bool:
        return self._stop.is_set() or self._error is not None or self._seconds_left() <= 0

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Interrupted:
            pass
        except BaseException as error:
            self._error = self._error or error

    def _screen_sizes(self) -> None:
        spec = self._study.spec
        for size in dict.fromkeys([spec.native, *spec.space[knobs.RESOLUTION]]):
            if size not in self._study.float_scores or self._study.float_scores[size].failure:
                self.watches[size] = StageProgress(self._should_stop)
                try:
                    self._store.save_float_score(size, self._builder.screen(size, self.watches[size]))
                finally:
                    del self.watches[size]
        self._list_screened_out()

    def _list_screened_out(self) -> None:
        """A size that is ruled out gets a row of its own, which does not count as a trial."""
        planner, baseline = self.planner(self._study, self._seconds_left()), self._study.spec.baseline
        listed = {r.graph[0] for r in self._study.trials.values() if r.role == "screen" and r.failure}
        for ban in sizes_that_miss_in_float(planner.history):
            [size] = ban.family[knobs.RESOLUTION]
            if size not in (*listed, baseline[knobs.RESOLUTION]):
                screen = self._study.float_scores[size]
                params = {**planner.space.nearest(baseline), knobs.RESOLUTION: size}
                failure = screen.failure or Failure(stage="prepare", kind="below_floor", summary=ban.why)
                self._record_unbuilt(Proposal(params=params, role="screen"), failure, screen.agreement)

    def _record_unbuilt(self, variant: Proposal, failure: Failure, agreement: float | None = None) -> None:
        record = self._store.add(variant, "running", self._clock())
        record.status, record.counted, record.failure, record.agreement = "pruned", False, failure, agreement
        self._store.finish(record)
        self._on_result(record)

    def _lane(self) -> None:
        while record := self._next_trial():
            try:
                self._builder.build(record, self.watches[record.trial])
            except BaseException as error:
                record.status, record.counted = "interrupted", False
                if not isinstance(error, Interrupted):
                    self._error = self._error or error
            record.seconds = self._clock() - record.started
            with self._turn:
                del self.watches[record.trial]
                self._idle_until_change = False
                self._turn.notify_all()
                self._store.finish(record)
                self._on_result(record)

    def _next_trial(self) -> TrialResult | None:
        with self._turn:
            while not self._should_stop():
                if not self._idle_until_change and len(self.watches) < self._capacity():
                    self._last_planner = self.planner(self._study, self._seconds_left())
                    if variant := self._last_planner.next_variant():
                        record = self._store.add(variant, "running", self._clock())
                        self.watches[record.trial] = StageProgress(self._should_stop)
                        return record
                    self._idle_until_change = True
                if self._idle_until_change and not self.watches:
                    break
                self._turn.wait(0.25)
        return None

    def _ending(self) -> StopReason:
        planner = self.planner(self._study, self._seconds_left())
        reason: Reason = "space"
        if self._stop.is_set():
            reason = "interrupted"
        elif planner.trials_left <= 0:
            reason = "trials"
        elif self._seconds_left() <= 0 or (self._last_planner and self._last_planner.short_of_time):
            reason = "time"
        if reason != "interrupted":
            self._give_up_baseline(planner.history)
        message = _ENDINGS[reason].format(trials=planner.history.counted)
        too_slow = self._last_planner.too_slow if self._last_planner and reason == "space" else {}
        ruled_out = [
            f"Variants that are expected to {stage} for longer than limits.{stage}, "
            f"up to {format_seconds(seconds)}."
            for stage, seconds in too_slow.items()
        ]
        return StopReason(
            reason=reason,
            message=message,
            ruled_out=[*ruled_out, *dict.fromkeys(ban.why for ban in planner.bans)],
            limits_needed={stage: math.ceil(_HEADROOM * s / 3600) for stage, s in too_slow.items()},
        )

    def _give_up_baseline(self, history: History) -> None:
        baseline = self._study.trials[0]
        probe = next((row for row in history.failures if row.result.graph == baseline.graph), None)
        if (
            baseline.status == "waiting"
            and probe
            and probe.failure
            and baseline.graph not in history.built_graphs
        ):
            summary = f"Not built, since its graph failed in trial {probe.result.trial}."
            self._record_unbuilt(
                baseline, Failure(stage=probe.failure.stage, kind=probe.failure.kind, summary=summary)
            )
