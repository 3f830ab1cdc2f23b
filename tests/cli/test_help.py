import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.app.cli.main import app
from tests.project import COMMAND, Project

COMMANDS = [command.callback.__name__ for command in app.registered_commands]


@pytest.mark.parametrize("arguments", [["--help"], ["-h"], []])
def test_the_help_shows_every_command_and_option_on_one_screen(tmp_path, arguments):
    result = Project(tmp_path, None).cli(*arguments)
    text = result.out + result.err
    lines = text.splitlines()

    assert len(lines) < 24  # one is left for the prompt
    assert max(map(len, lines)) <= 80
    listed = re.findall(r"^[A-Z ][a-z ]{15}([a-z]+) {2,}[A-Z].*[^.]\.$", text, re.MULTILINE)
    assert sorted(listed) == sorted(COMMANDS)
    assert set(re.findall(r"--[\w-]+", text)) == {
        "--help",
        "--version",
        "--install-completion",
        "--show-completion",
    }


def test_bash_completes_a_command_with_the_script_that_is_shown():
    # A second command keeps bash alive as the parent, by which Typer knows the shell.
    script = """
        eval "$("$@" --show-completion; :)"
        COMP_WORDS=(autotune ex) COMP_CWORD=1
        _autotune_completion autotune
        echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.check_output(
        ["bash", "-c", script, "bash", *COMMAND], env=os.environ | {"PATH": path}
    )
    assert sorted(output.split()) == [b"explain", b"export"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_arguments_are_shown_as_they_are_typed(tmp_path, name):
    usage, _, rest = Project(tmp_path, None).cli(name, "--help").out.partition("\n")

    assert re.fullmatch(rf"Usage: autotune {name} \[OPTIONS\]( \[?[A-Z|]+\]?(\.\.\.)?)*", usage)
    assert all(
        re.search(rf"^  \S* ?{re.escape(word)} +[A-Z]", rest, re.MULTILINE) for word in usage.split()[4:]
    )
    assert "<" not in rest
