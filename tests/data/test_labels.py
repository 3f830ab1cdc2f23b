import json
import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from autotune.data import sources
from autotune.data.collection import collect, holds_model_ready_floats, sources_in
from autotune.data.dataset import Dataset, renumber_classes
from autotune.data.sources import fingerprint
from autotune.errors import AutotuneError
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks.base import View
from tests.shared import DATA, needs_data

SPEC = InputSpec("images", (40, 40, 3), True, (0, 0, 0), (255, 255, 255))
BOX = "1 0.5 0.5 0.2 0.4\n"
USUAL = "train: images/train\nval: images/val\nnames: [cat, hot dog]\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def photo(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(zlib.crc32(bytes(path))).integers(0, 256, (20, 40, 3), np.uint8)
    Image.fromarray(noise).save(path, **options)
    return path


def yolo_set(root, text=USUAL, label=BOX, train="images/train", val="images/val"):
    for folder, names in ((train, ["t0", "t1", "t2", "t3", "t4"]), (val, ["v0", "v1"])):
        for name in names:
            photo(root / folder / f"{name}.png")
            write(root / folder.replace("images", "labels") / f"{name}.txt", label)
    return write(root / "data.yaml", text)


def coco_set(root, file="a.json", folder=".", annotation=None, image=None, **changes):
    for number in range(5):
        photo(root / folder / f"{number}.png")
    content = {
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": 40, "height": 20} | (image or {}) for n in range(5)
        ],
        "categories": [{"id": 90, "name": "dog"}, {"id": 3, "name": "cat"}],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 90, "bbox": [4, 5, 8, 10]} | (annotation or {})
            for n in range(5)
        ],
    }
    return write(root / file, json.dumps(content | changes))


@pytest.fixture
def gather(tmp_path):
    def gather(path, validation=None, spec=SPEC):
        warnings = collect(path, [spec], 1024, tmp_path / "data.zip", validation)
        return Dataset(tmp_path / "data.zip"), " ".join(
            f.message for f in warnings if f.severity == "warning"
        )

    return gather


@pytest.fixture
def validate(tmp_path, gather):
    return lambda validation: gather(photo(tmp_path / "calibration" / "c.png").parent, validation)


def names_in(data, part):
    return sorted(data.names[index] for index in part)


@pytest.mark.parametrize(
    "text",
    [
        USUAL,
        "```yaml\ntrain:\xa0images/train\nval: images/val\nnames:\n\t0: cat\n\t1: ' hot\xa0dog'\n```",
        "path: ROOT\n" + USUAL,
        "path: ../datasets/pets\n" + USUAL,
        "path: /content/drive/pets\n" + USUAL,
        "path:\ntest:\nnc: 2\n" + USUAL,
        "train: C:\\pets\\images\\train\r\nvalid: images\\val\\\r\nnames: {1: hot dog, 0: cat}",
        "train: [images/train]\nvalidation: [lists/val.txt]\nnames:\n- cat\n- hot dog",
    ],
)
def test_data_yaml_as_people_have_it(tmp_path, gather, text):
    root = tmp_path / "set"
    write(root / "lists/val.txt", "./images/val/v0.png\r\n\r\nD:\\old\\images\\val\\v1.png\r\n")
    file = yolo_set(root, text.replace("ROOT", str(root)))
    assert len(sources_in(file)[0]) == 5 and not holds_model_ready_floats(root, [SPEC])
    data, warnings = gather(root)
    shutil.rmtree(root)
    assert (names_in(data, data.held_out), len(data.calibration)) == (["v0.png", "v1.png"], 5)
    assert warnings.endswith("images/train is used.") if "C:" in text else not warnings
    assert data.class_names == ["cat", "hot dog"]
    labels = data.labels[-1]
    assert (labels.size, labels.classes.tolist(), labels.masks, labels.corners) == ((20, 40), [1], None, None)
    assert np.allclose(labels.boxes, [[0.4, 0.3, 0.6, 0.7]])


