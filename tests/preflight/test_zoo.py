import json
import shutil

import onnx
import pytest
import yaml

from autotune.model.cuts import propose_cuts
from autotune.model.graph import fold
from autotune.preflight.zoo import find_script, read_network
from tests import graphs
from tests.shared import DATA, needs_data

NORMALIZATION = "normalization1 = normalization([0, 0, 0], [255, 255, 255])\n"
NMS = 'nms_postprocess("../../postprocess_config/net.json", meta_arch=yolov8, engine=cpu)\n'
FILES = {
    "base/base.yaml": "parser: {nodes: [null, null]}\npreprocessing: {padding_color: 0, meta_arch: null}",
    "base/yolo.yaml": """base: [base/base.yaml]
preprocessing: {meta_arch: yolo_v5, padding_color: 114}
parser:
  normalization_params: {normalize_in_net: true, mean_list: [0, 0, 0], std_list: [255.0, 255.0, 255.0]}
""",
    "networks/net.yaml": "base: [base/yolo.yaml]\npaths: {alls_script: net.alls}\n",
    "alls/generic/net.alls": NORMALIZATION + NMS,
    "alls/hailo15h/base/net.alls": NORMALIZATION,
    "postprocess_config/net.json": json.dumps({"classes": 80, "image_dims": [640, 640], "bbox_decoders": []}),
}
NETWORK = "zoo/cfg/networks/net.yaml"


@pytest.fixture
def zoo(user):
    for name, text in FILES.items():
        (user.folder / "zoo/cfg" / name).parent.mkdir(parents=True, exist_ok=True)
        (user.folder / "zoo/cfg" / name).write_text(text)
    return user.folder / "zoo/cfg"


def init(user, more="", network=NETWORK, arch="hailo8l"):
    with (user.folder / network).open("a") as file:
        file.write(more)
    result = user.cli("init", "model.onnx", "--zoo", network, "--calib", "photos", "--arch", arch)
    written = user.folder / "search.yaml"
    said = " ".join((result.out + result.err).split())
    return said, yaml.safe_load(written.read_text()) if written.exists() else None


def check(user):
    result = user.cli("check", "search.yaml", "--preview")
    assert result.code == 0, result.out
    return result.out


def test_the_script_nodes_and_preprocessing_are_taken_over(user, zoo):
    ends = propose_cuts(fold(graphs.yolov8()))["heads"]

    _, search = init(user, f"parser: {{nodes: [images, {json.dumps(ends)}]}}")

    assert search["script"] == "zoo/cfg/alls/generic/net.alls"
    assert (search["space"]["end_nodes"], search.get("start_nodes")) == ({"zoo": ends}, None)
    assert (search["calibration"]["std"], search["calibration"]["fit"]) == ([255] * 3, "letterbox")
    assert "have classes 80, but the model's head has 3" in check(user)


@pytest.mark.parametrize(("arch", "folder"), [("hailo8", "generic"), ("hailo10h", "hailo15h/base")])
def test_the_chips_own_script_comes_first(zoo, arch, folder):
    assert find_script("net.alls", arch, zoo / "networks/net.yaml") == zoo / "alls" / folder / "net.alls"


def test_what_is_not_taken_over_is_printed_and_written(user, zoo):
    more = "parser: {nodes: [in0, [Conv_1, Conv_2]]}\nhn_editor: {flip: true, bgr2rgb: True}\n"

    said, search = init(user, more + "preprocessing: {padding_color: 0}")

    for text in (said, (user.folder / "search.yaml").read_text()):
        assert all(word in text for word in ("in0", "Conv_1, Conv_2", "flip", "pads"))
    assert (list(search["space"]["end_nodes"]), search["calibration"]["channels"]) == (["heads"], "bgr")
    check(user)


def test_without_its_script_the_yamls_normalization_is_used(user, zoo):
    shutil.rmtree(zoo / "alls")

    said, search = init(user, "parser: {normalization_params: {std_list: '${x.std}'}}\nx: {std: [250]}")

    assert "net.alls was not found" in said
    assert (search.get("script"), search["calibration"]["std"]) == (None, [250] * 3)
    check(user)


