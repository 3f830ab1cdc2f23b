"""What every executor must do with a stage, wherever it runs it."""

import contextlib
import shutil
from types import SimpleNamespace

import pytest

from autotune.builder.compilers.dfc.compiler import Parse, Parsed
from autotune.builder.config.schema import Limits
from autotune.builder.executors.dask import client
from autotune.builder.executors.local import LocalExecutor
from autotune.builder.stages.stage import Input, Interrupted, Stage, StageProgress
from autotune.files import file_hash
from autotune.hailo.sandbox.site import Site
from tests.project import wait_for
from tests.runs.support import Cluster, processes_in, small_project


@contextlib.contextmanager
def local(project):
    yield LocalExecutor(1, Limits(), Site(str(project.dfc.python)))


@contextlib.contextmanager
def dask(project):
    pytest.importorskip("distributed")
    from autotune.builder.executors.dask.client import ClusterExecutor

    with Cluster(project.folder / "cluster") as cluster:
        cluster.add_worker("worker")
        target = client.Cluster(cluster.address, str(project.dfc.python), "3.33.1")
        with ClusterExecutor(target, Limits(), False, print) as executor:
            yield executor


@pytest.fixture(scope="module", params=[local, dask])
def machine(request, tmp_path_factory):
    project = small_project(tmp_path_factory.mktemp("project"))
    with request.param(project) as executor:
        yield SimpleNamespace(executor=executor, project=project)


@pytest.fixture
def parse(machine, tmp_path):
    """Runs in tmp_path. Each test names its own net, since a worker remembers finished stages."""
    model = shutil.copy(machine.project.folder / "model.onnx", tmp_path / "model.onnx")
    inputs = {model.name: Input(f"inputs/{model.name}", file_hash(model))}

    def execute(net_name, fault=None, progress=None):
        machine.project.dfc.configure(faults=[{"stage": "parse", "kind": fault}] if fault else [])
        request = Parse(model=model.name, arch="hailo8l", net_name=net_name, start_nodes=[], end_nodes=[])
        stage = Stage(request.stage, request.model_dump(), inputs)
        return machine.executor.execute(stage, tmp_path, progress or StageProgress())

    return execute


def test_it_has_room_for_a_trial(machine):
    assert machine.executor.capacity() == 1


def test_a_stage_leaves_its_products_in_its_folder(parse, tmp_path):
    progress = StageProgress()

    outcome = parse("plain", progress=progress)

    assert (outcome.failure, progress.stage) == (None, "parse")
    assert "conv1" in Parsed.model_validate(outcome.reply).layers
    assert {"parsed.har", "console.log"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("fault", "kind"), [("parse_unsupported_op", "parse_unsupported_op"), ("segfault", "compiler_crash")]
)
def test_a_failure_is_an_outcome_with_its_log(parse, tmp_path, fault, kind):
    failure = parse(fault, fault).failure

    assert (failure.stage, failure.kind) == ("parse", kind)
    assert (tmp_path / "console.log").exists()


def test_a_stop_ends_the_stage_s_process(machine, parse, tmp_path):
    project = machine.project
    earlier = len(project.calls("translate"))

    with pytest.raises(Interrupted):
        parse("stopped", "hang", StageProgress(lambda: len(project.calls("translate")) > earlier))

    assert wait_for(lambda: not processes_in(project.calls("translate")[-1]["cwd"]))
    assert parse("stopped").failure is None
