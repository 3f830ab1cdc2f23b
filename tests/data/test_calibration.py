import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from autotune.data.collection import collect, holds_model_ready_floats
from autotune.data.dataset import Dataset, save_samples
from autotune.errors import AutotuneError
from autotune.runtime import photos
from autotune.runtime.inputs import InputSpec
from autotune.values import Size
from tests import graphs

UNIT = InputSpec("images", (8, 12, 3), True, (0, 0, 0), (255, 255, 255))
IMAGENET = replace(UNIT, mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
SIGNED = replace(UNIT, mean=(127.5,) * 3, std=(127.5,) * 3)
GRAY = InputSpec("images", (8, 12, 1), True, (0,), (255,))
AS_IT_IS = InputSpec("images", (8, 12, 3), True)
PIXELS = np.random.default_rng(0).integers(0, 256, (10, 8, 12, 3), np.uint8)


@pytest.fixture
def gather(tmp_path):
    def gather(source, *inputs, most=1024):
        warnings = collect(source, inputs or [UNIT], most, tmp_path / "dataset.zip")
        return Dataset(tmp_path / "dataset.zip"), [each.message for each in warnings]

    return gather


def by_name(data, spec):
    return dict(zip(data.names, (s[0] for s in data.samples(range(len(data.names)), [spec])), strict=True))


def in_saved_order(data, spec):
    return np.array([sample for _, sample in sorted(by_name(data, spec).items())])


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def test_a_folder_as_people_keep_it(tmp_path, gather):
    red, folder = Image.new("RGB", (40, 30), (200, 20, 20)), tmp_path / "my photos"
    usable = {
        "IMG_1.JPG": encoded(red, "JPEG"),
        "day 2/näh/alpha.png": encoded(red.convert("RGBA"), "PNG"),
        "print.jpeg": encoded(red.convert("CMYK"), "JPEG"),
        "palette.gif": encoded(red.quantize(), "GIF"),
        "big.webp": encoded(red.resize((300, 500)), "WEBP"),
        "really a bitmap.jpg": encoded(red, "BMP"),
        "deep.png": encoded(Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), "PNG"),
    }
    clutter = dict.fromkeys(["labels/IMG_1.txt", "Thumbs.db", "._IMG_1.JPG", ".git/a.png", "a.npy"], b"x")
    for name, content in (usable | clutter | {"cut short.jpg": usable["IMG_1.JPG"][:-30]}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "day 2" / "loop").symlink_to(folder)
    data, warnings = gather(folder)
    assert warnings == ["Skipped cut short.jpg: it is damaged, or is not an image."]
    samples = by_name(data, UNIT)
    assert set(samples) == set(usable)
    assert (samples.pop("deep.png") == 100).all()
    for sample in samples.values():
        assert (sample.shape, sample.dtype) == (UNIT.shape, np.uint8)
        assert np.abs(sample - np.array([200, 20, 20])).max() <= 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_turned_photo_comes_out_upright(kind):
    stored, exif = Image.new("RGB", (400, 200)), Image.Exif()
    stored.paste("white", (0, 0, 200, 200))
    exif[0x0112] = 6
    image, size = photos.decode(encoded(stored, kind, exif=exif), at_least=32)
    pixels = np.asarray(image)
    assert size == Size(400, 200)
    assert pixels[:10].min() > 240 and pixels[-10:].max() < 15


@pytest.mark.parametrize(
    ("fit", "first_row", "first_column"),
    [
        ("stretch", [0, 200, 200, 0], [0] * 4),
        ("letterbox", [114] * 4, [114, 0, 0, 114]),
        ("crop", [200] * 4, [200] * 4),
    ],
)
def test_each_way_to_fit_a_photo(fit, first_row, first_column):
    image = Image.new("L", (80, 40))
    image.paste(200, (20, 0, 60, 40))
    pixels = photos.fitted(image, Size(40, 80), Size(40, 40), fit)[5::10, 5::10, 0]
    assert (pixels[0].tolist(), pixels[:, 0].tolist()) == (first_row, first_column)


