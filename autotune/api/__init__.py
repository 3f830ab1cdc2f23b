"""The functions behind `import autotune`. Bad input raises `autotune.AutotuneError`; nothing is printed."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.errors import AutotuneError

if TYPE_CHECKING:
    import pandas as pd

    from autotune.diagnosis.explanation import Explanation

AnyPath = str | os.PathLike[str]


def run(
    search: AnyPath,
    *,
    calib: AnyPath | None = None,
    arch: str | None = None,
    script: AnyPath | None = None,
    resolution: str | Sequence[str] | None = None,
    study: AnyPath | None = None,
    reuse: AnyPath | None = None,
    preview: bool = False,
    dfc_python: AnyPath | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    trials: int | None = None,
    hours: float | None = None,
    until: str | None = None,
    limits: Mapping[str, str] | None = None,
    isolate: bool | None = None,
    jobs: int | None = None,
    seed: int = 0,
    scheduler: str | None = None,
    maximize: str | None = None,
    min_fps: float | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
) -> Path:
    """Search a model or a search file, and return the study's path. The options are `autotune run`'s flags.

    Progress goes to the `autotune` logger. Ctrl-C stops cleanly, then raises KeyboardInterrupt.
    """
    return _night("start", search, locals())


def resume(
    study: AnyPath,
    *,
    dfc_python: AnyPath | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    trials: int | None = None,
    hours: float | None = None,
    until: str | None = None,
    limits: Mapping[str, str] | None = None,
    isolate: bool | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Path:
    """Carry a study on, and return its path. Options that are left out keep their earlier values."""
    return _night("resume", study, {**locals(), "study": None})


def _night(action: str, source: AnyPath, options: Mapping[str, Any]) -> Path:
    from autotune.api.batch import Night
    from autotune.search.session import Listener

    night = Night(Listener(notify=logging.getLogger("autotune").info))
    limits = [f"{name}={value}" for name, value in (options["limits"] or {}).items()]
    getattr(night, action)([Path(os.path.expanduser(source))], {**options, "limit": limits})
    if night.listener.stop.is_set():
        raise KeyboardInterrupt
    for search in night.searches:
        if search.study and search.study.ending and search.study.ending.reason == "fault":
            raise AutotuneError(
                f"{search.study.ending.message} The study {search.study.path} can be resumed."
            )
    return night.folder or next(search.study.path for search in night.searches if search.study)


def results(
    study: AnyPath,
    *,
    maximize: str | None = None,
    min_fps: float | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
) -> pd.DataFrame:
    """Every finished trial, best first: the keys of `autotune rank --json`, and a column a knob."""
    from autotune.render.table import frame
    from autotune.study.ranking import read_ranking

    goal = {"maximize": maximize, "min_fps": min_fps, "min_snr": min_snr, "min_agreement": min_agreement}
    return frame(*read_ranking(study, goal))


def export(
    study: AnyPath,
    output: AnyPath,
    *,
    trial: int | None = None,
    force: bool = False,
    maximize: str | None = None,
    min_fps: float | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
) -> Path:
    """Write the winner, or `trial`, to the folder `output`, and return that folder."""
    from autotune.exporter.folder import export_trial
    from autotune.study.ranking import read_ranking

    goal = {"maximize": maximize, "min_fps": min_fps, "min_snr": min_snr, "min_agreement": min_agreement}
    folder = Path(os.path.expanduser(output))
    export_trial(*read_ranking(study, goal), folder, trial=trial, force=force)
    return folder


def explain(log: AnyPath) -> Explanation:
    """Diagnose a compiler log. The attributes are the keys of `autotune explain --json`."""
    from autotune.diagnosis import explanation, reader

    return explanation.explain(reader.read_log(Path(os.path.expanduser(log))))
