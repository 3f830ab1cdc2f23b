"""The user's model as a search sees it: its inputs, cuts and sizes, and what its outputs mean."""

import math
from functools import partial
from itertools import accumulate, chain
from pathlib import Path

import onnx

from autotune import values
from autotune.builder.compilers.registry import DFC
from autotune.builder.config.loader import Origin, refuse_other_file
from autotune.builder.config.schema import SearchFile
from autotune.builder.context import Compiler
from autotune.builder.recipe import knobs
from autotune.builder.recipe.remedies import has_attention
from autotune.builder.recipe.repairs import DECONV_AS_CONV
from autotune.builder.scoring.samples import StreamedModel, decoded, preprocessed, streamed
from autotune.builder.scoring.score_command import check_score_command
from autotune.data.dataset import Dataset
from autotune.data.labels.names import Ids
from autotune.data.metrics.measures import SURE_SCORE
from autotune.errors import AutotuneError, suggestion
from autotune.findings import Finding
from autotune.model import onnx_file, support
from autotune.model.classes import only_classes
from autotune.model.cuts import Cut, cut_at, propose_cuts, start_tensors
from autotune.model.graph import WEIGHTED_OPS, Graph, fold, is_resizable_as_exported, label
from autotune.model.heads import Head, recognize_head
from autotune.model.parts import Part, steps_of
from autotune.model.resize import at_size, stride_of
from autotune.model.rewrites.layers import can_avoid_deconv, deconv_warnings
from autotune.model.rewrites.rewriting import REWRITES, WRAPPER, Rewritten, rewrite
from autotune.model.tflite import read_tflite
from autotune.model.workload import Workload, kind_of
from autotune.preflight.problem.checkpoint import as_onnx
from autotune.preflight.problem.labelled_check import FULL_MAP, LabelledModel
from autotune.preflight.problem.preprocessing import bare_inputs, takes_photos
from autotune.preflight.problem.task_detection import NothingDetected, check_detections, detect_layout
from autotune.preflight.space import graphs
from autotune.preflight.space.graphs import choose_cuts
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks.base import Layout, TaskSpec
from autotune.runtime.tasks.detection import Detection
from autotune.runtime.tasks.registry import detects
from autotune.runtime.tasks.similarity import Unknown, is_vector
from autotune.values import NO_SIZE, Size

_SAMPLES_FOR_REWRITES = 4
_ENOUGH_SURE_BOXES = 3
_YOLO_KINDS = ("yolox", "yolov5", "yolov5_raw", "yolov8")


def asked_sizes(search: SearchFile) -> list[tuple[int, Size]]:
    return [
        (index, values.size(size))
        for index, size in enumerate(search.space.resolution or ())
        if size != "native"
    ]


