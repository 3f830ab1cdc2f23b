"""Scoring a search's resolutions in float, so that no compiler time goes to one that cannot be accurate."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from autotune.builder.build import Builder
from autotune.builder.result import FloatScore
from autotune.builder.spec import Stops
from autotune.recipe.knobs import RESOLUTION
from autotune.search.bans import resolutions_that_miss_in_float
from autotune.search.history import History
from autotune.stages.stage import EnvironmentFault, Failure, StageProgress
from autotune.study.screening import why_screened_out
from autotune.study.store import Store
from autotune.study.trial import TrialResult
from autotune.tasks.base import AGREEMENT, Metric


class UnreachableGoal(EnvironmentFault):
    def __init__(self, score: float, minimum: float) -> None:
        self.flag = f"--min-agreement={score - 0.05 * abs(score):.3g}"
        super().__init__(
            f"score_command gives the float model itself {score:g}, under the min_agreement of "
            f"{minimum:g}. That minimum is on your command's own scale. Resume with a lower one, "
            f"such as {self.flag}."
        )


class Screening:
    def __init__(
        self, store: Store, builder: Builder, running: Callable[[str], AbstractContextManager[StageProgress]]
    ) -> None:
        """`running` shows a resolution as being scored."""
        self._store, self._study, self._builder, self._running = store, store.study, builder, running
        self._one_at_a_time, self._scored = threading.Lock(), set[str]()

    def score_baseline(self) -> None:
        """Score what the first trial needs."""
        spec = self._study.spec
        self._score(spec.native)
        score, minimum = self._study.float_scores[spec.native].agreement, spec.goal.min_agreement
        if spec.goal.score_command and score is not None and minimum is not None and score < minimum:
            raise UnreachableGoal(score, minimum)
        self._score(spec.baseline[RESOLUTION])

    def score_the_rest(self) -> None:
        """Largest first, because a clear miss rules out the smaller ones. A second caller waits."""
        study = self._study
        with self._one_at_a_time:
            for resolution in sorted(study.spec.space[RESOLUTION], key=study.spec.pixel_share, reverse=True):
                if resolution in study.float_scores or not why_screened_out(study, resolution):
                    self._score(resolution)

    def _score(self, resolution: str) -> None:
        while resolution not in self._scored and (stops := self._samples_due(resolution)):
            with self._running(resolution) as progress:
                score = self._builder.score_in_float(resolution, progress, stops)
            with self._store.lock:
                self._study.float_scores[resolution] = score
                self._store.save_float_scores()
            if score.failure:
                break
        self._scored.add(resolution)

    def _samples_due(self, resolution: str) -> Stops | None:
        """Samples in float cost less than the trials that a wrong verdict on a resolution would."""
        spec, score = self._study.spec, self._study.float_scores.get(resolution)
        if score is None or score.failure:
            return spec.first_samples
        return spec.more_samples(score.stops, score.accuracy)

    def list_ruled_out(self, now: float) -> Iterator[TrialResult]:
        """Give each resolution that is ruled out a row, which is not counted. Yields the new rows."""
        history, baseline = History(self._study), self._study.spec.baseline
        listed = {each.resolution: each for each in self._study.trials.values() if each.role == "screen"}
        for ban in resolutions_that_miss_in_float(history):
            [resolution] = ban.family[RESOLUTION]
            score, old = self._study.float_scores.get(resolution, FloatScore()), listed.get(resolution)
            failure = score.failure or Failure(stage="prepare", kind="below_floor", summary=ban.why)
            is_listed = old and (old.agreement == score.agreement if old.metrics else old.failure == failure)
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
                accuracy=score.accuracy,
                metrics=[] if score.agreement is None else [Metric(AGREEMENT, score.agreement, "float")],
            )
            if old:  # it was scored in another way, or the goal has changed
                self._store.revise(result)
            yield result if old else self._store.add_finished(result)
