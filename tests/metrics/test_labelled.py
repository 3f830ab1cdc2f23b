import math
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from autotune.data.metrics import matching
from autotune.data.metrics.base import Tally
from autotune.data.metrics.measures import labelled_measure
from autotune.errors import AutotuneError
from autotune.runtime.tasks.base import Labels, Prediction
from autotune.values import Size
from tests.metrics.scenes import PIXELS, SIZE, corners_of, detected, kept, scenes

TASKS = {"detection": "bbox", "segmentation": "segm", "pose": "keypoints"}


def library_summary(kind, predictions, truth):
    def sized(box):
        return [*box[:2] * PIXELS, *(box[2:4] - box[:2]) * PIXELS]

    objects, found = [], []
    for photo, (prediction, labels) in enumerate(zip(predictions, truth, strict=True)):
        for at, number in enumerate(labels.classes):
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": photo,
                    "category_id": number,
                    "bbox": sized(labels.boxes[at]),
                    "area": labels.areas[at],
                    "iscrowd": int(labels.crowd[at]),
                    "segmentation": labels.masks[at],
                    "keypoints": (labels.keypoints[at] * [*PIXELS, 1]).ravel().tolist(),
                    "num_keypoints": (labels.keypoints[at, :, 2] > 0).sum(),
                }
            )
        for at, row in enumerate(prediction.values):
            mask = prediction.parts["masks"][at].repeat(4, 0).repeat(4, 1)
            shape = {
                "bbox": {"bbox": sized(row)},
                "segm": {"segmentation": coco_mask.encode(np.asfortranarray(mask, np.uint8))},
                "keypoints": {
                    "keypoints": (prediction.parts["keypoints"][at] * [*PIXELS, 1]).ravel().tolist()
                },
            }
            found.append({"image_id": photo, "category_id": int(row[5]), "score": row[4], **shape[kind]})
    known = COCO()
    known.dataset = {
        "info": {},
        "images": [{"id": photo, **SIZE._asdict()} for photo in range(len(truth))],
        "categories": [{"id": number} for number in range(5)],
        "annotations": objects,
    }
    known.createIndex()
    evaluator = COCOeval(known, known.loadRes(found), kind)
    if (points := truth[0].keypoints.shape[1]) != 17:
        evaluator.params.kpt_oks_sigmas = np.full(points, 1 / points)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator


def tallied(task, noise=0.02, count=30):
    truth = scenes(count)
    measure = labelled_measure(task, truth[0])
    return measure, measure.tally(detected(truth, noise), truth)


@pytest.mark.parametrize(("task", "points"), [*((task, 17) for task in TASKS), ("pose", 12)])
def test_the_values_are_those_of_the_library_and_nothing_is_printed(task, points, capsys):
    truth = scenes(30, points)
    predictions, measure = detected(truth, 0.02), labelled_measure(task, truth[0])
    tally = measure.tally(iter(predictions), iter(truth))
    assert capsys.readouterr() == ("", "")
    library = library_summary(TASKS[task], predictions, truth)
    assert any(labels.crowd.any() for labels in truth) and 0.05 < library.stats[0] < 0.95
    assert (
        measure.value(tally)
        == measure.metrics(tally)[measure.name]
        == pytest.approx(library.stats[0], abs=1e-9)
    )
    assert measure.metrics(tally)[measure.name.removesuffix("-95")] == pytest.approx(
        library.stats[1], abs=1e-9
    )
    by_class = library.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    assert measure.by_class(tally) == pytest.approx(
        {at: each for at, each in enumerate(by_class) if each >= 0}
    )
    scored = [each for each in library.evalImgs if each and each["aRng"] == library.params.areaRng[0]]
    held = [library.params.catIds.index(each["category_id"]) for each in scored if not all(each["gtIgnore"])]
    assert measure.samples_by_class(tally) == Counter(held)
    assert measure.metrics(tally)["mAP50-95"] == pytest.approx(
        library_summary("bbox", predictions, truth).stats[0]
    )


def test_upright_oriented_boxes_score_as_boxes():
    measure, tally = tallied("oriented_boxes")
    metrics = measure.metrics(tally)
    assert measure.name == "oriented mAP50-95"
    assert metrics[measure.name] == pytest.approx(metrics["mAP50-95"])


def test_the_overlap_of_turned_boxes_is_exact_in_either_order_of_corners():
    square = corners_of(np.array([[-1.0, -1, 1, 1]]))
    turned = square @ np.array([[1, 1], [-1, 1]]) / math.sqrt(2)
    found = np.concatenate([turned, turned[:, ::-1], turned + 1.9, square * [1, 0], square])
    overlaps = matching.polygon_overlaps(found, square, np.array([False]))
    assert overlaps[:, 0] == pytest.approx([math.sqrt(0.5), math.sqrt(0.5), 0, 0, 1])


@pytest.mark.parametrize("grid", [(7, 5), (30, 41), (64, 90)])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_mask_on_any_grid_is_encoded_as_its_enlargement(grid, share):
    mask = np.random.default_rng(0).random(grid) < share
    enlarged = mask[matching.cells(30, grid[0])][:, matching.cells(41, grid[1])]
    assert matching.run_lengths(mask, Size(30, 41)) == coco_mask.encode(np.asfortranarray(enlarged, np.uint8))


