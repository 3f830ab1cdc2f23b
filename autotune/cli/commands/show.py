from typing import Annotated

from typer import Argument

from autotune.cli import options, printing


def show(
    study: options.StudyPath, trial: Annotated[int, Argument(metavar="N", help="The trial's number.")]
) -> None:
    """Show one trial: its results or diagnosis, its logs and its script."""
    from autotune.render.trial_view import trial_lines
    from autotune.study.ranking import read_ranking

    printing.say(trial_lines(*read_ranking(study), trial))
