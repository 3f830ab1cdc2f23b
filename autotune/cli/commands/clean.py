import time
from pathlib import Path

from autotune.cli import options, printing


def clean(study: options.StudyOrBatch) -> None:
    """Free disk space: delete a study's intermediate files. Results, logs and HEFs stay."""
    from autotune.files import remove_left_over
    from autotune.stages.cache import StageCache
    from autotune.study.lock import locked
    from autotune.study.paths import studies_in
    from autotune.study.reader import read_study

    freed, folders = 0, {Path.cwd(), *Path.cwd().glob("*/")}
    for found in map(read_study, studies_in(study.expanduser()) or [study]):
        with locked(found.path):
            freed += StageCache(found.files).clean()
            home = found.path.absolute().parent
            for partial in home.glob(f".autotune-{'[0-9a-f]' * 12}.partial"):
                if time.time() - partial.stat().st_mtime > 60:  # a newer one may be another study's
                    partial.unlink()
        folders |= {home, home.parent}
    freed += sum(map(remove_left_over, folders))
    printing.say(
        [
            f"Freed {freed / 2**20:.0f} MB. Results, logs and HEFs are kept; `resume` and `export` make "
            "again what they need."
        ]
    )
