"""The search loop. It alone starts and ends trials; the builder and the executors do the work."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import joblib

from autotune.builder.build import Builder
from autotune.builder.result import BuildResult, Quantized
from autotune.builder.spec import Stops
from autotune.search.allowed import allowed_variants, slow_stages
from autotune.search.forced_trials import doubtful_baseline, forced_trials
from autotune.search.history import History
from autotune.search.ladder import Analysis, next_remedy
from autotune.search.more_samples import unconfirmed, undecided
from autotune.search.proposer import Proposer
from autotune.search.screening import Screening, UnreachableGoal
from autotune.search.state import SearchState
from autotune.stages.stage import EnvironmentFault, Failure, Interrupted, StageProgress, StageRun
from autotune.study.goal import accuracy_misses
from autotune.study.state import StopCode, StopReason
from autotune.study.trial import TrialResult

_MOST_KEPT_FOR_CONFIRMING = 0.1  # of the time
LAYERS = "layers"  # in `running`, while they are ranked
_HEADROOM = 1.5  # of an advised limit over the forecast
_MESSAGES = {
    "space": "Every variant has been tried or ruled out.",
    "trials": "The study has reached its number of trials, {trials}.",
    "time": "The time is used up: no further trial could finish.",
    "interrupted": "Stopped on request.",
}


def _stages_after(old: BuildResult, new: BuildResult) -> list[StageRun]:
    """The stages of a second build, with the times of those that the first one ran."""
    ran = {run.folder: run for run in old.stages if not run.cached}
    return [ran.get(run.folder, run) if run.cached else run for run in new.stages]


class SearchLoop:
    def __init__(
        self,
        proposer: Proposer,
        builder: Builder,
        *,
        seconds_left: Callable[[], float],
        stop: threading.Event,
        capacity: Callable[[], int] = lambda: 1,
        may_overlap: Callable[[], bool] = lambda: False,
        on_result: Callable[[TrialResult], None] = lambda result: None,
        clock: Callable[[], float] = time.time,
        seconds_to_plan: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """A new trial must also fit in `seconds_to_plan`, but only `seconds_left` stops a running one.

        `may_overlap` says whether a trial beyond `capacity` may optimize while another compiles.
        """
        self._seconds_to_plan, self._may_overlap = seconds_to_plan, may_overlap
        self._proposer, self._store, self._builder = proposer, proposer.store, builder
        self._study, self._seconds_left, self._stop = self._store.study, seconds_left, stop
        self._capacity, self._on_result, self._clock = capacity, on_result, clock
        self._turn = threading.Condition(self._store.lock)
        self._seconds_at_start = seconds_left()
        self._error: BaseException | None = None
        self._idle_until_change = False
        self._looking = 0  # lanes whose work between two trials may make another one due
        self._unscorable: set[int] = set()  # trials whose further samples failed in this run
        self._screening, self._is_screened = Screening(self._store, builder, self._running), False
        self._known: tuple[int, History] | None = None
        self._first: TrialResult | None = None  # it has started, and waits for its lane
        self.running: dict[int | str, StageProgress] = {}  # by trial, or by the resolution being scored

    def run(self, lanes: int, *, screens_while_compiling: bool = False) -> StopReason:
        """Return once no trial is running. A bug is raised after the other lanes have stopped."""
        self._idle_until_change = False
        self._guarded(self._begin)
        while True:
            firsts, self._first = [self._first, *[None] * (lanes - 1)], None
            work: list[Callable[[], None]] = [partial(self._lane, first) for first in firsts]
            work += [self._screen_while_compiling] * (screens_while_compiling and firsts[0] is not None)
            joblib.Parallel(n_jobs=len(work), backend="threading", batch_size=1)(
                joblib.delayed(self._guarded)(each) for each in work
            )
            chosen = self._winner()
            self.settle()
            if self._should_stop() or self._winner() == chosen:  # or else other trials may now be due
                break
        if isinstance(self._error, EnvironmentFault):
            flags = [self._error.flag] if isinstance(self._error, UnreachableGoal) else []
            return StopReason(code="fault", message=str(self._error), flags_needed=flags)
        if self._error:
            raise self._error
        return self._stop_reason()

    def _winner(self) -> int | None:
        with self._turn:
            winner = self._history().ranking.winner
        return winner.result.trial if winner else None

    def _history(self) -> History:
        if self._known is None or self._known[0] != self._store.changes:
            self._known = self._store.changes, History(self._study)
        return self._known[1]

    def _state(self, *, is_overlapping: bool = False) -> SearchState:
        most_kept = _MOST_KEPT_FOR_CONFIRMING * self._seconds_at_start
        seconds = min(self._seconds_left(), self._seconds_to_plan())
        return SearchState(self._history(), seconds, most_kept, is_overlapping=is_overlapping)

    def _should_stop(self) -> bool:
        return self._stop.is_set() or self._error is not None or self._seconds_left() <= 0

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Interrupted:
            pass
        except BaseException as error:
            self._error = self._error or error

    @contextmanager
    def _running(self, name: str) -> Iterator[StageProgress]:
        with self._turn:
            self.running[name] = progress = StageProgress(self._should_stop)
        try:
            yield progress
        finally:
            with self._turn:
                del self.running[name]
                self._idle_until_change = False

    def _begin(self) -> None:
        self._screening.score_baseline()
        self._rebuild_outdated()
        if not self._history().attempts:  # the other resolutions can wait for its compile
            self._first = self._next_trial()

    def _screen(self) -> None:
        with self._turn:
            is_listed = any(result.role == "screen" for result in self._study.trials.values())
            if not (is_listed or self._state().trials_left > 0):
                return
        self._screening.score_the_rest()

    def _screen_while_compiling(self) -> None:
        self._wait_for_room()
        self._screen()

    def _is_compiling(self) -> bool:
        return [progress.stage for progress in self.running.values()] == ["compile"]

    def _wait_for_room(self) -> None:
        with self._turn:
            while self._is_full() and not (self._should_stop() or self._is_compiling()):
                self._turn.wait(0.25)

    def _rebuild_outdated(self) -> None:
        outdated = [result for result in self._study.trials.values() if result.outdated]
        for old in sorted(outdated, key=lambda result: -(result.estimated_fps or 0)):
            self.running[old.trial] = StageProgress(self._should_stop)
            self._revise(old, old.stops)

    def settle(self) -> None:
        """Score the contenders on more samples, until the winner has been confirmed."""
        self._guarded(lambda: self._score_further(confirm=True))

    def _score_further(self, *, confirm: bool) -> None:
        while not self._should_stop():
            with self._turn:
                history, skipped = (
                    self._history(),
                    {*self._unscorable, *(n for n in self.running if isinstance(n, int))},
                )
                contender = undecided(history, skipped)
                if not (due := contender or (unconfirmed(history, skipped) if confirm else None)):
                    return
                self.running[due[0].trial] = StageProgress(self._should_stop)
            self._revise(*due, is_confirmed=not contender)

    def _revise(self, old: TrialResult, stops: Stops, *, is_confirmed: bool = False) -> None:
        """Build a finished trial again under its own number. What has not changed comes from the cache."""
        try:
            built = self._build(old, stops)
            if built.status == "interrupted":
                raise Interrupted
            # A HEF is still worth keeping, and so is a score on fewer samples.
            if (built.status == "failed" and old.hef) or (
                old.accuracy and stops != old.stops and not built.accuracy
            ):
                self._unscorable.add(old.trial)
                return
            kept = {
                "seconds": old.seconds,
                "stages": _stages_after(old, built),
                "is_confirmed": is_confirmed or old.is_confirmed,
            }
            result = old.model_copy(update=dict(built) | kept | {"outdated": False})
            with self._turn:
                self._store.revise(result)
                self._on_result(result)
        finally:
            with self._turn:
                del self.running[old.trial]
                self._idle_until_change = False

    def _look_closer(self) -> None:
        """Do what the choice of the next trial waits for."""
        if not self._is_screened:
            self._screen()
            with self._turn:
                for result in self._screening.list_ruled_out(self._clock()):
                    self._on_result(result)
                self._is_screened = True
        self._score_further(confirm=False)
        while self._study.spec.remedies and not self._should_stop():
            with self._turn:
                due = None if LAYERS in self.running else next_remedy(self._state())
                if not isinstance(due, Analysis):
                    return
                self.running[LAYERS] = progress = StageProgress(self._should_stop)
            try:
                ranking = due.run(self._builder, self._study.spec, progress)
                with self._turn:
                    self._store.add_layer_ranking(ranking)
            finally:
                with self._turn:
                    del self.running[LAYERS]
                    self._idle_until_change = False

    def _lane(self, started: TrialResult | None) -> None:
        if started is None:
            self._wait_for_room()
            if self._should_stop():
                return
            self._look_closer()
        while started := started or self._next_trial():
            try:
                built = self._build(started)
            except BaseException as error:
                built, self._error = BuildResult(status="interrupted"), self._error or error
            ending = {"counted": built.status != "interrupted", "seconds": self._clock() - started.started}
            result = started.model_copy(update=dict(built) | ending)
            with self._turn:
                del self.running[result.trial]
                self._idle_until_change = False
                self._turn.notify_all()
                self._store.finish(result)
                self._on_result(result)
                self._looking += 1
            started = None
            try:
                self._look_closer()
            finally:
                with self._turn:
                    self._looking -= 1

    def _build(self, trial: TrialResult, stops: Stops | None = None) -> BuildResult:
        spec = self._study.spec

        def below_goal(quantized: Quantized) -> Failure | None:
            misses = accuracy_misses(spec.goal, quantized)
            if (
                not (misses and trial.skip_compile_if_inaccurate and quantized.agreement is not None)
                or trial.hef
            ):
                return None
            summary = f"Not compiled: {' and '.join(misses)}."
            return Failure(stage="score", kind="below_floor", summary=summary)

        recipe, notes = spec.recipe_for(trial.params)
        built = self._builder.build(recipe, self.running[trial.trial], below_goal, stops)
        # More samples may let it pass, and they cost less than a compile.
        while built.status == "pruned" and (stops := spec.more_samples(built.stops, built.accuracy)):
            again = self._builder.build(recipe, self.running[trial.trial], below_goal, stops)
            built = again.model_copy(update={"stages": _stages_after(built, again)})
        return built.model_copy(update={"notes": [*notes, *built.notes]})

    def _is_full(self) -> bool:
        return len(self.running) >= self._capacity()

    def _has_room(self) -> bool:
        if self._looking and self._capacity() == 1:  # what that lane finds may change the choice
            return False
        return not self._is_full() or (self._is_compiling() and self._may_overlap())

    def _next_trial(self) -> TrialResult | None:
        with self._turn:
            while not self._should_stop():
                if not self._idle_until_change and self._has_room():
                    if asked := self._proposer.next_trial(self._state(is_overlapping=self._is_full())):
                        started = self._store.start(*asked, self._clock())
                        self.running[started.trial] = StageProgress(self._should_stop)
                        return started
                    self._idle_until_change = True
                if self._idle_until_change and not (self.running or self._looking):
                    break
                self._turn.wait(0.25)
        return None

    def _stop_reason(self) -> StopReason:
        state = self._state()
        allowed = allowed_variants(state)
        code: StopCode = "space"
        if self._stop.is_set():
            code = "interrupted"
        elif state.trials_left <= 0 and not (
            state.seconds_left <= 0 and any(r.outdated for r in self._study.trials.values())
        ):
            code = "trials"
        elif (
            state.seconds_left <= 0
            or allowed.short_of_time
            or any(forced_trials(state))
            or any(doubtful_baseline(state))
        ):
            code = "time"
        if code != "interrupted":
            self._give_up_baseline(state.history)
        too_slow = allowed.too_slow if code == "space" else {}
        return StopReason(
            code=code,
            message=_MESSAGES[code].format(trials=state.history.counted),
            ruled_out=[*slow_stages(too_slow), *dict.fromkeys(ban.why for ban in state.bans)],
            limits_needed={
                stage: math.ceil(_HEADROOM * seconds / 3600) for stage, seconds in too_slow.items()
            },
        )

    def _give_up_baseline(self, history: History) -> None:
        baseline = self._study.trials[0]
        probe = next((row for row in history.failures if row.result.graph == baseline.graph), None)
        if (
            probe
            and probe.failure
            and baseline.graph not in history.built_graphs
            and (trial := self._store.baseline())
        ):
            summary = f"Not built, since its graph failed in trial {probe.result.trial}."
            failure = Failure(stage=probe.failure.stage, kind=probe.failure.kind, summary=summary)
            started = self._store.start(trial, baseline.proposal(), self._clock())
            result = started.model_copy(update={"status": "pruned", "counted": False, "failure": failure})
            self._store.finish(result)
            self._on_result(result)
