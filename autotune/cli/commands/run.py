from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from autotune.cli import options
from autotune.config.options import Options


def run(
    searches: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="A model (ONNX or TFLite) or a search file. Several share the time, and are compared.",
        ),
    ],
    calib: options.Calib = None,
    val: options.Val = None,
    arch: options.Archs = None,
    script: options.ScriptOption = None,
    resolution: options.Resolution = None,
    study: Annotated[
        Path | None, Option(metavar="PATH", help="The new study's file; for a batch, its folder.")
    ] = None,
    reuse: Annotated[
        Path | None,
        Option(metavar="STUDY|RECIPE", help="Start from an earlier search, also of a retrained model."),
    ] = None,
    preview: options.PreviewOption = False,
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
    seed: Annotated[int, Option(metavar="N", help="The random seed of the sampler.")] = 0,
    scheduler: options.Scheduler = None,
    sampler: options.Sampler = None,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
) -> None:
    """Start a search, by default for 8 hours. Flags override a search file.

    A model needs --calib and --arch.
    """
    from autotune.cli.closing import search

    chosen = Options.of(locals())
    raise Exit(search(lambda batch: batch.start(searches, chosen)))
