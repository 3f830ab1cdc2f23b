"""The functions behind `import autotune`. Bad input raises `autotune.AutotuneError`; nothing is printed."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.builder.config.flags import AnyPath, Flags, Options, user_path
from autotune.errors import AutotuneError
from autotune.findings import Finding

if TYPE_CHECKING:
    import pandas as pd
    from optuna.samplers import BaseSampler

    from autotune.app.batch import Batch
    from autotune.app.listener import Listener
    from autotune.hailo.diagnosis.explanation import Explanation


def run(
    search: AnyPath | Sequence[AnyPath],
    *,
    calib: AnyPath | None = None,
    val: AnyPath | None = None,
    arch: str | None = None,
    script: AnyPath | None = None,
    resolution: str | Sequence[str] | None = None,
    study: AnyPath | None = None,
    reuse: AnyPath | None = None,
    against: AnyPath | None = None,
    program: str | None = None,
    classes: str | Sequence[str] | None = None,
    preview: bool = False,
    dfc: str | None = None,
    dfc_python: AnyPath | None = None,
    device: str | None = None,
    device_python: str | None = None,
    batch_size: int | str | None = None,
    frame: str | None = None,
    trials: int | None = None,
    hours: float | None = None,
    until: str | None = None,
    limits: Mapping[str, str] | None = None,
    isolate: bool | None = None,
    jobs: int | None = None,
    seed: int = 0,
    scheduler: str | None = None,
    sampler: str | BaseSampler | None = None,
    maximize: str | None = None,
    min_fps: float | None = None,
    max_latency: float | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    min_accuracy_kept: float | None = None,
) -> Path:
    """Search a model or a search file, and return the study's path. The options are `autotune run`'s flags.

    A list of them, or several chips as in `arch="hailo8,hailo8l"`, makes a batch, and returns its folder.
    `sampler` may also be any Optuna sampler. Progress goes to the `autotune` logger.
    Ctrl-C stops cleanly, then raises KeyboardInterrupt.
    """
    from autotune.app.batch import Batch

    options = Options.of(locals())
    batch = Batch(_logging_listener())
    sources = [search] if isinstance(search, str | os.PathLike) else search
    batch.start([user_path(each) for each in sources], options)
    return _path_of(batch)


def resume(
    study: AnyPath,
    *,
    dfc: str | None = None,
    dfc_python: AnyPath | None = None,
    device: str | None = None,
    device_python: str | None = None,
    batch_size: int | str | None = None,
    frame: str | None = None,
    trials: int | None = None,
    hours: float | None = None,
    until: str | None = None,
    limits: Mapping[str, str] | None = None,
    isolate: bool | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    sampler: str | BaseSampler | None = None,
    maximize: str | None = None,
    min_fps: float | None = None,
    max_latency: float | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    min_accuracy_kept: float | None = None,
    trust: bool = False,
) -> Path:
    """Continue a study, and return its path. Options that are left out keep their earlier values."""
    from autotune.app.batch import Batch

    options = Options.of(locals())
    batch = Batch(_logging_listener())
    batch.resume([user_path(study)], options)
    return _path_of(batch)


def build(
    recipe: AnyPath,
    model: AnyPath,
    output: AnyPath,
    *,
    calib: AnyPath,
    val: AnyPath | None = None,
    arch: str | None = None,
    program: str | None = None,
    classes: str | Sequence[str] | None = None,
    preview: bool = False,
    dfc: str | None = None,
    dfc_python: AnyPath | None = None,
    device: str | None = None,
    device_python: str | None = None,
    batch_size: int | None = None,
    limits: Mapping[str, str] | None = None,
    force: bool = False,
    with_data: bool = False,
    trust: bool = False,
) -> Path:
    """Build an export's recipe on a model, write the new export to `output`, and return that folder.

    Raises NoWinner if the build fails. It does so too, after writing, if the result misses the goal.
    """
    from autotune.app.single_build import build_recipe

    options = Options.of(locals())
    build_recipe(user_path(recipe), user_path(model), user_path(output), options, _logging_listener())
    return user_path(output)


def _logging_listener() -> Listener:
    from autotune.app.listener import Listener

    def log(finding: Finding) -> None:
        logging.getLogger("autotune").log(
            logging.DEBUG if finding.severity == "detail" else logging.INFO, str(finding)
        )

    return Listener(notify=log)


def _path_of(batch: Batch) -> Path:
    if batch.listener.stop.is_set():
        raise KeyboardInterrupt
    if not batch.studies:
        raise AutotuneError("\n".join(f"{member}: {member.error}" for member in batch.members))
    for study in batch.studies:
        if study.stop_reason and study.stop_reason.code == "fault":
            raise AutotuneError(f"{study.stop_reason.message} The study {study.path} can be resumed.")
    return batch.folder or batch.studies[0].path


def evaluate(
    model: AnyPath,
    *,
    val: AnyPath | None = None,
    calib: AnyPath | None = None,
    resolution: str | Sequence[str] | None = None,
    device: str | None = None,
    device_python: str | None = None,
    trust: bool = False,
) -> pd.DataFrame:
    """Score a float model at each resolution, or an export on a device: the keys of `eval --json`."""
    import pandas as pd

    from autotune.app.evaluation import score_resolutions
    from autotune.app.own_hef import score_hef
    from autotune.output.text.terminal_table import json_rows

    flags = Flags.of(locals())
    if user_path(model).suffix.lower() == ".hef":
        return pd.DataFrame([score_hef(user_path(model), flags, _logging_listener().notify)])
    return pd.DataFrame(
        json_rows(*score_resolutions(user_path(model), flags, _logging_listener(), trust=trust))
    )


def results(
    study: AnyPath,
    *,
    arch: str | None = None,
    maximize: str | None = None,
    min_fps: float | None = None,
    max_latency: float | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    min_accuracy_kept: float | None = None,
) -> pd.DataFrame:
    """Every finished trial of a study or a batch, best first: the columns of `autotune rank --csv`."""
    from autotune.output.text.table import frame
    from autotune.search.results.comparison import read_comparisons

    goal = Flags.of(locals())
    return frame(read_comparisons(study, goal))


def export(
    study: AnyPath,
    output: AnyPath,
    *,
    arch: str | None = None,
    trial: int | None = None,
    program: str | None = None,
    force: bool = False,
    with_data: bool = False,
    maximize: str | None = None,
    min_fps: float | None = None,
    max_latency: float | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    min_accuracy_kept: float | None = None,
) -> Path:
    """Write the winner, or `trial`, to the folder `output`, and return that folder.

    Of a batch, it is the best model's winner on the chip `arch`.
    `program` adds the files for `frigate`, `rpicam`, `hailo-apps` or `ultralytics`.
    """
    from autotune.output.export.trial import export_from

    export_from(user_path(study), user_path(output), Options.of(locals()))
    return user_path(output)


def explain(log: AnyPath) -> Explanation:
    """Diagnose a compiler log. The attributes are the keys of `autotune explain --json`."""
    from autotune.hailo.diagnosis import explanation, reader

    return explanation.explain(reader.read_log(user_path(log)))
