import pytest

GOOD = {"model": "model.onnx", "arch": "hailo8l", "calibration": "photos"}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("model", "modle.onnx", "Did you mean 'model.onnx'?"),
        ("model", "half.onnx", "truncated"),
        ("model", "best.pt", "yolo export"),
        ("arch", "hailo-8ll", "Did you mean 'hailo8l'?"),
        ("calibration", "fotos", "Did you mean 'photos'?"),
        ("calibration", "empty", "holds no images"),
        ("scirpt", "bad.alls", "Did you mean 'script'?"),
        ("script", "bad.alls", "bad.alls:2:1: There is no command 'performance_parm'"),
        ("start_nodes", "[image]", "Did you mean 'images'?"),
        ("space", "{end_nodes: [/model.22/Concta]}", "Did you mean '/model.22/Concat'?"),
        ("space", "{end_nodes: {mine: /model.22/Sigmoid}}", "not a complete cut"),
        ("space", "{end_nodes: haeds}", "Did you mean 'heads'?"),
        ("space", "{resolution: 100}", "Use 96x96 or 128x128"),
        ("space", "{optimization_level: 4}", "needs 1024 calibration images"),
        ("space", "{compiler_effort: max, max_utilization: 0.9}", "No variant is legal"),
        ("space", "{extra: {speed: [performance_param(fps=3)]}}", "space.fps_target"),
        ("space", "{extra: {a: [allocator_param(timeout=3, width=2)]}}", "needs quotes"),
        ("goal", "{score_command: sh scores.sh}", "Did you mean 'score.sh'?"),
        ("goal", "{score_command: sh score.sh | tail}", "needs a shell"),
        ("goal", "{score_command: ./score.sh}", "not a program that can be run"),
    ],
)
def test_bad_input_names_its_line_and_creates_nothing(user, key, value, said):
    (user.folder / "half.onnx").write_bytes((user.folder / "model.onnx").read_bytes()[:9000])
    (user.folder / "bad.alls").write_text("# mine\nperformance_parm(fps=3)\n")
    (user.folder / "empty").mkdir()
    for name in ("best.pt", "score.sh"):
        (user.folder / name).touch()
    entries = {**GOOD, key: value}
    (user.folder / "search.yaml").write_text("".join(f"{name}: {text}\n" for name, text in entries.items()))
    before = contents(user.folder)
    result = user.cli("run", "search.yaml", "--preview")
    assert (result.code, contents(user.folder)) == (2, before)
    assert f"search.yaml:{list(entries).index(key) + 1}: " in result.err
    assert said in result.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("run model.onnx --arch hailo8l", "pass --calib"),
        ("run base.alls", "pass --script"),
        ("run model.onnx --calib photos --arch hailo8l --preview --study study.db", "study.db"),
        ("rank stduy.db", "Did you mean 'study.db'?"),
        ("resume stduy.db", "Did you mean 'study.db'?"),
        ("check modle.onnx", "Did you mean 'model.onnx'?"),
        ("check --arch hailo9", "--arch: "),
        ("inspect study.db", "not a whole ONNX model"),
        ("inspect model.onnx --resolution 100", "stride"),
        ("init model.onnx -o study.db", "--force"),
        ("init model.onnx -o model.onnx --force", "no name for a search file"),
        ("init model.onnx --calib fotos", "Did you mean 'photos'?"),
    ],
)
def test_bad_arguments_change_nothing(user, arguments, said):
    (user.folder / "study.db").write_text("an earlier study")
    before = contents(user.folder)
    result = user.cli(*arguments.split())
    assert (result.code, contents(user.folder)) == (2, before)
    assert said in result.err
