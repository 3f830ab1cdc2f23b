"""The settings of a model script: reading them, and changing only those that must differ."""

from contextlib import suppress

from autotune.errors import AutotuneError
from autotune.hailo.alls import syntax
from autotune.hailo.alls.commands import CAP_KEYWORDS
from autotune.hailo.alls.syntax import Script, Statement
from autotune.runtime.inputs import FROM_YUV, PACKED

FLAVOR = "model_optimization_flavor"
CONFIG = "model_optimization_config"
TUNING = "post_quantization_optimization"
LEVELS = ("0", "1", "2", "3", "4")
COMPRESSIONS = ("0", "1", "2", "3", "4", "5")
EFFORTS = ("0", "1", "2", "max")
EXHAUSTIVE_EFFORTS = ("2", "max")
_EFFORT_KEYWORDS = ("compiler_optimization_level", "optimization_level")
_ZOO_PARTITION = {  # as for clip_vit_b_16_image_encoder in the Model Zoo v5.2
    "allocator_param": "enable_automatic_features_chunks=False enable_partial_row_buffers=disabled "
    "disable_row_per_cut=True enable_auto_spatial_reshapes=False automatic_ddr=False",
    "context_switch_param": "toposort_mode=pushdown slotter_chances=200 mode=enabled "
    "share_buckets_partition=True auto_partition_to_buckets=True berkitizer_min_size=200 "
    "berkitizer_bucket_size=40",
}
_PARTITION_ARGUMENTS = [
    (command, *pair.split("=")) for command, pairs in _ZOO_PARTITION.items() for pair in pairs.split()
]
_METHOD_OF_LEVEL = {"1": "bias_correction", "2": "finetune", "3": "adaround", "4": "adaround"}


def number(text: str | None) -> float | None:
    with suppress(ValueError):
        if text is not None and abs(float(text)) < 1e12:
            return float(text)
    return None


def level_in(script: Script) -> str | None:
    return script.setting(FLAVOR, "optimization_level")


def compression_in(script: Script) -> str | None:
    if (ratio := _ratio(script)) is not None:
        return str(min(5, max(round(ratio * 5), int(ratio > 0))))
    return script.setting(FLAVOR, "compression_level")


def utilization_in(script: Script) -> dict[str, float]:
    shares = {name: number(script.setting("resources_param", word)) for name, word in CAP_KEYWORDS.items()}
    return {name: round(share, 6) for name, share in shares.items() if share}


def effort_in(script: Script) -> str:
    return next(filter(None, (script.setting("performance_param", word) for word in _EFFORT_KEYWORDS)), "1")


def fps_target_in(script: Script) -> str:
    fps = number(script.setting("performance_param", "fps"))
    return f"{fps:g}" if fps else "none"


def _ratio(script: Script) -> float | None:
    return number(script.setting(CONFIG, "auto_4bit_weights_ratio", "compression_params"))


def noise_analysis_policy(script: Script) -> str | None:
    return script.setting(CONFIG, "policy", "checker_cfg")


def overriding_lines(script: Script, level: str) -> list[Statement]:
    """Lines that add a method which this level lacks, or switch off the one that it has."""
    return [
        statement
        for statement in script.find(TUNING)
        if statement.feature in _METHOD_OF_LEVEL.values()
        and (statement.word("policy") != "disabled") != (statement.feature == _METHOD_OF_LEVEL.get(level))
    ]


def is_tuned(script: Script) -> bool:
    return any(line.word("policy") != "disabled" for line in script.find(TUNING))


def outer_size(script: Script) -> list[int] | None:
    """The resolution that the HEF takes when the script has a `resize` on the input."""
    for statement in script.find("resize"):
        shapes = statement.get("resize_shapes")
        if shapes and (not statement.positional or "input_layer" in statement.feature):
            return [int(number(side.text) or 0) for side in shapes.leaves()]
    return None


def has_nms(script: Script) -> bool:
    return bool(script.find("nms_postprocess"))


def images_used(script: Script) -> int:
    """How many calibration samples the DFC reads under this script."""
    stated = [number(s.word(word)) for s in script.statements for word in ("dataset_size", "calibset_size")]
    tuned = any(
        s.word("policy") != "disabled" and s.feature != "bias_correction" for s in script.find(TUNING)
    )
    by_level = {"-100": 64, "0": 64, "1": 64, "3": 256}.get(level_in(script) or "", 1024)
    return int(max(1024 if tuned else by_level, *filter(None, stated), 0))


