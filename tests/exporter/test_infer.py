"""An export's infer.py, on the stand-in chip and in a Python that has nothing of autotune."""

import ast
import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest
import yaml
from pycocotools import mask as coco_mask

import autotune
from autotune.builder.config.flags import Flags, Options
from autotune.builder.scoring.samples import Predictions
from autotune.builder.scoring.stage import PREDICTIONS
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.model.cuts import propose_cuts
from autotune.model.graph import fold
from autotune.model.runner import Runner
from autotune.output.export import programs
from autotune.output.export.deployment import Build
from autotune.output.export.folder import write_export
from autotune.runtime import model
from autotune.runtime.frames import sample_of
from autotune.runtime.sources import Source
from autotune.runtime.tasks.base import Prediction
from autotune.search.results.ranking import rank
from autotune.search.study.reader import read_study
from autotune.search.study.recipes import recipe_for
from autotune.values import Size
from tests import graphs
from tests.standins.device import StandinDevice

NAMES = ["7 up", 'no: "{{ x }}", [é] #🙂', "yes"]
NORMALIZATION = "n = normalization([0, 0, 0], [255, 255, 255])\n"
WITH_NMS, WITH_TAIL = 0, 1  # trials


class Exported:
    def __init__(self, project, trial=0):
        self.project, self.study = project, read_study(project.study)
        self.folder = autotune.export(project.study, project.folder / f"export {trial}", trial=trial)
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        self.dataset = Dataset(self.study.files / self.study.spec.data.input.path)
        self.stage = self.study.files / self.study.trial(trial).score.folder

    @property
    def scored(self):
        return Predictions(self.stage / PREDICTIONS)

    @property
    def photos(self):
        return [self.project.folder / "photos" / self.dataset.names[at] for at in range(len(self.scored))]


def searched(project, script=None, **entries):
    if script:
        (project.folder / "base.alls").write_text(script)
        entries["script"] = "base.alls"
    project.write_search(**{"goal": {"min_agreement": 0.1}, **entries})
    ran = project.run()
    assert ran.code == 0, ran.out + ran.err
    return project


@pytest.fixture(scope="module")
def detector(new_project):
    model = graphs.yolov8()
    onnx.helper.set_model_props(model, {"task": "detect", "names": json.dumps(NAMES)})
    cuts = propose_cuts(fold(model))
    project = searched(
        new_project(model), space={"end_nodes": {name: cuts[name] for name in ("heads", "activated")}}
    )
    return [Exported(project, trial) for trial in (WITH_NMS, WITH_TAIL)]


@pytest.fixture
def device(tmp_path):
    return StandinDevice.create(tmp_path / "pi", arch="hailo8l", exact=True)


def infer(device, folder, *arguments, packages=("PIL", "onnxruntime")):
    command = [device.install_python("cv2", *packages), folder / "infer.py", *arguments]
    return subprocess.run(command, cwd=device.folder, capture_output=True, text=True)


def answers_of(ended):
    assert ended.returncode == 0, ended.stderr
    return [json.loads(line) for line in ended.stdout.splitlines()]


def assert_same_boxes(found, predictions):
    assert sum(map(len, found)) > 0
    for boxes, prediction in zip(found, predictions, strict=True):
        expected = sorted((prediction.values * [128, 96, 128, 96, 1, 1]).tolist(), key=lambda row: row[::-1])
        rows = np.array([[*box["box"], box["score"], box["class"]] for box in boxes]).reshape(-1, 6)
        assert len(rows) == len(expected)
        assert all(np.abs(rows - row).max(axis=1).min() < 0.02 for row in expected)
        assert [box["label"] for box in boxes] == [NAMES[box["class"]] for box in boxes]


@pytest.mark.parametrize(("trial", "packages"), [(WITH_NMS, ["PIL"]), (WITH_TAIL, ["PIL", "onnxruntime"])])
def test_a_copied_folder_finds_the_boxes_that_were_scored(detector, device, tmp_path, trial, packages):
    export = detector[trial]
    folder = shutil.copytree(export.folder, tmp_path / "copy")
    assert_same_boxes(answers_of(infer(device, folder, *export.photos, packages=packages)), export.scored)
    assert device.calls()[0].in_flight > 1


def test_cpu_finds_the_float_models_boxes(detector, device):
    export, study = detector[WITH_NMS], detector[WITH_NMS].study
    floats = Predictions(study.files / study.float_scores[study.spec.native].folder / PREDICTIONS)
    assert_same_boxes(answers_of(infer(device, export.folder, "--cpu", *export.photos)), floats)
    assert device.calls() == []