def test_a_roboflow_export_with_and_without_its_valid_folder(tmp_path, gather, validate):
    text = "train: ../train/images\nval: ../valid/images\nnames: ['no', '007']"
    file = yolo_set(tmp_path / "set", text, train="train/images", val="valid/images")
    for data, _ in (gather(file), validate(tmp_path / "set/valid"), validate(tmp_path / "set/valid/images")):
        assert (len(data.labels), data.class_names) == (2, ["no", "007"])
    shutil.rmtree(tmp_path / "set/valid")
    data, warnings = gather(file)
    assert (len(data.labels), len(data.calibration)) == (1, 4) and "part of train is held out" in warnings
    with pytest.raises(AutotuneError, match=r"none are at \.\./valid/images"):
        validate(file)


def test_polygons_corners_and_background_photos(tmp_path, gather):
    file = yolo_set(tmp_path / "set", label="\ufeff0 0.1 0.5 0.5 0 1.01 0.5 0.5 1\r\n\r\n")
    (tmp_path / "set/labels/val/v0.txt").unlink()
    background, labels = sorted(gather(file)[0].labels, key=lambda each: len(each.classes))
    assert (background.boxes.shape, background.corners.shape, background.masks) == ((0, 4), (0, 4, 2), [])
    assert np.allclose(labels.masks, [[[4, 10, 20, 0, 40.4, 10, 20, 20]]])
    assert labels.corners[0, 2].tolist() == [1.01, 0.5] and labels.boxes.tolist() == [[0.1, 0, 1, 1]]


def test_a_box_among_polygons_is_its_own_mask(tmp_path, gather):
    data, warnings = gather(yolo_set(tmp_path / "set", label=BOX + "0 0 0 1 0 1 1\n0 0 0 0 1 1 1"))
    assert np.allclose(data.labels[0].masks[0], [[16, 6, 24, 6, 24, 14, 16, 14]])
    assert data.labels[0].corners is None and "Only 4 of the 6" in warnings


@pytest.mark.parametrize(
    ("shape", "points"),
    [("kpt_shape: [2, 2]", ".1 .2 0 0"), ("kpt_shape: [2, 3]", ".1 .2 2 0 0 0"), ("", ".1 .2 2 0 0 0")],
)
def test_keypoints(tmp_path, gather, shape, points):
    labels = gather(yolo_set(tmp_path / "set", USUAL + shape, f"{BOX.strip()} {points}"))[0].labels[0]
    assert labels.keypoints.tolist() == [[[0.1, 0.2, 2], [0, 0, 0]]] and labels.masks is None


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("0 20 10 8 8", "not pixels"),
        ("2 .5 .5 .1 .1", "classes 0 to 1"),
        ("-1 .5 .5 .1 .1", "not a class number"),
        ("0 .5 .5 .1", "has 4 values"),
        ("0 .5 .5 .1 .1 .9", "Remove the score"),
        ("0 0,5 0,5 0,1 0,1", "Write 0.5"),
        ("cat .5 .5 .1 .1", "'cat' is not a number"),
        ("0 nan .5 .1 .1", "'nan' is not a number"),
    ],
)
def test_a_bad_label_is_named_with_its_line(tmp_path, gather, line, fix):
    file = yolo_set(tmp_path / "set")
    write(tmp_path / "set/labels/val/v1.txt", f"{BOX}\n{line}")
    with pytest.raises(AutotuneError, match=rf"v1\.txt:3: .*{fix}"):
        gather(file)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (USUAL + "nc: 3", "nc is 3"),
        (USUAL + "kpt_shape: 17", "kpt_shape must be"),
        ("train: [a", r"data\.yaml:1"),
        ("model: best.onnx", "not an Ultralytics"),
        ("train: gone\nval: lost", "none are at gone"),
        ("train: images/train\nval: [images/val, lost]", "lists lost"),
        ("train: images/train\nval: images/val\nnames: {1: cat}", "no class 0"),
    ],
)
def test_a_bad_data_yaml(tmp_path, gather, text, cause):
    with pytest.raises(AutotuneError, match=cause):
        gather(yolo_set(tmp_path / "set", text))


def test_no_label_files_means_no_labels(tmp_path, gather):
    file = yolo_set(tmp_path / "set")
    shutil.rmtree(tmp_path / "set/labels")
    data, warnings = gather(file)
    assert data.labels is None and str(tmp_path / "set/labels/val") in warnings


