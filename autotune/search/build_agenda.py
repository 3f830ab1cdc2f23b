"""What the compiler should do next. It follows from the study alone, so a search can be resumed."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from autotune.builder.builder import Builder
from autotune.builder.recipe.knobs import RESOLUTION
from autotune.builder.result import BuildResult
from autotune.builder.scoring.score import Score, Stops
from autotune.builder.stages.stage import EnvironmentFault, Failure, StageProgress, StageRun
from autotune.runtime.tasks.base import AGREEMENT
from autotune.search.proposer import Proposer, doubtful_baseline, forced_trials
from autotune.search.results.goal import accuracy_misses
from autotune.search.results.ranking import why_screened_out
from autotune.search.rules.exclusions import resolutions_that_miss_in_float
from autotune.search.rules.history import TIMEOUTS, History
from autotune.search.rules.more_samples import unconfirmed, undecided
from autotune.search.rules.one_context import what_it_takes
from autotune.search.rules.rehearsal import Analysis
from autotune.search.rules.remedies import next_remedy
from autotune.search.rules.state import SearchState, allowed_variants, slow_stages
from autotune.search.study.spec import LayerRanking, StopCode, StopReason
from autotune.search.study.store import Store
from autotune.search.study.trial import TrialResult
from autotune.search.work import Work

_MOST_KEPT_FOR_CONFIRMING = 0.1  # of the time
_HEADROOM = 1.5  # of an advised limit over the forecast
_MESSAGES = {
    "space": "No further variant in this search space is likely to help.",
    "trials": "The study has reached its number of trials, {trials}.",
    "time": "The time is used up: no further trial could finish.",
    "interrupted": "Stopped on request.",
}


@dataclass(frozen=True, kw_only=True)
class Room:
    """How much may run at once."""

    capacity: Callable[[], int] = lambda: 1
    may_overlap: Callable[[], bool] = lambda: False  # whether one more may run beside an only compile
    screens_while_compiling: bool = False


class BuildAgenda:
    def __init__(
        self,
        proposer: Proposer,
        builder: Builder,
        room: Room,
        *,
        stop: threading.Event,
        seconds_left: Callable[[], float],
        seconds_to_plan: Callable[[], float] = lambda: math.inf,
        on_result: Callable[[TrialResult], None] = lambda result: None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """A new trial must also fit in `seconds_to_plan`, but only `seconds_left` stops a running one."""
        self._proposer, self._builder, self._room = proposer, builder, room
        self._store = proposer.store
        self._study = proposer.store.study
        self._screening = Screening(proposer.store)
        self._stop, self._seconds_left, self._seconds_to_plan = stop, seconds_left, seconds_to_plan
        self._on_result, self._clock, self._seconds_at_start = on_result, clock, seconds_left()
        self._is_stopped = self._is_screened = False
        self._unscorable: set[int] = set()  # trials whose further samples failed in this run
        self._known: tuple[int, History] | None = None
        self._idle_at: object = None  # the state in which nothing was due

    def stop(self) -> None:
        self._is_stopped = True

    def next_work(self, running: list[Work[Any]]) -> Work[Any] | None:
        is_compiling = [work.progress.stage for work in running] == ["compile"]
        is_full = len(running) >= self._room.capacity()
        has_room = not is_full or (is_compiling and self._room.may_overlap())
        state = (self._store.changes, len(running), has_room, is_compiling)
        if self._should_stop() or state == self._idle_at:
            return None
        work = self._due(running, has_room=has_room, is_full=is_full, is_compiling=is_compiling)
        self._idle_at = None if work else state
        return work

    def _due(
        self, running: list[Work[Any]], *, has_room: bool, is_full: bool, is_compiling: bool
    ) -> Work[Any] | None:
        kinds, busy = {work.kind for work in running}, {work.about for work in running} | self._unscorable
        if needed := self._screening.due_before_any_trial():
            return None if running else self._screen(*needed)
        outdated = [
            each
            for each in self._study.trials.values()
            if each.outdated and each.trial not in self._unscorable
        ]
        if outdated:
            fastest = max(outdated, key=lambda result: result.estimated_fps or 0)
            return None if running else self._rescore(fastest, fastest.score.stops)
        if not (running or self._history().attempts) and (first := self._new_trial()):
            return first  # the other resolutions can wait for its compile
        if not self._is_screened:
            if "screen" in kinds:
                return None
            if self._state().trials_left > 0 or self._screening.has_ruled_out():
                may_screen = has_room or (is_compiling and self._room.screens_while_compiling)
                if size := self._screening.due():
                    return self._screen(*size) if may_screen else None
            for result in self._screening.list_ruled_out(self._clock()):
                self._on_result(result)
            self._is_screened = True
        if not has_room:
            return None
        if contender := undecided(self._history(), busy):
            return self._rescore(*contender)
        if "rank_layers" not in kinds and isinstance(analysis := next_remedy(self._state()), Analysis):
            return self._rank_layers(analysis)
        if trial := self._new_trial(is_overlapping=is_full):
            return trial
        if not running and (winner := unconfirmed(self._history(), busy)):
            return self._rescore(*winner)
        return None

    def _screen(self, resolution: str, stops: Stops) -> Work[Score]:
        progress = StageProgress(self._should_stop)
        run = partial(self._builder.score_in_float, resolution, progress, stops)
        return Work(
            "screen", resolution, run, lambda done: self._screening.add(resolution, done.result()), progress
        )

    def _rank_layers(self, analysis: Analysis) -> Work[LayerRanking]:
        progress = StageProgress(self._should_stop)
        run = partial(analysis.run, self._builder, self._study.spec, progress)
        return Work(
            "rank_layers", "", run, lambda done: self._store.add_layer_ranking(done.result()), progress
        )

    def _new_trial(self, *, is_overlapping: bool = False) -> Work[BuildResult] | None:
        if not (asked := self._proposer.next_trial(self._state(is_overlapping=is_overlapping))):
            return None
        started, progress = self._store.start(*asked, self._clock()), StageProgress(self._should_stop)

        def finish(done: Future[BuildResult]) -> None:
            built = BuildResult(status="interrupted") if done.exception() else done.result()
            ending: dict[str, Any] = {
                "counted": built.status != "interrupted",
                "seconds": self._clock() - started.started,
            }
            if started.is_hunt and _did_not_fit(built.failure):
                ending |= {"counted": False, "status": "pruned"}
            result = started.model_copy(update=dict(built) | ending)
            self._store.finish(result)
            self._on_result(result)
            done.result()  # an error stops the search

        return Work(
            "build", started.trial, partial(build_trial, self._builder, started, progress), finish, progress
        )

    def _rescore(self, old: TrialResult, stops: Stops) -> Work[BuildResult]:
        """Build a finished trial again under its own number. What has not changed comes from the cache."""
        old, progress = self._study.trials[old.trial], StageProgress(self._should_stop)

        def finish(done: Future[BuildResult]) -> None:
            built = done.result()
            lost_its_score = old.score.accuracy and stops != old.score.stops and not built.score.accuracy
            # A HEF is still worth keeping, and so is a score on fewer samples.
            if built.status == "interrupted" or (built.status == "failed" and old.hef) or lost_its_score:
                self._unscorable.add(old.trial)
                return
            result = old.model_copy(update=dict(built))
            result.seconds, result.stages = old.seconds, _stages_after(old, built)
            result.outdated = False
            self._store.revise(result)
            self._on_result(result)

        return Work(
            "rescore", old.trial, partial(build_trial, self._builder, old, progress, stops), finish, progress
        )

    def _history(self) -> History:
        if self._known is None or self._known[0] != self._store.changes:
            self._known = self._store.changes, History(self._study)
        return self._known[1]

    def _state(self, *, is_overlapping: bool = False) -> SearchState:
        most_kept = _MOST_KEPT_FOR_CONFIRMING * self._seconds_at_start
        seconds = min(self._seconds_left(), self._seconds_to_plan())
        return SearchState(self._history(), seconds, most_kept, is_overlapping=is_overlapping)

    def _should_stop(self) -> bool:
        return self._is_stopped or self._stop.is_set() or self._seconds_left() <= 0

    def stop_reason(self) -> StopReason:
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
            ruled_out=[
                *slow_stages(too_slow),
                *dict.fromkeys(exclusion.why for exclusion in state.exclusions),
            ],
            one_context=what_it_takes(state.history),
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


def _did_not_fit(failure: Failure | None) -> bool:
    """Whether a compile that was held to one context might have worked with several."""
    if not failure or failure.stage != "compile" or failure.is_from_outside:
        return False
    return failure.meaning.depends_on != "graph" or failure.kind in TIMEOUTS


def build_trial(
    builder: Builder, trial: TrialResult, progress: StageProgress, stops: Stops | None = None
) -> BuildResult:
    def below_goal(score: Score) -> Failure | None:
        misses = accuracy_misses(builder.spec.goal, score)
        if misses and trial.skip_compile_if_inaccurate and score.agreement is not None and not trial.hef:
            return Failure(
                stage="score", kind="below_floor", summary=f"Not compiled: {' and '.join(misses)}."
            )
        return None

    assert trial.recipe
    built = builder.build(trial.recipe, progress, below_goal, stops)
    # More samples may let it pass, and they cost less than a compile.
    while built.status == "pruned" and (stops := builder.spec.more_samples(built.score)):
        again = builder.build(trial.recipe, progress, below_goal, stops)
        built = again.model_copy(update={"stages": _stages_after(built, again)})
    return built


def _stages_after(old: BuildResult, new: BuildResult) -> list[StageRun]:
    """The stages of a second build, with the times of those that the first one ran."""
    ran = {run.folder: run for run in old.stages if not run.cached}
    return [ran.get(run.folder, run) if run.cached else run for run in new.stages]


class UnreachableGoal(EnvironmentFault):
    def __init__(self, score: float, minimum: float) -> None:
        self.flag = f"--min-agreement={score - 0.05 * abs(score):.3g}"
        super().__init__(
            f"score_command gives the float model itself {score:g}, under the min_agreement of "
            f"{minimum:g}. That minimum is on your command's own scale. Resume with a lower one, "
            f"such as {self.flag}."
        )


class Screening:
    def __init__(self, store: Store) -> None:
        self._store, self._study = store, store.study
        self._failed = set[str]()  # in this run

    def due_before_any_trial(self) -> tuple[str, Stops] | None:
        spec = self._study.spec
        if due := self._samples_due(spec.native):
            return due
        score, minimum = self._study.float_scores[spec.native].agreement, spec.goal.min_agreement
        if spec.goal.score_command and score is not None and minimum is not None and score < minimum:
            raise UnreachableGoal(score, minimum)
        return self._samples_due(spec.baseline[RESOLUTION])

    def due(self) -> tuple[str, Stops] | None:
        """Largest first, because a clear miss rules out the smaller ones."""
        study = self._study
        for resolution in sorted(study.spec.space[RESOLUTION], key=study.spec.pixel_share, reverse=True):
            is_open = resolution in study.float_scores or not why_screened_out(study, resolution)
            if is_open and (due := self._samples_due(resolution)):
                return due
        return None

    def add(self, resolution: str, score: Score) -> None:
        self._study.float_scores[resolution] = score
        self._store.save_float_scores()
        if score.failure:
            self._failed.add(resolution)

    def has_ruled_out(self) -> bool:
        return any(result.role == "screen" for result in self._study.trials.values())

    def _samples_due(self, resolution: str) -> tuple[str, Stops] | None:
        """Samples in float cost less than the trials that a wrong verdict on a resolution would."""
        spec, score = self._study.spec, self._study.float_scores.get(resolution)
        stops = spec.first_samples if score is None or score.failure else spec.more_samples(score)
        return (resolution, stops) if stops and resolution not in self._failed else None

    def list_ruled_out(self, now: float) -> Iterator[TrialResult]:
        """Give each resolution that is ruled out a row, which is not counted. Yields the new rows."""
        history, baseline = History(self._study), self._study.spec.baseline
        listed = {each.resolution: each for each in self._study.trials.values() if each.role == "screen"}
        for exclusion in resolutions_that_miss_in_float(history):
            [resolution] = exclusion.family[RESOLUTION]
            score, old = self._study.float_scores.get(resolution, Score()), listed.get(resolution)
            failure = score.failure or Failure(stage="prepare", kind="below_floor", summary=exclusion.why)
            is_listed = old and (
                old.score.agreement == score.agreement if old.score.metrics else old.failure == failure
            )
            if is_listed or resolution == baseline[RESOLUTION]:
                continue
            result = TrialResult(
                params={**history.space.nearest(baseline), RESOLUTION: resolution},
                role="screen",
                trial=old.trial if old else 0,
                status="pruned",
                counted=False,
                started=now,
                failure=failure,
                score=Score(
                    accuracy=score.accuracy,
                    metrics={} if score.agreement is None else {AGREEMENT: score.agreement},
                ),
            )
            if old:  # it was scored in another way, or the goal has changed
                self._store.revise(result)
            yield result if old else self._store.add_finished(result)
