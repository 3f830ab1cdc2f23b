"""A stand-in Hailo device, reached locally or through a real sshd on loopback."""

from __future__ import annotations

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
import venv
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.standins import hailortcli
from tests.standins.dfc import installed_files

DEFAULTS = {
    "version": "4.23.0",
    "arch": "hailo8",
    "speed": 1.0,  # FPS is the HEF's own estimate times this
    "speeds": [],  # a further factor for each FPS run in turn; the last one stays
    "batch_gains": {},  # a further factor for some batch sizes, such as {"8": 2}
    "noise": 0.0,  # the largest relative error of an FPS run, seeded
    "sleep": 0.0,  # seconds that each inference takes
    "power": None,  # watts, if there is a sensor
    "temperature": 50.0,
    "fault": None,  # one of hailortcli.FAULTS
    "fault_calls": None,  # only the first n calls that it could hit
    "fault_size": None,  # only HEFs with this input (height, width)
    "fault_argument": None,  # only calls with this argument; "hailo_platform" for the Python binding
    # Rules for HEFs that give wrong answers. "kind" is "wrong" (the default), "unsteady" (another answer on
    # each run), "shifted" (boxes, a little) or "raises". Narrow a rule with "size" ("HxW"), "crc",
    # "script_has", "script_lacks", "graph_has" (such as an operator's name) and "output" (an index).
    "miscompile": [],
    "exact": False,  # whether the chip equals the emulator. Otherwise it rounds its outputs
}


@dataclass
class Call:
    args: list[str]
    pid: int
    folder: str
    start: float
    end: float | None = None  # None while it runs, and for good if it was killed
    code: int | None = None
    size: list[int] | None = None  # the HEF's input height and width
    crc: int | None = None  # zlib.crc32 of the HEF
    fps: float | None = None
    frames: int | None = None  # that hailo_platform ran
    in_flight: int | None = None  # the most frames on the chip at one time


def _write_program(path, *command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


@dataclass(frozen=True)
class StandinDevice:
    folder: Path

    @classmethod
    def create(cls, folder, **settings):
        device = cls(Path(folder).absolute())
        _write_program(device.bin / "hailortcli", sys.executable, "-IS", hailortcli.__file__, device.folder)
        # An address of its own, so that tests running side by side do not queue for one chip.
        number = zlib.crc32(os.fsencode(device.folder))
        address = f"{number >> 16:04x}:{number >> 8 & 255:02x}:{number & 255:02x}.0"
        (device.folder / "settings.json").write_text(json.dumps({**DEFAULTS, "id": address}))
        (device.folder / "calls.jsonl").write_text("")
        return device.configure(**settings)

    @property
    def bin(self):
        return self.folder / "bin"

    def install_python(self, *packages):
        """Return a Python that has only hailo_platform, numpy and `packages`, such as "PIL".

        It runs the HEFs of the stand-in compiler, and follows this device's settings.
        """
        root = self.folder / "python"
        venv.EnvBuilder(symlinks=True).create(root)
        site = root / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
        binding = Path(__file__).resolve().with_name("hailo_platform")
        public = [binding, *installed_files(["numpy", *packages])]
        for folder, sources in ((site, public), (root / "private", installed_files(["onnxruntime"]))):
            folder.mkdir(exist_ok=True)
            for source in sources:
                if not (folder / source.name).exists():
                    (folder / source.name).symlink_to(source)
        return root / "bin" / "python"

    def configure(self, **settings):
        """Change some of DEFAULTS. A new `fault` drops the old one's conditions."""
        path = self.folder / "settings.json"
        current = json.loads(path.read_text())
        assert set(settings) <= set(current), f"Choose from {list(current)}"
        assert settings.get("fault") in (None, *hailortcli.FAULTS), f"Choose from {hailortcli.FAULTS}"
        if "fault" in settings:
            current.update(fault_calls=None, fault_size=None, fault_argument=None)
        for counter, names in {"fault": {"fault", "fault_calls"}, "run": {"speeds"}}.items():
            if names & set(settings):
                (self.folder / f"{counter}.count").unlink(missing_ok=True)
        path.with_suffix(".new").write_text(json.dumps({**current, **settings}))
        path.with_suffix(".new").replace(path)
        return self

    def calls(self):
        calls, by_pid = [], {}
        for line in (self.folder / "calls.jsonl").read_text().split("\n")[:-1]:
            entry = json.loads(line)
            if "args" in entry:
                calls.append(Call(**entry))
                by_pid[entry["pid"]] = calls[-1]
            vars(by_pid[entry["pid"]]).update(entry)
        return calls


class Server:
    """What `sshd` yields. Connections pass through a relay, which plays the network's part."""

    host = "pi"

    def __init__(self, folder, sshd_port):
        self.folder = folder
        self.bin = folder / "bin"
        self.tmp = folder / "tmp"  # the device's temporary folder
        self.reachable = True
        self.stall_after = None  # bytes that a connection may send before nothing more gets through
        self.carried = Counter()  # bytes, by "up" and "down"
        self._sshd_port, self._sockets = sshd_port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self):
        """Cut every open connection."""
        while self._sockets:
            _cut(self._sockets.pop())

    def close(self):
        _cut(self._listener)
        self.drop()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if not self.reachable:
                    _cut(near)
                    continue
                far = socket.create_connection(("127.0.0.1", self._sshd_port))
                self._sockets += [near, far]
                for args in ((near, far, self.stall_after, "up"), (far, near, None, "down")):
                    threading.Thread(target=_relay, args=(*args, self.carried), daemon=True).start()


