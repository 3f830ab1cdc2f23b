"""The search loop. It alone starts and ends trials; the builder and the executors do the work."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

import joblib

from autotune.builder.build import Builder
from autotune.builder.result import BuildResult, Quantized
from autotune.recipe import knobs
from autotune.search.allowed import allowed_variants, slow_stages
from autotune.search.bans import resolutions_that_miss_in_float
from autotune.search.forced_trials import doubtful_baseline, forced_trials
from autotune.search.history import History
from autotune.search.proposer import Proposer
from autotune.search.state import SearchState
from autotune.stages.stage import EnvironmentFault, Failure, Interrupted, StageProgress
from autotune.study.goal import accuracy_misses
from autotune.study.state import StopCode, StopReason
from autotune.study.trial import TrialResult
from autotune.tasks.base import AGREEMENT, Metric

_HEADROOM = 1.5  # of an advised limit over the forecast
_MESSAGES = {
    "space": "Every variant has been tried or ruled out.",
    "trials": "The study has reached its number of trials, {trials}.",
    "time": "The time is used up: no further trial could finish.",
    "interrupted": "Stopped on request.",
}


class SearchLoop:
    def __init__(
        self,
        proposer: Proposer,
        builder: Builder,
        *,
        seconds_left: Callable[[], float],
        stop: threading.Event,
        capacity: Callable[[], int] = lambda: 1,
        on_result: Callable[[TrialResult], None] = lambda result: None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._proposer, self._store, self._builder = proposer, proposer.store, builder
        self._study, self._seconds_left, self._stop = self._store.study, seconds_left, stop
        self._capacity, self._on_result, self._clock = capacity, on_result, clock
        self._turn = threading.Condition(self._store.lock)
        self._error: BaseException | None = None
        self._idle_until_change = False
        self._flags_needed: list[str] = []
        self.running: dict[int | str, StageProgress] = {}  # by trial, or by the resolution being scored

    def run(self, lanes: int) -> StopReason:
        """Return once no trial is running. A bug is raised after the other lanes have stopped."""
        self._guarded(self._score_resolutions)
        if not self._error:
            self._guarded(self._rebuild_outdated)
        joblib.Parallel(n_jobs=lanes, backend="threading", batch_size=1)(
            joblib.delayed(self._guarded)(self._lane) for _ in range(lanes)
        )
        if isinstance(self._error, EnvironmentFault):
            return StopReason(code="fault", message=str(self._error), flags_needed=self._flags_needed)
        if self._error:
            raise self._error
        return self._stop_reason()

    def _should_stop(self) -> bool:
        return self._stop.is_set() or self._error is not None or self._seconds_left() <= 0

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Interrupted:
            pass
        except BaseException as error:
            self._error = self._error or error

    def _score_resolutions(self) -> None:
        spec, scores = self._study.spec, self._study.float_scores
        for resolution in dict.fromkeys([spec.native, *spec.space[knobs.RESOLUTION]]):
            if resolution not in scores or scores[resolution].failure:
                self.running[resolution] = progress = StageProgress(self._should_stop)
                try:
                    score = self._builder.score_in_float(resolution, progress)
                finally:
                    del self.running[resolution]
                with self._store.lock:
                    scores[resolution] = score
                    self._store.save_float_scores()
            self._require_reachable_goal()
        self._list_screened_out()

    def _require_reachable_goal(self) -> None:
        spec = self._study.spec
        score, minimum = self._study.float_scores[spec.native].agreement, spec.goal.min_agreement
        if spec.goal.score_command and score is not None and minimum is not None and score < minimum:
            self._flags_needed = [f"--min-agreement={score - 0.05 * abs(score):.3g}"]
            raise EnvironmentFault(
                f"score_command gives the float model itself {score:g}, under the min_agreement of "
                f"{minimum:g}. That minimum is on your command's own scale. Resume with a lower one, "
                f"such as {self._flags_needed[0]}."
            )

    def _rebuild_outdated(self) -> None:
        outdated = [result for result in self._study.trials.values() if result.outdated]
        for old in sorted(outdated, key=lambda result: -(result.estimated_fps or 0)):
            self.running[old.trial] = StageProgress(self._should_stop)
            try:
                built = self._build(old)
            finally:
                del self.running[old.trial]
            if built.status == "interrupted":
                raise Interrupted
            if built.status == "failed" and old.hef:  # a HEF without a score is still worth keeping
                continue
            result = old.model_copy(update=dict(built) | {"outdated": False, "seconds": old.seconds})
            self._store.revise(result)
            self._on_result(result)

    def _list_screened_out(self) -> None:
        """Give each resolution that is ruled out a row of its own, which does not count as a trial."""
        history, baseline = History(self._study), self._study.spec.baseline
        listed = {each.resolution: each for each in self._study.trials.values() if each.role == "screen"}
        for ban in resolutions_that_miss_in_float(history):
            [resolution] = ban.family[knobs.RESOLUTION]
            score, old = self._study.float_scores[resolution], listed.get(resolution)
            if resolution != baseline[knobs.RESOLUTION] and (old is None or old.agreement != score.agreement):
                result = TrialResult(
                    params={**history.space.nearest(baseline), knobs.RESOLUTION: resolution},
                    role="screen",
                    trial=old.trial if old else 0,
                    status="pruned",
                    counted=False,
                    started=self._clock(),
                    failure=score.failure or Failure(stage="prepare", kind="below_floor", summary=ban.why),
                    metrics=[] if score.agreement is None else [Metric(AGREEMENT, score.agreement, "float")],
                )
                if old:  # it was scored in another way
                    self._store.revise(result)
                self._on_result(result if old else self._store.add_finished(result))

    def _lane(self) -> None:
        while started := self._next_trial():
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

    def _build(self, trial: TrialResult) -> BuildResult:
        spec = self._study.spec

        def below_goal(quantized: Quantized) -> Failure | None:
            misses = accuracy_misses(spec.goal, quantized)
            if not (misses and trial.skip_compile_if_inaccurate and quantized.agreement is not None):
                return None
            summary = f"Not compiled: {' and '.join(misses)}, at the best level that the time allows."
            return Failure(stage="score", kind="below_floor", summary=summary)

        recipe, notes = spec.recipe_for(trial.params)
        built = self._builder.build(recipe, self.running[trial.trial], below_goal)
        return built.model_copy(update={"notes": [*notes, *built.notes]})

    def _next_trial(self) -> TrialResult | None:
        with self._turn:
            while not self._should_stop():
                if not self._idle_until_change and len(self.running) < self._capacity():
                    if asked := self._proposer.next_trial(SearchState(self._study, self._seconds_left())):
                        started = self._store.start(*asked, self._clock())
                        self.running[started.trial] = StageProgress(self._should_stop)
                        return started
                    self._idle_until_change = True
                if self._idle_until_change and not self.running:
                    break
                self._turn.wait(0.25)
        return None

    def _stop_reason(self) -> StopReason:
        state = SearchState(self._study, self._seconds_left())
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
