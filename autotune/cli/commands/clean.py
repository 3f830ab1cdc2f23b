from autotune.cli import options, printing


def clean(study: options.StudyPath) -> None:
    """Free disk. Results, logs and HEFs stay."""
    from autotune.stages.cache import StageCache
    from autotune.study.lock import locked
    from autotune.study.reader import read_study

    found = read_study(study)
    with locked(found.path):
        cache = StageCache(found.files)
        cache.discard_unfinished()
        freed = cache.evict(down_to=0)
    printing.say(
        [
            f"Freed {freed / 2**20:.0f} MB. Results, logs and HEFs are kept; `resume` and `export` make "
            "again what they need."
        ]
    )
