import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.builder.recipe.knobs import read_settings
from autotune.errors import AutotuneError
from autotune.hailo.alls import syntax
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.commands import essence, placements
from autotune.hailo.alls.syntax import MOST_BYTES, ScriptSyntaxError, parse, read_script_text

CLEAN = """# réglages
net/n1 = normalization([0.0, 0.0], [255.0, 255.0])
quantization_param({conv[0-9]*}, precision_mode=a16_w16)  # wide
nms_postprocess("my #1.json",
    meta_arch=yolov8)
allocator_param(timeout=5h)
context5.place(0, [concat_from_conv24-26_to_concat6])
"""
STAGES = ("optimize", "compile", "placement")


def test_the_parts_of_statements():
    norm, wide, nms, allocator, place = parse(CLEAN).statements
    assert [target.text for target in norm.targets] == ["net/n1"]
    assert (wide.feature, wide.word("precision_mode")) == ("{conv[0-9]*}", "a16_w16")
    assert (nms.feature, allocator.word("timeout"), place.command) == ("my #1.json", "5h", "place")


def test_each_stage_reads_its_own_lines():
    script = parse(CLEAN + "from_the_future( 1 )")
    assert essence(script, "compile") == "allocator_param(timeout=5h)\n"
    assert essence(script, "optimize").endswith("from_the_future(1)\n")
    assert [statement.command for statement in placements(script)] == ["place"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("newline", "space"), [("\r\n", "\t"), ("\r", " "), ("\n", "\u00a0")])
def test_as_any_editor_saves_it(tmp_path, encoding, newline, space):
    text = CLEAN.replace("\n", newline).replace(", ", "," + space)
    (tmp_path / "a.alls").write_bytes(text.encode(encoding))
    read = read_script_text(tmp_path / "a.alls")
    assert essence(parse(read), *STAGES) == essence(parse(CLEAN), *STAGES)
    assert read == text.replace("\u00a0", " ")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("f(cap=75%)", "2:7: Write 0.75, not 75%"),
        ("f(\u201ca.json\u201d)", "2:3: This is a curly quote"),
        ('f("a.json)', '2:3: This " is never closed'),
        ("f(a=1", "2:6: Expected ',' or ')', but found the end"),
        ("f(a=1))", "2:7: Expected a command"),
        ("f(a=1);", "2:7: Unexpected character ';'"),
        ("import hailo", "2:8: Expected '(' after 'import'"),
        ("f(" + "[" * 5000, "2:24: Lists are nested over 20 deep"),
    ],
    ids=lambda text: text[:12],
)
def test_errors_give_line_and_column(line, message, newline):
    with pytest.raises(ScriptSyntaxError) as caught:
        parse(f"# first{newline}{line}{newline}", "my.alls")
    assert str(caught.value).startswith(f"my.alls:{message}")


def test_a_huge_file_is_refused(tmp_path):
    (tmp_path / "a.alls").write_bytes(b" " * (MOST_BYTES + 1))
    with pytest.raises(AutotuneError, match="too large"):
        read_script_text(tmp_path / "a.alls")


TOKENS = [*"()[]{},=#\"'%\n\r ", "0", "75", "nan", "1e999", "max", "~", "fps=", "max_utilization="]
TOKENS += ["resources_param(", "performance_param(", "normalization(", "nms_postprocess(", "n = "]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.binary() | st.lists(st.sampled_from(TOKENS)).map("".join).map(str.encode))
def test_any_bytes_give_a_script_or_a_clear_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "any.alls"
    path.write_bytes(data)
    try:
        text = read_script_text(path)
        assert all(
            found.message.startswith("any.alls:") for found in check_script(text, path.name, path.parent)
        )
        assert str(parse(text, path.name)) == text
    except AutotuneError as error:
        assert "any.alls" in str(error)


HOSTILE = {
    "statements": lambda n: "resources_param(max_utilization=0.5)\n" * n,
    "arguments": lambda n: "resources_param(a=1" + ", max_utilization=1, b=2" * n + ")",
    "unknown commands": lambda n: "".join(f"x{i}()" for i in range(n)),
    "targets": lambda n: "a," * n + "a = concat(b)",
    "list": lambda n: "n = normalization([" + "1," * n + "1], [1])",
}


def calls_made(text):
    """Work counted in function calls, which unlike time is the same on every run."""
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        check_script(text, "script", None)
        read_settings(syntax.remove_arguments(parse(text), "resources_param", ["max_utilization"]))
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("shape", HOSTILE)
def test_work_grows_in_step_with_the_text(shape):
    assert calls_made(HOSTILE[shape](400)) < 5 * calls_made(HOSTILE[shape](100))


@pytest.mark.parametrize("piece", ["#", "# \n", " ", "{", '"', "'a", "a", "[", "1.", "a/"])
def test_a_megabyte_of_one_piece(tmp_path, piece):
    """A quadratic expression would not finish."""
    # An unknown command is only a warning, if it parses.
    call = "warning" if piece in ("# \n", " ", "a", "1.", "a/") else "error"
    for form, severity in (("f({})", call), ('nms_postprocess("{}")', "error")):
        [finding] = check_script(form.format(piece * (1_000_000 // len(piece))), "s", tmp_path)
        assert finding.severity == severity and len(finding.message) < 300
