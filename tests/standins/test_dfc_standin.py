"""The contract of the DFC. The stand-in must keep it, or tests built on the stand-in prove nothing.

Set AUTOTUNE_TEST_DFC_PYTHON to the python of a real DFC, and the contract is checked against that one too.
"""

import os
import subprocess
import textwrap
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from autotune.builder.compilers.dfc import installation
from tests.standins.dfc import StandinDfc

REAL = os.environ.get("AUTOTUNE_TEST_DFC_PYTHON")
PRELUDE = """
import numpy as np
from hailo_sdk_client import ClientRunner, InferenceContext, __version__

arch = "hailo10h" if __version__.startswith("5.") else "hailo8l"
images = np.random.default_rng(0).uniform(0, 255, (64, 16, 24, 3)).astype(np.float32)

def parsed(script=None, ends=("second", "relu")):
    runner = ClientRunner(hw_arch=arch)
    runner.translate_onnx_model("m.onnx", "net", end_node_names=list(ends))
    if script:
        runner.load_model_script(script)
    return runner

def optimized(script=None):
    runner = parsed(script)
    runner.optimize(images)
    return runner

def emulated(runner):
    results = []
    for kind in (InferenceContext.SDK_FP_OPTIMIZED, InferenceContext.SDK_QUANTIZED):
        with runner.infer_context(kind) as context:
            results.append(runner.infer(context, images)[0])
    exact, noisy = results
    return exact, 10 * np.log10((exact**2).sum() / ((exact - noisy) ** 2).sum())

def reopened():
    optimized("model_optimization_flavor(optimization_level=1)").save_har("q.har")
    return ClientRunner(har="q.har")

def refused(text, call):
    try:
        call()
    except Exception as error:
        assert text in f"{type(error).__name__}: {error}", repr(error)
    else:
        raise AssertionError(f"accepted, where {text!r} was expected")
"""


@pytest.fixture
def dfc(tmp_path):
    return StandinDfc.create(tmp_path / "dfc")


