"""Labels and photos are matched rightly, or the user is told."""

import io
import json
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from autotune.data.collection import collect
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.runtime import photos
from tests import labelled
from tests.data.test_labels import SPEC, coco_set
from tests.shared import DATA, needs_data


@pytest.fixture
def root(tmp_path):
    return labelled.write_set(tmp_path / "set", 4, 8).parent


@pytest.fixture
def gather(tmp_path):
    def gather(path, validation=None, most=0):
        findings = collect(path, [SPEC], most, tmp_path / "data.zip", validation)
        return Dataset(tmp_path / "data.zip"), "\n".join(map(str, findings))

    return gather


@pytest.mark.parametrize(
    ("photo", "label"),
    [
        ("IMG_1.png", "img_1.txt"),
        (unicodedata.normalize("NFD", "café.png"), "café.txt"),
        ("a.png", "a.png.txt"),
    ],
)
def test_a_label_file_is_found_under_another_spelling(root, gather, photo, label):
    (root / "images/val/0.png").rename(root / "images/val" / photo)
    (root / "labels/val/0.txt").rename(root / "labels/val" / label)
    counts = "8 photos, 16 labels."
    assert gather(root)[1] == f"Validation in {root / 'images/val'}: {counts}"


def test_one_line_counts_what_is_left_out(root, gather):
    (root / "labels/val/0.txt").unlink()
    (root / "labels/val/1.txt").rename(root / "labels/val/lost.txt")
    (root / "images/val/2.png").rename(root / "images/val/2.dng")
    said = gather(root)[1]
    assert said.startswith("Warning") and "\n" not in said
    assert "7 photos, 10 labels." in said and "no label file: 2" in said and "left unused: 3" in said


@pytest.mark.parametrize("name", ["obj.names", "classes.txt", "labels/val/classes.txt"])
def test_a_labelling_tools_list_of_names_is_read(root, gather, name):
    (root / "data.yaml").unlink()
    (root / name).write_text("c\r\nb\r\na\r\n\r\n")
    data, said = gather(root / "images/val")
    assert data.class_names == ["c", "b", "a"] and "Warning" not in said


@pytest.mark.parametrize("entry", ["night/images", "site_b/images/val", "/mnt/night/images"])
def test_a_missing_val_folder_is_not_replaced(root, gather, entry):
    for train in ("train: images/train\n", ""):
        (root / "data.yaml").write_text(f"{train}val: {entry}\n")
        with pytest.raises(AutotuneError, match=f"none are at {entry}"):
            gather(root)


def test_a_moved_set_is_found_and_named(root, gather):
    (root / "data.yaml").write_text("train: ../pets/images/train\nval: ../pets/images/val\n")
    assert f"{root / 'images/val'} is used" in gather(root)[1]


def test_a_few_bad_label_files_cost_only_their_photos(root, gather):
    (root / "labels/val/3.txt").write_text("0 .5 .5 oops .1")
    data, said = gather(root)
    assert len(data.labels) == 7 and "3.png" not in data.names and "3.txt:1: 'oops'" in said


def test_keypoint_sigmas_are_kept(tmp_path, gather):
    file = labelled.write_set(tmp_path / "set", 1, 1, line=lambda *_: "0 .5 .5 .1 .1 .5 .5 .4 .4")
    file.write_text(file.read_text() + "kpt_shape: [2, 2]\nkpt_oks_sigmas: [0.1, 0.02]\n")
    assert gather(file)[0].labels[0].sigmas.tolist() == [0.1, 0.02]
    file.write_text(file.read_text().replace("0.1, ", ""))
    with pytest.raises(AutotuneError, match="must list 2 numbers"):
        gather(file)


@pytest.mark.parametrize(
    ("section", "key", "value", "cause"),
    [
        ("images", "id", 1, "same id 1"),
        ("images", "file_name", "1.png", "both the photo"),
        ("categories", "id", 3, "same id 3"),
        ("annotations", "image_id", 77, "1 annotations have an image_id"),
    ],
)
def test_a_badly_merged_coco_json_is_refused(tmp_path, gather, section, key, value, cause):
    content = json.loads((file := coco_set(tmp_path / "set")).read_text())
    content[section][0][key] = value
    file.write_text(json.dumps(content))
    with pytest.raises(AutotuneError, match=cause):
        gather(file)


def test_a_part_of_a_coco_set_counts_the_other_annotations(tmp_path, gather):
    file = coco_set(tmp_path / "set", images=[{"id": 0, "file_name": "0.png"}])
    assert "4 annotations" in gather(file)[1]


def test_heic_is_read(root, gather):
    original = Image.open(root / "images/val/0.png")
    original.save(root / "images/val/0.HEIC", quality=95)
    pixels = np.asarray(original, int)
    (root / "images/val/0.png").unlink()
    data, _ = gather(root)
    assert np.abs(np.asarray(data.picture(data.names.index("0.HEIC"))) - pixels).mean() < 8


def deep_png(values):
    """Pillow cannot write 16-bit colour."""
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows[:9], b"IDAT" + rows[9:], b"IEND")
    packed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(packed)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_camera_need_not_use_all_16_bits(bits):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 12, 3))
    values = (pixels * (2**bits - 1) / 255).round().astype(np.uint16)
    assert (np.asarray(photos.decode(deep_png(values))[0]) == pixels).all()
    Image.fromarray(values[..., 0]).save(grey := io.BytesIO(), "PNG")
    assert (np.asarray(photos.decode(grey.getvalue())[0])[..., 0] == pixels[..., 0]).all()


@pytest.mark.parametrize("suffix", ["bmp", "jpg", "webp", "heic"])
def test_a_validation_photo_in_another_format_does_not_calibrate(root, gather, suffix):
    for number in range(8):
        Image.open(root / f"images/val/{number}.png").save(root / f"images/train/copy{number}.{suffix}")
    data, said = gather(root, most=64)
    assert len(data.calibration) == 4 and "8 calibration samples are also validation samples" in said


@needs_data
def test_real_photos_are_told_from_their_copies(tmp_path, gather):
    for folder in ("val", "train"):
        (tmp_path / folder).mkdir()
    for number, file in enumerate(sorted((DATA / "coco/images/val2017").iterdir())[:60]):
        Image.open(file).save(tmp_path / "train" / f"{number}.{'webp' if number % 4 == 0 else 'bmp'}")
        if number < 40:
            shutil.copy(file, tmp_path / "val")
    assert len(gather(tmp_path / "train", tmp_path / "val", 64)[0].calibration) == 20
