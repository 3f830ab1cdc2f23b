"""The commands that write to a study. Each imports what it needs when it runs, which keeps --help quick."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from autotune.cli import exits, options, printing


def run(
    searches: Annotated[
        list[Path], Argument(metavar="SEARCH.yaml... | MODEL", help="Several files share the time.")
    ],
    calib: options.Calib = None,
    arch: options.Arch = None,
    script: options.Script = None,
    resolution: options.Resolution = None,
    study: Annotated[
        Path | None, Option(metavar="PATH", help="The new study's file; for a batch, its folder.")
    ] = None,
    reuse: Annotated[
        Path | None, Option(metavar="STUDY", help="An earlier study whose stages to reuse.")
    ] = None,
    preview: options.Preview = False,
    dfc_python: options.DfcPython = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    trials: options.Trials = None,
    hours: options.Hours = None,
    until: options.Until = None,
    limit: options.Limit = None,
    isolate: options.Isolate = None,
    jobs: options.Jobs = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the choice of variants.")] = 0,
    scheduler: options.Scheduler = None,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
) -> None:
    """Start a search. Flags override the file."""
    _night("start", searches, locals())


def resume(
    studies: Annotated[list[Path], Argument(metavar="STUDY...", help="A study, or a batch's folder.")],
    dfc_python: options.DfcPython = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    trials: options.Trials = None,
    hours: options.Hours = None,
    until: options.Until = None,
    limit: options.Limit = None,
    isolate: options.Isolate = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Carry on after a stop or a crash. Earlier flags are remembered."""
    _night("resume", studies, locals())


def demo(
    study: Annotated[Path | None, Option(metavar="PATH", help="The new study's file.")] = None,
    preview: options.Preview = False,
    dfc_python: options.DfcPython = None,
    trials: options.Trials = None,
) -> None:
    """Run a small, complete search on a trained ResNet-18."""
    flags = dict(locals())
    from autotune.api.batch import RESULTS
    from autotune.compilers.dfc.installation import DfcNotFound, find_dfc
    from autotune.demo.resnet import MODEL, write_demo

    dfc = None
    try:
        dfc = None if preview else find_dfc(dfc_python)
    except DfcNotFound:
        printing.say(["No Dataflow Compiler was found, so the demo uses the preview."])
    folder = RESULTS / f"demo-{time.strftime('%Y%m%d-%H%M%S')}"
    printing.say([f"Fetching {MODEL}, and writing the demo's inputs to {folder}"])
    arch = "hailo10h" if dfc and dfc.release >= (5,) else "hailo8l"
    search = write_demo(folder, arch, trials=4 if dfc else 8)
    own_search = f"  autotune run best.onnx --calib photos/ --arch {arch}"
    epilogue = ["To search your own model:", own_search if dfc else f"{own_search} --preview"]
    _night("start", [search], {**flags, "study": study or folder, "preview": dfc is None}, epilogue)


def measure(
    study: options.StudyPath, device: options.Device = None, batch_size: options.BatchSize = None
) -> None:
    """Measure a study's HEFs on a device. No compiler is needed."""
    flags = dict(locals())
    from autotune.api import batch
    from autotune.cli.live import following
    from autotune.cli.reading import print_ranking
    from autotune.study.ranking import rank

    with following() as listener:
        measured = batch.measure(study, flags, listener)
    print_ranking(measured, ranking := rank(measured))
    raise Exit(exits.INTERRUPTED if listener.stop.is_set() else 0 if ranking.built else exits.NO_WINNER)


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


def _night(
    action: str, sources: list[Path], flags: dict[str, Any], epilogue: list[str] | None = None
) -> None:
    from autotune.api.batch import Night
    from autotune.cli.closing import close
    from autotune.cli.live import following

    with following() as listener:
        night = Night(listener)
        getattr(night, action)(sources, flags)
    code = close(night)
    printing.say(epilogue or [])
    raise Exit(code)
