from autotune.cli import options, printing


def status(study: options.StudyPath) -> None:
    """Say whether the search is alive, and where it stands."""
    from autotune.render.status import status_lines
    from autotune.study.paths import studies_in
    from autotune.study.ranking import read_ranking

    members = studies_in(study.expanduser())
    for path in members or [study]:
        printing.say([f"== {path}"] * bool(members) + status_lines(*read_ranking(path)))
