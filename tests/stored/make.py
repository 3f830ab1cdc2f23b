"""Writes the stored study of the format that is not released yet. Usage: python -m tests.stored.make FOLDER

The search is killed in its third compile, so that resuming it has finished stages to reuse.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from tests import graphs
from tests.project import COMMAND, Project, wait_for
from tests.standins.dfc import StandinDfc

SCRIPT = """\
scale = normalization([0, 0, 0], [255, 255, 255])
quantization_param(conv2, precision_mode=a16_w16)
post_quantization_optimization(bias_correction, policy=enabled)
"""


def main(target):
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    folder = Path(tempfile.gettempdir(), "stored-study")
    shutil.rmtree(folder, ignore_errors=True)
    graphs.write_photos(folder / "photos", count=10, size=(32, 32))
    onnx.save(graphs.classifier(), folder / "model.onnx")
    (folder / "base.alls").write_text(SCRIPT)
    project = Project(folder, StandinDfc.create(folder / "dfc"))
    project.dfc.configure(faults=[{"stage": "compile", "kind": "hang", "script_has": "utilization=0.9"}])
    space = {"optimization_level": [0, 2], "max_utilization": ["default", 0.9], "end_nodes": None}
    project.write_search(script="base.alls", space=space, goal={"min_agreement": 0.5}, budget={"trials": 5})
    with project.start(*project.run_arguments()) as search:
        wait_for(lambda: any("utilization=0.9" in call["script"] for call in project.calls("compile")))
        search.kill()
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(
        project.study.parent, target, ignore=shutil.ignore_patterns("work", "*.log", "lock", "progress.json")
    )
    shutil.copy(folder / "search.yaml", target)
    ranked = subprocess.run([*COMMAND, "rank", project.study, "--json"], capture_output=True, check=True)
    rows = json.loads(ranked.stdout)
    for row in rows:
        row["hef"] = row["hef"] and str(Path(row["hef"]).relative_to(project.study.parent))
        row["hefs"] = [str(Path(hef).relative_to(project.study.parent)) for hef in row["hefs"]]
    Path(target, "rank.json").write_text(json.dumps(rows, indent=2) + "\n")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(sys.argv[1])