@pytest.mark.parametrize(
    ("defects", "code"), [([], 0), ([{"kind": "wrong"}], 1), ([{"kind": "unsteady"}], 1)]
)
@pytest.mark.parametrize("trial", [WITH_NMS, WITH_TAIL])
def test_the_self_test_tells_a_sound_chip_from_a_faulty_one(detector, device, trial, defects, code):
    ended = infer(device.configure(exact=False, miscompile=defects), detector[trial].folder, "--self-test")
    assert (ended.returncode, json.loads(ended.stdout)["passed"]) == (code, not code)
    assert ("autotune measure" in ended.stderr) == bool(code)
    assert ("sent again" in ended.stderr) == (defects == [{"kind": "unsteady"}])


@pytest.mark.parametrize(("defects", "code"), [([], 0), ([{"kind": "wrong"}], 1)])
def test_the_self_test_also_takes_a_photo(detector, device, photos, defects, code):
    device.configure(exact=False, miscompile=defects)
    ended = infer(device, detector[WITH_NMS].folder, "--self-test", photos / "photo000.png")
    assert ended.returncode == code, ended.stderr


def test_a_frame_of_two_axes_is_not_taken_for_a_grey_photo(detector):
    with pytest.raises(AutotuneError, match="NV12"):
        sample_of(np.zeros((96, 64), np.uint8), detector[0].study.spec.inputs)


def test_a_stored_studys_export_runs_on_the_cpu(device, photos, tmp_path):
    study = shutil.copytree(Path(graphs.__file__).with_name("stored") / "format-1", tmp_path / "study")
    folder = autotune.export(study, tmp_path / "winner")
    [found] = answers_of(infer(device, folder, "--cpu", photos / "photo000.png"))
    assert found[0].keys() >= {"score", "class", "label"}


def test_the_copied_source_needs_only_what_a_pi_has(detector):
    imported = set()
    for file in [detector[0].folder / "infer.py", *detector[0].folder.glob("infer_lib/**/*.py")]:
        tree = ast.parse(file.read_text(), feature_version=(3, 9))
        for node in ast.walk(tree):
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else set()
            imported |= {name.name for name in node.names} if isinstance(node, ast.Import) else set()
            assert not (isinstance(node, ast.keyword) and node.arg == "strict")
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages == {"infer_lib", "numpy", "PIL", "cv2", "picamera2", "hailo_platform", "onnxruntime"}


@pytest.mark.parametrize(
    ("trial", "photo", "lost", "said"),
    [
        (WITH_NMS, "absent.jpg", None, "Cannot read absent.jpg"),
        (WITH_NMS, "../copy/labels.txt", None, "is not an image"),
        (WITH_NMS, "../copy/self_test.npz", None, "takes a photo"),
        (WITH_NMS, "clip.mp4", None, "Cannot open clip.mp4"),
        (WITH_NMS, "x.jpg", "model.hef", "model.hef is missing"),
        (WITH_NMS, "x.jpg", "manifest.json", "not a whole export"),
        (WITH_TAIL, "x.jpg", None, "pip install onnxruntime"),
    ],
)
def test_an_error_is_one_line(detector, device, tmp_path, trial, photo, lost, said):
    folder = shutil.copytree(detector[trial].folder, tmp_path / "copy", ignore=lambda *_: [lost])
    ended = infer(device, folder, photo, packages=["PIL"])
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (2, "", 1), ended.stderr
    assert said in ended.stderr