@pytest.mark.parametrize(
    ("extra", "folder", "values", "classes"),
    [
        ("", "masks", [1, 255], [1, 255]),
        ("", "masks", [0, 255], [0, 1]),
        ("masks_dir: truth\nlabel_mapping: {7: 0, 9: ignore_label}", "truth", [7, 9], [0, 255]),
    ],
)
def test_semantic_masks(tmp_path, gather, extra, folder, values, classes):
    file = yolo_set(tmp_path / "set", USUAL + extra)
    shutil.rmtree(tmp_path / "set/labels")
    (masks := tmp_path / "set" / folder / "val").mkdir(parents=True)
    for name in ("v0.png", "v1.png"):
        Image.fromarray(np.array([values], np.uint8)).save(masks / name)
    class_map = gather(file)[0].labels[0].class_map
    assert class_map.shape == (20, 40) and class_map[3, [0, -1]].tolist() == classes
    assert renumber_classes(tmp_path / "data.zip", ["hot dog", "cat"])
    swapped = Dataset(tmp_path / "data.zip").labels[0].class_map[3, [0, -1]]
    assert swapped.tolist() == [{0: 1, 1: 0, 255: 255}[number] for number in classes]


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("a.json", "."),
        ("a.json", "images"),
        ("annotations/a.json", "images"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/val.json", "images/valid"),
        ("valid/_annotations.coco.json", "valid"),
    ],
)
def test_coco_photos_are_found(tmp_path, validate, file, folder):
    extras = {"iscrowd": 1, "area": 33, "keypoints": [4, 5, 2], "segmentation": [[4, 5, 12, 5, 12, 15]]}
    path = coco_set(tmp_path / "set", file, folder, extras)
    for number in range(5):
        photo(tmp_path / "set/images/train" / f"{number}.png")
    assert sources_in(path)[0][0].parent == tmp_path / "set" / folder
    data, warnings = validate(path)
    labels = data.labels[0]
    assert (len(data.labels), data.class_names, warnings) == (5, ["cat", "dog"], "")
    assert (labels.classes.tolist(), labels.crowd.tolist()) == ([1], [True])
    assert np.allclose(labels.boxes, [[0.1, 0.25, 0.3, 0.75]]) and np.allclose(labels.areas, 33)
    assert labels.keypoints.tolist() == [[[0.1, 0.25, 2]]] and labels.masks == [extras["segmentation"]]


def test_coco_as_calibration_drops_roboflows_parent_class(tmp_path, gather):
    categories = [{"id": 0, "name": "pets"}, {"id": 90, "name": "dog", "supercategory": "pets"}]
    data, _ = gather(coco_set(tmp_path / "set", categories=categories))
    assert (len(data.labels), len(data.calibration), data.class_names) == (1, 4, ["dog"])
    assert data.labels[0].classes.tolist() == [0]


@pytest.mark.parametrize(
    ("orientation", "box"),
    [(5, [0, 0, 0.5, 0.05]), (6, [0.5, 0, 1, 0.05]), (7, [0.5, 0.95, 1, 1]), (8, [0, 0.95, 0.5, 1])],
)
def test_coco_labels_turn_with_the_photo(tmp_path, validate, orientation, box):
    rle = {"size": [20, 40], "counts": "0::0hg0"}  # the top half of the first two columns
    path = coco_set(tmp_path / "set", annotation={"bbox": [0, 0, 2, 10], "segmentation": rle})
    (exif := Image.Exif())[274] = orientation
    pixels = np.zeros((20, 40), np.uint8)
    pixels[:10, :2] = 255
    Image.fromarray(pixels).save(tmp_path / "set/0.png", exif=exif)
    data, _ = validate(path)
    labels = data.labels[index := data.names.index("0.png")]
    counts = labels.masks[0]["counts"]
    mask = np.repeat(np.arange(len(counts)) % 2, counts).reshape(20, 40).T
    assert np.allclose(labels.boxes, [box]) and (mask * 255 == np.array(data.picture(index))[..., 0]).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"annotation": {"category_id": 7}}, "category_id 7"),
        ({"annotation": {"bbox": [1, 2]}}, "bbox must be"),
        ({"annotation": {"bbox": [0.1, 0.1, 0.5, 0.5]}}, "in fractions"),
        ({"annotation": {"segmentation": {"size": [20, 40], "counts": [3]}}}, "do not add up"),
        ({"annotation": {"area": float("nan")}}, "area must be"),
        ({"annotations": [{}]}, "has no 'image_id'"),
        ({"image": {"file_name": "lost.png"}}, "were not found"),
        ({"image": {"width": 20, "height": 40}}, "a width of 20"),
        ({"images": None}, "not a COCO JSON"),
    ],
)
def test_a_bad_coco_json(tmp_path, validate, change, cause):
    with pytest.raises(AutotuneError, match=cause):
        validate(coco_set(tmp_path / "set", **change))


