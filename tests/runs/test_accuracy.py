"""The accuracy kept, from the command line to the ranking."""

import json

import onnx
import pytest
import yaml

import autotune
from autotune.data.labels.names import numberings, possible_ids
from autotune.search.study.reader import read_study
from tests import graphs
from tests.labelled import NAMES, write_set, yolo_line

RGB_0_1 = {"mean": 0, "std": 255, "fit": "letterbox"}


def rows(project, *flags):
    return json.loads(project.cli("rank", project.study, "--json", *flags).out)


def without_metadata(model):
    del model.metadata_props[:]
    return model


@pytest.fixture(scope="module")
def labelled(new_project):
    project = new_project()
    project.write_search(calibration=str(write_set(project.folder / "set")), space={"resolution": [64, 32]})
    project.ended = project.run()
    return project


def test_labels_give_the_metric_beside_the_float_models(labelled):
    row = rows(labelled)[0]
    assert (row["accuracy_basis"], row["accuracy_source"], row["metric"]) == (
        "labels",
        "emulator",
        "mAP50-95",
    )
    assert row["metric_float"] > 0.3
    assert row["accuracy_kept"] == pytest.approx(row["metric_value"] / row["metric_float"])
    assert row["accuracy_interval"][0] <= row["accuracy_kept"] <= row["accuracy_interval"][1]


def test_a_resolution_that_loses_accuracy_in_float_is_never_compiled(labelled):
    small = next(row for row in rows(labelled) if row["params"]["resolution"] == "32x32")
    assert (small["status"], small["accuracy_source"]) == ("pruned", "float")
    assert small["accuracy_kept"] < 0.95


def test_show_and_the_report_name_each_class(labelled):
    shown = labelled.cli("show", labelled.study, 0).out
    assert labelled.cli("report", labelled.study, "-o", "report.html").code == 0
    page = (labelled.folder / "report.html").read_text()
    assert all(name in shown and name in page for name in NAMES)
    files = (labelled.folder / "set" / "labels" / "val").iterdir()
    held = sum(any(line.startswith("0 ") for line in file.read_text().splitlines()) for file in files)
    assert f" {held}  {NAMES[0]}" in shown


def test_a_stated_minimum_takes_the_place_of_the_default(labelled):
    assert not any(row["meets_goal"] for row in rows(labelled, "--min-accuracy-kept", 1.4))
    goal = read_study(labelled.study).spec.goal
    assert (goal.min_accuracy_kept, goal.min_agreement) == (0.95, None)
    labelled.cli("export", labelled.study, "-o", "agreed", "--min-agreement", 0.1)
    recipe = yaml.safe_load((labelled.folder / "agreed" / "recipe.yaml").read_text())
    assert recipe["goal"] == {"maximize": "fps", "min_agreement": 0.1}


def test_a_build_is_scored_on_its_validation_data(labelled):
    labelled.cli("export", labelled.study, "-o", "winner", "--min-accuracy-kept", 0.5)
    data = ["--calib", "photos", "--val", "set/data.yaml"]
    built = labelled.cli("build", "winner", "model.onnx", *data, "--preview", "-o", "next")
    assert (built.code, "mAP50-95" in built.out, "estimated" in built.out) == (0, True, False)


def test_without_labels_it_is_called_an_estimate(project):
    project.write_search(goal={"min_accuracy_kept": 0.5})
    assert "unlabelled samples" in " ".join(project.run("--preview").out.split())
    [row] = rows(project)
    assert (row["accuracy_basis"], row["metric"], row["metric_value"]) == ("estimate", None, None)
    assert 0.8 < row["accuracy_kept"] < 1.2


def test_an_open_interval_gets_more_samples_and_the_winner_is_confirmed(project):
    data = write_set(project.folder / "set", val=260, size=(48, 64))
    project.write_search(calibration=str(data), goal={"min_accuracy_kept": 0.5})
    said = project.run("--preview").out
    assert ("; proven on 260 samples" in said, said.count("Trial 0:")) == (True, 1)
    [clear] = project.results()
    assert clear.score.stops == [128, 260]

    project.write_search(
        calibration=str(data), goal={"min_accuracy_kept": round(clear.score.accuracy.kept, 4)}
    )
    project.cli("run", "search.yaml", "--preview", "--study", "close.db")
    close = read_study(project.folder / "close.db").trials[0]
    assert close.score.stops[:2] == [128, 256]


def test_eval_needs_no_compiler_and_uses_all_the_data(project):
    data = write_set(project.folder / "set")
    result = project.cli("eval", "model.onnx", "--val", data, "--resolution", "64,32", "--json")
    native, small = json.loads(result.out)
    assert (native["resolution"], native["accuracy_kept"], small["resolution"]) == ("64x64", 1, "32x32")
    assert small["metric_float"] == native["metric_value"] > small["metric_value"]
    assert "24 photos" in result.err
    assert not list(project.folder.glob(".*"))