def test_a_long_strip_is_cropped_without_scaling_all_of_it():
    strip = Image.new("L", (1_000_000, 1), 7)
    assert (photos.fitted(strip, Size(1, 1_000_000), Size(640, 640), "crop") == 7).all()


def test_photos_follow_the_inputs_size_and_channels(tmp_path, gather):
    data, _ = gather(graphs.write_photos(tmp_path / "photos", 3))
    rgb = in_saved_order(data, UNIT)
    np.testing.assert_array_equal(in_saved_order(data, replace(UNIT, channels="bgr")), rgb[..., ::-1])
    assert in_saved_order(data, GRAY.at(Size(16, 20))).shape == (3, 16, 20, 1)
    assert data.placements(replace(UNIT.at(Size(64, 64)), fit="letterbox")) == [(0, 8, 64, 48)]
    np.testing.assert_allclose(UNIT.for_model(rgb[0]), rgb[:1].transpose(0, 3, 1, 2) / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("count", "held_out", "calibration"), [(2, 1, 1), (20, 4, 16), (700, 128, 572), (1300, 276, 1024)]
)
def test_a_fifth_is_held_out_up_to_128_and_all_that_calibration_leaves(
    tmp_path, gather, count, held_out, calibration
):
    np.save(tmp_path / "a.npy", np.arange(count * 2.0).reshape(-1, 2))
    data, _ = gather(tmp_path / "a.npy", InputSpec("x", (2,), False))
    assert (len(data.held_out), len(data.calibration)) == (held_out, calibration)
    assert len({data.names[index] for index in (*data.held_out, *data.calibration)}) == held_out + calibration


def test_the_split_is_the_same_wherever_the_photos_lie_and_copies_count_once(tmp_path):
    first = graphs.write_photos(tmp_path / "first", 10)
    shutil.copy(first / "photo000.png", first / "photo000 (copy).png")
    for folder in (first, shutil.copytree(first, tmp_path / "second")):
        collect(folder, [UNIT], 1024, folder.with_suffix(".zip"))
    assert (tmp_path / "first.zip").read_bytes() == (tmp_path / "second.zip").read_bytes()
    assert len(Dataset(tmp_path / "first.zip").names) == 10


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("one", "1 usable samples"),
        ("labels", "no images.*only .txt files"),
        ("lables", "Did you mean 'labels'"),
    ],
)
def test_no_usable_data_is_an_error_that_writes_nothing(tmp_path, gather, name, message):
    graphs.write_photos(tmp_path / "one", 1)
    (graphs.write_photos(tmp_path / "labels", 0) / "a.txt").touch()
    with pytest.raises(AutotuneError, match=message):
        gather(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["labels", "one"]


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("array", "spec"),
    [
        (PIXELS, UNIT),
        (np.asfortranarray(PIXELS.astype(">f4")), UNIT),
        (PIXELS.transpose(0, 3, 1, 2)[:, None], UNIT),
        (PIXELS.transpose(0, 3, 1, 2) / 255, UNIT),
        ((PIXELS - IMAGENET.mean) / IMAGENET.std, IMAGENET),
        (PIXELS / 127.5 - 1, SIGNED),
    ],
    ids=["raw", "raw-floats", "batches-of-one", "nchw-0-1", "imagenet", "signed"],
)
def test_arrays_become_raw_nhwc_pixels(tmp_path, gather, save, array, spec):
    save(tmp_path / "data", array)
    data, _ = gather(next(tmp_path.glob("data.np?")), spec)
    np.testing.assert_array_equal(in_saved_order(data, spec), PIXELS)
    assert in_saved_order(data, spec.at(Size(16, 20))).shape == (10, 16, 20, 3)


@pytest.mark.parametrize("shape", [(10, 8, 12), (10, 1, 8, 12), (10, 8, 12, 1)])
def test_grayscale_arrays_in_any_layout(tmp_path, gather, shape):
    np.save(tmp_path / "a.npy", PIXELS[..., 0].reshape(shape))
    np.testing.assert_array_equal(in_saved_order(gather(tmp_path / "a.npy", GRAY)[0], GRAY), PIXELS[..., :1])


