import json
import re
import textwrap
import unicodedata

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import load_search, override
from autotune.builder.config.schema import Goal, SearchFile, keys_of
from autotune.builder.config.yaml_reader import read_yaml
from autotune.builder.recipe import knobs
from autotune.errors import AutotuneError

LEAST = "model: best.onnx\narch: hailo8l\ncalibration: photos\n"
CLEAN = """\
model: modèle 1.onnx
arch: hailo8l
calibration:
  data: photos
  std: [255, 255, 255]
space:
  max_utilization:
    - default
    - {control: 0.9, memory: 0.8}
  extra:
    Rows: ["", "allocator_param(timeout=3)"]
goal:
  min_agreement: 0.9
"""
SECTIONS = [name for name in keys_of(None) if keys_of(name)]
seeded = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def load(tmp_path):
    def read(text, **flags):
        (tmp_path / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_search(tmp_path / "s.yaml", Flags(**flags))[0]

    return read


@pytest.mark.parametrize(
    "saved",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
        ),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("  data", "\tdata"),
        CLEAN.replace("  ", "\u00a0\u00a0").replace("arch", "\u200barch"),
        CLEAN.replace("photos", "\u201cphotos\u201d"),
        CLEAN.replace("min_agreement", "Min-Agreement").replace("max_utilization", "Max utilization"),
        f"---\n{CLEAN}...\n",
        json.dumps(yaml.safe_load(CLEAN)),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        *(
            re.sub("(?<=[-:,]) ", space, CLEAN).replace("\n", f"{space}# note{space}\n")
            for space in "\t\u00a0\u202f"
        ),
        CLEAN.replace("\n", "\u00a0\n\t\n").replace("min_agreement", "min\u00a0agreement\u202f"),
    ],
    ids=range(20),
)
def test_a_file_reads_alike_however_it_was_saved(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        (
            "space.resolution",
            "[Native, 640 X 640, 384\u00d7640, 320]",
            ["native", "640x640", "384x640", "320x320"],
        ),
        ("space.optimization_level", "0, 1, 2.0", ["0", "1", "2"]),
        ("space.compiler_effort", "0,1,MAX", ["0", "1", "max"]),
        ("space.max_utilization", "0,8", ["0.8"]),
        ("space.max_utilization", "0,8, 90%", ["0.8", "0.9"]),
        ("space.max_utilization", "{Memory: 80%, control: 1}", ["control=1.0,memory=0.8"]),
        ("space.fps_target", "[null, 60 FPS]", ["none", "60"]),
        ("space.end_nodes", "Auto", None),
        ("space.end_nodes", "{Mine: A}", {"Mine": ["A"]}),
        ("goal.min_agreement", "0,5", 0.5),
        ("goal.min_agreement", "95 %", 0.95),
        ("goal.min_agreement", "none", None),
        ("goal.min_agreement", "null", None),
        ("goal.min_snr_db", "\u22122.5 dB", -2.5),
        ("goal.max_latency_ms", "15ms", 15),
        ("budget.hours", "90min", 1.5),
        ("budget.hours", "90\u00a0min", 1.5),
        ("goal.min_agreement", "95\u202f%", 0.95),
        ("limits.compile", "1h\t30m", 5400),
        ("budget.until", "07:00", "07:00"),
        ("budget.until", "12am", "00:00"),
        ("budget.until", "7.30 PM", "19:30"),
        ("limits.compile", "1h 30m", 5400),
        ("limits.compile", "1,5h", 5400),
        ("limits.disk", "2 GiB", 2 << 30),
        ("limits.isolate", "Yes", True),
    ],
)
def test_values_as_people_type_them(load, key, typed, value):
    section, name = key.split(".")
    assert getattr(getattr(load(f"{LEAST}{section}:\n  {name}: {typed}\n"), section), name) == value


