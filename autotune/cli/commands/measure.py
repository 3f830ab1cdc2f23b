from typer import Exit

from autotune.cli import exits, options
from autotune.config.flags import Flags


def measure(
    study: options.StudyPath,
    device: options.Device = None,
    device_python: options.DevicePython = None,
    batch_size: options.BatchSize = None,
) -> None:
    """Measure a study's HEFs on a device. No compiler is needed."""
    from autotune.api import measuring
    from autotune.cli.commands.rank import print_ranking
    from autotune.cli.live import following
    from autotune.render import on_chip
    from autotune.study.ranking import rank

    with following() as listener:
        measured = measuring.measure(
            study, Flags(device=device, device_python=device_python, batch_size=batch_size), listener
        )
    print_ranking(measured, ranking := rank(measured))
    lost_on_chip = not ranking.winner and (on_chip.mismatched(ranking) or on_chip.inaccurate(ranking))
    code = 0 if ranking.built and not lost_on_chip else exits.NO_WINNER
    raise Exit(exits.INTERRUPTED if listener.stop.is_set() else code)
