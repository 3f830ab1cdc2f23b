"""What every task must do. A new task needs an entry in SAMPLES."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest

import autotune.runtime.tasks
from autotune.runtime.tasks.base import AGREEMENT, TaskSpec
from autotune.runtime.tasks.detection import Detection
from autotune.runtime.tasks.instances import OrientedBoxes, Pose, Segmentation
from autotune.runtime.tasks.registry import TASKS, recognize_layout, task_for
from autotune.runtime.tasks.similarity import Dense, Embedding, OtherVectors, Semantic, Unknown, Vector
from autotune.values import Size

SIZE, WHOLE = Size(100, 200), (0, 0, 200, 100)


def detections(random):
    places = random.uniform([20, 20, 10, 10], [180, 80, 30, 30], (120, 4))
    scores = np.full((120, 3), 0.001)
    scores[:4, 1] = random.uniform(0.5, 0.9, 4)
    return np.hstack([places, scores]).T[None]


def with_extras(random, extras):
    return np.concatenate([detections(random), extras.T[None]], axis=1)


def keypoints(random):
    return random.uniform(0, [200, 100, 1], (120, 5, 3)).reshape(120, -1)


def regions(random):
    return 9 * np.eye(5)[random.integers(5, size=(2, 2))].repeat(25, 0).repeat(50, 1)[None] - 2


# A model's outputs for one photo.
SAMPLES = {
    Detection: lambda random: [detections(random)],
    Segmentation: lambda random: [
        with_extras(random, random.normal(size=(120, 8))),
        random.normal(size=(1, 8, 25, 50)),
    ],
    Pose: lambda random: [with_extras(random, keypoints(random))],
    OrientedBoxes: lambda random: [with_extras(random, random.uniform(-0.7, 2.3, (120, 1)))],
    Vector: lambda random: [random.normal(size=(1, 100))],
    Embedding: lambda random: [random.normal(size=(1, 512))],
    OtherVectors: lambda random: [random.normal(size=(1, 63)), random.normal(size=(1, 1))],
    Dense: lambda random: [random.normal(size=(1, 3, 25, 50))],
    Semantic: lambda random: [regions(random)],
    Unknown: lambda random: [random.normal(size=(1, 40, 97))],
}


@pytest.fixture(params=TASKS, ids=lambda task: task.__name__)
def task_type(request):
    return request.param


@pytest.fixture
def outputs(task_type):
    samples = [SAMPLES[task_type](np.random.default_rng(seed)) for seed in range(6)]
    return [dict(zip(("output", "second"), arrays, strict=False)) for arrays in samples]


@pytest.fixture
def task(task_type, outputs):
    return task_type(TaskSpec(task_type.recognize(outputs[0], (*SIZE, 3), {}), 0.05, 0.7))


def decoded(task, outputs):
    return [task.decode(each, SIZE, WHOLE) for each in outputs]


def test_every_task_has_a_sample():
    assert set(SAMPLES) == set(TASKS)


def test_no_two_tasks_claim_one_kind_of_layout():
    kinds = [(kind, task.name) for task in TASKS for kind in task.kinds]

    assert len(kinds) == len(set(kinds))


def test_the_registry_leads_from_a_sample_to_its_task(task_type, outputs):
    layout = recognize_layout(outputs[0], (*SIZE, 3), {})

    assert layout.kind in task_type.kinds
    assert type(task_for(TaskSpec(layout, 0.05, 0.7))) is task_type


def test_the_truth_gets_full_marks_in_every_declared_metric(task, outputs):
    truth = decoded(task, outputs)

    assert task.score(truth, truth) == dict.fromkeys({AGREEMENT, *task.metrics}, 1)


def test_predictions_for_other_photos_agree_little(task, outputs):
    truth = decoded(task, outputs)

    assert 0 <= task.score(truth[::-1], truth)[AGREEMENT] < 0.2


def test_a_ruined_model_still_gets_a_score(task, outputs):
    ruined = [{name: array * np.nan for name, array in each.items()} for each in outputs]

    assert 0 <= task.score(decoded(task, ruined), decoded(task, outputs))[AGREEMENT] < 0.5


def test_an_empty_prediction_has_the_same_parts(task, outputs):
    [full], [empty] = decoded(task, outputs[:1]), decoded(task, [{n: 0 * a for n, a in outputs[0].items()}])

    assert {name: part.shape[1:] for name, part in empty.parts.items()} == {
        name: part.shape[1:] for name, part in full.parts.items()
    }


def test_decoding_leaves_the_outputs_alone(task, outputs):
    outputs = [{name: array.astype(np.float32) for name, array in each.items()} for each in outputs]
    before = outputs[0]["output"].copy()

    decoded(task, outputs)

    np.testing.assert_array_equal(outputs[0]["output"], before)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_tasks_need_no_third_party_package_but_numpy():
    package = Path(autotune.runtime.tasks.__file__).parent
    files, packages = list(package.rglob("*.py")), set()
    for file in files:  # the list grows by the modules of autotune that are reached
        for name in imports_of(file):
            packages.add(name.partition(".")[0])
            module = package.parents[2].joinpath(*name.split(".")).with_suffix(".py")
            if name.startswith("autotune.") and module.is_file() and module not in files:
                files.append(module)

    assert packages - set(sys.stdlib_module_names) == {"autotune", "numpy", "hailo_platform"}  # on a chip
