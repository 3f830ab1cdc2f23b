"""Every command that a search without a winner prints must do what it promises."""

import json
import shlex
import shutil

import pytest

from autotune.output.text.lines import Command
from autotune.output.text.summary import full_answer
from autotune.search.results.ranking import rank
from autotune.search.study.reader import read_study
from tests.runs.support import PLAIN_PHOTOS

NOT_CACHED = {"max_utilization": 0.7}


def failing(kind, stage="compile"):
    return {"faults": [{"stage": stage, "kind": kind}]}


# The commands that are due, the search file's entries, and the stand-in's settings for the first run.
SCENARIOS = {
    "optimize timed out": (
        "resume",
        {"space": {"compression_level": 1}, "limits": {"optimize": "1s"}},
        failing("hang", "optimize"),
    ),
    "compile timed out in the last trial": (
        "resume",
        {"space": NOT_CACHED, "limits": {"compile": "1s"}, "budget": {"trials": 1}},
        failing("hang"),
    ),
    "stalled": ("resume", {"space": NOT_CACHED, "limits": {"stall": "1s"}}, failing("hang")),
    "over the memory limit": (
        "resume",
        {"space": NOT_CACHED, "limits": {"memory": "300MB"}},
        failing("memory"),
    ),
    "nothing builds": ("show", {"space": NOT_CACHED}, failing("layer_infeasible")),
    "a broken installation": ("resume", {"space": NOT_CACHED}, failing("environment")),
    "no time": ("resume", {"budget": {"hours": 1e-9}}, {}),
    "too slow": ("rank measure", {"goal": {"min_agreement": 0, "min_fps": 900_000}}, {}),
    "too inaccurate": ("rank", {"goal": {"min_agreement": 0, "min_snr_db": 90}}, {}),
    "too many contexts": (
        "export",
        {"space": NOT_CACHED, "goal": {"min_agreement": 0, "max_contexts": 1}},
        {"contexts": 2},
    ),
    "no score": ("show export", {"space": {"compression_level": 1}}, {"missing": ["infer"]}),
    "the float model misses": ("resume", {"goal": {"score_command": "sh -c 'echo 0.61'"}}, {}),
    "the device refuses the batch size": ("measure", {"device": {"host": "local", "batch_size": 8}}, {}),
}


def has_its_effect(project, name, words, ran):
    study = read_study(project.study)
    if name == "measure":
        return any(row.is_measured for row in rank(study).rows)
    if name == "resume":
        return rank(study).winner is not None
    if name == "rank":
        return json.loads(project.cli(name, *words, "--json").out)[0]["meets_goal"]
    if name == "export":
        return (project.folder / words[words.index("-o") + 1] / "model.hef").stat().st_size > 0
    result = study.trials[int(words[-1])]
    reason = result.failure.summary if result.failure else result.notes[-1]
    return reason in " ".join(ran.out.split())


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_advised_command_has_its_effect(fresh, device, tmp_path, scenario):
    names, entries, settings = SCENARIOS[scenario]
    space = {"end_nodes": None, **entries.get("space", {})}
    fresh.write_search(
        **{"calibration": PLAIN_PHOTOS, "goal": {"min_agreement": 0}, **entries, "space": space}
    )
    fresh.dfc.configure(**settings)
    device.configure(fault="resources", fault_argument="8")
    ended, study = fresh.run(), read_study(fresh.study)
    commands = [line for line in full_answer(study, rank(study)) if isinstance(line, Command)]
    assert ended.code != 0
    assert f"Next      autotune {names.split()[0]} " in ended.out
    assert [command.split()[1] for command in commands] == names.split()
    fresh.dfc.configure()
    as_it_ended = shutil.copytree(fresh.study.parent, tmp_path / "ended")

    for command in commands:
        shutil.rmtree(fresh.study.parent)
        shutil.copytree(as_it_ended, fresh.study.parent)
        _, name, *words = shlex.split(command.replace("USER@HOST", "local"))
        ran = fresh.cli(name, *words)
        assert ran.code == 0, command + ran.out + ran.err
        assert has_its_effect(fresh, name, words, ran), command
