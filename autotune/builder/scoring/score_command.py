"""The user's own metric: a command that gets a trial's outputs and prints a number."""

import math
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.files import file_hash, link_or_copy, similar_path

_OUTPUTS = "outputs.npz"
_SHELL_WORDS = ("|", "||", "&&", ";", ">", ">>", "<", "2>&1")


def _words(command: str) -> list[str]:
    return [os.path.expanduser(word) for word in shlex.split(command)]


def check_score_command(command: str, folder: Path) -> None:
    try:
        program, *arguments = _words(command)
    except ValueError:
        raise AutotuneError("This is not a command line. Check its quotes.") from None
    if shell_word := next((word for word in arguments if word in _SHELL_WORDS), None):
        raise AutotuneError(f"'{shell_word}' needs a shell, and none is used. Put the line in a script.")
    if not shutil.which(str(folder / program) if "/" in program else program):
        raise AutotuneError(
            f"'{program}' is not a program that can be run. Start with one, such as: python3 score.py"
        )
    for script in (folder / word for word in arguments[:1] if word.endswith((".py", ".sh"))):
        if not os.path.exists(script):
            raise AutotuneError(f"The script {script} does not exist.{similar_path(script)}")


def score_files(command: str | None, folder: str | Path) -> dict[str, str]:
    """The hash of each file that the command names."""
    named = (Path(folder, word) for word in shlex.split(command or ""))
    return {str(file): file_hash(file) for file in named if os.path.isfile(file)}


def run_score_command(command: str, folder: str, arrays: Path) -> float:
    """Run the command in `folder`. Its last argument is `arrays`, under a name that ends in .npz."""
    path = Path(_OUTPUTS).absolute()
    link_or_copy(arrays, path)
    try:
        ran = subprocess.run(
            [*_words(command), str(path)], cwd=folder, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise AutotuneError(f"score_command cannot start in {folder}: {error}. Check its path.") from None
    finally:
        path.unlink(missing_ok=True)
    try:
        score = float(ran.stdout.split()[-1])
    except (IndexError, ValueError):
        score = math.nan
    if ran.returncode or not math.isfinite(score):
        output = (ran.stderr if ran.returncode else ran.stdout).strip() or (ran.stdout + ran.stderr).strip()
        said = output.splitlines()[-1][:300] if output else "nothing"
        raise AutotuneError(
            f"score_command exited with {ran.returncode} and said: {said}. It must exit with 0 and "
            "print a number last."
        )
    return score
