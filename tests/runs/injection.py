"""Seeded faults in whole searches, with real processes, SQLite, a real full disk and the stand-in DFC.

A search is resumed until one run meets no fault. It must then equal a search that was never disturbed. The
seed fixes the faults and their order. The exact instants also depend on the machine.
"""

import contextlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter

import psutil

from autotune.cli.main import main as autotune
from autotune.files import file_hash
from autotune.stages.kinds import STAGE_KINDS
from autotune.study.ranking import rank
from autotune.study.reader import read_study
from tests.project import wait_for
from tests.runs.support import PLAIN_PHOTOS, processes_in, small_project

SIGNALS = {
    "kill stage": signal.SIGKILL,
    "term stage": signal.SIGTERM,
    "kill autotune": signal.SIGKILL,
    "term autotune": signal.SIGTERM,
}
FULL_DISK = "full disk"
DAMAGE = ("emptied", "truncated", "flipped", "deleted")
FAULTS = (*SIGNALS, FULL_DISK, *DAMAGE)
STAGES = {
    "dfc": ["prepare", "data", "parse", "optimize", "emulate", "score", "compile"],
    "preview": ["prepare", "ranges", "preview"],
}
# In each, the fastest variant misses the minimum agreement.
_SPACES = {
    "dfc": {"compression_level": [0, 5]},
    "preview": {"compression_level": [0, 5], "resolution": ["native", "16x16"]},
}
_TRUE_CAUSES = {FULL_DISK: ("free some", "free space"), "term stage": ("something outside autotune",)}
_PER_SEARCH = 24
_DISK_BYTES = 512 << 20
_HOST_CPU_SECONDS, _DFC_CPU_SECONDS = 0.5, 0.2  # about what a stage of the smallest model takes
_LONGEST_RUN = 600


def _command_line(arguments, folder):
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # as in a plain run, whose semaphores have no name
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)  # a killed run cannot tidy up
    log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = ["autotune", *map(str, arguments)]
    autotune()


