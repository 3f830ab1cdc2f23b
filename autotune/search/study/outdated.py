"""Marking the results that no longer hold, so that a ranking compares only like with like.

A marked trial loses the values in doubt at once. The search then builds it again, under the same number.
"""

from typing import Any

from autotune.builder.chip.reference import has_float_answers
from autotune.builder.compilers.dfc.emulator import chip_sample
from autotune.builder.scoring.score import Score
from autotune.builder.scoring.score_command import score_files
from autotune.findings import Finding
from autotune.hailo.alls.syntax import parse
from autotune.search.study.reader import Study
from autotune.search.study.trial import TrialResult


def mark_outdated(study: Study, earlier_batch_size: int) -> list[Finding]:
    spec, findings = study.spec, []
    files = score_files(spec.goal.score_command, spec.score_folder)
    study.spec = spec.model_copy(update={"score_files": files})
    rescore = bool(spec.goal.score_command) and files != spec.score_files
    reestimate = earlier_batch_size != study.settings.device.usual_batch_size
    if rescore:
        study.float_scores.clear()
        findings += [
            Finding("note", "score_command's files have changed, so every trial is scored again.")
        ] * (spec.score_files is not None)
    if any(map(_is_old_estimate, study.float_scores.values())):
        study.float_scores.clear()
        findings.append(
            Finding("note", "The estimate of accuracy has improved, so every trial is scored again.")
        )
    for number, result in study.trials.items():
        changes: dict[str, Any] = {"score": Score(stops=result.score.stops)} if rescore else {}
        is_rough = result.status == "ok" and not result.hef
        changes |= {"estimated_fps": None} if is_rough and (reestimate or not result.fps_doubt) else {}
        if result.hef and not result.has_intact_hef(study.files):
            findings.append(
                Finding("warning", f"The HEF of trial {number} is lost or damaged, and is built again.")
            )
            changes |= {"status": "interrupted", "compiled": []}
        if result.failure and result.failure.is_from_outside and result.role != "screen":
            changes |= {
                "status": "interrupted",
                "failure": None,
                "counted": False,
            }  # the machine may be fixed
        elif result.status == "ok" or (result.status == "pruned" and result.stages and not result.is_miss):
            is_in_doubt = changes or result.score.agreement is None or _lacks_chip_sample(study, result)
            changes["outdated"] = bool(is_in_doubt or result.outdated or _is_old_estimate(result.score))
        study.trials[number] = result.model_copy(update=changes)
    return findings


def _lacks_chip_sample(study: Study, result: TrialResult) -> bool:
    """Whether the check on the chip needs the emulator's outputs, and they are lost."""
    check = study.chip_checks.get(result.trial)
    if not (result.hef and study.settings.device.host) or (check and check.frames):
        return False
    return not (has_float_answers(study.spec, parse(result.script)) or chip_sample(study.files, result.score))


def _is_old_estimate(score: Score) -> bool:
    """Earlier releases counted no scenes."""
    return bool(score.accuracy and score.accuracy.is_estimate and score.accuracy.scenes is None)