def test_every_form_of_a_mask_label_is_read_and_an_object_without_one_is_ignored():
    mask = np.zeros((2, 2), bool)
    mask[:, 0] = True
    found = Prediction(np.array([[0, 0, 0.5, 1, 0.9, 0]]), {"masks": mask[None]})
    labels = Labels(Size(8, 8), np.array([0]), np.array([[0, 0, 0.5, 1]]), masks=[None])
    measure = labelled_measure("segmentation", labels)

    def value(form):
        return measure.value(measure.tally([found], [replace(labels, masks=[form])]))

    text = {"size": [8, 8], "counts": matching.run_lengths(mask, Size(8, 8))["counts"].decode()}
    forms = [[[0, 0, 4, 0, 4, 8, 0, 8], [1, 1]], text, {"size": [4, 4], "counts": [0, 8, 8]}]
    assert [value(form) for form in forms] == [1, 1, 1]
    assert math.isnan(value([])) and math.isnan(value(None))


def test_labels_with_another_number_of_keypoints_are_refused():
    truth = scenes(5, 4)
    with pytest.raises(AutotuneError, match=r"17 keypoints .* labels have 4"):
        labelled_measure("pose", truth[0]).tally(detected(scenes(5), 0), truth)


def test_top_1_counts_samples():
    truth = [Labels(SIZE, np.array([number])) for number in (0, 0, 0, 2)]
    measure = labelled_measure("classification", truth[0])
    tally = measure.tally([Prediction(np.eye(3)[number]) for number in (0, 0, 1, 2)], truth)
    assert measure.metrics(tally) == {"top-1": 0.75}
    assert measure.by_class(tally) == {0: 2 / 3, 2: 1}
    assert measure.samples_by_class(tally) == {0: 3, 2: 1}
    assert measure.value(tally, np.array([1, 0, 3, 0])) == 0.25


def test_miou_enlarges_the_grid_and_skips_ignored_pixels():
    labels = Labels(
        Size(2, 4), np.array([0, 1]), class_map=np.array([[0, 0, 0, 1], [0, 255, 1, 1]], np.uint8)
    )
    measure = labelled_measure("semantic", labels)
    tally = measure.tally([Prediction(np.zeros(1), {"classes": np.array([[0, 1]])})], [labels])
    assert measure.by_class(tally) == {0: 3 / 4, 1: 3 / 4}
    assert measure.samples_by_class(tally) == {0: 1, 1: 1}
    assert measure.value(tally) == 0.75


def test_the_measure_follows_what_the_labels_hold():
    full = scenes(1)[0]
    boxes, folder = Labels(SIZE, full.classes, full.boxes), Labels(SIZE, np.array([3]))
    for task in ("detection", "segmentation", "pose", "oriented_boxes"):
        assert labelled_measure(task, boxes).name == "mAP50-95"
        assert labelled_measure(task, folder) is None
    for task in ("classification", "semantic", "embedding", "dense", "unknown"):
        assert labelled_measure(task, full) is None


@pytest.mark.parametrize("task", [*TASKS, "oriented_boxes"])
def test_nothing_found_is_0_and_nothing_labelled_is_nan(task):
    truth, nothing = scenes(4), Prediction(np.zeros((0, 6)))
    measure = labelled_measure(task, truth[0])
    missed = measure.tally([nothing] * 4, truth)
    empty = measure.tally(detected(truth, 0.02), [Labels(SIZE, np.zeros(0))] * 4)
    assert measure.value(missed) == 0
    assert all(
        map(math.isnan, (measure.value(empty), measure.value(Tally(())), measure.value(missed, [0] * 4)))
    )
    assert kept(measure, missed, missed) is kept(measure, empty, empty) is None


def test_a_weight_counts_as_that_many_copies():
    measure, tally = tallied("detection")
    for seed in range(5):
        drawn = np.random.default_rng(seed).integers(30, size=12)
        weighted = measure.value(tally, np.bincount(drawn, minlength=30))
        assert weighted == pytest.approx(measure.value(Tally(tuple(tally.records[at] for at in drawn))))


@pytest.mark.parametrize("count", [0, 1, 30])
def test_a_tally_is_stored_as_the_same_bytes_however_it_was_made(count, tmp_path):
    measure, tally = tallied("pose")
    tally = Tally(tally.records[:count])
    tally.save(tmp_path / "whole")
    loaded = Tally.load(tmp_path / "whole")
    Tally(loaded.records[:7] + loaded.records[7:]).save(tmp_path / "joined")
    assert len(loaded) == count and (not count or measure.by_class(loaded) == measure.by_class(tally))
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "joined").read_bytes()


def test_the_interval_is_paired_seeded_and_narrows_with_more_samples():
    (measure, reference), (_, variant) = tallied("detection", 0.01, 160), tallied("detection", 0.015, 160)
    value, (low, high) = first = kept(measure, variant, reference)
    _, (few_low, few_high) = kept(measure, Tally(variant.records[:20]), Tally(reference.records[:20]))

    assert low < value == measure.value(variant) / measure.value(reference) < high < 1
    assert first == kept(measure, variant, reference)
    assert few_high - few_low > 1.5 * (high - low)


def test_the_library_is_not_loaded_until_it_is_needed():
    code = "import sys, autotune.data.metrics.measures; sys.exit('pycocotools' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def top_1(right):
    truth = [Labels(SIZE, np.array([0]))] * len(right)
    measure = labelled_measure("classification", truth[0])
    return measure, measure.tally([Prediction(np.array([each, 0.5])) for each in right], truth)


@pytest.mark.parametrize(("count", "low"), [(32, 0.9106), (128, 0.9769)])
def test_only_right_answers_still_leave_the_doubt_of_a_binomial(count, low):
    measure, tally = top_1([1] * count)

    assert kept(measure, tally, tally) == (1, (pytest.approx(low, abs=1e-4), 1))


def test_the_samples_of_one_scene_count_once():
    (measure, few), (_, native) = top_1([1] * 30 + [0] * 2), top_1([1] * 32)
    many, all_native = (Tally(each.records * 8) for each in (few, native))

    assert kept(measure, many, all_native, [*range(32)] * 8) == kept(measure, few, native)
