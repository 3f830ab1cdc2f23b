"""Scoring a search's resolutions in float, so that no compiler time goes to one that cannot be accurate."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.evaluation.score import Score, Stops
from autotune.recipe.knobs import RESOLUTION
from autotune.search.bans import resolutions_that_miss_in_float
from autotune.search.history import History
from autotune.stages.stage import EnvironmentFault, Failure
from autotune.study.screening import why_screened_out
from autotune.study.store import Store
from autotune.study.trial import TrialResult
from autotune.tasks.base import AGREEMENT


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
