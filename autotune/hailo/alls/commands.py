"""The commands and arguments that the DFC is known to take, and the stage that reads each."""

from dataclasses import dataclass, field

from autotune.hailo.alls.nms import COMMAND_KEYS
from autotune.hailo.alls.syntax import Script, Statement, Value


@dataclass(frozen=True)
class CommandRule:
    stage: str  # optimize, compile, or placement: a compile command bound to one exact graph
    keywords: str = ""
    features: dict[str, str] = field(default_factory=dict)  # first argument -> its further keywords
    assigned: bool = False  # needs `name =` on its left


CAP_KEYWORDS = {
    "all": "max_utilization",
    "control": "max_control_utilization",
    "compute": "max_compute_utilization",
    "memory": "max_memory_utilization",
    "compute_16bit": "max_compute_16bit_utilization",
    "input_aligner": "max_input_aligner_utilization",
    "apu": "max_apu_utilization",
}
_CAPS = " ".join(CAP_KEYWORDS.values())
_PLACEMENT = {
    **dict.fromkeys(("place", "context", "bucket", "network_group", "buffers", "shortcut", "concat"), ""),
    **dict.fromkeys(("shape_splitter", "transpose_concat", "ddr", "l4_portal", "merge", "mux_demux"), ""),
    "remove_node": "",
    "defuse": "defuse_type splitter axis",
    "defuse_block": "defuse_count",
    "format_conversion": "collapse input_windows output_windows",
    "join": "join_type",
    "output_layer": "offdevice_layer",
}

COMMANDS: dict[str, CommandRule] = {
    "normalization": CommandRule("optimize", assigned=True),
    "input_conversion": CommandRule("optimize", "emulator_support", assigned=True),
    "resize": CommandRule("optimize", "resize_shapes", assigned=True),
    "logits_layer": CommandRule("optimize", assigned=True),
    "change_output_activation": CommandRule("optimize"),
    "nms_postprocess": CommandRule(
        "optimize", "config_path meta_arch engine bbox_decoding_only " + " ".join(COMMAND_KEYS)
    ),
    "transpose": CommandRule("optimize"),
    "set_input_mask_to_softmax": CommandRule("optimize"),
    "set_seed": CommandRule("optimize", "seed"),
    "model_optimization_flavor": CommandRule("optimize", "optimization_level compression_level batch_size"),
    "model_optimization_config": CommandRule(
        "optimize",
        features={
            "calibration": "batch_size calibset_size",
            "compression_params": "auto_4bit_weights_ratio auto_16bit_weights_ratio",
            "checker_cfg": "policy dataset_size batch_size analyze_mode batch_norm_checker",
            "globals": "multiproc_policy output_encoding_vector output_16bit",
            "negative_exponent": "layers rank",
        },
    ),
    "quantization_param": CommandRule(
        "optimize",
        "precision_mode bias_mode force_range_in force_range_out force_range_index weight_group_size "
        "max_elementwise_feed_repeat activation_fit",
    ),
    "pre_quantization_optimization": CommandRule(
        "optimize",
        "policy layers",
        {
            "equalization": "equalization_target",
            "ew_add_fusing": "infusible_ew_add_type",
            "activation_clipping": "mode clipping_values recollect_stats",
            "weights_clipping": "mode clipping_values",
            "global_avgpool_reduction": "division_factors",
            "matmul_correction": "correction_type",
            "matmul_equalization": "matmul_bias",
            "layer_norm_decomposition": "bit_decomposition_mode equalization eq_consumer",
            "layer_decomposition": "",
            "dead_layers_removal": "",
            "decompose_conv_factor": "",
            "se_optimization": "method mode count tile_height",
        },
    ),
    "post_quantization_optimization": CommandRule(
        "optimize",
        "policy",
        {
            "bias_correction": "",
            "finetune": "dataset_size epochs learning_rate batch_size loss_layer_names loss_types "
            "loss_factors warmup_epochs meta_arch train_scales def_loss_type",
            "adaround": "epochs batch_size mode",
            "mix_precision_search": "",
        },
    ),
    "performance_param": CommandRule(
        "compile", "compiler_optimization_level optimization_level fps optimize_for_batch optimize_for_power"
    ),
    "resources_param": CommandRule("compile", "strategy " + _CAPS),
    "context_switch_param": CommandRule(
        "compile",
        "mode toposort_mode slotter_chances allow_auto_merge_in_multicontext auto_partition_to_buckets "
        "share_buckets_partition berkitizer_min_size berkitizer_bucket_size " + _CAPS,
    ),
    "allocator_param": CommandRule(
        "compile",
        "timeout cluster_timeout splitter_timeout automatic_ddr enable_partial_row_buffers "
        "width_splitter_defuse automatic_reshapes enable_auto_spatial_reshapes enable_muxer enable_fixer "
        "merge_min_layer_utilization max_auto_defuse spatial_defuse_legacy seed num_of_workers "
        "enable_auto_spatial_collapse max_auto_merge_depth automatic_l4_portals enable_lcu_ecc "
        "optimize_pipeline_stoppage auto_split_const_inputs automatic_ddr_l3_cuts_threshold "
        "automatic_l4_portals_l3_cuts_threshold automatic_resize_reshapes calculate_power "
        "defuse_by_validator enable_automatic_offdevice_outputs enable_axis_upsize enable_collapser "
        "enable_defuse_with_slack enable_lanes enable_swapper ppu_reshape_slack validate "
        "enable_post_split_average_buffers disable_row_per_cut input_layer_max_successors "
        "force_map_on_mirror fps_ratio_impact enable_single_buffer_for_feasibility "
        "enable_automatic_features_chunks enable_hw_padding merge_max_layer_utilization "
        "merge_max_memory_utilization strategy enable_automatic_join run_format_fixer",
    ),
    "platform_param": CommandRule("compile", "targets hints hef_version"),
    "hef_param": CommandRule(
        "compile",
        "should_use_sequencer params_load_time_compression share_config cfg_channel_count dma_engine_count "
        "enable_self_reset_optimization enable_csm_crc enable_ko enable_lcu_from_sequencer "
        "strict_runtime_versioning",
    ),
    "compilation_param": CommandRule(
        "compile",
        "mixed_mem number_of_subclusters resources_allocation_strategy no_contexts use_16x4_sc "
        "layer_output_buffers_format number_of_input_aligners number_of_apus balance_output_multisplit "
        "buffer_in_l4 compress_l3_weights defuse_num_layers defuse_spatial_w enable_ew_add_optimization "
        "parallel_activation resize_bilinear_streaming hw_layer_type_list enable_nested_defuse",
    ),
    "spatial_reshape_flow_params": CommandRule("compile", "buffer_size_factor"),
    **{name: CommandRule("placement", keywords) for name, keywords in _PLACEMENT.items()},
}

