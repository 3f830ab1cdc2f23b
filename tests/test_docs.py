import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer

from autotune.app.cli.main import app
from autotune.builder.compilers import preview as preview
from autotune.builder.config.recipe_file import RecipeFile
from autotune.builder.recipe import knobs
from autotune.hailo.alls import syntax
from autotune.hailo.alls.syntax import parse
from autotune.hailo.diagnosis.kinds import KINDS
from autotune.runtime.tasks import similarity

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


COMMANDS = {
    line
    for page in PAGES
    for block in blocks(page, "sh")
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("autotune ")
}


@pytest.mark.parametrize("line", sorted(COMMANDS))
def test_every_command_shown_is_one_that_the_program_takes(line):
    _, name, *arguments = shlex.split(line, comments=True)

    command = typer.main.get_command(app).commands[name]

    assert command.make_context(name, arguments).args == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not anchor or not target.exists():
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)

    links = re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    assert [link for link in links if not exists(link)] == []


def test_every_kind_of_failure_is_documented():
    assert re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "failures.md").read_text(), re.MULTILINE) == list(
        KINDS
    )


def page_text(name):
    return (ROOT / "docs" / name).read_text()


def first_column(name, heading):
    """The quoted names in each row of the table under a heading."""
    section = page_text(name).partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)]


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/(.*?\.md)\)", PAGES[0].read_text())
    assert set(listed) == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize(
    ("name", "page"), [("run", "commands.md"), ("resume", "commands.md"), ("build", "build.md")]
)
def test_every_flag_is_documented(name, page):
    options = [each for each in typer.main.get_command(app).commands[name].params if each.opts[0][0] == "-"]
    documented = set(re.findall(r"`(-[\w-]+)", page_text(page)))
    assert [option.opts for option in options if documented.isdisjoint(option.opts)] == []


def test_every_key_of_a_recipe_is_documented():
    documented = {key for row in first_column("build.md", "The recipe's keys") for key in row}
    assert documented == set(RecipeFile.model_fields)


def test_the_examples_of_extensions_work():
    knob_row, task = blocks(ROOT / "docs" / "architecture.md", "python")
    names = vars(knobs) | vars(similarity) | {"syntax": syntax}

    exec(task, names)
    knob = eval(knob_row, names)

    assert knob.read(knob.write(parse(""), knob.parse("Disabled"))) == "disabled"
    assert names["TopClass"].score(None, np.eye(2), np.eye(2)[[0, 0]]) == {"agreement": 0.5}


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(
        r"\b((?:app|preflight|output|search|builder|data|hailo|runtime)/[\w/]+\.py)",
        page_text("architecture.md"),
    )

    assert len(named) > 20
    assert [path for path in named if not (ROOT / "autotune" / path).is_file()] == []
