"""The main job from start to end. scripts/check_install also runs this against an installed package."""

import json
import subprocess
from importlib.resources import files

from autotune.hailo.device.hef import read_hef
from tests.project import wait_for
from tests.runs.support import running


def test_a_search_is_killed_resumed_ranked_exported_and_rebuilt(project):
    project.dfc.configure(faults=[{"stage": "compile", "kind": "hang", "times": 1}])
    project.write_search(space={"max_utilization": ["default", 0.9]}, goal={"min_agreement": 0.8})

    with running(project, *project.run_arguments()) as search:
        wait_for(lambda: project.calls("compile") or search.poll() is not None, seconds=180)
    resumed = project.cli("resume", project.study)
    rows = json.loads(project.cli("rank", project.study, "--json").out)
    exported = project.cli("export", project.study, "-o", "winner", "--with-data")
    hef = project.folder / "winner" / "model.hef"
    built = read_hef(hef)
    hef.unlink()
    subprocess.run([project.dfc.python, hef.with_name("rebuild.py")], cwd=project.folder, check=True)

    assert (resumed.code, exported.code) == (0, 0)
    assert [(row["status"], row["params"]["max_utilization"]) for row in rows] == [
        ("ok", 0.9),
        ("ok", "default"),
        ("interrupted", "default"),
    ]
    assert read_hef(hef) == built
    assert project.study.with_name("report.html").stat().st_size > 100_000


def test_init_writes_a_search_that_the_preview_runs(project):
    assert project.cli("init", "model.onnx", "--calib", "photos", "--arch", "hailo8l").code == 0
    assert project.run("--preview", "--trials", 1, "--resolution", "native", "--min-agreement", 0.8).code == 0


def test_the_ready_search_files_come_with_the_package():
    package = files("autotune")
    ready = (
        package / "search_spaces"
        if (package / "search_spaces").is_dir()
        else package / ".." / "search_spaces"
    )

    assert "overnight_yolo.yaml" in [file.name for file in ready.iterdir()]
    assert (package / "py.typed").is_file()
