import ast
import json
import os
import sys

import pytest

from autotune.builder.compilers.dfc import installation
from autotune.errors import AutotuneError
from autotune.hailo.sandbox.beside import survey
from autotune.hailo.sandbox.site import Site
from tests.standins.dfc import StandinDfc


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    return StandinDfc.create(tmp_path_factory.mktemp("dfc") / "env")


def test_it_is_found_by_its_python_its_folder_or_its_command(standin, monkeypatch):
    named = [
        installation.find_dfc(Site(str(path))) for path in (standin.python, standin.python.parent.parent)
    ]
    monkeypatch.setenv("PATH", f"{standin.python.parent}{os.pathsep}{os.environ['PATH']}")

    assert [*named, installation.find_dfc()] == [
        installation.FoundDfc(Site(str(standin.python)), "3.33.1")
    ] * 3


def test_without_one_the_error_names_both_ways_on(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(installation.DfcNotFound, match=r"--dfc-python.*--preview"):
        installation.find_dfc()


def test_a_python_without_the_compiler_is_refused_with_its_own_words():
    with pytest.raises(AutotuneError, match="No module named 'hailo_sdk_client'"):
        installation.find_dfc(Site(sys.executable))


@pytest.mark.parametrize(
    ("version", "arch", "needs"), [("5.1.0", "hailo8l", "3.x"), ("3.33.1", "hailo10h", "5.x")]
)
def test_a_release_for_other_chips_is_refused(version, arch, needs):
    with pytest.raises(AutotuneError, match=f"needs DFC {needs}"):
        installation.FoundDfc(Site("python"), version).for_arch(arch)


def test_the_environment_always_has_a_user(standin, monkeypatch):
    monkeypatch.delenv("USER", raising=False)  # without which the import fails

    assert installation.find_dfc(Site(str(standin.python))).version == "3.33.1"


def test_gpus_come_from_nvidia_smi_emptiest_first(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, 900'; echo '1, 4'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    assert survey.gpus() == ["1", "0"]


def test_the_worker_is_python_3_8_and_needs_only_numpy_and_the_compiler():
    tree = ast.parse(installation.WORKER.read_text(), feature_version=(3, 8))

    imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert imported - set(sys.stdlib_module_names) == {"numpy", "hailo_sdk_client"}


def test_the_worker_tells_its_own_faults_from_the_compilers(standin, tmp_path):
    def exit_code(request):
        (tmp_path / "request.json").write_text(json.dumps(request))
        site = Site(str(standin.python))
        return installation.run_worker(
            site, tmp_path, "-1", is_private=False, seconds=60, memory=1 << 32
        ).code

    assert exit_code({"stage": "compile"}) == 1  # the compiler finds no HAR
    assert exit_code({"stage": "parse"}) == 70  # the request lacks its entries
