"""The commands that a model script may hold."""

import os

from . import _grammar
from .sdk_backend.sdk_backend_exceptions import AllocatorScriptParserException, BackendScriptParserException

CAPS = [
    f"max_{x}_utilization" for x in ("control", "compute", "compute_16bit", "memory", "input_aligner", "apu")
]
PLACEMENT = {"place", "context", "bucket", "network_group", "defuse", "defuse_block", "buffers", "shortcut"}
PLACEMENT |= {
    "concat",
    "shape_splitter",
    "format_conversion",
    "transpose_concat",
    "ddr",
    "l4_portal",
    "merge",
}
PLACEMENT |= {"mux_demux", "join", "output_layer", "remove_node", "spatial_reshape_flow_params"}
_ASSIGNED = {"normalization", "input_conversion", "resize", "logits_layer"}
# Each command's stage, its counts of positional arguments and its keywords (None where the list is open).
_COMMANDS = {
    "normalization": ("M", (2, 3), ""),
    "input_conversion": ("M", (1, 2), "emulator_support"),
    "resize": ("M", (0, 1), "resize_shapes"),
    "change_output_activation": ("M", (1, 2), ""),
    "logits_layer": ("M", (4,), ""),
    "nms_postprocess": (
        "M",
        (0, 1, 2),
        "meta_arch engine config_path bbox_decoding_only classes nms_scores_th nms_iou_th image_dims",
    ),
    "set_input_mask_to_softmax": ("M", (0,), ""),
    "transpose": ("M", (0, 1), ""),
    "set_seed": ("M", (0,), "seed"),
    "model_optimization_flavor": ("O", (0,), "optimization_level compression_level batch_size"),
    "model_optimization_config": ("O", (1,), None),
    "pre_quantization_optimization": ("O", (1,), None),
    "post_quantization_optimization": ("O", (1,), None),
    "quantization_param": (
        "O",
        (1,),
        "precision_mode bias_mode force_range_in force_range_out force_range_index weight_group_size "
        "max_elementwise_feed_repeat activation_fit",
    ),
    "performance_param": (
        "C",
        (0,),
        "compiler_optimization_level optimization_level fps optimize_for_batch optimize_for_power",
    ),
    "resources_param": ("C", (0,), " ".join(["strategy", "max_utilization", *CAPS])),
    "context_switch_param": (
        "C",
        (0,),
        "mode max_utilization max_control_utilization max_compute_utilization max_memory_utilization "
        "toposort_mode slotter_chances allow_auto_merge_in_multicontext auto_partition_to_buckets "
        "share_buckets_partition berkitizer_min_size berkitizer_bucket_size",
    ),
    "allocator_param": ("C", (0,), None),
    "platform_param": ("C", (0,), "targets hints hef_version"),
    "hef_param": ("C", (0,), None),
    "compilation_param": ("C", (1,), None),
}
_FEATURES = {
    "model_optimization_config": {
        "calibration": "batch_size calibset_size",
        "compression_params": "auto_4bit_weights_ratio auto_16bit_weights_ratio",
        "checker_cfg": "policy dataset_size batch_size analyze_mode batch_norm_checker",
        "globals": "multiproc_policy output_encoding_vector output_16bit",
        "negative_exponent": "layers rank",
    },
    "pre_quantization_optimization": {
        "equalization": "policy layers equalization_target",
        "ew_add_fusing": "policy infusible_ew_add_type",
        "activation_clipping": "layers mode clipping_values recollect_stats",
        "weights_clipping": "layers mode clipping_values",
        "global_avgpool_reduction": "layers division_factors",
        "matmul_correction": "layers correction_type",
        "matmul_equalization": "layers policy matmul_bias",
        "layer_norm_decomposition": "bit_decomposition_mode equalization eq_consumer",
        "layer_decomposition": None,
        "dead_layers_removal": "policy",
        "se_optimization": "method mode count tile_height",
        "decompose_conv_factor": "policy",
    },
    "post_quantization_optimization": {
        "bias_correction": "policy",
        "finetune": "policy dataset_size epochs learning_rate batch_size loss_layer_names loss_types "
        "loss_factors warmup_epochs meta_arch train_scales def_loss_type",
        "adaround": "policy epochs batch_size mode",
        "mix_precision_search": None,
    },
}
_CHOICES = {
    ("model_optimization_flavor", "optimization_level"): (-100, 0, 1, 2, 3, 4),
    ("model_optimization_flavor", "compression_level"): (0, 1, 2, 3, 4, 5),
    ("performance_param", "compiler_optimization_level"): (0, 1, 2, "max"),
    ("performance_param", "optimization_level"): (0, 1, 2, "max"),
    ("context_switch_param", "mode"): ("allowed", "enabled", "disabled"),
    ("context_switch_param", "toposort_mode"): ("dfs", "depthwise", "pushdown", "automatic"),
    ("quantization_param", "precision_mode"): (
        *("a8_w8", "a8_w4", "a16_w16", "a8_w8_a8", "a8_w8_a16", "a8_w4_a8", "a8_w4_a16"),
        *("a16_w16_a16", "a16_w16_a8"),
    ),
    ("nms_postprocess", "engine"): ("cpu", "nn_core", "auto"),
}


