"""Seeded faults in whole searches, with real processes, SQLite, a real full disk and the stand-in DFC.

A search is resumed until one run meets no fault. It must then equal a search that was never disturbed. The
same faults hit `build` and `export`, which must leave a whole export and lose no file. The
seed fixes the faults and their order. The exact instants also depend on the machine.
"""

import contextlib
import itertools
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
from pathlib import Path

import onnx
import psutil

from autotune.app.cli.main import main as autotune
from autotune.builder.stages.stage import STAGE_KINDS
from autotune.files import file_hash
from autotune.output.text.on_chip import is_winner_in_doubt
from autotune.search.results.ranking import rank
from autotune.search.study.reader import read_study
from tests import graphs
from tests.graphs import batch_in_the_middle
from tests.project import wait_for
from tests.runs.support import PLAIN_PHOTOS, processes_in, small_project
from tests.standins.device import StandinDevice
from tests.standins.places import placed

SIGNALS = {
    "kill stage": signal.SIGKILL,
    "term stage": signal.SIGTERM,
    "kill autotune": signal.SIGKILL,
    "term autotune": signal.SIGTERM,
}
FULL_DISK = "full disk"
CUT = "cut off"  # the connection to the compiler, or its engine
DAMAGE = ("emptied", "truncated", "flipped", "deleted")
FAULTS = (*SIGNALS, FULL_DISK, CUT, *DAMAGE)

SEARCHES = ("dfc", "preview", "remedies", "split", "chip")
SCENARIOS = (*SEARCHES, "build", "export")
_WITHOUT_COMPILER = ("preview", "export")
_WRONG_ON_CHIP = [{"script_has": "max_utilization=0.85"}]  # the faster HEF
_TRUE_CAUSES = {FULL_DISK: ("free some", "free space"), "term stage": ("something outside autotune",)}
_PER_SEARCH = 24
_DISK_BYTES = 512 << 20
_HOST_CPU_SECONDS, _DFC_CPU_SECONDS = 0.1, 0.2  # about what a stage of the smallest model takes
_LONGEST_RUN = 600


def _command_line(arguments, folder):
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # as in a plain run, whose semaphores have no name
    os.environ["PATH"] = f"{folder}/device/bin:{folder}/place/bin:{os.environ['PATH']}"
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)  # a killed run cannot tidy up
    log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = ["autotune", *map(str, arguments)]
    autotune()