def test_any_list_of_steps_runs_with_repeats_and_unnamed_streams(detector, device, tmp_path):
    """A host step makes two frames of each photo, the chip runs twice, and a host step keeps the second."""
    export = detector[WITH_TAIL]
    folder, manifest = (
        shutil.copytree(export.folder, tmp_path / "copy"),
        json.loads(json.dumps(export.manifest)),
    )
    chip, tail = manifest["pipeline"]

    def host(name, nodes, inputs, outputs):
        values = (
            [onnx.helper.make_tensor_value_info(n, 1, None) for n in each] for each in (inputs, outputs)
        )
        graph = onnx.helper.make_graph(nodes, name, *values)
        graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
        opsets = [onnx.helper.make_opsetid("", 13)]
        onnx.save(onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets), folder / name)
        return {"on": "host", "onnx": name, "inputs": inputs, "outputs": outputs}

    node, constants = onnx.helper.make_node, {"full": np.float32([255]), "second": np.int64([1])}
    doubling = [
        node("Mul", ["images", "full"], ["pixels"]),
        node("Concat", ["images", "pixels"], ["two"], axis=0),
    ]
    chip["inputs"][0] |= {"tensor": "two", "stream": None, "raw_pixels": False}
    ends = [stream["tensor"] for stream in chip["outputs"]]
    for stream in chip["outputs"]:
        stream |= {"tensor": f"two {stream['tensor']}", "stream": None}
    chip["outputs"].reverse()
    choosing = [node("Gather", [f"two {end}", "second"], [end]) for end in ends]
    manifest["pipeline"] = [
        host("a.onnx", doubling, ["images"], ["two"]),
        chip | {"repeats": 2},
        host("b.onnx", choosing, [f"two {end}" for end in ends], ends),
        tail,
    ]
    (folder / "manifest.json").write_text(json.dumps(manifest))

    assert_same_boxes(answers_of(infer(device, folder, *export.photos)), export.scored)
    assert device.calls()[0].frames == 2 * len(export.photos)


def test_a_conversion_and_an_added_activation_are_undone_as_in_scoring(new_project, device):
    script = (
        f"{NORMALIZATION}big = resize(resize_shapes=[64, 128])\nrgb = input_conversion(yuv_to_rgb)\n"
        "yuv = input_conversion(input_layer1, nv12_to_hailo_yuv, emulator_support=True)\n"
        "change_output_activation(fc1, sigmoid)\n"
    )
    export = Exported(searched(new_project(graphs.classifier()), script, space={"end_nodes": None}))
    assert export.manifest["pipeline"][0]["outputs"][0]["activation"] == "sigmoid"
    found = answers_of(infer(device, export.folder, *export.photos, packages=["PIL"]))
    for best, prediction in zip(found, export.scored, strict=True):
        chances = np.exp(prediction.values) / np.exp(prediction.values).sum()
        assert [each["class"] for each in best] == np.argsort(-chances)[:5].tolist()
        assert best[0]["score"] == pytest.approx(chances.max(), abs=1e-4)
    assert answers_of(infer(device, export.folder, "--self-test"))[0]["agreement"] > 0.999


def test_a_square_table_of_tokens_keeps_its_layout(new_project, device):
    net = graphs.Net()
    hidden = net.op("Relu", net.op("MatMul", net.input("tokens", [1, 6, 16]), net.weights(16, 12)))
    project = new_project(net.model({"mixed": net.op("MatMul", hidden, net.weights(12, 6))}))
    np.save(project.folder / "tokens.npy", net.random.normal(size=(40, 6, 16)).astype(np.float32))
    export = Exported(searched(project, space={"end_nodes": None}, calibration="tokens.npy"))
    [[sample]] = export.dataset.samples([0], export.study.spec.inputs)
    np.save(device.folder / "one.npy", sample)
    [found] = answers_of(infer(device, export.folder, "one.npy"))
    assert found["mixed"]["shape"] == [1, 6, 6]
    exact = Runner(onnx.load(project.folder / "model.onnx"))({"tokens": sample[None]})["mixed"].ravel()
    np.testing.assert_allclose(found["mixed"]["values"], exact, atol=0.1 * np.abs(exact).max())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_keypoints_corners_and_masks_are_given_for_the_photo():
    mask = np.array([[True, False, False], [True, True, False]])
    parts = {
        "keypoints": np.array([[[0.5, 0.5, 0.9]]]),
        "corners": np.full((1, 4, 2), 0.25),
        "masks": mask[None],
    }
    [found] = model.objects(Prediction(np.array([[0, 0, 1, 1, 0.8, 2]]), parts), Size(100, 200), str, 0)
    assert (found["box"], found["keypoints"], found["corners"]) == (
        [0, 0, 200, 100],
        [[100, 50, 0.9]],
        [[50, 25]] * 4,
    )
    np.testing.assert_array_equal(coco_mask.decode(coco_mask.frPyObjects(found["mask"], 2, 3)), mask)


def test_a_semantic_map_is_listed_by_class_with_the_largest_first():
    found = model.regions(Prediction(np.zeros(1), {"classes": np.array([[0, 4], [4, 4]])}), str)
    assert [(each["class"], each["share"], each["mask"]["counts"]) for each in found] == [
        (4, 0.75, [1, 3]),
        (0, 0.25, [0, 1, 3]),
    ]