def _cut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _relay(source, target, limit, direction, carried):
    sent = 0
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            if limit is None or sent < limit:
                target.sendall(data)
            sent += len(data)
            carried[direction] += len(data)
    _cut(source)
    _cut(target)


_SERVER_CONFIG = """
ListenAddress 127.0.0.1:{port}
HostKey "{folder}/host_key"
AuthorizedKeysFile "{folder}/user_key.pub"
PidFile none
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
SetEnv "PATH={bin}:/usr/bin:/bin" "TMPDIR={folder}/tmp" "HOME={folder}" OPENBLAS_NUM_THREADS=1
"""
# Every name leads to this server, so that no test can reach another machine.
_CLIENT_CONFIG = """
HostName 127.0.0.1
Port {port}
User {user}
HostKeyAlias standin
KexAlgorithms curve25519-sha256
IdentityFile "{folder}/user_key"
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile "{folder}/known_hosts"
GlobalKnownHostsFile /dev/null
"""


@contextmanager
def sshd(device, folder):
    """Serve `device` as the SSH destination `.host`, for processes with `.bin` first on PATH."""
    program = shutil.which("sshd", path=os.defpath + ":/usr/sbin:/usr/local/sbin")
    client = shutil.which("ssh", path=os.defpath)
    if not program or not client:
        pytest.skip("OpenSSH is not installed (apt install openssh-server)")
    folder = Path(folder).absolute()
    (folder / "tmp").mkdir(parents=True)
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text("standin " + (folder / "host_key.pub").read_text())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "sshd_config").write_text(_SERVER_CONFIG.format(port=port, folder=folder, bin=device.bin))
    if os.getuid() == 0 and sys.platform == "linux":
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # root's sshd needs it; the service would make it
    log = folder / "sshd.log"
    log.touch()
    command = [program, "-D", "-f", folder / "sshd_config", "-E", log]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    server = Server(folder, port)
    try:
        config = _CLIENT_CONFIG.format(port=server.port, folder=folder, user=getpass.getuser())
        (folder / "ssh_config").write_text(config)
        _write_program(server.bin / "ssh", client, "-F", folder / "ssh_config")
        deadline = time.monotonic() + 30
        while "listening" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, f"sshd failed: {log.read_text()}"
            time.sleep(0.01)
        yield server
    finally:
        server.close()
        process.terminate()
        process.wait()
