"""`docker` and `podman`, as far as Docker's reference describes the commands that autotune uses.

    docker.py ENGINE_FOLDER ARGUMENT...

`run` starts a real container with bubblewrap. It has its own process ids and /tmp, sees only the image and
the named mounts, runs as the image's user unless --user names another, and outlives its client.
"""

import argparse
import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ENGINE = Path(sys.argv[1])
STATE = json.loads((ENGINE / "engine.json").read_text())
DOWN = "Cannot connect to the Docker daemon at unix:///var/run/docker.sock. Is the docker daemon running?"


def fail(message, code=1):
    print(message, file=sys.stderr)
    sys.exit(code)


def image_of(name):
    found = (image for tag, image in STATE["images"].items() if name in (tag, image["id"]))
    return next(found, None)


def containers():
    found = {}
    for path in ENGINE.glob("containers/*.json"):
        with contextlib.suppress(OSError, ValueError):
            found[path.stem] = json.loads(path.read_text())
    return found


def remove(name):
    if not (container := containers().get(name)):
        fail(f"Error response from daemon: No such container: {name}")
    with contextlib.suppress(ProcessLookupError):
        os.kill(container["pid"], signal.SIGKILL)
    while name in containers():
        time.sleep(0.01)


def bubblewrap(options, image):
    command = ["bwrap", "--unshare-pid", "--die-with-parent", "--cap-add", "ALL", "--clearenv"]
    command += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp"]
    command += ["--unshare-net"] if options.network == "none" else []
    mounts = list(image["mounts"])
    for fields in (dict(field.split("=", 1) for field in row) for row in csv.reader(options.mount)):
        if not os.path.exists(fields["source"]):
            fail(
                f"docker: Error response from daemon: bind source path does not exist: {fields['source']}",
                125,
            )
        mounts.append(["--bind", fields["source"], fields["target"]])
    for kind, source, target in mounts:
        for parent in reversed(Path(target).parents):
            command += ["--dir", str(parent)]
        command += [kind, source, target]
    variables = {"PATH": "/usr/bin:/bin", "HOME": "/home/hailo"}
    if options.gpus:
        variables["PATH"] = "/nvidia:" + variables["PATH"]
        command += ["--ro-bind", str(ENGINE / "nvidia"), "/nvidia"]
    for name, is_set, value in (each.partition("=") for each in options.env):
        if is_set or name in os.environ:
            variables[name] = value if is_set else os.environ[name]
    command += [part for pair in variables.items() for part in ("--setenv", *pair)]
    user, group = options.user.split(":")
    return [*command, "--chdir", "/", "setpriv", "--reuid", user, "--regid", group, "--clear-groups"]


def relay(source, target):
    with contextlib.suppress(OSError):
        while data := os.read(source, 1 << 16):
            while data:
                data = data[os.write(target, data) :]
    os.close(target)


def shim(options, command, pipes):
    """The daemon's process for one container. It is no child of the client."""
    os.chdir("/")
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    (stdin, feed), (_, stdout), (_, stderr), (_, status) = pipes
    for descriptor in [pipe[0] for pipe in pipes[1:]] + [feed] * (not STATE["keeps_input_open"]):
        os.close(descriptor)
    container = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr)
    for descriptor in (stdin, stdout, stderr):
        os.close(descriptor)
    record = ENGINE / "containers" / f"{options.name}.json"
    record.write_text(json.dumps({"pid": container.pid, "labels": options.label}))
    code = container.wait()
    record.unlink()
    os.write(status, b"%d" % (code if code >= 0 else 128 - code))


def run(arguments):
    parser = argparse.ArgumentParser(prog="docker run", allow_abbrev=False)
    for switch in ("--rm", "-i", "--init"):
        parser.add_argument(switch, action="store_true")
    for flag in ("--name", "--pull", "--entrypoint", "--network", "--gpus", "--security-opt"):
        parser.add_argument(flag)
    parser.add_argument("--device", dest="gpus")
    parser.add_argument("--user", default="10642:10600")
    for flag in ("--env", "--mount", "--label"):
        parser.add_argument(flag, action="append", default=[])
    parser.add_argument("image")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    assert options.rm and options.i and options.init and options.pull == "never"
    if not (image := image_of(options.image)):
        fail(f"docker: Error response from daemon: No such image: {options.image}.", 125)
    if options.gpus and not STATE["has_toolkit"]:
        fail('docker: Error response from daemon: could not select device driver "" with capabilities', 125)
    command = [*bubblewrap(options, image), options.entrypoint, *options.words]
    pipes = [os.pipe() for _ in range(4)]
    if os.fork() == 0:
        os.setsid()
        try:
            if os.fork() == 0:
                shim(options, command, pipes)
        finally:
            os._exit(0)
    for descriptor in [pipes[0][0]] + [pipe[1] for pipe in pipes[1:]]:
        os.close(descriptor)
    threading.Thread(target=relay, args=(0, pipes[0][1]), daemon=True).start()
    errors = threading.Thread(target=relay, args=(pipes[2][0], os.dup(2)))
    errors.start()
    relay(pipes[1][0], os.dup(1))
    errors.join()
    os._exit(int(os.read(pipes[3][0], 16) or 125))


def main(arguments):
    with (ENGINE / "calls.jsonl").open("a") as journal:
        journal.write(json.dumps(arguments) + "\n")
    command, *rest = arguments
    if not STATE["is_running"]:
        fail(DOWN, 125 if command == "run" else 1)
    if command == "run":
        run(rest)
    elif command == "info":
        print("Server:\n Security Options:\n  seccomp" + "\n  rootless" * STATE["is_rootless"])
    elif arguments == ["images", "--format", "{{.ID}} {{.Repository}}:{{.Tag}}"]:
        print(*(f"{image['id'][7:19]} {tag}" for tag, image in STATE["images"].items()), sep="\n")
    elif arguments[:4] == ["image", "inspect", "--format", "{{.Id}}"]:
        print((image_of(rest[-1]) or fail(f"Error response from daemon: No such image: {rest[-1]}"))["id"])
    elif arguments[:4] == ["ps", "--all", "--quiet", "--filter"]:
        print(*(name for name, each in containers().items() if rest[-1][len("label=") :] in each["labels"]))
    elif arguments[:2] == ["rm", "--force"]:
        for name in rest[1:]:
            remove(name)
    else:
        fail(f"docker: unknown command: {arguments}")


if __name__ == "__main__":
    main(sys.argv[2:])
