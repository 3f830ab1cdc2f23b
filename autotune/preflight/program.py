"""`--for`: keeping a search to what one program can run, before anything is compiled."""

from collections.abc import Iterator

from autotune.builder.config.programs import PROGRAMS, ULTRALYTICS, by_position
from autotune.builder.spec import BuildSpec
from autotune.errors import AutotuneError
from autotune.hailo.alls.settings import conversions_in, has_nms
from autotune.hailo.alls.syntax import Script
from autotune.model.graph import Graph
from autotune.preflight.problem.source_model import OnnxSource, SourceModel
from autotune.runtime.frames import takes_one_photo
from autotune.runtime.tasks.detection import Detection
from autotune.runtime.tasks.registry import class_count, task_name
from autotune.runtime.tasks.similarity import Vector


def only_with_nms(spec: BuildSpec) -> BuildSpec:
    """Leave out the end nodes that give no NMS, so that the winner has it."""
    if (first := next(iter(spec.cuts))) not in spec.heads:
        raise AutotuneError(
            f"NMS cannot be added: the end nodes '{first}' are no head that the DFC can decode. It decodes "
            "the head convolutions of YOLOv5, YOLOv8, YOLO11, YOLOX and NanoDet, for plain boxes only. "
            "Put such end nodes first, or decode on the host, with `nms: auto` and without --for."
        )
    cuts = {name: nodes for name, nodes in spec.cuts.items() if name in spec.heads}
    return spec.model_copy(update={"cuts": cuts, "splits": {}})


def suited(program: str, arch: str, model: SourceModel, spec: BuildSpec, script: Script) -> BuildSpec:
    names = [spec.class_name(number) for number in range(class_count(spec.task) or len(spec.class_names))]
    if problems := [*_input_problems(spec, script), *PROGRAMS[program].problems(arch, names)]:
        raise AutotuneError(
            "\n".join([f"This model cannot work in {program}:", *(f"- {p}" for p in problems)])
        )
    name, ends = next(iter(spec.cuts.items()))
    if program == ULTRALYTICS and task_name(spec.task) == Vector.name and isinstance(model, OnnxSource):
        cuts = {name: ends for name, ends in spec.cuts.items() if _is_softmax(model.graph, ends)}
        if not cuts:
            raise AutotuneError(
                "Ultralytics needs a classifier that ends with a softmax. Export it with one."
            )
        return spec.model_copy(update={"cuts": cuts})
    if program == ULTRALYTICS and (raw := by_position(ends)):
        own = script.find("change_output_activation")
        return spec.model_copy(update={"cuts": {name: raw[0]}, "sigmoid_after": [] if own else raw[1]})
    if task_name(spec.task) != Detection.name and not has_nms(script):
        raise AutotuneError(
            f"{program} needs NMS in the HEF. The DFC has that only for plain boxes, and the task is "
            f"{task_name(spec.task)}. Leave out --for: the export's own infer.py runs it."
        )
    return spec if has_nms(script) else only_with_nms(spec)


def _is_softmax(graph: Graph, ends: list[str]) -> bool:
    return [graph.node(end).op_type for end in ends] == ["Softmax"]


def _input_problems(spec: BuildSpec, script: Script) -> Iterator[str]:
    first, conversions = spec.inputs[0], conversions_in(script)
    if next(iter(spec.cuts)) in spec.splits:
        yield "It needs several HEFs for each frame."
    elif spec.has_front:
        yield "Its first layers run on the host. Leave out start_nodes."
    elif not takes_one_photo(spec.inputs) or first.shape[2] != 3:
        yield "It does not take one colour photo. Calibrate on photos."
    elif not first.normalized_on_chip:
        yield "It takes normalized values, not raw pixels. Add `normalization` to the script."
    elif list(conversions) != ["bgr_to_rgb"] * (first.channels == "bgr"):
        line = "`input_conversion(bgr_to_rgb)` as the only" if first.channels == "bgr" else "no"
        yield f"It would not take RGB. Give a --script with {line} conversion."
