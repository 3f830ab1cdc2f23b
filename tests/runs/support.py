"""Small projects, their processes, and stock Dask clusters on loopback."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import psutil

from tests import graphs
from tests.project import Project, wait_for
from tests.standins.dfc import StandinDfc

PLAIN_PHOTOS = {"data": "photos", "mean": [0, 0, 0], "std": [255, 255, 255], "fit": "stretch"}
_LOOPBACK_ONLY = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def small_project(folder, **space):
    """A classifier, which is the quickest model to search."""
    (folder / "photos").mkdir(parents=True)
    graphs.write_photos(folder / "photos", count=20)
    onnx.save(graphs.classifier(), folder / "model.onnx")
    project = Project(folder, StandinDfc.create(folder / "dfc"))
    write_search(project, **space)
    return project


def write_search(project, name="search.yaml", **space):
    space = {"end_nodes": None, **space}
    project.write_search(name, space=space, calibration=PLAIN_PHOTOS, goal={"min_agreement": 0})


def processes_in(folder):
    """Every process of a search works inside the project's folder, and every stage inside its own."""
    found = psutil.process_iter(["cwd", "status"])
    alive = (process for process in found if process.info["status"] != psutil.STATUS_ZOMBIE)
    return [process for process in alive if Path(process.info["cwd"] or "/").is_relative_to(folder)]


@contextlib.contextmanager
def running(project, *arguments):
    """The command line as a process, which does not outlive a failed test."""
    with project.start(*arguments) as process:
        try:
            yield process
        finally:
            process.kill()


class Cluster:
    def __init__(self, folder):
        self.folder, self._processes = folder, []

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        contact = self.folder / "scheduler.json"
        self.scheduler = self._start("scheduler", ["scheduler", "--port", "0", "--scheduler-file", contact])

        def address():
            with contextlib.suppress(OSError, ValueError):
                return json.loads(contact.read_text())["address"]

        try:
            self.address = wait_for(address)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for process in self._processes:
            process.kill()
            process.wait()

    def add_worker(self, name, *options, dfc=None):
        """Its files and stages are in the folder of its name."""
        files = ["--local-directory", self.folder / name]
        arguments = ["worker", self.address, "--no-nanny", "--nthreads", "1", *files, *options]
        return self._start(name, arguments, {"AUTOTUNE_DFC_PYTHON": str(dfc.python)} if dfc else {})

    def wait_for_workers(self, count):
        log = self.folder / "scheduler.log"
        wait_for(lambda: log.read_text().count("Starting worker compute stream") >= count, seconds=300)

    def _start(self, name, arguments, variables=()):
        command = [sys.executable, "-m", "dask", *map(str, arguments), *_LOOPBACK_ONLY]
        with (self.folder / f"{name}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            env = os.environ | dict(variables)
            self._processes.append(subprocess.Popen(command, cwd=self.folder, env=env, **streams))
        return self._processes[-1]