def test_class_folders_are_numbered_as_in_training(tmp_path, gather, validate):
    for name in ("train/10/a", "train/2/b", "train/Z/c", "val/10/d", "val/Z/e"):
        photo(tmp_path / "set" / f"{name}.png")
    data, _ = validate(tmp_path / "set")
    found = {data.names[index]: labels.classes.tolist() for index, labels in enumerate(data.labels)}
    assert (found, data.class_names) == ({"10/d.png": [0], "Z/e.png": [2]}, ["10", "2", "Z"])
    assert gather(tmp_path / "set/train")[0].labels is None


def test_renumbering_to_a_models_names(tmp_path, gather):
    file = yolo_set(tmp_path / "set")
    for names, said, number in [
        (["Cat", "hot_dog"], [], 1),
        (["cat", "sausage"], ["warning"], 1),
        (["a", "b", "c"], ["warning"], 1),
        (["hot dog", "bird"], ["note"], 0),
        (["Hot_Dog", "cat"], ["note"], 0),
        (["cat", "bird", "hot dog"], ["note"], 2),
        (["bird", "cat"], ["note"], 2),
        (["item"], ["note"], 0),
    ]:
        gather(file)
        assert [each.severity for each in renumber_classes(tmp_path / "data.zip", names)] == said
        assert Dataset(tmp_path / "data.zip").labels[0].classes.tolist() == [number]


def test_validation_photos_calibrate_only_if_listed_as_both(tmp_path, gather, monkeypatch):
    file, images = yolo_set(tmp_path / "set"), tmp_path / "set/images"
    both = write(file.with_name("all.yaml"), "train: images/train\nval: [images/train, images/val]")
    for arguments, counts in (((both,), (7, 5)), ((images / "val", images / "val"), (2, 2))):
        data, warnings = gather(*arguments)
        assert (len(data.held_out), len(data.calibration)) == counts and "listed as both" in warnings
    for name in ("v0", "v1"):
        shutil.copy(images / f"val/{name}.png", images / f"train/copy of {name}.png")
    monkeypatch.setattr(sources, "MOST_VALIDATION", 1)
    for arguments in ((file,), (images, images / "val")):
        data, warnings = gather(*arguments)
        assert (len(data.held_out), len(data.calibration)) == (1, 5)
        assert "do not calibrate" in warnings and "1 of the 2" in warnings


def test_arrays_validate_beside_photos_or_arrays(tmp_path, gather, validate):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 40, 40, 3), np.uint8)
    np.save(tmp_path / "all.npy", pixels)
    np.save(tmp_path / "val.npy", pixels[:2])
    data, _ = gather(tmp_path / "all.npy", tmp_path / "val.npy")
    assert (len(data.held_out), len(data.calibration), data.labels) == (2, 4, None)
    data, _ = validate(tmp_path / "val.npy")
    assert [sample.shape for (sample,) in data.samples(range(3), [SPEC])] == [(40, 40, 3)] * 3


@pytest.mark.parametrize("fit", ["letterbox", "stretch", "crop"])
@pytest.mark.parametrize(("scale", "shift"), [(0.5, (0.1, -0.2)), (1.3, (-0.25, 0.25)), (1, (2, 0))])
def test_a_view_puts_the_photo_at_its_placement(tmp_path, validate, fit, scale, shift):
    Image.new("RGB", (40, 20), "white").save(tmp_path / "white.png")
    data, spec = validate(tmp_path / "white.png")[0], replace(SPEC, fit=fit)
    view = View(scale, *shift)
    ((left, top, width, height),) = data.placements(spec, [0], view)
    assert width == round(scale * data.placements(spec)[0][2])
    assert abs(left + width / 2 - 20 - data.placements(spec)[0][2] * shift[0]) <= 1
    expected = np.full((40, 40, 3), 114)
    expected[max(0, top) : top + height, max(0, left) : left + width] = 255
    assert (next(data.samples([0], [spec], view))[0] == expected).all()


