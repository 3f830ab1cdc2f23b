"""Where a stage runs, and how a warden is started there. Nothing is installed: its code goes by pipe."""

import json
import logging
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import IO, Any

from autotune.errors import AutotuneError
from autotune.hailo.device.faults import fault_in
from autotune.hailo.sandbox import containers
from autotune.hailo.sandbox.beside import courier
from autotune.hailo.sandbox.beside.channel import Channel
from autotune.hailo.ssh import is_destination, ssh_command

_BESIDE = Path(courier.__file__).parent
_SERVER = (
    f"import sys; sys.path.append({str(_BESIDE.parents[3])!r}); "
    "from autotune.hailo.sandbox.beside.warden import serve; serve()"
)
_READ_PROGRAM = "import sys; del sys.path[0]; exec(sys.stdin.buffer.readline())"
_PROGRAM = """
if sys.version_info < (3, 8): sys.exit("Python 3.8 or later is needed")
for name, source in {sources!r}:
    module = sys.modules["autotune.hailo.sandbox.beside." + name] = type(sys)(name)
    module.__name__ = "autotune.hailo.sandbox.beside." + name
    exec(compile(source, name + ".py", "exec"), vars(module))
sys.modules["autotune.hailo.sandbox.beside.warden"].answer()
"""
_SSH_PATIENCE = 60  # seconds; a shorter gap in the network must not cost a compile
_START_SECONDS = 180
_asking = threading.Lock()


class Unreachable(AutotuneError):
    """No warden answers at a site. That says nothing about any variant."""

    def __init__(self, message: str, *, may_pass: bool, had_started: bool = False, words: str = "") -> None:
        super().__init__(message)
        self.may_pass, self.had_started, self.words = may_pass, had_started, words


@dataclass(frozen=True)
class Hardware:
    gpus: Sequence[str] = ()  # that the compiler can use
    cores: int = 1
    memory: int = 0
    no_isolation: str | None = None  # why bubblewrap cannot be used


@dataclass(frozen=True)
class Site:
    python: str | None = None
    address: str = ""  # ENGINE://IMAGE, an SSH destination, or nothing for this machine
    image: str | None = None  # its id, since a name can move to another image
    flags: Sequence[str] = ()  # for the engine's `run`
    store: str = field(default_factory=lambda: uuid.uuid4().hex[:16], compare=False)  # over SSH
    hardware: Hardware = field(default=Hardware(), compare=False)

    def __post_init__(self) -> None:
        name = self.address.partition("://")[2] if self.engine else self.address
        is_other_scheme = not self.engine and re.match(r"(?!ssh:)\w+://|[\w./-]+:[\w.-]+$", name)
        if self.address and (is_other_scheme or not is_destination(name) or not self.store.isalnum()):
            raise AutotuneError(
                f"--dfc: '{self.address}' is no place for a compiler. Give docker://IMAGE, podman://IMAGE, "
                "an SSH destination such as user@box, or local. A path belongs to --dfc-python."
            )

    def __str__(self) -> str:
        return self.address or self.python or "this machine"

    @property
    def engine(self) -> str | None:
        return next((name for name in containers.ENGINES if self.address.startswith(f"{name}://")), None)

    @property
    def is_over_ssh(self) -> bool:
        return bool(self.address) and not self.engine


HERE = Site()


class Link(Channel):
    """autotune's end of a channel."""

    def __init__(self, answers: IO[bytes], lifeline: IO[bytes]) -> None:
        super().__init__(answers.fileno(), lifeline.fileno())
        self._lifeline, self.warden = lifeline, 0

    def call(self, function: Callable[..., Any], **request: Any) -> None:
        self.send({"call": [function.__module__, function.__name__], **request})

    def hang_up(self) -> None:
        """The warden then ends its stage, and still gives its reply."""
        self._lifeline.close()

    def reply(self) -> Any:
        while "reply" not in (message := self.receive()[0]):
            pass
        return message["reply"]


