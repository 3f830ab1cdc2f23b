"""The places where a stand-in compiler can be: here, behind a real sshd, or in a container."""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import json
import os
import shutil
import signal
import sys
import sysconfig
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.standins.device import _write_program, sshd

SUITE = "hailo8_ai_sw_suite_2025-10:1"
PLACES = ("local", "ssh", "docker")
_HERE = Path(__file__).resolve().parent
_ENVIRONMENT = "/local/workspace/hailo_virtualenv"
_DEFAULTS = {
    "images": {},
    "is_running": True,
    "is_rootless": False,
    "has_toolkit": False,
    "keeps_input_open": False,  # so that a container does not learn of its client's end
}


class Engine:
    """The commands `docker` and `podman`, for processes with `.bin` first on PATH."""

    def __init__(self, folder):
        if os.getuid() != 0 or not (shutil.which("bwrap") and shutil.which("setpriv")):
            pytest.skip("A container under another user id needs root, bubblewrap and setpriv.")
        self.folder, self.bin, self._state = Path(folder), Path(folder, "bin"), dict(_DEFAULTS)
        (self.folder / "containers").mkdir(parents=True)
        for name in ("docker", "podman"):
            _write_program(self.bin / name, sys.executable, "-IS", _HERE / "docker.py", self.folder)
        _write_program(self.folder / "nvidia" / "nvidia-smi", "printf", "0, 4\\n%.0s")
        self.configure()

    def configure(self, **settings):
        self._state.update(settings)
        (self.folder / "engine.new").write_text(json.dumps(self._state))
        (self.folder / "engine.new").replace(self.folder / "engine.json")

    def add_image(self, name, dfc):
        """The system's programs, and `dfc` where Hailo's image has it. Its journal stays writable."""
        shared = ["/usr", "/bin", "/lib", "/lib64", sys.base_prefix, sysconfig.get_path("purelib"), _HERE]
        mounts = [["--ro-bind-try", str(path), str(path)] for path in shared]
        mounts += [["--ro-bind", str(dfc.folder), _ENVIRONMENT]]
        mounts += [["--bind", f"{dfc.folder}/etc/hailo", f"{_ENVIRONMENT}/etc/hailo"]]
        image = {"id": f"sha256:{hashlib.sha256(bytes(dfc.folder)).hexdigest()}", "mounts": mounts}
        self.configure(images={**self._state["images"], name: image})

    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls.jsonl").read_text().splitlines()]

    def containers(self):
        return sorted(self.folder.glob("containers/*.json"))

    def stop(self):
        self.configure(is_running=False)
        for record in self.containers():
            with contextlib.suppress(OSError, ValueError):
                os.kill(json.loads(record.read_text())["pid"], signal.SIGKILL)


@contextlib.contextmanager
def placed(project, place):
    """Put the project's compiler in a place, and yield it. `.bin` must come first on PATH.

    `cut(seconds)` takes the connection or the engine away for that long.
    """
    folder, timers = project.folder / "place", []

    def later(seconds, action):
        timers.append(threading.Timer(seconds, action))
        timers[-1].start()

    with contextlib.ExitStack() as ending:
        if place == "ssh":
            server = ending.enter_context(sshd(SimpleNamespace(bin=folder / "none"), folder))
            project.place = ["--dfc", f"{getpass.getuser()}@box", "--dfc-python", project.dfc.python]

            def cut(seconds):
                server.reachable = False
                server.drop()
                later(seconds, lambda: setattr(server, "reachable", True))

        elif place == "docker":
            server = Engine(folder)
            server.add_image(SUITE, project.dfc)
            project.place = ["--dfc", f"docker://{SUITE}"]
            ending.callback(server.stop)

            def cut(seconds):
                server.stop()
                later(seconds, lambda: server.configure(is_running=True))

        else:
            server, cut = SimpleNamespace(bin=folder), None
        server.cut = cut
        ending.callback(lambda: [timer.cancel() for timer in timers])
        yield server