@pytest.fixture
def folder(tmp_path):
    random = np.random.default_rng(0)
    kernels = {"w1": (8, 3, 1, 1), "w2": (4, 8, 1, 1)}
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["a"], "first"),
        helper.make_node("Relu", ["a"], ["b"], "relu"),
        helper.make_node("Conv", ["b", "w2"], ["c"], "second"),
        helper.make_node("Round", ["c"], ["y"], "round"),
    ]
    graph = helper.make_graph(
        nodes,
        "m",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 3, 16, 24])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 4, 16, 24])],
        [numpy_helper.from_array(random.standard_normal(s, np.float32), n) for n, s in kernels.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path


def run_in(folder, python, code, env, seconds):
    command = [python, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def on_standin(dfc, folder):
    """Runs code after the prelude, and fails the test if an assertion in it does."""
    env = {"USER": "tester", "PATH": os.defpath, "VIRTUAL_ENV": str(dfc.folder)}
    return partial(run_in, folder, dfc.python, env=env, seconds=60)


@pytest.fixture(params=["stand-in", "real"] if REAL else ["stand-in"])
def on_any(request, folder):
    if request.param == "stand-in":
        return request.getfixturevalue("on_standin")
    python = installation.find_dfc(REAL).python
    return partial(
        run_in, folder, python, env=installation.environment(python, installation.NO_GPU), seconds=1800
    )


@pytest.mark.parametrize(
    ("said", "call"),
    [
        ("using these end node names: second", 'parsed(ends=["round"])'),
        ("MisspellNodeError", 'parsed(ends=["absent"])'),
        (">!<normalization", 'parsed("normalization([0, 0, 0], [1, 1, 1])")'),
        ("not a valid MOConfigCommand", 'parsed("model_optimization_config(bias_correction)")'),
        ("exist in the model", 'optimized("conv1 = normalization([0, 0, 0], [1, 1, 1])")'),
        ("exist in the HN", 'optimized("quantization_param(conv9, precision_mode=a8_w4)")'),
        ("BadInputsShape", "parsed().optimize(images.transpose(0, 3, 1, 2))"),
        ("requires quantized weights", "parsed().compile()"),
    ],
)
def test_misuse_is_refused(on_any, said, call):
    on_any(f"refused({said!r}, lambda: {call})")


def test_max_refuses_a_utilization(on_any):
    on_any("""
        script = "performance_param(compiler_optimization_level=max)\\nresources_param(max_utilization=0.8)"
        refused("requires automatic resource utilization", optimized(script).compile)
    """)


def test_outputs_come_in_the_order_of_the_end_nodes(on_any):
    on_any("""
        assert parsed().get_hn_dict()["net_params"]["output_layers_order"] == ["net/conv2", "net/conv1"]
    """)


def test_a_reopened_har_emulates_with_the_channels_last(on_any):
    console = on_any("""
        exact, snr = emulated(reopened())
        assert exact.shape == (64, 16, 24, 4)
        assert snr > 10
    """)
    assert "\tnet/output_layer2 SNR:\t" in console


def test_a_reopened_har_compiles(on_any):
    on_any("""
        assert reopened().compile().startswith(b"\\x01HEF")
    """)


# The rest holds for the stand-in alone: a real DFC differs by release, or its behaviour is unconfirmed.


def test_the_standin_has_none_of_autotune_s_packages(on_standin):
    on_standin("""
        for module in ("autotune", "optuna", "pydantic"):
            refused("ModuleNotFoundError", lambda: __import__(module))
    """)


def test_the_standin_refuses_what_a_real_dfc_may_accept(on_standin):
    on_standin("""
        refused("TypeError", lambda: ClientRunner("hailo8"))
        refused("invalid choice: 'hailo10h'", lambda: ClientRunner(hw_arch="hailo10h"))
        refused("MisspellNodeError", lambda: parsed(ends=["c"]))
    """)


def test_the_standin_emulates_with_the_snr_that_it_logged(on_standin):
    on_standin("""
        runner = reopened()
        assert runner.get_hn_dict()["net_params"]["output_layers_order"] == ["net/conv2", "net/conv1"]
        logged = runner.get_params_statistics()["net/conv2/layer_noise_analysis/snr"][0]
        assert abs(emulated(runner)[1] - logged) < 1
    """)


def test_the_standin_profiles_no_fps_on_several_contexts(on_standin, dfc):
    dfc.configure(contexts=3)
    on_standin("""
        runner = reopened()
        runner.compile()
        assert runner.profile()["stats"]["performance_details"][0]["fps"] == "N/A"
    """)


def test_the_standin_keeps_a_journal_of_its_calls(on_standin, dfc):
    on_standin("runner = reopened(); emulated(runner); runner.compile()")

    ended = [(call["call"], call["size"]) for call in dfc.calls() if call["event"] == "end"]
    assert ended == [(name, "16x24") for name in ("translate", "optimize", "infer", "infer", "compile")]


def test_faults_fire_only_where_and_as_often_as_asked(on_standin, dfc):
    dfc.configure(
        missing=["profile"],
        faults=[
            {"stage": "parse", "kind": "parse_unsupported_op", "size": "640x640"},
            {"stage": "optimize", "kind": "gpu_out_of_memory", "times": 1},
            {"stage": "compile", "kind": "layer_infeasible", "script_lacks": "set_seed"},
        ],
    )
    on_standin("""
        refused("GPU memory has been exhausted", optimized)
        refused("Agent infeasible", optimized().compile)
        refused("No valid partition", optimized("performance_param(compiler_optimization_level=max)").compile)
        runner = optimized("set_seed(seed=1)")
        runner.compile()
        assert not hasattr(runner, "profile")
    """)


def test_the_standin_refuses_a_new_ir_version_on_dfc_3_28(on_standin, dfc, folder):
    model = onnx.load(folder / "m.onnx")
    model.ir_version = 9
    onnx.save(model, folder / "m.onnx")
    dfc.configure(version="3.28.0")
    on_standin('refused("max supported IR version: 8", parsed)')


def test_the_standin_refuses_full_channels_for_a_packed_input(on_standin):
    on_standin("""
        line = "yuv = input_conversion(nv12_to_hailo_yuv, emulator_support=True)"
        refused("input shape (8, 24, 3)", lambda: optimized(line))
    """)


def test_the_standin_refuses_factors_that_do_not_tile(on_standin):
    on_standin("""
        line = "pre_quantization_optimization(global_avgpool_reduction, layers=conv1, division_factors={})"
        optimized(line.format([4, 6]))
        refused("do not divide", lambda: optimized(line.format([4, 5])))
    """)


def test_two_compiles_of_the_standin_race_on_a_shared_log(on_standin):
    on_standin("""
        from hailo_sdk_client._allocator import environment_log
        with environment_log():
            refused("unexpected crash", optimized().compile)
    """)


def test_the_standin_leaves_the_cache_of_an_unfinished_bias_correction(on_standin, dfc, folder):
    dfc.configure(faults=[{"stage": "bias_correction", "kind": "quant_nan", "times": 1}])
    on_standin('refused("NaN", reopened); reopened()')
    assert len(list(folder.glob("bias_correction_cache_*"))) == 1
