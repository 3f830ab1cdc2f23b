"""Writing an export: a build's script, HEF and model, and all that repeats or deploys it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from autotune.compilers.build import Builder
from autotune.config.options import Options
from autotune.config.schema import Limits
from autotune.errors import AutotuneError
from autotune.exporter import manifest, programs, runnable
from autotune.exporter.build import Build
from autotune.exporter.recipe_file import RECIPE_FILE
from autotune.exporter.recipe_writer import write_recipe_file
from autotune.exporter.steps import write_steps
from autotune.exporter.target import beside, hashes_in, record_in, require_room, swap_in, write_record
from autotune.files import scratch_folder
from autotune.inference.model import MANIFEST
from autotune.inference.self_test import SAMPLES_FILE
from autotune.stages.cache import StageCache


def write_export(build: Build, folder: Path, options: Options) -> list[str]:
    """Write the folder, and return what the user should know. A failure leaves the folder as it was."""
    if record_in(folder) or not folder.is_dir():  # otherwise the refusal can name every file in the way
        require_room(folder, [], force=options.force)
    with scratch_folder(beside(folder)) as scratch:
        staging = scratch / "export"
        staging.mkdir()
        written = write_steps(build, _spare_builder(build, scratch), staging, with_data=options.with_data)
        pipeline, warnings = written.pipeline, written.warnings
        write_recipe_file(build, staging / RECIPE_FILE, folder)
        runnable.write(build, staging)
        if options.with_data:
            shutil.copyfile(Path(__file__).with_name("rebuild.py.txt"), staging / "rebuild.py")
            warnings.append(_data_warning(staging))
        usage = programs.write(options.program, build, pipeline, staging) if options.program else []
        names = sorted(os.listdir(staging))
        facts = manifest.describe(build, written)
        write_record(staging, hashes_in(staging), **facts)
        warnings += swap_in(staging, folder, force=options.force)
    return [
        f"Wrote to {folder}: {', '.join([*names, MANIFEST])}.",
        *(f"Warning: {warning}" for warning in warnings),
        "",
        *facts["host_steps"],
        "",
        *runnable.usage(build, folder),
        *usage,
        facts["note"],
    ]


def _data_warning(folder: Path) -> str:
    files = sorted(path.name for pattern in ("calibration*", SAMPLES_FILE) for path in folder.glob(pattern))
    return (
        f"{' and '.join(files)} hold your own photos or samples. Share this folder only as you would those."
    )


def _spare_builder(build: Build, scratch: Path) -> Builder:
    """The model and the data are made again outside the study, which a search may be using."""
    spec, cache, spare = build.spec, StageCache(build.files), scratch / "files"
    for source in (spec.model, spec.data, *spec.exports.values()):
        if not cache.has(source.input):
            raise AutotuneError(
                f"{build.files / source.input.path} is missing or damaged. "
                f"Copy {build.files.name} whole along with the study's .db file."
            )
    spare.mkdir()
    (spare / "inputs").symlink_to(build.files.absolute() / "inputs")
    runs = (run for run in build.verdict.result.stages if run.name in ("prepare", "split"))
    StageCache(spare).adopt(build.files, [Path(run.folder).name for run in runs])
    return Builder(spec, spare, Limits())
