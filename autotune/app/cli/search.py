"""The commands that run a study. Each imports what it needs when it runs."""

import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from autotune.app.cli import options, printing
from autotune.builder.config.flags import Flags, Options
from autotune.errors import AutotuneError


def run(
    searches: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="A model (ONNX, TFLite or .pt) or a search file. Several share the time, and are compared.",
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
    against: Annotated[
        Path | None,
        Option(metavar="MY.hef", help="The HEF that you use now, to measure beside the contenders."),
    ] = None,
    program: options.ForProgram = None,
    classes: options.Classes = None,
    preview: options.PreviewOption = False,
    dfc: options.DfcOption = None,
    dfc_python: options.DfcPython = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    batch_size: options.BatchSize = None,
    frame: options.FrameOption = None,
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
    max_latency: options.MaxLatency = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
) -> None:
    """Start a search, by default for 8 hours. Flags override a search file.

    A model needs --calib and --arch.
    """
    from autotune.hailo.sandbox.site import warm_up

    warm_up()
    from autotune.app.cli.live import search

    chosen = Options.of(locals())
    raise Exit(search(lambda batch: batch.start(searches, chosen)))


def status(study: options.StudyOrBatch = None) -> None:
    """Say whether a search is running, and where it stands."""
    from autotune.output.text import commands
    from autotune.output.text.comparison import answer_lines
    from autotune.output.text.summary import status_lines
    from autotune.search.results.comparison import read_comparisons
    from autotune.search.results.ranking import read_ranking
    from autotune.search.study.reader import holder, read_study, studies_in

    study = options.or_newest(study)
    members = studies_in(study)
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


def resume(
    studies: Annotated[list[Path] | None, Argument(metavar="[STUDY]...", help=options.STUDY)] = None,
    dfc: options.DfcOption = None,
    dfc_python: options.DfcPython = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    batch_size: options.BatchSize = None,
    frame: options.FrameOption = None,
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
    max_latency: options.MaxLatency = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
    trust: options.Trust = False,
) -> None:
    """Continue a search after a stop or a crash. Earlier flags are remembered."""
    from autotune.app.cli.live import search

    chosen = Options.of(locals())
    named = studies or [options.or_newest(None)]
    raise Exit(search(lambda batch: batch.resume(named, chosen)))


def measure(
    sources: Annotated[
        list[Path] | None, Argument(metavar="[STUDY|HEF]...", help=f"HEF files, or: {options.STUDY}")
    ] = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    batch_size: options.BatchSize = None,
    frame: options.FrameOption = None,
    trust: options.Trust = False,
    as_json: options.AsJson = False,
) -> None:
    """Measure a study's HEFs on a device, or your own. No compiler is needed."""
    from autotune.app import measuring, own_hef
    from autotune.app.cli.results import print_comparison
    from autotune.app.cli.screen import following
    from autotune.output.text import on_chip
    from autotune.output.text.closing import closing_lines
    from autotune.search.results.comparison import is_batch
    from autotune.search.results.ranking import rank

    flags = Flags.of(locals())
    study, *others = sources = [each.expanduser() for each in sources or [options.or_newest(None)]]
    if all(each.suffix.lower() == ".hef" for each in sources):
        with following("measuring", sys.stderr):
            rows, lines = own_hef.measure_hefs(sources, flags)
        return printing.say_json(rows) if as_json else printing.say(lines)
    if others or as_json:
        raise AutotuneError("Measure one study at a time. For its JSON, use `autotune rank --json`.")
    if is_batch(study):
        with following("measuring") as listener:
            comparisons, is_complete = measuring.measure_batch(study, flags, listener, trust=trust)
        for comparison in comparisons:
            print_comparison(comparison)
        models = [model for comparison in comparisons for model in comparison.models]
        lacks_check = any(on_chip.lacking_a_check(model.study, model.ranking) for model in models)
        code = 0 if any(each.built for each in comparisons) and not lacks_check else printing.NO_WINNER
        raise Exit(
            printing.INTERRUPTED if listener.stop.is_set() else code if is_complete else printing.BAD_INPUT
        )
    with following("measuring") as listener:
        measured = measuring.measure(study, flags, listener, trust=trust)
    printing.say(["", *closing_lines(measured, ranking := rank(measured))])
    lost_on_chip = not ranking.winner and (on_chip.mismatched(ranking) or on_chip.inaccurate(ranking))
    lacks_check = bool(on_chip.lacking_a_check(measured, ranking))
    code = 0 if ranking.built and not (lost_on_chip or lacks_check) else printing.NO_WINNER
    raise Exit(printing.INTERRUPTED if listener.stop.is_set() else code)


def clean(study: options.StudyOrBatch = None) -> None:
    """Free disk space: delete a study's intermediate files, also on the compiler's machine.

    Results, logs and HEFs stay."""
    from autotune.builder.stages.cache import StageCache
    from autotune.files import remove_left_over
    from autotune.hailo.sandbox.beside.courier import HOME
    from autotune.hailo.sandbox.site import Unreachable, free
    from autotune.preflight.readiness import is_allowed
    from autotune.search.study.reader import locked, read_study, studies_in

    study = options.or_newest(study)
    left: list[str] = []
    freed, folders = 0, {Path.cwd(), *Path.cwd().glob("*/")}
    for found in map(read_study, studies_in(study) or [study]):
        with locked(found.path):
            freed += StageCache(found.files).clean()
            for site in filter(None, [*found.settings.earlier_sites, found.settings.dfc]):
                try:
                    if is_allowed(site):
                        freed += free(site, found.files)
                    elif site.is_over_ssh:
                        left.append(
                            f"You never named {site} on this machine, so its {HOME} is left as it is."
                        )
                except Unreachable as fault:
                    left.append(str(fault))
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
    if left:
        raise AutotuneError("\n".join(left))
