import re
import shlex
from pathlib import Path

import pytest
import typer

from autotune.app.cli.main import app
from autotune.builder.compilers import preview as preview
from autotune.builder.recipe import knobs
from autotune.hailo.alls import syntax
from autotune.hailo.alls.syntax import parse
from scripts import write_reference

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


def page_text(name):
    return (ROOT / "docs" / name).read_text()


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/(.*?\.md)\)", PAGES[0].read_text())
    assert set(listed) == {page.name for page in PAGES[1:]}


def test_the_reference_is_what_the_code_gives():
    assert page_text("reference.md") == write_reference.text(), "Run python -m scripts.write_reference"


def test_the_manual_stays_short():
    readme, *pages = (len(page.read_text().split()) for page in PAGES)
    assert (readme < 500, len(pages) <= 12, sum(pages) <= 15_000) == (True, True, True)


def test_the_example_of_a_knob_works():
    [row] = blocks(ROOT / "docs" / "architecture.md", "python")

    knob = eval(row, vars(knobs) | {"syntax": syntax})

    assert knob.read(knob.write(parse(""), knob.parse("Disabled"))) == "disabled"


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(
        r"\b((?:app|preflight|output|search|builder|data|hailo|runtime)/[\w/]+\.py)",
        page_text("architecture.md"),
    )

    assert len(named) > 20
    assert [path for path in named if not (ROOT / "autotune" / path).is_file()] == []