def test_evaluate_estimates_from_plain_photos(project):
    table = autotune.evaluate(project.folder / "model.onnx", calib=project.folder / "photos", resolution="32")
    assert list(table.accuracy_basis) == ["estimate"]
    assert table.accuracy_kept[0] < 1


def checked(project, **entries):
    project.write_search(**entries)
    result = project.cli("check", "search.yaml", "--preview")
    return result.code, " ".join((result.out + result.err).split())


def test_labels_choose_an_unstated_preprocessing(new_project):
    model = without_metadata(graphs.yolov8())
    scale = onnx.helper.make_node("Div", ["raw", "scale"], ["images"], "scale")
    model.graph.node.insert(0, scale)
    model.graph.initializer.append(onnx.helper.make_tensor("scale", onnx.TensorProto.FLOAT, [], [255]))
    model.graph.input[0].name = "raw"
    project = new_project(model)
    code, said = checked(project, calibration=str(write_set(project.folder / "set")))
    assert (code, "RGB pixels" in said, "/ [1, 1, 1], from its mAP50-95" in said) == (0, True, True)


def shifted_classes(*box):
    return yolo_line(*box[:4], (box[4] + 1) % 3)


def corners_as_a_box(left, top, right, bottom, colour):
    return f"{colour} {left / 4} {top / 4} {right / 8} {bottom / 8}"


@pytest.mark.parametrize(
    ("line", "stated", "cause"),
    [
        (shifted_classes, RGB_0_1, "cause is the class order"),
        (yolo_line, RGB_0_1 | {"std": 5000}, "cause is the preprocessing"),
        (corners_as_a_box, RGB_0_1, "cause is the label format"),
    ],
)
def test_a_float_score_near_zero_stops_with_its_cause(project, line, stated, cause):
    data = write_set(project.folder / "set", line=line)
    code, said = checked(project, calibration={"data": str(data), **stated})
    assert (code, cause in said) == (1, True)


def as_coco_json(data, ids):
    """The set's validation part, with only the classes that `ids` gives a category id."""
    images, annotations = [], []
    for number, file in enumerate(sorted((data.parent / "labels" / "val").iterdir())):
        images.append({"id": number, "file_name": f"images/val/{file.stem}.png"})
        for colour, x, y, w, h in (map(float, line.split()) for line in file.read_text().splitlines()):
            box = [(x - w / 2) * 128, (y - h / 2) * 96, w * 128, h * 96]
            if colour in ids:
                annotations.append({"image_id": number, "category_id": ids[colour], "bbox": box})
    categories = [{"id": each, "name": NAMES[colour]} for colour, each in ids.items()]
    path = data.with_name("val.json")
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


@pytest.mark.parametrize(
    ("ids", "names"),
    [
        ({1: 1, 2: 2}, ["", *NAMES[1:]]),
        ({1: 2, 2: 3}, ["", *NAMES[1:]]),
        ({0: 1, 1: 2}, list(NAMES[:2])),
    ],
    ids=["by id", "by id without 0", "in order"],
)
def test_the_answers_show_whether_a_model_numbers_classes_by_category_id(new_project, ids, names):
    project = new_project(without_metadata(graphs.yolov8()))
    labels = as_coco_json(write_set(project.folder / "set"), ids)
    project.write_search(calibration={"data": "photos", **RGB_0_1}, validation=str(labels))
    assert project.run("--preview").code == 0
    assert (read_study(project.study).spec.class_names, rows(project)[0]["metric_float"] > 0.3) == (
        names,
        True,
    )


COCO_NAMES = ["person", *map(str, range(1, 79)), "toothbrush"]


@pytest.mark.parametrize(
    ("names", "ids", "classes", "last_numbers"),
    [
        (COCO_NAMES, [], 91, [90]),
        (COCO_NAMES, [], 90, [89]),
        (COCO_NAMES, [], 80, []),
        (COCO_NAMES, range(1, 81), 81, [80]),
        (["car", "dog"], [3, 18], 91, [18]),
        (["car", "dog"], [3, 18], 80, []),
        (["car", "toaster"], [3, 80], 80, []),
        (["car", "dog"], [3, 18], 30, []),
    ],
)
def test_ids_are_tried_only_where_the_models_class_count_fits_them(names, ids, classes, last_numbers):
    found = numberings(possible_ids(names, ids), classes)
    assert [numbers[-1] for numbers in found] == last_numbers


def test_one_class_that_fits_by_chance_does_not_renumber_the_labels(new_project):
    project = new_project(without_metadata(graphs.yolov8()))
    labels = as_coco_json(write_set(project.folder / "set"), {2: 3, 1: 1})
    _, said = checked(project, calibration={"data": "photos", **RGB_0_1}, validation=str(labels))
    assert ("category ids" in said, "cause is the class order" in said) == (False, True)


def test_class_names_put_the_labels_in_the_models_order(project):
    data = write_set(project.folder / "set", line=shifted_classes, names=("class2", "class0", "class1"))
    code, said = checked(project, calibration=str(data))
    assert (code, "matched to the model's by their names" in said) == (0, True)
