"""Searching for one program, for a few classes, and on videos."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from autotune.builder.config.programs import by_position
from autotune.data.collection import collect
from autotune.data.dataset import Dataset
from autotune.errors import AutotuneError
from autotune.hailo.device.hef import read_hef
from autotune.model.classes import only_classes
from autotune.model.graph import fold
from autotune.model.runner import Runner
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks.base import Layout
from autotune.search.study.reader import read_study
from tests import graphs, labelled

PHOTO = InputSpec("images", (64, 64, 3), True, (0,) * 3, (255,) * 3)


def said(ended):
    return " ".join((ended.out + ended.err).split())


@pytest.mark.parametrize(
    ("kind", "columns"),
    [("yolov8", np.s_[:, [0, 1, 2, 3, 5, 7]]), ("yolov5", np.s_[..., [0, 1, 2, 3, 4, 6, 8]])],
)
def test_the_classes_that_stay_keep_their_scores(kind, columns):
    whole = fold(getattr(graphs, kind)(classes=4))
    photo = {whole.inputs[0]: np.random.default_rng(0).random((1, 3, 64, 64), np.float32)}

    fewer = fold(only_classes(whole, Layout(kind, tuple(whole.outputs), 4), [1, 3], ["b", "d"]))

    [before], [after] = (Runner(each.whole())(photo).values() for each in (whole, fewer))
    np.testing.assert_allclose(after, before[columns], atol=1e-5)
    assert fewer.cost(fewer.nodes)[0] < whole.cost(whole.nodes)[0]


def test_the_hef_the_labels_and_the_score_have_only_those_classes_also_after_a_build(project):
    data = labelled.write_set(project.folder / "set")
    project.write_search(calibration=str(data), goal={"min_accuracy_kept": 0.1})

    ran = project.run("--classes", "Class2, class0", "--for", "frigate")
    project.cli("export", project.study)
    flags = ["--calib", data, "--dfc-python", project.dfc.python, "--for", "rpicam"]
    built = project.cli("build", "winner", "model.onnx", "-o", "next", *flags)

    project.cli("build", "winner", "model.onnx", "-o", "same", *flags[:-2])

    assert (project.folder / "same" / "frigate").is_dir()
    assert (ran.code, built.code) == (0, 0), said(ran) + said(built)
    study = read_study(project.study)
    labels = Dataset(study.files / study.spec.data.input.path).labels
    assert {int(each) for sample in labels for each in sample.classes} == {0, 1}
    assert study.trials[0].score.accuracy.metrics["mAP50"][1] > 0.5
    for name, program, fit in (("winner", "frigate", "square"), ("next", "rpicam", "stretch")):
        folder = project.folder / name
        assert (folder / "labels.txt").read_text().split() == ["class0", "class2"]
        assert read_hef(folder / "model.hef").nms["classes"] == 2 and (folder / program).is_dir()
        assert json.loads((folder / "manifest.json").read_text())["inputs"][0]["fit"] == fit


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (["--classes", "clas1"], "no class 'clas1'"),
        (["--classes", "class1", "--for", "frigate"], "Keep a second class"),
        (["--for", "frigate", "--arch", "hailo10h"], "does not run on a hailo10h"),
        (["--for", "frigat"], "frigate"),
    ],
)
def test_a_limit_is_named_before_anything_is_compiled(project, flags, fix):
    project.write_search()

    ended = project.run(*flags)

    assert ended.code == 2 and fix in said(ended)
    assert not project.calls("compile")


def test_ultralytics_takes_raw_heads_by_position():
    def ends(*names):
        return [f"/model.22/{name}/Conv" for name in names]

    masks = [*ends("proto/cv3"), *ends("cv4.0", "cv4.1", "cv2.0", "cv2.1", "cv3.0", "cv3.1")]
    one_to_one = ends("one2one_cv2.0", "one2one_cv3.0", "one2one_cv2.1", "one2one_cv3.1")

    in_order = ends("cv2.0", "cv3.0", "cv4.0", "cv2.1", "cv3.1", "cv4.1", "proto/cv3")
    assert by_position(masks) == (in_order, ends("cv3.0", "cv3.1"))
    assert by_position(one_to_one) == ([one_to_one[at] for at in (0, 2, 1, 3)], [])
    assert by_position(ends("cv2.0", "cv3.0")) is None  # it needs NMS


def write_video(path, scenes, repeats=6):
    writer, random = (
        cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 30, (128, 96)),
        np.random.default_rng(0),
    )
    for _ in range(scenes):
        frame = cv2.resize(random.integers(0, 256, (6, 8, 3), np.uint8), (128, 96))
        for _ in range(repeats):
            writer.write(frame)
    writer.release()
    return path


@pytest.mark.parametrize("given", ["clips", "clips/a é.avi"])
def test_a_video_gives_one_frame_of_each_scene(tmp_path, given):
    (tmp_path / "clips").mkdir()
    write_video(tmp_path / "clips" / "a é.avi", 20)

    collect(tmp_path / given, [PHOTO], 64, tmp_path / "data.zip")

    data = Dataset(tmp_path / "data.zip")
    assert sorted(int(Path(name).name) // 6 for name in data.names) == list(range(20))
    assert (len(data.held_out), len(data.calibration)) == (4, 16)


def test_a_damaged_video_is_named(tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"no video")

    with pytest.raises(AutotuneError, match=r"clip\.mp4: it is damaged"):
        collect(tmp_path / "clip.mp4", [PHOTO], 64, tmp_path / "data.zip")
