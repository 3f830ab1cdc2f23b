import pytest

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


@pytest.mark.parametrize(
    "command",
    ["inspect a.onnx", "inspect a.hef", "inspect a.tflite", "check a.alls", "check a.json", "explain a.log"],
)
def test_a_pointer_is_named_as_one(project, command):
    (project.folder / command.split()[1]).write_text(POINTER)
    result = project.cli(*command.split())
    assert result.code != 0 and "Git LFS pointer" in " ".join((result.out + result.err).split())


@pytest.mark.parametrize(("flag", "name"), [("--calib", "a.npy"), ("--script", "a.alls")])
def test_a_pointer_among_the_inputs_of_a_search(project, flag, name):
    (project.folder / name).write_text(POINTER)
    project.write_search()
    result = project.cli("check", "search.yaml", flag, name)
    assert result.code != 0 and "Git LFS pointer" in " ".join((result.out + result.err).split())