def test_a_key_without_a_value_keeps_its_default(load):
    blanks = "".join(
        f"{section}:\n" + "".join(f"  {key}:\n" for key in keys_of(section))
        for section in SECTIONS
        if section != "calibration"
    )
    assert load(f"{LEAST}nms:\nscript:\nexports:\nstart_nodes:\n{blanks}") == load(LEAST)
    assert load(f"{LEAST}goal:\nscript: none\n") == load(LEAST)


@pytest.mark.parametrize(
    ("lines", "line", "said"),
    [
        ("spcae: {}", 4, "Did you mean 'space'?"),
        ("space:\n  resolutoin: 64", 5, "Did you mean 'resolution'?"),
        ("hours: 3", 4, "belongs under 'budget:'"),
        ("space:\n  nms: off", 5, "belongs at the top level"),
        ("budget: {hours:8}", 4, "needs a space"),
        ("budget: 8h", 4, "hours, until, trials"),
        ("ARCH: hailo8", 4, "duplicate key 'arch', first given on line 2"),
        ("exports: {64: a.onnx, 64x64: b.onnx}", 4, "given twice"),
        ("goal: {min_agreement: 0,95}", 4, "decimals need a point"),
        ("goal: {min_agreement: 95}", 4, "0 to 1"),
        ("goal:\n  min_fps: 1,000", 5, "could be 1000 or 1.000"),
        ("goal: {min_fps: nan}", 4, "out of range"),
        ("space:\n  fps_target: 30,60", 5, "could be the list [30, 60] or the number 30.60"),
        ("space:\n  max_utilization: [0,8]", 5, "decimals need a point"),
        ("space:\n  max_utilization: {control: 0,8}", 5, "point"),
        ("space:\n  compiler_effort:\n    - 1\n    - mxa", 7, "Did you mean 'max'?"),
        ("space: {resolution: []}", 4, "empty"),
        (f"space: {{fps_target: {list(range(1, 66))}}}", 4, "at most 64"),
        ("limits: {compile: 90}", 4, "90s, 90m or 90h"),
        ("budget: {hours: 1e14}", 4, "365 days"),
        ("budget: {until: 19:00 am}", 4, "time of day"),
        ('script: "C:\\Users\\a.alls"', 4, "backslash"),
        ("goal: {min_fps: 3\nnms: off\n", 5, "from line 4"),
        ("```", 4, "Remove the ```"),
        ("nms: \x07", 4, "control character"),
    ],
)
def test_a_fault_names_its_line_and_fix(load, lines, line, said):
    with pytest.raises(AutotuneError, match=f"s.yaml:{line}: ") as raised:
        load(LEAST + lines)
    assert said in str(raised.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ("model:a.onnx\narch:hailo8", "needs a space"),
        ("- a", "neither a search file"),
        ("arch: hailo8", "'model' is missing"),
        (b"\x08\x07\x00\x01\x02\x03", "not text"),
        ("#" * (1 << 20) + "\n", "over 1 MB"),
        ("[" * 5000, "20 levels"),
        ("a: &a [*a]", "20 levels"),
        (BOMB, "20000 values"),
    ],
    ids=range(9),
)
def test_what_is_no_search_file_is_refused(load, text, said):
    with pytest.raises(AutotuneError, match=said):
        load(text)