def test_the_manifest_states_what_hailort_returns(detector):
    [output] = detector[WITH_NMS].manifest["outputs"]
    assert (output["name"], output["shape"][:2]) == ("model/yolov8_nms_postprocess", [3, 5])
    manifest = detector[WITH_TAIL].manifest
    assert {each["stream"] for each in manifest["tail_inputs"]} == {
        each["name"] for each in manifest["outputs"]
    }
    assert (detector[0].folder / "labels.txt").read_text().splitlines() == NAMES


def test_each_program_gets_its_own_labels_and_only_the_last_ones_files_stay(detector, tmp_path):
    def read(program, *names):
        project = detector[0].project
        ran = project.cli("export", project.study, "-o", tmp_path, "--trial", 0, "--force", "--for", program)
        assert ran.code == 0, ran.err
        return [(tmp_path / programs.PROGRAMS[program].folder / name).read_text() for name in names]

    config, labels = read("frigate", "config.yml", "labels.txt")
    assert (yaml.safe_load(config)["objects"]["track"], yaml.safe_load(config)["model"]["width"]) == (
        NAMES,
        64,
    )
    assert [line.split(" ", 1) for line in labels.splitlines()] == [
        [str(at), n] for at, n in enumerate(NAMES)
    ]
    config, labels = map(json.loads, read("rpicam", "detect.json", "labels.json"))
    assert config["rpicam-apps"]["lores"] == {"width": 64, "height": 64, "format": "rgb"}
    assert all(
        (tmp_path / config["hailo_yolo_inference"][key]).exists()
        for key in ("hef_file", "hailopp_config_file")
    )
    assert labels["labels"][1:] == json.loads(*read("hailo-apps", "labels.json"))["labels"][1:] == NAMES
    metadata = yaml.safe_load(*read("ultralytics", "metadata.yaml"))
    assert metadata.items() >= {"task": "detect", "nms": True, "imgsz": [64, 64]}.items()
    assert metadata["names"] == dict(enumerate(NAMES))
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {
        "infer_lib",
        "ultralytics_hailo_model",
    }


@pytest.mark.parametrize(("program", "said"), [("frigate", "no NMS"), ("frigat", "Did you mean 'frigate'")])
def test_nothing_is_written_for_a_program_that_cannot_run_it(detector, tmp_path, program, said):
    project = detector[0].project
    ran = project.cli("export", project.study, "-o", tmp_path / "a", "--trial", WITH_TAIL, "--for", program)
    assert (ran.code, said in ran.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("step", "copies", "spec", "arch", "said"),
    [
        ({"hef": None}, 1, {}, "hailo8", "Search again with the DFC"),
        ({}, 2, {}, "hailo8", "one HEF"),
        ({"repeats": 19}, 1, {}, "hailo8", "one HEF"),
        ({"inputs": [{"tensor": "images", "raw_pixels": False}]}, 1, {}, "hailo8", "`normalization`"),
        ({}, 1, {"channels": "bgr"}, "hailo8", "bgr_to_rgb"),
        ({}, 1, {}, "hailo10h", "--arch hailo8"),
    ],
)
def test_each_obstacle_is_named_with_its_fix(detector, tmp_path, step, copies, spec, arch, said):
    study, row = detector[0].study, rank(detector[0].study).row(0)
    recipe = recipe_for(study.spec, row.result.params).model_copy(update={"arch": arch})
    changed = study.spec.model_copy(update={"inputs": [replace(study.spec.inputs[0], **spec)]})
    build = Build("", changed, study.files, recipe, study.spec.goal, row, {})
    with pytest.raises(autotune.AutotuneError, match=said):
        programs.write("frigate", build, [detector[0].manifest["pipeline"][0] | step] * copies, tmp_path)


def build_of(exported, **changes):
    study, row = exported.study, rank(exported.study).row(0)
    recipe = recipe_for(study.spec, row.result.params)
    return Build("", study.spec.model_copy(update=changes), study.files, recipe, study.spec.goal, row, {})


@pytest.mark.parametrize(
    ("program", "names", "said"),
    [
        ("frigate", ["one"], "second class"),
        ("hailo-apps", ["a long name of some bird"] * 200, "crashes from 4096"),
        ("rpicam", ["грузовик"] * 60, None),
    ],
)
def test_a_programs_limits_on_classes(program, names, said):
    problems = list(programs.PROGRAMS[program].class_problems(names))
    assert [said in problem for problem in problems] == [True] * bool(said)