def read(text):
    statements = _grammar.parse(text)
    for statement in statements:
        _check(statement)
    return statements


def stage(statement):
    return _COMMANDS[statement.command][0] if statement.command in _COMMANDS else "C"


def options(statements, command, feature=None):
    """The keywords of all lines with this command; later lines win."""
    merged = {}
    for statement in statements:
        if statement.command == command and (feature is None or statement.args[0] == feature):
            merged.update(statement.options)
    return merged


def fingerprint(statements):
    """The lines that shape a quantized model. The NMS file may move, so its path is left out."""
    return [
        repr((x.names, x.command, sorted(x.options.items()), x.args))
        if x.command != "nms_postprocess"
        else "nms"
        for x in statements
        if stage(x) != "C"
    ]


def nms_file(statement, folder):
    """The JSON that an `nms_postprocess` line names, if any. `folder` is None for script text."""
    quoted = [value for value in statement.args if isinstance(value, _grammar.Quoted)]
    path = statement.options.get("config_path", quoted[0] if quoted else None)
    if path is None:
        return None
    path = os.path.join(folder or "", path)
    if not (os.path.isabs(path) and os.path.isfile(path)):
        raise AllocatorScriptParserException(f"Post-process config file isn't found in {path}.")
    return path


def _check(statement):
    command = statement.command
    if command in PLACEMENT or command.endswith(".place"):
        return
    if command not in _COMMANDS or bool(statement.names) != (command in _ASSIGNED):
        raise _grammar.syntax_error(statement.text)
    _, counts, keywords = _COMMANDS[command]
    values = [*statement.args, *statement.options.values()]
    misquoted = command != "nms_postprocess" and any(isinstance(x, _grammar.Quoted) for x in values)
    if len(statement.args) not in counts or misquoted:
        raise _grammar.syntax_error(statement.text)
    if command in _FEATURES:
        feature = str(statement.args[0])
        if feature not in _FEATURES[command]:
            kind = "MOConfigCommand" if command == "model_optimization_config" else "feature"
            raise BackendScriptParserException(
                f"'{feature}' is not a valid {kind}. Model script parsing failed"
            )
        keywords = _FEATURES[command][feature]
        if feature == "finetune" and "policy" not in statement.options:
            raise BackendScriptParserException("finetune needs a policy. Model script parsing failed")
    for key, value in statement.options.items():
        if keywords is not None and key not in keywords.split():
            raise BackendScriptParserException(
                f"{command} has no argument {key}. Model script parsing failed"
            )
        if not _is_allowed(command, key, value):
            shown = f"PrecisionMode.{value}" if key == "precision_mode" else value
            raise BackendScriptParserException(
                f"Unsupported value [{shown}] for fields ['{key}']. Model script parsing failed"
            )


def _is_allowed(command, key, value):
    is_number = isinstance(value, (int, float))
    if key.endswith("_weights_ratio"):
        return is_number and 0 <= value <= 1
    if key.endswith("_utilization") or key == "fps":
        return is_number and value >= 0
    if key in ("batch_size", "calibset_size", "dataset_size", "epochs", "optimize_for_batch"):
        return isinstance(value, int) and value >= 0
    if key == "policy":
        return value in ("enabled", "disabled", "allowed")
    return value in _CHOICES.get((command, key), (value,))