# Things that people write and the DFC does not have, as (command, word); no word means the command itself.
MADE_UP: dict[tuple[str, str], str] = {
    ("output_format", ""): "Remove the line.",
    ("max_context_clusters", ""): "Remove the line.",
    ("max_contexts", ""): "Use context_switch_param(mode=disabled) to ask for one context.",
    ("performance_mode", ""): "Use performance_param(compiler_optimization_level=max).",
    ("context_switch_param", "max_contexts"): "Use context_switch_param(mode=disabled) for one context.",
    ("performance_param", "performance_mode"): "Use compiler_optimization_level.",
    (
        "quantization_param",
        "mixed",
    ): "Use post_quantization_optimization(mix_precision_search, policy=enabled).",
    **{
        (command, method): f"Use post_quantization_optimization({method}, policy=enabled)."
        for command in ("model_optimization_flavor", "model_optimization_config")
        for method in ("finetune", "bias_correction", "adaround")
    },
}


def stage_of(statement: Statement) -> str:
    """An unknown command counts as `optimize`, so that a cached result can never hide its effect."""
    if statement.word("resources_allocation_strategy") == "manual_scs_selection":
        return "placement"
    return COMMANDS[statement.command].stage if statement.command in COMMANDS else "optimize"


def placements(script: Script) -> list[Statement]:
    return [statement for statement in script.statements if stage_of(statement) == "placement"]


def essence(script: Script, *stages: str) -> str:
    """The statements that these stages read, one a line and without comments."""
    return "".join(f"{_canonical(script, s)}\n" for s in script.statements if stage_of(s) in stages)


def _canonical(script: Script, statement: Statement) -> str:
    def written(value: Value) -> str:
        if value.kind == "list":
            return f"[{', '.join(map(written, value.items))}]"
        return script.text[value.start : value.end]

    targets = ", ".join(target.text for target in statement.targets)
    arguments = (f"{a.keyword + '=' if a.keyword else ''}{written(a.value)}" for a in statement.arguments)
    return f"{targets + ' = ' if targets else ''}{statement.name.text}({', '.join(arguments)})"
