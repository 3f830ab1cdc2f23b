from typer import Exit

from autotune.cli import exits, options
from autotune.config.flags import Flags


def measure(
    study: options.StudyOrBatch,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    batch_size: options.BatchSize = None,
    trust: options.Trust = False,
) -> None:
    """Measure a study's HEFs on a device. No compiler is needed."""
    from autotune.api import measuring
    from autotune.cli.commands.rank import print_comparison, print_ranking
    from autotune.cli.live import following
    from autotune.render import on_chip
    from autotune.study.comparison import is_batch
    from autotune.study.ranking import rank

    flags = Flags.of(locals())
    if is_batch(study):
        with following() as listener:
            comparisons, is_complete = measuring.measure_batch(
                study.expanduser(), flags, listener, trust=trust
            )
        for comparison in comparisons:
            print_comparison(comparison)
        models = [model for comparison in comparisons for model in comparison.models]
        lacks_check = any(on_chip.lacking_a_check(model.study, model.ranking) for model in models)
        code = 0 if any(each.built for each in comparisons) and not lacks_check else exits.NO_WINNER
        raise Exit(exits.INTERRUPTED if listener.stop.is_set() else code if is_complete else exits.BAD_INPUT)
    with following() as listener:
        measured = measuring.measure(study, flags, listener, trust=trust)
    print_ranking(measured, ranking := rank(measured))
    lost_on_chip = not ranking.winner and (on_chip.mismatched(ranking) or on_chip.inaccurate(ranking))
    lacks_check = bool(on_chip.lacking_a_check(measured, ranking))
    code = 0 if ranking.built and not (lost_on_chip or lacks_check) else exits.NO_WINNER
    raise Exit(exits.INTERRUPTED if listener.stop.is_set() else code)
