import pytest

from autotune.errors import AutotuneError, suggestion
from autotune.files import read_text, replacing, require_file, write_text


def test_a_mistyped_folder_or_file_gets_the_nearest_name(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "best.onnx").touch()
    for typed, said in (
        ("modles/best.onnx", "Did you mean 'models'"),
        ("models/Best.onx", "Did you mean 'best.onnx'"),
        ("models", "is a folder"),
        ("x" * 5000, "does not exist"),
    ):
        with pytest.raises(AutotuneError, match=said):
            require_file(tmp_path / typed, "model")


def test_suggestion_lists_only_a_few_choices():
    assert suggestion("zzz", ["rgb", "bgr"]) == " Choose from: rgb, bgr."
    assert suggestion("zzz", map(str, range(100))) == ""


def test_a_broken_write_leaves_the_old_file(tmp_path):
    write_text(path := tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_failed_write_names_the_real_file(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        write_text(tmp_path / "absent" / "file", "text")
    assert raised.value.filename == str(tmp_path / "absent" / "file")


def read(folder, data):
    (folder / "file").write_bytes(data)
    return read_text(folder / "file", "search file", most_bytes=1 << 20)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize(
    "text",
    [
        "",
        "a",
        "{}",
        "a: é",
        "x: “a”",
        "a:\xa01\n\n",
        "# °±²³ €\r\n",
        "# coding: cp1252\nmodel: é",
        "#" * 3000,
    ],
    ids=range(9),
)
def test_short_and_odd_texts_are_read_exactly(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text", ["a: 模型", "# 😀😀\n", "\xa0\xa0\u200ba: 90\u202fmin", "# ──░░▒▒\n", "a: Ã©"]
)
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    assert read(tmp_path, text.encode()) == text


def test_a_comment_in_an_unknown_encoding_leaves_the_other_lines_readable(tmp_path):
    text = read(tmp_path, "# 写真、テスト。\narch: hailo8\n".encode("cp932"))
    assert text.endswith("\narch: hailo8\n")
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("data", [bytes(64), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"arch: hailo8\n\0\0\0"])
def test_binary_data_is_refused(tmp_path, data):
    with pytest.raises(AutotuneError, match="is not text"):
        read(tmp_path, data)