def test_files_that_were_copied_into_one_folder_are_found(user, zoo):
    for name in FILES.keys() - {"alls/hailo15h/base/net.alls"}:
        shutil.copy(zoo / name, user.folder)
    shutil.rmtree(zoo)

    assert init(user, network="net.yaml")[1]["script"] == "net.alls"
    assert "have classes 80" in check(user)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("base: [base/gone.yaml]", "base/yolo.yaml:1: its base file base/gone.yaml was not found"),
        ("base: [networks/net.yaml]", "net.yaml -> yolo.yaml -> net.yaml"),
        ("base: [[a]]", "base must list file names"),
        ("parser: {nodes: Conv_1}", "parser.nodes must be [start, end]"),
        ("parser: {normalization_params: {std_list: [x]}}", "parser.normalization_params.std_list: "),
        ("- a", "is not a Model Zoo YAML"),
    ],
)
def test_a_faulty_base_is_named(user, zoo, text, said):
    (zoo / "base/yolo.yaml").write_text(text)

    message, search = init(user)

    assert (said in message, search) == (True, None), message


@pytest.mark.parametrize("raw", [True, False])
def test_anchors_are_stated_only_where_the_graph_lacks_them(user, zoo, raw):
    model = graphs.yolov5()
    graph = fold(model)
    if raw:
        ends = [graph.node(name).output[0] for name in propose_cuts(graph)["heads"]]
        whole = onnx.shape_inference.infer_shapes(model)
        model = onnx.utils.Extractor(whole).extract_model(list(graph.inputs), ends)
    onnx.save(model, user.folder / "model.onnx")
    sizes = [[side * level for side in (4, 5, 6, 7, 8, 9)] for level in (4, 2, 1)]
    anchors = f"{{strides: [32, 16, 8], sizes: {sizes}}}"

    _, search = init(user, f"postprocessing: {{meta_arch: yolo_v5, anchors: {anchors}}}")

    assert search.get("outputs") == ({"strides": [8, 16, 32], "anchors": sizes[::-1]} if raw else None)
    assert "have classes 80, but the model's head has 3" in check(user)


@pytest.mark.parametrize("command", ["run", "check", "init", "eval", "inspect", "build"])
@pytest.mark.parametrize(
    ("name", "instead"),
    [
        (NETWORK, f"autotune init MODEL.onnx --zoo {NETWORK}"),
        ("net.har", "autotune init MODEL.onnx --script"),
        ("data.yaml", "autotune run MODEL.onnx --calib data.yaml"),
    ],
)
def test_another_kind_of_file_gets_the_command_to_use(user, zoo, command, name, instead):
    (user.folder / "net.har").write_bytes(bytes(512))
    (user.folder / "data.yaml").write_text("train: images\nval: images\nnames: [cat]\n")

    result = user.cli(command, name, *(["model.onnx", "-o", "out"] if command == "build" else []))

    assert result.code
    assert instead in " ".join((result.out + result.err).split())


@needs_data
def test_the_real_networks_are_read():
    folder, wanted = DATA / "zoo/cfg/networks", ("yolov8n", "yolov5n_seg", "yolov5m_wo_spp_yuy2")
    networks = {path.stem: read_network(path) for path in folder.glob("yolov*.yaml") if path.stem in wanted}

    assert all(network.script for network in networks.values())
    assert (networks["yolov8n"].std, networks["yolov8n"].end_nodes) == ([255] * 3, [])
    assert networks["yolov5n_seg"].start_nodes == ["images"]
    assert networks["yolov5m_wo_spp_yuy2"].yuy2


def test_a_path_with_a_narrow_no_break_space_is_kept(user, zoo):
    folder = (user.folder / "zoo").rename(user.folder / "zoo 9\u202fAM")

    init(user, network=f"{folder.name}/cfg/networks/net.yaml")

    check(user)