class OnnxSource:
    file_name = "model.onnx"

    def __init__(self, search: SearchFile, origin: Origin, *, for_chip: bool = True) -> None:
        self._search, self._origin, self.for_chip = search, origin, for_chip
        with origin.blame("model"):
            model, was_half = onnx_file.read_widened(as_onnx(search.model))
            # A dynamic export has no size of its own, so the largest that is asked for is the reference.
            sizeless = is_resizable_as_exported(model) and not onnx_file.exported_size(model)
            largest = max((size for _, size in asked_sizes(search)), key=math.prod, default=None)
        with origin.blame(*(("space", knobs.RESOLUTION) if sizeless and largest else ("model",))):
            graph = graphs.folded(model, largest if sizeless else None)
        self.metadata, self.class_names = onnx_file.metadata(model), onnx_file.class_names(model)
        self.all_classes, self.kept_classes = self.class_names, list[int]()
        self._named = named = [*(search.start_nodes or ()), *chain(*(search.space.end_nodes or {}).values())]
        self._rewrite = partial(rewrite, model, graph, was_half=was_half, keep=named)
        # The user's own metric, or program, reads the outputs as they are.
        keeps_outputs = search.goal.score_command or search.outputs.layout == Unknown.name
        self._discarded = [WRAPPER.name] if keeps_outputs else []
        self._settle()

    def discard_differing_rewrite(self, dataset: Dataset, inputs: list[InputSpec]) -> bool:
        """Check the rewrites on a few samples. Return whether one differed, which may change the cuts."""
        if not self._rewritten.steps:
            return False
        samples = list(preprocessed(dataset, range(len(dataset.names))[:_SAMPLES_FOR_REWRITES], inputs))
        if name := self._rewritten.first_differing(samples):
            self._discarded.append(name)
            self._settle()
        return bool(name)

    def keep_classes(self, names: list[str], layout: Layout) -> None:
        """Remove the classes that the search does not list. `names` are all of the model's."""
        numbers = {name.casefold(): number for number, name in enumerate(names[: layout.classes])}
        if not numbers or self._search.exports:
            raise AutotuneError("This needs one ONNX detector, with class names in it or in its labels.")
        for name in self._search.classes:
            if name.strip().casefold() not in numbers:
                raise AutotuneError(f"The model has no class '{name}'.{suggestion(name, names)}")
        self.kept_classes = sorted({numbers[name.strip().casefold()] for name in self._search.classes})
        self.all_classes, self.class_names = names, [names[number] for number in self.kept_classes]
        if len(self.kept_classes) < layout.classes:
            model = only_classes(self._graph, layout, self.kept_classes, self.class_names)
            self.metadata = onnx_file.metadata(model)
            self._rewrite = partial(rewrite, model, fold(model, self._graph.size), keep=self._named)
            self._settle()

    def _settle(self) -> None:
        """Rewrite the model, and choose the chip's part of the result."""
        search, origin = self._search, self._origin
        self._rewritten = rewritten = self._rewrite(discarded=self._discarded)
        self._graph = graph = rewritten.graph
        self._layouts: dict[tuple[object, ...], tuple[Layout, list[Finding]]] = {}
        self.rewrites, self.chip_repairs = rewritten.names, list[str]()
        self.inputs = bare_inputs({name: graph.shapes[name] for name in graph.inputs})
        self.native = str(graph.size or NO_SIZE)
        with origin.blame("start_nodes"):
            self.start_nodes = [self._start_label(name) for name in search.start_nodes or ()]
            self.chip_inputs = start_tensors(graph, self.start_nodes)
        self.starts_inside = not set(self.chip_inputs) <= set(graph.inputs)
        self.gives_vectors = all(is_vector(graph.shapes.get(name, ())) for name in graph.outputs)
        notes = list(rewritten.left_out)
        notes += [f"{search.model.name} was exported with your yolo command."] * (
            search.model.suffix == ".pt"
        )
        self.findings = [Finding("detail", REWRITES[name].note) for name in self.rewrites]
        self.findings += [Finding("note", note) for note in notes]
        self.splits: dict[str, list[Part]] = {}
        self.workload: Workload | None = None
        if not self.for_chip:  # a head still tells the model's family
            self.cuts = propose_cuts(graph)
            self.first_cut: Cut | None = None
            return
        try:
            self.cuts, self.splits, of_cuts = choose_cuts(
                graph, search.space.end_nodes, self.start_nodes, origin
            )
        except AutotuneError as error:
            error.args = (" ".join([str(error), *rewritten.left_out]),)
            raise
        self.chip_repairs = [DECONV_AS_CONV] * can_avoid_deconv(graph)
        self.findings += of_cuts
        with origin.blame("start_nodes"):
            cuts = [self._cut(graph, name) for name in self.cuts]
        ends, parts = [cut.ends for cut in cuts], self.splits.get(next(iter(self.cuts)))
        chip_nodes = (
            [node for step in steps_of(graph, parts) if step.on_chip for node in step.nodes]
            if parts
            else cuts[0].body_nodes
        )
        self.first_cut = cuts[0]
        self.output_values = max(sum(math.prod(graph.shapes[end]) for end in each) for each in ends)
        self.parameters, operations = graph.cost(chip_nodes)
        kind = kind_of(graph, chip_nodes, ends[0], has_attention=has_attention(graph))
        values_in = sum(math.prod(spec.shape) for spec in self.inputs)
        self.workload = Workload(kind, self.parameters, operations, values_in)
        warnings = [
            *support.format_warnings(graph, search.arch),
            *support.node_warnings(graph, chip_nodes),
        ]
        self.findings += [Finding("detail", each) for each in deconv_warnings(graph, chip_nodes)]
        self.findings += [Finding("warning", warning) for warning in warnings]

    def _cut(self, graph: Graph, name: str) -> Cut:
        """A split counts as one cut here, with its host steps inside."""
        if name not in self.splits:
            return cut_at(graph, self.cuts[name], self.start_nodes)
        steps = steps_of(graph, self.splits[name])
        return Cut(graph, graph.inputs, [end for step in steps if step.on_chip for end in step.outputs])

    @property
    def graph(self) -> Graph:
        return self._graph

    def _start_label(self, name: str) -> str:
        graph = self._graph
        if name in graph.inputs:
            return name
        try:
            return label(graph.node(name))
        except AutotuneError:
            hint = suggestion(name, [*graph.inputs, *map(label, graph.nodes)])
            raise AutotuneError(f"The model has no node or input '{name}'.{hint}") from None

    def heads(self, layout: Layout | None = None) -> dict[str, Head]:
        found = {
            name: recognize_head(cut_at(self._graph, nodes, self.start_nodes), layout)
            for name, nodes in self.cuts.items()
            if name not in self.splits
        }
        return {name: head for name, head in found.items() if head}

    def detect_task(
        self, dataset: Dataset, inputs: list[InputSpec], least_score: float, iou: float
    ) -> TaskSpec:
        model = streamed(self._graph.whole())
        layout, findings = self._layout(model, dataset, inputs)
        task = TaskSpec(layout, least_score, iou)
        self.findings += [finding for finding in findings if finding not in self.findings]
        try:
            self.findings += check_detections(model, dataset, inputs, task) if detects(task) else []
        except NothingDetected as error:
            if not self._search.goal.score_command:  # the user's own metric needs no boxes
                raise
            self.findings.append(Finding("warning", str(error)))
        return task

    def _layout(
        self, model: StreamedModel, dataset: Dataset, inputs: list[InputSpec]
    ) -> tuple[Layout, list[Finding]]:
        """Each answer takes many runs of the model. A detector's holds for every fit and channel order."""
        scale = tuple((*sorted(each.mean or ()), *sorted(each.std or ())) for each in inputs)
        if not (found := self._layouts.get(tuple(inputs)) or self._layouts.get(scale)):
            found = detect_layout(model, dataset, inputs, self.metadata, self._search.outputs)
            is_settled = found[0].kind in Detection.kinds and not found[1]
            self._layouts[scale if is_settled else tuple(inputs)] = found
        return found

    def is_yolo(self, dataset: Dataset, inputs: list[InputSpec]) -> bool:
        model = streamed(self._graph.whole())
        return len(inputs) == 1 and self._layout(model, dataset, inputs)[0].kind in _YOLO_KINDS

    def has_sure_boxes(self, dataset: Dataset, inputs: list[InputSpec], task: TaskSpec) -> bool:
        """Whether the model is sure of enough boxes for them to take the place of labels."""
        outputs = streamed(self._graph.whole())(preprocessed(dataset, dataset.held_out, inputs))
        found = decoded(task, outputs, dataset, inputs[0])
        counts = accumulate(int((each.values[:, 4] > 1.1 * SURE_SCORE).sum()) for each in found)
        return any(count >= _ENOUGH_SURE_BOXES for count in counts)

    def with_labels(self, dataset: Dataset, ids: Ids = ()) -> LabelledModel:
        model = streamed(self._graph.whole())
        return LabelledModel(
            model, dataset, lambda spec: TaskSpec(self._layout(model, dataset, [spec])[0], *FULL_MAP), ids
        )

    def sizes(self, aspect: float | None) -> list[str]:
        for size, path in self._search.exports.items():
            with self._origin.blame("exports", size):
                self._check_export(values.size(size), path)
        if self._graph.size is None:
            return [self.native]
        if self._search.space.resolution:
            return self._checked_sizes(self._search.space.resolution)
        # A classifier looks at the whole picture, so a rectangle is no free speed for it.
        return self._default_sizes(self._graph.size, None if self.gives_vectors else aspect)

    def _checked_sizes(self, asked: list[str]) -> list[str]:
        graph, exports = self._graph, self._search.exports
        for index, size in asked_sizes(self._search):
            if size != graph.size and str(size) not in exports:
                with self._origin.blame("space", knobs.RESOLUTION, index):
                    graphs.resized(graph, size)
        found = list(dict.fromkeys(self.native if size == "native" else size for size in asked))
        self.findings += [
            Finding("warning", f"The export for {size} is not tried, since resolution does not list it.")
            for size in exports
            if size not in found
        ]
        return found

    def _default_sizes(self, native: Size, aspect: float | None) -> list[str]:
        found, refusals, exports = [], [], self._search.exports
        stride = stride_of(self._graph)
        for size in graphs.default_sizes(native, stride, aspect):
            try:
                if str(size) not in exports:
                    at_size(self._graph, size)
                found.append(str(size))
            except AutotuneError as refusal:
                other = graphs.like_native(size, native, stride)
                if other not in (size, native) and graphs.can_take(self._graph, other):
                    found.append(str(other))
                else:
                    refusals.append(Finding("note", str(refusal)))
        self.findings += refusals[:1]
        return list(dict.fromkeys([*found, *exports]))

    def _check_export(self, size: Size, path: Path) -> None:
        other = self._export(path, size).graph
        if other.size != size:
            raise AutotuneError(
                f"{path} takes {other.size} (height x width), not {size}. Name it under that size."
            )
        if (other.inputs, other.outputs) != (self._graph.inputs, self._graph.outputs):
            raise AutotuneError(
                f"{path} has other inputs or outputs than the model. Export both in the same way."
            )
        try:
            at_size(self._graph, size)
            fixed_ops = set(WEIGHTED_OPS)
        except AutotuneError:  # a dense layer's weights may depend on the size
            fixed_ops = {op for op in WEIGHTED_OPS if op.startswith("Conv")}
        weights = {g.cost(n for n in g.nodes if n.op_type in fixed_ops)[0] for g in (other, self._graph)}
        if len(weights) > 1:
            raise AutotuneError(f"{path} has another number of weights than the model. Export the same one.")
        try:
            for name in self.cuts:
                self._cut(other, name)
        except AutotuneError as error:
            fix = "Export both in the same way."
            raise AutotuneError(f"{path} has other nodes than the model. {fix} {error}") from None

    def _export(self, path: Path, size: Size) -> Rewritten:
        """Read an export, with those rewrites that the model has."""
        model = onnx_file.read_onnx(path)
        return rewrite(model, fold(model, size), discarded=REWRITES.keys() - self.rewrites)

    def copy(self, path: Path, target: Path) -> None:
        """Write the rewritten model or export, with any external weights taken in."""
        size = next((size for size, export in self._search.exports.items() if export == path), None)
        own = size is None or path == self._search.model
        rewritten = self._rewritten if own else self._export(path, values.size(size))
        onnx.save(rewritten.model, target, format="protobuf")