def start(project, *arguments):
    """Start the command line, forked from a process that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "autotune.api.batch", "autotune.cli.live"])
    process = context.Process(target=_command_line, args=(arguments, project.folder))
    process.start()
    return process


def _output(project):
    return (project.folder / "output.log").read_text()


def _succeed(project, *arguments):
    process = start(project, *arguments)
    process.join()
    assert process.exitcode == 0, _output(project)


def _mount(folder, options):
    command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]
    return bool(shutil.which("mount")) and not subprocess.run(command, capture_output=True).returncode


@contextlib.contextmanager
def own_disk(folder):
    """Make `folder` a small disk, and yield whether that is allowed. Its files stay there afterwards."""
    folder.mkdir(parents=True)
    if not _mount(folder, f"size={_DISK_BYTES}"):
        yield False
        return
    try:
        yield True
    finally:
        try:
            copy = shutil.copytree(folder, folder.with_suffix(".copy"), symlinks=True)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)
        copy.replace(folder)


def _standing(row):
    result = row.result
    values = (result.metrics, result.snr_by_output, result.estimated_fps, result.contexts)
    return result.params, row.status, row.meets_goal, values


def _findings(project):
    """What a finished search found and exports, in a form that does not depend on its trial numbers."""
    with contextlib.closing(sqlite3.connect(project.study)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    study, folder = read_study(project.study), project.folder / "winner"
    assert study.stop_reason.code == "space", study.stop_reason
    assert not (study.files / "work").exists()
    ranking = rank(study)
    _succeed(project, "export", project.study, "-o", folder)
    assert processes_in(project.folder) == []
    manifest = (folder / "manifest.json").read_text()
    exported = {name: file_hash(folder / name) for name in json.loads(manifest)["files"]}
    for name, sha256 in exported.items():
        assert sha256 in manifest, f"the manifest has another hash for {name}"
    if "model.hef" in exported:  # it holds the time of its build, so no two are the same
        assert exported["model.hef"] == ranking.winner.result.hef_sha256, "the exported HEF is damaged"
        exported["model.hef"] = (folder / "model.hef").stat().st_size
    for name in ("recipe.yaml", "model.alls"):  # their first lines name the trial
        exported[name] = (folder / name).read_text().splitlines()[1:]
    ended = [row for row in ranking.rows if row.status != "interrupted"]
    trials = sorted(map(_standing, ended), key=lambda standing: sorted(standing[0].items()))
    return {"winner": _standing(ranking.winner), "trials": trials, **exported}


class _Search:
    """One search, and the faults that are still to hit it."""

    def __init__(self, project, compiler, pending, dice):
        self.project, self.compiler, self.pending, self.dice = project, compiler, pending, dice
        self.files, self.hits, self.damaged = project.study.with_suffix(".files"), [], set()
        self._seen = set()

    def finish(self, winner):
        """Run and resume it until one run is undisturbed. No run may end with a winner but `winner`."""
        project = self.project
        arguments = project.run_arguments(*["--preview"] * (self.compiler == "preview"))
        while True:
            before, process = len(self.hits), start(project, *arguments, "--jobs", self.dice.choice([1, 2]))
            try:
                self._disturb(process)
            finally:
                process.kill()
                process.join()
            faults = {fault for _, fault in self.hits[before:]}
            wait_for(lambda: not processes_in(project.folder), seconds=60 * ("kill autotune" in faults))
            if FULL_DISK in faults:
                assert _mount(project.study.parent, f"remount,size={_DISK_BYTES}")
            self._check_ending(process.exitcode, faults)
            so_far = rank(read_study(project.study)).winner
            assert so_far is None or _standing(so_far) == winner, f"a false winner: {_standing(so_far)}"
            if not faults:
                return
            arguments = ["resume", project.study]

    def _check_ending(self, code, faults):
        said = _output(self.project)
        error = " ".join(said.partition("error:")[2].lower().split())
        causes = [words for fault in faults for words in _TRUE_CAUSES.get(fault, ())]
        allowed = {
            0: True,
            1: bool(faults),  # no winner yet
            2: any(words in error for words in causes),
            130: "term autotune" in faults,
            -signal.SIGKILL: "kill autotune" in faults,
        }
        assert allowed.get(code) and "Traceback" not in said, f"exit {code} after {faults}:\n{said}"

    def _disturb(self, process):
        deadline, is_ending = time.monotonic() + _LONGEST_RUN, False
        while process.is_alive():
            assert time.monotonic() < deadline, "the search hangs"
            for folder in () if is_ending else sorted(self.files.glob("work/*")):
                if folder not in self._seen and (fault := self._due(folder, (*SIGNALS, FULL_DISK))):
                    self._seen.add(folder)
                    if self._strike(process, folder, fault):
                        self._count(folder, fault)
                        is_ending = not fault.endswith("stage")
                        break
            self._damage_new_stages()
            process.join(0.03)
        self._damage_new_stages()

    def _due(self, folder, faults):
        kind = folder.name.partition("-")[0]
        return next((fault for stage, fault in self.pending if stage == kind and fault in faults), None)

    def _count(self, folder, fault):
        self.hits.append((folder.name.partition("-")[0], fault))
        self.pending.remove(self.hits[-1])

    def _strike(self, search, folder, fault):
        """Hit a running stage. It is paused meanwhile, so it is certain that it had not finished."""
        needs_dfc = STAGE_KINDS[folder.name.partition("-")[0]].needs_dfc
        instant = self.dice.uniform(0, _DFC_CPU_SECONDS if needs_dfc else _HOST_CPU_SECONDS)
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            while not (stage := _stage_process(search, folder)):
                if not (folder.exists() and search.is_alive()):
                    return False
                time.sleep(0.02)
            names = os.listdir(folder)
            while sum(stage.cpu_times()[:2]) < instant and not _has_begun_writing(folder, names):
                time.sleep(0.004)
            stage.suspend()
            try:
                while (status := stage.status()) not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                    time.sleep(0.002)
                if status == psutil.STATUS_ZOMBIE or (folder / "reply.json").exists():
                    return False
                if fault == FULL_DISK:
                    disk = self.project.study.parent
                    return _mount(disk, f"remount,size={shutil.disk_usage(disk).used}")
                os.kill(stage.pid if fault.endswith("stage") else search.pid, SIGNALS[fault])
                return True
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    stage.resume()
        return False

    def _damage_new_stages(self):
        """Damage a product, or the record of its stage. The next stage may already be reading it."""
        for folder in sorted(self.files.glob("stages/*")):
            with contextlib.suppress(FileNotFoundError):
                version = (folder, folder.stat().st_ino)
                if version in self._seen or not (fault := self._due(folder, DAMAGE)):
                    continue
                self._seen.add(version)
                patterns = STAGE_KINDS[folder.name.partition("-")[0]].products
                products = sorted(file for pattern in patterns for file in folder.glob(pattern))
                file = self.dice.choice([*products * 3, folder / "outcome.json"])
                time.sleep(self.dice.choice([0, 0.1]))
                _damage(file, fault, self.dice)
                self.damaged.add(file.name)
                self._count(folder, fault)


def _stage_process(search, folder):
    """The child of the warden that works in `folder`."""
    if (folder / "console.log").exists():
        for warden in psutil.Process(search.pid).children():
            with contextlib.suppress(psutil.Error):
                if warden.cwd() == str(folder):
                    return next(iter(warden.children()), None)
    return None


def _has_begun_writing(folder, names):
    patterns = STAGE_KINDS[folder.name.partition("-")[0]].products
    return any(file.name not in names for pattern in patterns for file in folder.glob(pattern))


def _damage(file, fault, dice):
    """Change the file in place, so that every link to it changes too."""
    size = file.stat().st_size
    if fault == "deleted":
        file.unlink()
    elif fault == "flipped":
        with file.open("r+b") as opened:
            data = bytearray(opened.read())
            # A changed digit keeps a text readable, so only a hash can find it.
            digits = [at for at, byte in enumerate(data) if file.suffix == ".json" and chr(byte).isdigit()]
            for at in dice.sample(digits or range(size), 8):
                data[at] ^= 1
            opened.seek(0)
            opened.write(data)
    else:
        os.truncate(file, 0 if fault == "emptied" else dice.randrange(1, size))


class Campaign:
    """Searches with several faults each. `hits` counts those that landed, by stage and fault."""

    def __init__(self, folder, seed):
        self.folder, self.hits, self.searches = folder, Counter(), 0
        self._dice, self._expected = random.Random(seed), {}
        with own_disk(folder / "probe") as self.can_fill_disk:
            self.faults = [fault for fault in FAULTS if fault != FULL_DISK or self.can_fill_disk]

    def _project(self, name, compiler):
        project = small_project(self.folder / name)
        space = {"end_nodes": None, **_SPACES[compiler]}
        project.write_search(space=space, calibration=PLAIN_PHOTOS, goal={"min_agreement": 0.95})
        return project

    def _undisturbed(self, compiler):
        if compiler not in self._expected:
            project = self._project(f"undisturbed-{compiler}", compiler)
            _succeed(project, *project.run_arguments(*["--preview"] * (compiler == "preview")))
            self._expected[compiler] = _findings(project)
            if compiler == "dfc":  # the preview's rough FPS needs no such proof: it grows as the size falls
                _succeed(project, "resume", project.study, "--min-agreement", 0)
                assert rank(read_study(project.study)).winner.result.agreement < 0.95
        return self._expected[compiler]

    def next_search(self, most):
        """Run a search with up to `most` of the faults that have hit least often."""
        cells = [(stage, fault) for stage in STAGE_KINDS for fault in self.faults]
        self._dice.shuffle(cells)
        cells.sort(key=self.hits.__getitem__)
        compiler = next(name for name, stages in STAGES.items() if cells[0][0] in stages)
        cells = [cell for cell in cells if cell[0] in STAGES[compiler]]
        self.search(compiler, cells[: min(most, _PER_SEARCH)])

    def search(self, compiler, faults):
        """Run one search with these pairs of a stage and a fault. Its folder stays if a check fails."""
        expected = dict(self._undisturbed(compiler))
        self.searches += 1
        project = self._project(f"search-{self.searches}", compiler)
        search = _Search(project, compiler, list(faults), random.Random(self._dice.random()))
        try:
            with own_disk(project.study.parent):
                search.finish(expected["winner"])
                found = _findings(project)
            # A good HEF is not compiled again for the sake of its allocation script, which is left out.
            if "model.auto.alls" not in found and search.damaged & {"model.auto.alls", "outcome.json"}:
                expected.pop("model.auto.alls", None)
            names = [name for name in expected | found if found.get(name) != expected.get(name)]
            assert not names, [(name, found.get(name), expected.get(name)) for name in names]
        except AssertionError as error:
            raise AssertionError(f"{project.folder}, after {search.hits}: {error}") from error
        self.hits.update(search.hits)
        shutil.rmtree(project.folder)

    def table(self):
        rows = [["", *self.faults]]
        rows += [[stage, *(self.hits[stage, fault] for fault in self.faults)] for stage in STAGE_KINDS]
        widths = [max(8, len(name)) for name in rows[0]]
        return "\n".join("  ".join(map(str.rjust, map(str, row), widths)) for row in rows)
