import time
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from autotune.cli import options, printing
from autotune.config.flags import Flags
from autotune.config.options import Options


def demo(
    study: Annotated[Path | None, Option(metavar="PATH", help="The new study's file.")] = None,
    preview: options.PreviewOption = False,
    dfc_python: options.DfcPython = None,
    trials: options.Trials = None,
) -> None:
    """Search a trained MobileNetV3, export the winner and run it on a photo."""
    from autotune.api.study_paths import RESULTS
    from autotune.cli.closing import search
    from autotune.compilers.dfc.installation import DfcNotFound, find_dfc
    from autotune.demo.ending import hand_over, story
    from autotune.demo.inputs import MODEL, write_demo
    from autotune.render import commands
    from autotune.report.html import report_path
    from autotune.study.ranking import read_ranking

    dfc = None
    try:
        dfc = None if preview else find_dfc(dfc_python)
    except DfcNotFound:
        printing.say(["No Dataflow Compiler was found, so the demo uses the preview."])
    folder = RESULTS / f"demo-{time.strftime('%Y%m%d-%H%M%S')}"
    printing.say([f"Fetching {MODEL}, and writing the demo's inputs to {folder}"])
    arch = "hailo10h" if dfc and dfc.release >= (5,) else "hailo8l"
    file = write_demo(folder, arch, trials=6 if dfc else 18)
    chosen = Options(
        flags=Flags(trials=trials), dfc_python=dfc_python, study=study or folder, preview=not dfc
    )
    code = search(lambda batch: batch.start([file], chosen))
    if code == 0:
        searched, ranking = read_ranking(study or folder)
        printing.say([""])
        for line in hand_over(searched, ranking, folder):
            printing.say([line])
        printing.say(["", *story(searched, ranking), ""])
        if report_path(searched).exists():
            printing.say([f"Open in a browser: {report_path(searched)}"], wrap=False)
    own = commands.line(
        "run", "best.onnx", "--calib", "photos/", "--arch", arch, *([] if dfc else ["--preview"])
    )
    printing.say(["To search your own model:", own])
    raise Exit(code)