@cache
def _server(process_id: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """A fork of this process gets its own."""
    ours, theirs = socket.socketpair()
    with theirs:
        streams: dict[str, Any] = {
            "stdin": theirs,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        return ours, subprocess.Popen(
            [sys.executable, "-c", _SERVER], cwd="/", start_new_session=True, **streams
        )


def _fork_warden(modules: Sequence[str], pipes: list[int]) -> None:
    with _asking:
        if _server(os.getpid())[1].poll() is not None:
            _server.cache_clear()
        with suppress(OSError):  # the caller finds that no warden reports
            socket.send_fds(_server(os.getpid())[0], [json.dumps(modules).encode()], pipes)


def warm_up() -> None:
    """Let the server load what every stage needs, on a core that autotune's own start leaves idle."""
    with open(os.devnull, "r+b") as nothing:
        _fork_warden(["autotune.builder.scoring.stage"], [nothing.fileno()] * 2)


@cache
def _program() -> bytes:
    names = ("channel", "tree", "warden", "courier", "survey")
    sources = [(name, (_BESIDE / f"{name}.py").read_text()) for name in names]
    return f"exec({_PROGRAM.format(sources=sources)!a})\n".encode()


def _client(site: Site, flags: Sequence[str], pipes: list[int], said: IO[bytes], ending: ExitStack) -> None:
    """Start ssh or the engine's client, which `ending` ends."""
    python, arguments = site.python or "python3", ["-E", "-c", _READ_PROGRAM]
    if site.engine:
        name = f"autotune-{uuid.uuid4().hex[:12]}"
        command = [site.engine, "run", "--rm", "-i", "--init", "--pull", "never", "--name", name]
        command += [*site.flags, *flags, "--entrypoint", python, str(site.image), *arguments]
        ending.callback(containers.ask, site.engine, "rm", "--force", name)  # it outlives a killed client
    else:
        command = ssh_command(site.address, [python, *arguments], patience=_SSH_PATIENCE)
    try:
        client = subprocess.Popen(
            command, stdin=pipes[0], stdout=pipes[1], stderr=said, cwd="/", start_new_session=True
        )
    except OSError:
        raise Unreachable(
            f"--dfc {site}: this machine has no {command[0]} command.", may_pass=False
        ) from None

    def end() -> None:
        with suppress(subprocess.TimeoutExpired):
            client.wait(2)
        client.kill()
        client.wait()

    ending.callback(end)


@contextmanager
def connect(
    site: Site,
    *,
    flags: Sequence[str] = (),
    modules: Sequence[str] = (),
    waiting: Callable[[], None] = lambda: None,
) -> Iterator[Link]:
    """A warden at the site. Its loss raises Unreachable, or on this machine EOFError.

    `flags` are for a container. `modules` are kept loaded on this machine. `waiting` is the channel's.
    """

    def within_time() -> None:
        waiting()
        if site.address and link.silence > _START_SECONDS:
            raise EOFError

    (answers, to_us), (from_us, lifeline) = os.pipe(), os.pipe()
    with ExitStack() as ending:
        said = ending.enter_context(tempfile.TemporaryFile()) if site.address else None
        ours = ending.enter_context(open(answers, "rb", 0)), ending.enter_context(open(lifeline, "wb", 0))
        link = Link(*ours)
        with open(from_us, "rb"), open(to_us, "wb"):
            if said:
                _client(site, flags, [from_us, to_us], said, ending)
            else:
                _fork_warden(modules, [from_us, to_us])
        ending.callback(link.hang_up)
        try:
            link.waiting = within_time
            link.write(_program() if said else b"")
            link.warden = link.receive()[0]["warden"]
            link.waiting = waiting
            yield link
        except EOFError:
            if not said:
                raise
            said.seek(0)
            raise fault_at(
                site, said.read().decode(errors="replace"), had_started=bool(link.warden)
            ) from None


def fault_at(site: Site, said: str, *, had_started: bool = False) -> Unreachable:
    """What the last words of ssh or the engine mean."""
    lines = [line for line in said.strip().splitlines() if line and "--help" not in line]
    words = lines[-1].rstrip(".")[:300] if lines else ""
    ssh, may_pass, python = fault_in(said, 0) if site.is_over_ssh else None, False, site.python or "python3"
    look = f"Check that {site.engine} runs." if site.engine else "Check that machine and the network."
    if had_started:
        what, fix, may_pass = "the connection was lost", look, True
    elif ssh and (ssh.name.startswith("ssh_") or ssh.name == "unreachable"):
        what, fix, may_pass = ssh.cause, ssh.fix, ssh.blame == "passing"
    elif re.search("no such image|image not known|unable to find image", said, re.IGNORECASE):
        what = "this machine has no such image, and autotune never pulls one"
        fix = f"`{site.engine} images` lists them, and `{site.engine} load -i FILE` adds Hailo's."
    elif re.search("permission denied.*(daemon|docker.sock)", said, re.IGNORECASE):
        what, fix = "you may not use the engine", "Join the docker group, and log in again."
    elif re.search(r"daemon (running|does not)|(cannot|failed to) connect|\.sock", said, re.IGNORECASE):
        what, fix, may_pass = "the engine does not answer", "Start it.", True
    elif re.search("mounts denied|bind source path", said, re.IGNORECASE):
        what = "the engine cannot see this machine's folder"
        fix = "Put the study and TMPDIR in a folder that it may mount, such as your home folder."
    elif python.removeprefix("~") in said or "3.8 or later" in said:
        what, fix = f"{python} cannot start there", "Name the DFC's Python with --dfc-python."
    else:
        what, fix, may_pass = "nothing can start there", look, "this machine has no" not in said
    message = f"--dfc {site}: {what}{f' ({words})' if words else ''}. {fix}"
    return Unreachable(message, may_pass=may_pass, had_started=had_started, words=words)


def free(site: Site, files: Path | None = None) -> int:
    """Remove what a study with these files left at the site, and return the bytes freed."""
    if site.engine and files:
        containers.remove_left_over(site.engine, files)
    for python in dict.fromkeys([site.python, None]) if site.is_over_ssh else ():  # the DFC may be gone
        try:
            with connect(replace(site, python=python)) as link:
                link.call(courier.free, store=site.store)
                return int(link.reply())
        except Unreachable as fault:
            if fault.may_pass or python is None:
                left = f"Your files are still in {courier.HOME}/{site.store} there."
                raise Unreachable(f"{fault} {left}", may_pass=fault.may_pass) from None
    return 0


@contextmanager
def borrowing(site: Site | None) -> Iterator[None]:
    """For a command without a study: its files at the site go when it ends, also if it is killed."""
    if not (site and site.is_over_ssh):
        yield
        return
    has_ended = threading.Event()

    def until_ended() -> None:
        if has_ended.is_set():
            raise EOFError

    def hold() -> None:
        while not has_ended.is_set():
            with suppress(Unreachable), connect(site, waiting=until_ended) as link:
                link.call(courier.hold, store=site.store)
                link.reply()
            has_ended.wait(1)

    holder = threading.Thread(target=hold, daemon=True)
    holder.start()
    try:
        yield
    finally:
        has_ended.set()
        holder.join()
        try:
            free(site)
        except Unreachable as fault:
            logging.getLogger("autotune").warning(str(fault))