def test_a_view_of_float_arrays(tmp_path, gather):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(3, 40, 40, 3)))
    data, _ = gather(tmp_path / "a.npy", spec=(spec := replace(SPEC, mean=None, std=None)))
    moved = next(data.samples([0], [spec], View(1, 0.25)))[0]
    assert (moved[:, 10:] == next(data.samples([0], [spec]))[0][:, :30]).all()


def test_the_fingerprint_follows_labels_and_photos_but_not_the_place(tmp_path):
    file, coco = yolo_set(tmp_path / "set"), coco_set(tmp_path / "coco")
    before = fingerprint(file), fingerprint(file.parent / "images/val", as_validation=True), fingerprint(coco)
    assert fingerprint(shutil.copytree(file.parent, tmp_path / "moved") / file.name) == before[0]
    write(file.parent / "labels/val/v0.txt", BOX.replace("1", "0"))
    write(coco.parent / "0.png", "another photo")
    after = fingerprint(file), fingerprint(file.parent / "images/val", as_validation=True), fingerprint(coco)
    assert not set(before) & set(after)


def test_a_git_lfs_pointer_is_named(tmp_path, gather):
    write(tmp_path / "set/a.jpg", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(AutotuneError, match=r"a\.jpg: it is a Git LFS pointer"):
        gather(tmp_path / "set")


@needs_data
def test_real_coco_photos(gather):
    data, warnings = gather(DATA / "coco/data.yaml")
    assert (len(data.labels), len(data.calibration), len(data.class_names), warnings) == (128, 128, 80, "")
    lines = sum(len(file.read_text().splitlines()) for file in (DATA / "coco/labels/val2017").iterdir())
    assert sum(len(labels.boxes) for labels in data.labels) == lines


def test_coco_boxes_as_two_corners_are_refused(tmp_path, validate):
    with pytest.raises(AutotuneError, match="two corners"):
        validate(coco_set(tmp_path / "set", annotation={"bbox": [20, 5, 38, 18]}))


def test_a_class_list_in_another_order_than_the_data_yaml_is_refused(tmp_path, gather):
    listed = yolo_set(tmp_path / "set")
    write(tmp_path / "set/labels/val/classes.txt", "hot dog\ncat\n")

    with pytest.raises(AutotuneError, match="another order"):
        gather(listed)


def test_of_two_class_lists_only_the_labelling_tools_own_is_taken(tmp_path, validate):
    yolo_set(tmp_path / "set").unlink()
    write(tmp_path / "set/coco.names", "person\ncar\n")
    own = write(tmp_path / "set/obj.names", "dog\ncat\n")

    assert validate(tmp_path / "set/images/val")[0].class_names == ["dog", "cat"]
    own.rename(own.with_stem("pets"))
    with pytest.raises(AutotuneError, match="list classes"):
        validate(tmp_path / "set/images/val")


def test_a_label_left_beside_its_photo_is_counted_as_unused(tmp_path, gather):
    listed = yolo_set(tmp_path / "set")
    (tmp_path / "set/labels/val/v1.txt").rename(tmp_path / "set/images/val/v1.txt")

    assert "Files left unused: 1" in gather(listed)[1]


@needs_data
def test_a_fixed_cameras_frames_in_two_formats_are_no_copies(tmp_path, gather):
    scene = Image.open(min((DATA / "coco/images/val2017").iterdir())).convert("RGB")
    for number, name in enumerate(["train/a.jpg", "train/b.jpg", "val/c.png"]):
        frame = scene.copy()
        frame.paste((200, 30, 30), (50 * number, 40, 50 * number + 16, 56))
        (tmp_path / name).parent.mkdir(exist_ok=True)
        frame.save(tmp_path / name)
    Image.open(tmp_path / "val/c.png").save(tmp_path / "train/copy.jpg")

    data, _ = gather(tmp_path / "train", tmp_path / "val")

    assert names_in(data, data.calibration) == ["a.jpg", "b.jpg"]
