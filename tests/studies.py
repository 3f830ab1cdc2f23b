"""Studies of made-up results, for tests that need no compiler."""

from pathlib import Path

from optuna.samplers import RandomSampler

from autotune.builder.config.schema import Budget, Device, Goal, Limits
from autotune.builder.result import Compiled
from autotune.builder.scoring.score import Accuracy, Score
from autotune.builder.stages.stage import Failure, Input
from autotune.runtime.tasks.base import AGREEMENT
from autotune.runtime.tasks.detection import MAP_50_95
from autotune.search.study.reader import Study, read_study
from autotune.search.study.recipes import recipe_for
from autotune.search.study.spec import Measurement, RunSettings, StopReason, StudySpec
from autotune.search.study.store import create_study, opened
from autotune.search.study.trial import TrialResult

SPACE = {
    "optimization_level": ["0", "1", "2"],
    "compression_level": ["0", "1", "2"],
    "max_utilization": ["default", "0.8", "0.9"],
    "compiler_effort": ["1", "0", "max"],
    "fps_target": ["none", "120"],
    "resolution": ["640x640", "512x512", "320x320"],
    "end_nodes": ["heads", "outputs"],
}
BASELINE = {knob: choices[0] for knob, choices in SPACE.items()}
ENDED = StopReason(code="space", message="No further variant in this search space is likely to help.")
_OF_BOTH = ("notes", "failure")
_KNOBS = {
    "level": "optimization_level",
    "comp": "compression_level",
    "caps": "max_utilization",
    "effort": "compiler_effort",
    "size": "resolution",
    "cut": "end_nodes",
}


def built(fps=100.0, agreement=0.99, snr=30.0, *, params=None, map_50_95=None, **fields):
    """A trial for `make_study`. `fields` are a result's, its score's, or knobs by their short names."""
    chosen = {_KNOBS[name]: str(fields.pop(name)) for name in _KNOBS if name in fields}
    scores = {AGREEMENT: agreement, MAP_50_95: map_50_95}
    score = {
        "source": "emulator",
        "snr_source": None if snr is None else "emulator",
        "metrics": {name: value for name, value in scores.items() if value is not None},
        "snr_by_output": {} if snr is None else {"conv1": snr},
        **{name: fields.pop(name) for name in Score.model_fields if name in fields and name not in _OF_BOTH},
    }
    return {
        "status": "ok",
        "params": {**BASELINE, **chosen, **(params or {})},
        "estimated_fps": fps,
        "score": Score(**score),
        "contexts": 1,
        **fields,
    }


def failed(kind="no_valid_partition", summary="No partition fits.", lines=(), *, status="failed", **fields):
    failure = Failure(stage="compile", kind=kind, summary=summary, lines=list(lines))
    return built(None, None, None, status=status, failure=failure, contexts=None, **fields)


def measured(trial, *fps, **fields):
    setup = {"host": "pi", "device": "a", "chip": "hailo8l", "runtime": "4.23.0", "batch_size": 1}
    return {"trial": trial, "fps": list(fps), "purpose": "first", "time": 0, **setup, **fields}


def make_spec(*, goal=None, space=None, **fields):
    def source(name):
        return {"name": name, "sha256": "0", "origin": name, "fingerprint": "0"}

    space = {**SPACE, **(space or {})}
    layout = {"kind": "yolov8", "outputs": ["output0"], "classes": 3}
    entries = {
        "name": "best",
        "arch": "hailo8l",
        "compiler": "dfc",
        "compiler_version": "3.33.1",
        "seed": 0,
        "goal": Goal.model_validate({"min_agreement": 0.95, **(goal or {})}),
        "score_folder": ".",
        "model": source("model.onnx"),
        "exports": {},
        "data": source("data.zip"),
        "script_file": None,
        "calibration_count": 128,
        "held_out_count": 32,
        "inputs": [{"name": "images", "shape": [640, 640, 3], "channels_first": True}],
        "native": "640x640",
        "start_nodes": [],
        "chip_inputs": ["images"],
        "has_front": False,
        "cuts": {name: [f"/{name}/Conv"] for name in space["end_nodes"]},
        "heads": {},
        "task": {"layout": layout, "least_score": 0.2, "iou": 0.7},
        "script": "",
        "nms_config": None,
        "net_name": "best",
        "space": space,
        "baseline": {knob: choices[0] for knob, choices in space.items()},
    }
    return StudySpec.model_validate({**entries, **fields})


def make_study(*trials, measurements=(), stop_reason=ENDED, budget=None, **spec_fields):
    """In memory. The first trial is the baseline, and each that built has a HEF's path."""
    spec = make_spec(**spec_fields)
    settings = RunSettings(budget=Budget(**budget or {"hours": 8}), limits=Limits(), device=Device())
    study = Study(Path("study.db"), spec, settings, stop_reason=stop_reason)
    for number, fields in enumerate(trials):
        has_hef = fields["status"] == "ok" and spec.compiler == "dfc"
        fields = dict(fields)
        hef = fields.pop("hef", f"stages/compile-{number}/model.hef" if has_hef else None)
        defaults = {
            "role": "search" if number else "baseline",
            "recipe": recipe_for(spec, fields["params"]),
            "compiled": [Compiled(file=Input(path=hef, sha256="0"))] if hef else [],
        }
        study.trials[number] = TrialResult(**{**defaults, **fields}, trial=number)
    study.measurements = [Measurement(**fields, number=at) for at, fields in enumerate(measurements)]
    return study


def scored(fps, value, of_float, *, samples=128, **fields):
    """A trial with an mAP on labels."""
    kept, metrics = value / of_float, {"mAP50-95": (value, of_float)}
    accuracy = Accuracy(kept=kept, interval=(kept - 0.01, kept + 0.01), samples=samples, metrics=metrics)
    return built(fps, accuracy=accuracy, **fields)


def model_study(name, *trials, goal=None, **fields):
    """A batch's member, with labels and the default minimum."""
    usual = {
        "accuracy": {"basis": "labels", "task": "detection", "metric": "mAP50-95"},
        "default_minimum": "min_accuracy_kept",
        "goal": {"min_agreement": None, "min_accuracy_kept": 0.95, **(goal or {})},
    }
    study = make_study(*trials, name=name, **{**usual, **fields})
    study.path = Path(name, "study.db")
    return study


def save(study, path):
    """Write it through the real store, and return it as read back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    create_study(Study(path, study.spec, study.settings))
    stored = read_study(path)
    with opened(stored) as store:
        for result in study.trials.values():
            if result.trial:
                store.enqueue(result.proposal())
            store.start(store.baseline() or store.ask(RandomSampler()), result.proposal(), 0)
            if result.status != "running":
                store.finish(result)
        for measurement in study.measurements:
            store.add_measurement(measurement)
        store.save_stop_reason(study.stop_reason)
    return read_study(path)
