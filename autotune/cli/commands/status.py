from autotune.cli import options, printing


def status(study: options.StudyOrBatch) -> None:
    """Say whether a search is running, and where it stands."""
    from autotune.render import commands
    from autotune.render.comparison import answer_lines
    from autotune.render.status import status_lines
    from autotune.study.comparison import read_comparisons
    from autotune.study.lock import holder
    from autotune.study.paths import studies_in
    from autotune.study.ranking import read_ranking
    from autotune.study.reader import read_study

    members = studies_in(study.expanduser())
    for path in members or [study]:
        printing.say([f"== {path}"] * bool(members) + status_lines(*read_ranking(path)))
    for comparison in read_comparisons(study) if members else ():
        printing.say(["", answer_lines(comparison)[0]])
    if (
        members
        and not any(map(holder, members))
        and any(read_study(each).stop_reason is None for each in members)
    ):
        printing.say(["To continue the whole batch:", commands.line("resume", commands.as_argument(study))])