class TfliteSource:
    """Only the DFC can run or cut a TFLite model."""

    file_name = "model.tflite"
    for_chip = True

    def __init__(self, search: SearchFile, origin: Origin, compiler: Compiler) -> None:
        with origin.blame("model"):
            model = read_tflite(search.model)
            if not compiler.reads_tflite:
                raise AutotuneError(
                    "The preview runs ONNX only. Search a TFLite model with the DFC, or export it to ONNX."
                )
        self.metadata, self.class_names, self.findings = dict[str, str](), list[str](), list[Finding]()
        self.rewrites, self.chip_repairs = list[str](), list[str]()
        self.inputs = bare_inputs(model.inputs, nhwc=True)
        self.native = str(self.inputs[0].size or NO_SIZE)
        self.start_nodes, self.chip_inputs, self.starts_inside = list[str](), list(model.inputs), False
        self.cuts = search.space.end_nodes or model.cuts
        if model.heads and not search.space.end_nodes:
            warning = (
                "The DFC often refuses the Reshapes at the end of such a model, so end_nodes heads is tried "
                "first. That HEF has no NMS, and your program must join and decode its maps."
            )
            self.findings.append(Finding("warning", warning))
        self.splits: dict[str, list[Part]] = {}
        self.first_cut: Cut | None = None
        self.output_values = 0  # unknown without the DFC
        self.parameters, self.workload = search.model.stat().st_size // 4, None
        with origin.blame("start_nodes"):
            if not set(search.start_nodes or ()) <= set(model.inputs):
                raise AutotuneError(
                    f"A TFLite model can start only at its inputs: {', '.join(model.inputs)}."
                )
        for name, nodes in self.cuts.items():
            with origin.blame("space", knobs.END_NODES, name):
                for node in (node for node in nodes if node not in model.tensors):
                    raise AutotuneError(f"The model has no node '{node}'.{suggestion(node, model.tensors)}")

    def heads(self, layout: Layout | None = None) -> dict[str, Head]:
        return {}

    def detect_task(
        self, dataset: Dataset, inputs: list[InputSpec], least_score: float, iou: float
    ) -> TaskSpec:
        return TaskSpec(Layout("unknown", ()), least_score, iou)

    def sizes(self, aspect: float | None) -> list[str]:
        return [self.native]

    def copy(self, path: Path, target: Path) -> None:
        target.write_bytes(path.read_bytes())


SourceModel = OnnxSource | TfliteSource


def load_model(search: SearchFile, origin: Origin, compiler: Compiler = DFC) -> SourceModel:
    with origin.blame("model"):
        refuse_other_file(search.model)
    if search.goal.score_command:
        with origin.blame("goal", "score_command"):
            check_score_command(search.goal.score_command, origin.score_folder)
    if search.model.suffix.lower() == ".tflite":
        return TfliteSource(search, origin, compiler)
    return OnnxSource(search, origin)


def can_resize(model: SourceModel, *, raw_pixels: bool) -> bool:
    one_photo = len(model.inputs) == 1 and takes_photos(model.inputs[0])
    return isinstance(model, OnnxSource) and one_photo and raw_pixels
