"""Crops of one photo and frames of one scene count once, and stay on one side of the split."""

import numpy as np
from PIL import Image, ImageDraw

from autotune.data.collection import collect
from autotune.data.dataset import Dataset
from autotune.data.scenes import Look, scenes_of
from autotune.runtime.inputs import InputSpec

SPEC = InputSpec("images", (32, 32, 3), True, mean=(0, 0, 0), std=(255, 255, 255))


def scene(seed):
    random, image = np.random.default_rng(seed), Image.new("RGB", (320, 240))
    for corner in random.integers(-20, 320, (250, 2)):
        box = [*corner, *(corner + random.integers(8, 50, 2))]
        ImageDraw.Draw(image).rectangle(box, tuple(random.integers(0, 256, 3)))
    return image


def crops(seed, count):
    random = np.random.default_rng(seed)
    for left, top, right, bottom in random.integers(0, 40, (count, 4)):
        yield scene(seed).crop((left, top, 320 - right, 240 - bottom)).resize((160, 120))


def write(folder, seeds, count):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        for number, image in enumerate(crops(seed, count)):
            image.save(folder / f"{seed}-{number}.jpg", quality=95)
    return folder


def collected(tmp_path, *paths):
    findings = collect(paths[0], [SPEC], 64, tmp_path / "data.zip", *paths[1:])
    data = Dataset(tmp_path / "data.zip")
    sides = [{data.names[at].partition("-")[0] for at in part} for part in (data.held_out, data.calibration)]
    return data, *sides, " ".join(each.message for each in findings)


def test_different_photos_are_different_scenes():
    assert scenes_of([*(Look.of(scene(seed)) for seed in range(12)), None]) == list(range(13))


def test_a_plain_folder_is_split_between_its_scenes(tmp_path):
    data, held_out, calibration, said = collected(tmp_path, write(tmp_path / "photos", range(16), 4))

    assert held_out.isdisjoint(calibration)
    assert len(set(data.scenes)) == len(held_out) == len(data.held_out) / 4
    assert f"only {len(held_out)} different scenes" in said
    assert data.picture(0).tobytes() == Image.open(tmp_path / "photos" / data.names[0]).tobytes()


def test_a_validation_scene_does_not_calibrate(tmp_path):
    train = write(tmp_path / "train", range(12), 4)
    (tmp_path / "val").mkdir()
    scene(0).save(tmp_path / "val" / "0-whole.jpg")

    _, held_out, calibration, _ = collected(tmp_path, train, tmp_path / "val")

    assert (held_out, len(calibration), "0" in calibration) == ({"0"}, 11, False)


def test_a_single_scene_is_still_split_and_counts_once(tmp_path):
    data, held_out, calibration, said = collected(tmp_path, write(tmp_path / "photos", [0], 20))

    assert (held_out, calibration, set(data.scenes)) == ({"0"}, {"0"}, {0})
    assert "Give more varied photos" in said