def images_wanted(script: Script) -> int:
    sizes = [s.word(keyword) for s in script.statements for keyword in ("dataset_size", "calibset_size")]
    return int(max([1024, *(number(size) or 0 for size in sizes)]))


def with_level(script: Script, level: str) -> Script:
    return syntax.set_argument(script, FLAVOR, "optimization_level", level)


def with_compression(script: Script, level: str) -> Script:
    """Set the level and its ratio. The level alone may be ignored for a small model."""
    script = syntax.set_argument(script, FLAVOR, "compression_level", level)
    if _ratio(script) is not None and compression_in(script) == level:
        return script
    ratio = f"{int(level) / 5:g}"
    return syntax.set_argument(script, CONFIG, "auto_4bit_weights_ratio", ratio, "compression_params")


def with_effort(script: Script, effort: str) -> Script:
    if effort_in(script) == effort:
        return script
    script = syntax.remove_arguments(script, "performance_param", _EFFORT_KEYWORDS[1:])
    script = syntax.set_argument(script, "performance_param", _EFFORT_KEYWORDS[0], effort)
    if effort not in EXHAUSTIVE_EFFORTS:
        return script
    script = syntax.without(script, script.find("resources_param"))
    return syntax.remove_arguments(script, "context_switch_param", CAP_KEYWORDS.values())


def context_mode(script: Script) -> str:
    return script.setting("context_switch_param", "mode") or "allowed"


def partition_in(script: Script) -> str:
    has_all = all(script.setting(command, word) == value for command, word, value in _PARTITION_ARGUMENTS)
    return "zoo" if has_all else "default"


def with_partition(script: Script, choice: str) -> Script:
    for command, word, value in _PARTITION_ARGUMENTS if choice != partition_in(script) else ():
        if choice == "zoo":
            script = syntax.set_argument(script, command, word, value)
        else:
            script = syntax.remove_arguments(script, command, [word])
    return script


def with_fps_target(script: Script, target: str) -> Script:
    if fps_target_in(script) == target:
        return script
    if target == "none":
        return syntax.remove_arguments(script, "performance_param", ["fps"])
    return syntax.set_argument(script, "performance_param", "fps", target)


def with_utilization(script: Script, caps: dict[str, float]) -> Script:
    if utilization_in(script) == caps:
        return script
    script = syntax.remove_arguments(script, "context_switch_param", CAP_KEYWORDS.values())
    for name, cap in caps.items():
        script = syntax.set_argument(script, "resources_param", CAP_KEYWORDS[name], str(cap))
    unused = [keyword for name, keyword in CAP_KEYWORDS.items() if name not in caps]
    return syntax.remove_arguments(script, "resources_param", unused)


def normalizations(script: Script) -> list[tuple[list[float], list[float], str | None]]:
    """The mean, std and input layer of each well-formed normalization line."""
    found = []
    for statement in script.find("normalization"):
        given = statement.positional
        lists = [[number(leaf.text) for leaf in value.leaves()] for value in given[:2]]
        if len(lists) == 2 and all(lists) and None not in lists[0] + lists[1]:
            mean, std = ([item or 0.0 for item in items] for items in lists)
            found.append((mean, std, given[2].text if len(given) > 2 else None))
    return found


def conversions_in(script: Script) -> list[str]:
    return [line.positional[-1].text for line in script.find("input_conversion") if line.positional]


def require_emulated(script: Script) -> None:
    """Refuse a conversion for which it is not known what data the DFC expects."""
    for line in script.find("input_conversion"):
        kind = line.positional[-1].text if line.positional else ""
        if kind in PACKED and (line.word("emulator_support") or "").lower() != "true":
            fix = "Add emulator_support=True to that line, as the Model Zoo does."
        elif kind not in (*PACKED, *FROM_YUV, "bgr_to_rgb"):
            fix = "Remove that line for the search."
        else:
            continue
        raise AutotuneError(f"autotune cannot make data for input_conversion({kind}). {fix}", key=("script",))