def start(project, *arguments):
    """Start the command line, forked from a process that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "autotune.app.batch", "autotune.app.cli.live"])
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
    fps = None if result.parts else result.estimated_fps  # a split's holds the time of its host steps
    return (
        result.params,
        row.status,
        row.meets_goal,
        (result.score.metrics, result.score.snr_by_output, fps, result.contexts),
    )


def _is_whole(folder):
    """Whether the folder holds every file of one export."""
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        return all(file_hash(folder / name) == sha256 for name, sha256 in manifest["files"].items())
    except FileNotFoundError:
        return False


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
    assert _is_whole(folder), "the export differs from its manifest"
    exported = json.loads((folder / "manifest.json").read_text())["files"]
    hefs = sorted(name for name in exported if name.endswith(".hef"))
    assert [exported[name] for name in hefs] == ranking.winner.result.hef_hashes[: len(hefs)], "another HEF"
    for name in exported:
        if name.endswith((".hef", ".npz")):  # these hold the time of their writing
            exported[name] = (folder / name).stat().st_size
        elif name.endswith((".yaml", ".alls")):  # their first lines name the trial
            exported[name] = (folder / name).read_text().splitlines()[1:]
    ended = [row for row in ranking.rows if row.status != "interrupted"]
    trials = sorted(map(_standing, ended), key=lambda standing: sorted(standing[0].items()))
    return {
        "winner": _standing(ranking.winner),
        "check": ranking.winner.chip_check,
        "trials": trials,
        **exported,
    }


class _Victim:
    """One project, and the faults that are still to hit it."""

    def __init__(self, project, pending, dice, cut):
        self._cut = cut
        self.project, self.pending, self.dice = project, pending, dice
        self.disk, self.hits, self.damaged = project.study.parent, [], set()
        self._seen = set()

    def run(self, *arguments, disturb=None):
        """Run one command under the faults. Returns its exit status, and the faults that hit it."""
        before, process = len(self.hits), start(self.project, *arguments)
        try:
            (disturb or self._disturb)(process)
        finally:
            process.kill()
            process.join()
        faults = {fault for _, fault in self.hits[before:]}
        wait_for(lambda: not processes_in(self.project.folder), seconds=60 * ("kill autotune" in faults) + 5)
        if FULL_DISK in faults:
            assert _mount(self.disk, f"remount,size={_DISK_BYTES}")
        self._check_ending(process.exitcode, faults)
        return process.exitcode, faults

    def search(self, arguments, expected, jobs):
        """Run and resume it until one run is undisturbed. No run may name a false winner."""
        while True:
            code, faults = self.run(*arguments, "--jobs", self.dice.choice(jobs))
            study = read_study(self.project.study)
            ranking = rank(study)
            if ranking.winner and (code == 0 or not is_winner_in_doubt(study, ranking)):
                params, *_ = standing = _standing(ranking.winner)
                is_true = any(each[0] == params and each[2] for each in expected["trials"])
                assert is_true and (code or standing == expected["winner"]), f"a false winner: {standing}"
            if not faults:
                return
            arguments = ["resume", self.project.study]

    def replace_export(self, arguments, disturb=None):
        """Write over an earlier export until every fault has hit, or a run is undisturbed."""
        release = self.disk / "release"
        shutil.copytree(self.project.folder / "winner", release)
        (release / "notes.txt").write_text("mine")
        while True:
            compiled, started = len(self.project.calls("compile", "end")), time.time()
            code, faults = self.run(*arguments, "-o", release, "--force", disturb=disturb)
            assert (release / "notes.txt").read_text() == "mine"
            # A killed swap stays as it is until a later run gets as far.
            was_killed = bool(faults) and any(fault == "kill autotune" for _, fault in self.hits)
            is_cut_short = was_killed and any(map(_is_whole, self.disk.glob("release.earlier*")))
            assert _is_whole(release) or is_cut_short, "the export is lost"
            manifest = json.loads((release / "manifest.json").read_text())
            assert is_cut_short or manifest["chip_check"] == "passed", "an unchecked HEF took its place"
            if len(self.project.calls("compile", "end")) > compiled and self._was_past_compile(faults):
                hefs = self.disk.glob("release*/model.hef"), self.disk.glob("release*.hef")
                assert any(hef.stat().st_mtime > started for each in hefs for hef in each), "the HEF is lost"
            assert not list(release.rglob("data.zip")), "photos are left in the export"
            if not faults:
                assert code == 0
                return

    def _was_past_compile(self, faults):
        return all(stage == "compare" for stage, _ in self.hits[len(self.hits) - len(faults) :])

    def disturb_export(self, process):
        """Strike at some instant after the new files have begun to appear."""
        is_late = self.dice.random() < 0.5  # during the swap itself, which takes milliseconds
        pattern = "release.earlier*" if is_late else ".autotune-*/files/export/model.hef"
        known = set(self.disk.glob(pattern))
        while self.pending and process.is_alive():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if set(self.disk.glob(pattern)) - known:
                    time.sleep(self.dice.uniform(0, 0.004 if is_late else 0.15))
                    self.hits.append(self.pending.pop())
                    if (fault := self.hits[-1][1]) == FULL_DISK:
                        _mount(self.disk, f"remount,size={shutil.disk_usage(self.disk).used}")
                    elif process.is_alive():
                        os.kill(process.pid, SIGNALS[fault])
                    break
        process.join()

    def _folders(self, pattern):
        """Those of a study, and those of a build."""
        with contextlib.suppress(FileNotFoundError):
            return sorted(
                [*self.disk.glob(f"*.files/{pattern}"), *self.disk.glob(f".autotune-*/files/{pattern}")]
            )
        return []

    def _check_ending(self, code, faults):
        said = _output(self.project)
        error = " ".join(said.partition("error:")[2].lower().split())
        causes = [words for fault in faults for words in _TRUE_CAUSES.get(fault, ())]
        if faults.intersection(DAMAGE) and "unchecked.hef" in said:  # a build's HEF, after its last stage
            causes.append("model.hef is missing or damaged")
        allowed = {
            0: True,
            1: bool(faults),  # no winner yet, or its check could not run
            2: any(words in error for words in causes),
            130: "term autotune" in faults,
            -signal.SIGKILL: "kill autotune" in faults,
            -signal.SIGTERM: "term autotune" in faults,
        }
        assert allowed.get(code) and "Traceback" not in said, f"exit {code} after {faults}:\n{said}"

    def _disturb(self, process):
        deadline, is_ending = time.monotonic() + _LONGEST_RUN, False
        while process.is_alive():
            assert time.monotonic() < deadline, "the search hangs"
            for folder in () if is_ending else self._folders("work/*"):
                if folder not in self._seen and (fault := self._due(folder, (*SIGNALS, FULL_DISK, CUT))):
                    self._seen.add(folder)
                    if self._strike(process, folder, fault):
                        self._count(folder, fault)
                        is_ending = not fault.endswith("stage") and fault != CUT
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
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            while not (stage := _stage_process(self.project, folder)):
                if not (folder.exists() and search.is_alive()):
                    return False
                time.sleep(0.02)
            kind, folder = folder.name.partition("-")[0], Path(f"/proc/{stage.pid}/cwd")
            names = os.listdir(folder)
            while sum(stage.cpu_times()[:2]) < instant and not _has_begun_writing(kind, folder, names):
                time.sleep(0.004)
            stage.suspend()
            try:
                while (status := stage.status()) not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                    time.sleep(0.002)
                if status == psutil.STATUS_ZOMBIE or (folder / "reply.json").exists():
                    return False
                if fault == FULL_DISK:
                    return _mount(self.disk, f"remount,size={shutil.disk_usage(self.disk).used}")
                if fault == CUT:
                    self._cut(0.5)
                    return True
                os.kill(stage.pid if fault.endswith("stage") else search.pid, SIGNALS[fault])
                return True
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    stage.resume()
        return False

    def _damage_new_stages(self):
        """Damage a product, or the record of its stage. The next stage may already be reading it."""
        for folder in self._folders("stages/*"):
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


def _stage_process(project, folder):
    """The child of the warden that works on the request in `folder`, wherever that is."""
    request = (folder / "request.json").read_bytes() if (folder / "console.log").exists() else None
    for process in processes_in(project.folder) if request else ():
        with contextlib.suppress(psutil.Error, OSError):
            is_warden = process.cwd() != process.parent().cwd()
            if is_warden and Path(process.cwd(), "request.json").read_bytes() == request:
                return next(iter(process.children()), None)
    return None


def _has_begun_writing(kind, folder, names):
    patterns = STAGE_KINDS[kind].products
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


def _prepared(folder, scenario):
    """A project, and the arguments that search it. The fastest variant is never the right winner."""
    project, space, more = small_project(folder), {"end_nodes": None, "compression_level": [0, 5]}, []
    goal = {"min_agreement": 0.95}
    if scenario == "preview":
        space["resolution"], more = ["native", "16x16"], ["--preview"]
    elif scenario == "remedies":
        onnx.save(graphs.fragile_classifier(), folder / "model.onnx")
        space["compression_level"], goal = 0, {"min_agreement": 0.99}
    elif scenario == "split":
        onnx.save(batch_in_the_middle(), folder / "model.onnx")
        space["compression_level"], goal = 0, {"min_agreement": 0.5}
    elif scenario != "dfc":
        space = {"end_nodes": None, "max_utilization": ["default", 0.85]}
    if scenario not in ("dfc", "preview", "remedies"):
        device = StandinDevice.create(folder / "device", arch="hailo8l", miscompile=_WRONG_ON_CHIP)
        more = ["--device", "local", "--device-python", device.install_python()]
    project.write_search(space=space, calibration=PLAIN_PHOTOS, goal=goal)
    return project, more


class Campaign:
    """Runs with several faults each. `hits` counts those that landed, by scenario, stage and fault."""

    def __init__(self, folder, seed, place="local"):
        """The disturbed runs have their compiler in `place`. The undisturbed ones have it here."""
        self.folder, self.place, self.hits, self.runs = folder, place, Counter(), 0
        self._dice, self._undisturbed = random.Random(seed), {}
        with own_disk(folder / "probe") as self.can_fill_disk:
            is_impossible = {FULL_DISK: not self.can_fill_disk, CUT: place == "local"}
            self.faults = [fault for fault in FAULTS if not is_impossible.get(fault)]

    def undisturbed(self, scenario):
        """The project of a search without faults, and what it found."""
        scenario = scenario if scenario in SEARCHES else "chip"
        if scenario not in self._undisturbed:
            project, more = _prepared(self.folder / f"undisturbed-{scenario}", scenario)
            _succeed(project, *project.run_arguments(*more))
            self._undisturbed[scenario] = project, _findings(project)
        return self._undisturbed[scenario]

    def cells(self, scenario):
        """Each pair of a stage and a fault that can hit this scenario."""
        if scenario == "export":
            return [
                ("export", fault) for fault in self.faults if "autotune" in fault or fault == FULL_DISK
            ] * 8
        folders = self.undisturbed(scenario)[0].study.parent.glob("*.files/stages/*")
        stages = sorted({folder.name.partition("-")[0] for folder in folders} & set(STAGE_KINDS))
        cells = itertools.product(stages, self.faults)
        return [(stage, fault) for stage, fault in cells if fault != CUT or STAGE_KINDS[stage].needs_dfc]

    def next_run(self, most):
        """Take the scenarios in turn, each with up to `most` of the faults that it has had least often."""
        scenarios = [each for each in SCENARIOS if self.place == "local" or each not in _WITHOUT_COMPILER]
        scenario = scenarios[self.runs % len(scenarios)]
        cells = self.cells(scenario)
        self._dice.shuffle(cells)
        cells.sort(key=lambda cell: self.hits[(scenario, *cell)])
        self.run(scenario, cells[: min(most, _PER_SEARCH)])

    def run(self, scenario, faults):
        """Run one scenario with these pairs of a stage and a fault. Its folder stays if a check fails."""
        whole, expected = self.undisturbed(scenario)
        self.runs += 1
        project, more = _prepared(self.folder / f"{scenario}-{self.runs}", scenario)
        victim = _Victim(project, list(faults), random.Random(self._dice.random()), lambda s: place.cut(s))
        try:
            with own_disk(project.study.parent), placed(project, self.place) as place:
                if scenario in SEARCHES:
                    victim.search(
                        project.run_arguments(*more), expected, [1] if scenario == "remedies" else [1, 2]
                    )
                    _require_same(_findings(project), dict(expected), victim.damaged)
                else:
                    shutil.copytree(whole.folder / "winner", project.folder / "winner")
                    build = ["build", "winner", "model.onnx", "--calib", "photos", *more]
                    if scenario == "build":
                        victim.replace_export([*build, *project.compiler])
                    else:
                        victim.replace_export(["export", whole.study], victim.disturb_export)
        except AssertionError as error:
            raise AssertionError(f"{project.folder}, after {victim.hits}: {error}") from error
        self.hits.update((scenario, *hit) for hit in victim.hits)
        shutil.rmtree(project.folder)

    def table(self):
        counts = Counter()
        for (scenario, _, fault), count in self.hits.items():
            counts[scenario, fault] += count
        rows = [["", *self.faults]]
        rows += [[scenario, *(counts[scenario, fault] for fault in self.faults)] for scenario in SCENARIOS]
        widths = [max(8, len(name)) for name in rows[0]]
        return "\n".join("  ".join(map(str.rjust, map(str, row), widths)) for row in rows)


def _require_same(found, expected, damaged):
    # A good HEF is not compiled again for the sake of its allocation script, which is left out.
    if "model.auto.alls" not in found and damaged & {"model.auto.alls", "outcome.json"}:
        expected.pop("model.auto.alls", None)
    names = [name for name in expected | found if found.get(name) != expected.get(name)]
    assert not names, [(name, found.get(name), expected.get(name)) for name in names]