def test_a_folder_of_arrays_with_a_preview_and_a_copy(tmp_path, gather):
    folder = graphs.write_photos(tmp_path / "arrays", 1)
    for index, image in enumerate([*PIXELS, PIXELS[0]]):
        np.savez(folder / f"{index}.npz", image=image, label=[3])
    assert len(gather(folder)[0].names) == 10


@pytest.mark.parametrize(
    ("array", "spec", "message"),
    [
        (PIXELS / 255, IMAGENET, "neither 0-255 pixels nor clearly normalized"),
        (PIXELS / 127.5 - 1, IMAGENET, "neither 0-255 pixels nor clearly normalized"),
        ((PIXELS - IMAGENET.mean) / IMAGENET.std, UNIT, "neither 0-255 pixels nor clearly normalized"),
        (PIXELS * np.uint16(257), UNIT, "values from 0 to 6.55e"),
        (np.where(PIXELS > 3, PIXELS, np.nan), UNIT, "NaN"),
        (np.array([{"a": 1}] * 3), UNIT, "pickled"),
        (PIXELS[:, :3, :, :], UNIT, "NHWC or NCHW"),
        (PIXELS[..., :2], UNIT, r"needs numbers of shape \(N, 8, 12, 3\)"),
        (np.zeros((10, 5)), UNIT, r"shape \(10, 5\)"),
        (np.zeros((10, 6, 4)), InputSpec("x", (3, 4), False), r"shape \(N, 3, 4\)"),
        (PIXELS[:, :6] / 255, AS_IT_IS, "Only raw pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("save", [np.save, np.savez])
def test_ambiguous_arrays_are_refused_with_the_cause(tmp_path, gather, save, array, spec, message):
    save(tmp_path / "data", array)
    with pytest.raises(AutotuneError, match=message):
        gather(next(tmp_path.glob("data.np?")), spec)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("kept", [0, 40, 1000])
def test_a_truncated_array_file_is_refused(tmp_path, gather, save, kept):
    save(tmp_path / "data", PIXELS)
    path = next(tmp_path.iterdir())
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(AutotuneError, match="is damaged"):
        gather(path)


def test_floats_of_unknown_preprocessing_are_fed_as_they_are(tmp_path, gather):
    np.save(path := tmp_path / "a.npy", floats := (PIXELS / 99 - 1).astype(np.float32))
    assert holds_model_ready_floats(path, [AS_IT_IS])
    data, _ = gather(path, AS_IT_IS)
    np.testing.assert_array_equal(in_saved_order(data, AS_IT_IS), floats)
    assert data.picture(0).size == (12, 8)
    with pytest.raises(AutotuneError, match="cannot be resized to 16x16"):
        in_saved_order(data, AS_IT_IS.at(Size(16, 16)))


def test_several_inputs_stay_paired_through_to_the_compilers_files(tmp_path, gather):
    inputs = [UNIT, InputSpec("number", (1,), False)]
    np.savez(tmp_path / "a.npz", images=PIXELS, number=np.arange(10)[:, None])
    data, _ = gather(tmp_path / "a.npz", *inputs)
    paths = [tmp_path / "images.npy", tmp_path / "number.npy"]
    save_samples(data.samples(data.calibration, inputs), len(data.calibration), paths)
    images, numbers = map(np.load, paths)
    assert len(images) == 8
    np.testing.assert_array_equal(images, PIXELS[numbers[:, 0].astype(int)])


def test_several_inputs_need_an_array_each(tmp_path, gather):
    inputs = [UNIT, replace(GRAY, name="depth")]
    np.savez(tmp_path / "typo.npz", images=PIXELS, depths=PIXELS[..., :1])
    np.savez(tmp_path / "short.npz", images=PIXELS, depth=PIXELS[:5, ..., :1])
    graphs.write_photos(tmp_path / "photos", 2)
    causes = {
        "typo.npz": "Did you mean 'depths'",
        "short.npz": "different lengths",
        "photos": "array per input",
    }
    for name, message in causes.items():
        with pytest.raises(AutotuneError, match=message):
            gather(tmp_path / name, *inputs)