@pytest.mark.parametrize(
    ("names", "is_cleared"), [(["face", "cat", "cup"], True), (["face", "person", "cup"], False)]
)
def test_frigate_tracks_a_face_that_has_no_person_around_it(detector, tmp_path, names, is_cleared):
    write_export(
        build_of(detector[0], class_names=names), tmp_path / "out", Options(flags=Flags(program="frigate"))
    )
    model = yaml.safe_load((tmp_path / "out" / "frigate" / "config.yml").read_text())["model"]
    assert (model.get("attributes_map") == {}) == is_cleared


def video_of(photos, path):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"FFV1"), 10, (128, 96))
    for photo in photos:
        writer.write(cv2.imread(str(photo)))
    writer.release()
    return path


def test_a_video_gives_the_answers_of_its_frames_and_is_saved_with_drawings(detector, device, tmp_path):
    export = detector[WITH_NMS]
    video = video_of(export.photos, tmp_path / "in.avi")

    found = answers_of(infer(device, export.folder, video, "--save", tmp_path / "out.mp4"))

    assert_same_boxes(found, export.scored)
    assert cv2.VideoCapture(str(tmp_path / "out.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == len(found)


def test_opencvs_frames_give_the_same_answers_in_each_form(detector):
    export = detector[WITH_TAIL]
    frame = cv2.imread(str(export.photos[0]))

    with model.ExportedModel(export.folder, cpu=True) as on_cpu:
        answers = on_cpu(export.photos[0]), on_cpu(frame, bgr=True), on_cpu(frame[..., ::-1])

    assert answers[0] and answers == (answers[0],) * 3


def test_two_models_share_the_chip(detector, device):
    program = (
        "import sys; from infer import Model\n"
        "with Model() as a, Model() as b: print(a(sys.argv[1]) == b(sys.argv[1]))"
    )
    command = [device.install_python("PIL", "cv2"), "-c", program, detector[0].photos[0]]

    ended = subprocess.run(command, cwd=detector[0].folder, capture_output=True, text=True)

    assert ended.stdout == "True\n", ended.stderr


def test_a_source_that_cannot_be_opened_is_named(detector, device, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"no video")

    ended = infer(device, detector[0].folder, tmp_path / "clip.mp4")

    assert ended.returncode == 2 and "Cannot open" in ended.stderr and "Traceback" not in ended.stderr


def test_a_live_source_drops_stale_frames_and_names_a_camera_that_disappears(tmp_path, monkeypatch):
    frames = (np.full((2, 2, 3), number, np.uint8) for number in range(200))

    def read():
        time.sleep(0.001)
        return True, next(frames, None)

    camera = SimpleNamespace(isOpened=lambda: True, release=lambda: None, get=lambda key: 0, read=read)
    monkeypatch.setattr(cv2, "VideoCapture", lambda number: camera)
    seen = []

    with Source(0) as source, pytest.raises(AutotuneError, match="no more frames"):
        for frame in source:
            seen.append(int(frame[0, 0, 0]))
            time.sleep(0.02)

    assert seen == sorted(seen) and 0 < len(seen) < 100


def test_sparse_decoding_of_whole_numbers_finds_the_boxes_of_the_models_own_tail(project, device, tmp_path):
    heads, rounding = Exported(searched(project, nms="off")), device.configure(exact=False)
    by_tail = shutil.copytree(heads.folder, tmp_path / "by tail")
    manifest = {**heads.manifest, "decoding": {**heads.manifest["decoding"], "head": None}}
    (by_tail / "manifest.json").write_text(json.dumps(manifest))

    sparse = answers_of(infer(rounding, heads.folder, *heads.photos, packages=["PIL"]))
    whole = answers_of(infer(rounding, by_tail, *heads.photos))

    ours, theirs = (
        [[*box["box"], box["score"]] for boxes in each for box in boxes] for each in (sparse, whole)
    )
    assert ours
    np.testing.assert_allclose(sorted(ours), sorted(theirs), atol=0.02)


def test_a_source_is_rgb_whatever_the_flag_says(detector, tmp_path):
    video = video_of(detector[WITH_TAIL].photos[:1], tmp_path / "in.avi")

    with model.ExportedModel(detector[WITH_TAIL].folder, cpu=True) as on_cpu, Source(video) as source:
        assert list(on_cpu.answers(source, bgr=True)) == [on_cpu(detector[WITH_TAIL].photos[0])]
        with pytest.raises(AutotuneError, match="Pass Source"):
            list(on_cpu.answers(str(video)))