def test_paths_are_found_as_other_systems_write_them(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (photos := tmp_path / "data" / "été 😀").mkdir(parents=True)
    typed = json.dumps(unicodedata.normalize("NFD", "data\\été 😀"))
    search = load(f"model: ~/a b.onnx\narch: Hailo-8L\ncalibration: {typed}")
    assert (search.model, search.calibration.data) == (tmp_path / "home" / "a b.onnx", photos)
    assert search.arch == "hailo8l"


@pytest.mark.parametrize("quote", ["", "'", '"'])
@pytest.mark.parametrize("space", ["\u202f", "\u00a0", "\t"])
def test_a_path_keeps_its_unusual_spaces(load, tmp_path, space, quote):
    name = f"Screenshot at 9.41{space}AM"
    search = load(LEAST.replace(" photos", f"{space}{quote}{name}{quote}{space}"))
    assert search.calibration.data == tmp_path / name


def test_a_literal_block_keeps_its_text(tmp_path):
    script = "\u201cone(a,\u00a0b)\t# note \n\ttwo()\n\n\u202f three\u201d\n"
    (path := tmp_path / "r.yaml").write_bytes(f"script: |\n{textwrap.indent(script, '  ')}a: b".encode())
    assert read_yaml(path)[0] == {"script": script, "a": "b"}


@pytest.mark.parametrize("text", [None, "a: 1\n---\nb: 2", "[" * 30, "\0\0\0"])
def test_messages_name_the_kind_of_file(tmp_path, text):
    if text:
        (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(AutotuneError, match=" recipe file"):
        read_yaml(tmp_path / "r.yaml", "recipe file")


def test_flags_override_the_file(load):
    text = f"{LEAST}budget: {{until: 07:00, trials: 9}}"
    search = load(text, hours="2", resolution=["64,96x128", "native"], limits={"compile": "4h"})
    assert (search.budget.hours, search.budget.until, search.budget.trials) == (2, None, 9)
    assert (search.space.resolution, search.limits.compile) == (["64x64", "96x128", "native"], 4 * 3600)


def test_a_bad_flag_takes_the_blame(load):
    text = f"{LEAST}budget: {{until: 07:00, trials: 9}}"
    with pytest.raises(AutotuneError, match=r"^--arch: .*Did you mean 'hailo8l'"):
        load(text, arch="halio8l")
    with pytest.raises(AutotuneError, match="--calib is empty"):
        load(text, calib="")


def test_stored_settings_survive_an_override(load):
    search = load(f"{LEAST}goal: {{min_agreement: none}}\nlimits: {{parse: 1s, memory: 2GB}}\ndevice: pi")
    for name in ("goal", "budget", "limits", "device"):
        section = getattr(search, name)
        assert (
            override(section, name, Flags())
            == section
            == section.model_validate_json(section.model_dump_json())
        )
    assert override(Goal(score_command="score"), "goal", Flags(min_agreement="37")).min_agreement == 37


def test_utilization_labels_read_back():
    caps = {"control": 0.9, "memory": 0.8}
    written = knobs.as_written(
        {
            knobs.MAX_UTILIZATION: knobs.utilization_label(caps),
            knobs.OPTIMIZATION_LEVEL: "-100",
            "extra.rows": "",
        }
    )
    assert written == {knobs.MAX_UTILIZATION: caps, knobs.OPTIMIZATION_LEVEL: -100, "extra": {"rows": ""}}


def reads_or_names_the_file(load, text):
    try:
        return isinstance(load(text), SearchFile)
    except AutotuneError as error:
        return "s.yaml" in str(error) and "Input should" not in str(error)


@seeded
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 9),
    st.binary(max_size=8) | st.text("[]{}:,-&*!|>'\"\\\n\t #?").map(str.encode),
)
def test_damaged_files_give_a_search_or_a_message(load, at, lost, inserted):
    data = CLEAN.encode()
    assert reads_or_names_the_file(load, data[:at] + inserted + data[at + lost :])


KEYS = [(key,) for key in keys_of(None)] + [(name, key) for name in SECTIONS for key in keys_of(name)]
WORDS = st.sampled_from(["", "0", "-1", "1e999", "0,5", "9" * 5000, "%", "1h", "64x64", "~x", "\0", "\u00b2"])
VALUES = st.recursive(
    st.none() | WORDS | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@settings(seeded, max_examples=300)
@given(st.sampled_from(KEYS), VALUES)
def test_any_value_of_any_key_gives_a_search_or_a_message(load, key, value):
    search = {"model": "a.onnx", "arch": "hailo8", "calibration": {"data": "photos"}}
    (search.setdefault(key[0], {}) if len(key) > 1 else search)[key[-1]] = value
    assert reads_or_names_the_file(load, yaml.safe_dump(search))
