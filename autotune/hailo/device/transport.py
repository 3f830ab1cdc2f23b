"""Running a program on this machine or over SSH, in one session that always cleans up after itself."""

import hashlib
import re
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from autotune.errors import AutotuneError
from autotune.hailo.device.faults import FAULTS, DeviceError, fault_in
from autotune.hailo.device.hailortcli import HEF_NAME
from autotune.hailo.ssh import is_destination, quoted, ssh_command

SLOWEST_COPY = 100_000  # bytes a second
_STEP = re.compile(r"@@step\r?\n(.*?)@@exit (\d+)", re.DOTALL)

# One line of POSIX sh, without backslashes, so that any login shell can pass it on. Standard input
# carries the HEF and then stays open: its end means that autotune has gone, and stops everything.
# The timer does the same when a dead network delivers no end. The last kill takes the shell's own
# process group, where the children of a wrapper around hailortcli are. Each signal runs the clean-up
# itself: a dropped link raises two, and an `exit` by the second would cut an EXIT trap short.
_SCRIPT = """
dir= job= watcher= timer=;
trap 'trap "" EXIT HUP INT TERM PIPE; exec 2>/dev/null; kill -9 $job $watcher $timer; cd /; rm -rf "$dir";
for pid in $job $timer; do wait $pid; done; kill -9 -$$; exit 1' EXIT HUP INT TERM PIPE;
cd "${{TMPDIR:-/tmp}}" && locks=$PWD && dir=$(mktemp -d {parent}/autotune.XXXXXX) && cd "$dir" ||
{{ echo @@noroom; exit 1; }};
exec 3<&0;
sh -c 'i=0; while [ $i -lt {limit} ]; do sleep 1; i=$((i+1)); done; kill $0' $$ >/dev/null 2>&1 & timer=$!;
head -c {size} <&3 >{hef} & job=$!; wait $job; job=;
{{ read -r line <&3; kill $$; }} >/dev/null 2>&1 & watcher=$!;
echo "@@host $(uname -n) $(cat /etc/machine-id 2>/dev/null)";
sum={digest}; command -v sha256sum >/dev/null && sum=$(sha256sum <{hef});
case "$(($(wc -c <{hef}))) $sum" in "{size} {digest}"*) ;; *) echo @@damaged; exit 1;; esac;
if command -v flock >/dev/null && [ {size} -gt 0 ]; then
(umask 0; : >>{lock}) 2>/dev/null; exec 4<{lock}; flock -n 4 || {{ echo @@taken; exit 1; }}; fi;
step() {{ echo @@step; "$@" 2>&1 4<&- & job=$!; wait $job; code=$?; job=;
echo "@@exit $code"; return $code; }};
{steps}
"""


@dataclass(frozen=True)
class Transcript:
    machine: str  # the same for every host name of one machine
    steps: list[tuple[str, int]]  # each command's output and exit status


def run_session(
    host: str,
    commands: Sequence[Sequence[str]],
    hef: bytes,
    seconds: float,
    stop: threading.Event,
    *,
    optional: int = 0,
    chip: str = "chip",
    program: Sequence[str] = ("hailortcli",),
    local_folder: Path | None = None,
) -> Transcript:
    """Run `program` with each of `commands`, and stop at the first that fails.

    The last `optional` commands may fail or never finish. Sessions with a HEF use a `chip` one at a time.
    A local session works in `local_folder`, if its caller may be killed along with the clean-up.
    """
    if not is_destination(host):
        raise AutotuneError(
            f"'{host}' is not a device. Give local, or an SSH destination such as pi@raspberrypi."
        )
    required = len(commands) - optional
    seconds += len(hef) / SLOWEST_COPY
    script = _SCRIPT.replace("\n", " ").format(
        limit=int(seconds) + 5,
        size=len(hef),
        hef=HEF_NAME,
        parent=shlex.quote(str(local_folder)) if local_folder and host == "local" else '"$PWD"',
        lock='"$locks"/' + shlex.quote(f"autotune-{chip}.lock"),
        digest=hashlib.sha256(hef).hexdigest(),
        steps=" ".join(
            f"step {quoted([*program, *command])}{' || exit' if index < required else ''};"
            for index, command in enumerate(commands)
        ),
    )
    argv = ["sh", "-c", script]
    if host != "local":
        argv = ssh_command(host, argv)
    try:
        output, in_time = _communicate(argv, hef, seconds, stop)
    except FileNotFoundError:
        raise DeviceError(FAULTS["no_ssh"], host) from None
    steps = [(text, int(code)) for text, code in _STEP.findall(output)]
    machine = re.search(r"@@host (.*)", output)
    if machine and (len(steps) >= required or any(code for _, code in steps)):
        return Transcript(machine[1].strip(), steps)
    if "@@noroom" in output:
        raise DeviceError(FAULTS["no_scratch"], host)
    if "@@damaged" in output:
        raise DeviceError(FAULTS["damaged_copy"], host)
    if "@@taken" in output:
        raise DeviceError(FAULTS["device_busy"], host, "another machine is measuring on it")
    if not in_time:
        raise DeviceError(FAULTS["no_answer"], host)
    last_line = next(reversed(output.strip().splitlines()), "")[:200]
    raise DeviceError(fault_in(output, 0) or FAULTS["unreachable"], host, last_line)


def _communicate(argv: list[str], payload: bytes, seconds: float, stop: threading.Event) -> tuple[str, bool]:
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=output, stderr=output, bufsize=0, start_new_session=True
        )
        assert process.stdin is not None
        sender = threading.Thread(target=_send, args=(process.stdin, payload), daemon=True)
        sender.start()
        deadline = time.monotonic() + seconds
        try:
            while process.poll() is None and time.monotonic() < deadline and not stop.wait(0.02):
                pass
            in_time = process.poll() is not None
        finally:
            if sender.is_alive():
                process.terminate()
            sender.join(5)
            process.stdin.close()
            try:
                process.wait(3)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        output.seek(0)
        return output.read().decode(errors="replace"), in_time


def _send(pipe: IO[bytes], payload: bytes) -> None:
    rest = memoryview(payload)
    with suppress(OSError, ValueError):  # the session's output says why the other side went away
        while rest:
            rest = rest[pipe.write(rest) :]
