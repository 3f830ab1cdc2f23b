from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from autotune.cli import options
from autotune.config.options import Options


def resume(
    studies: Annotated[
        list[Path], Argument(metavar="STUDY...", help="A study's .db file or folder, or a batch's folder.")
    ],
    dfc_python: options.DfcPython = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    batch_size: options.BatchSize = None,
    trials: options.Trials = None,
    hours: options.Hours = None,
    until: options.Until = None,
    limit: options.Limit = None,
    isolate: options.Isolate = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    sampler: options.Sampler = None,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
    trust: options.Trust = False,
) -> None:
    """Continue a search after a stop or a crash. Earlier flags are remembered."""
    from autotune.cli.closing import search

    chosen = Options.of(locals())
    raise Exit(search(lambda batch: batch.resume(studies, chosen)))
