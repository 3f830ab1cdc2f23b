"""The searched knobs as script lines: reading them from a script, and writing them into one."""

from __future__ import annotations

from contextlib import suppress

from autotune.alls import editing
from autotune.alls.commands import CAP_KEYWORDS
from autotune.alls.syntax import Script, Statement
from autotune.recipe import knobs

FLAVOR = "model_optimization_flavor"
CONFIG = "model_optimization_config"
TUNING = "post_quantization_optimization"
_EFFORT_KEYWORDS = ("compiler_optimization_level", "optimization_level")
_METHOD_OF_LEVEL = {"1": "bias_correction", "2": "finetune", "3": "adaround", "4": "adaround"}


def number(text: str | None) -> float | None:
    with suppress(ValueError):
        if text is not None and abs(float(text)) < 1e12:
            return float(text)
    return None


def knobs_in(script: Script) -> dict[str, str]:
    """The knob values that the script sets. The levels are absent if it leaves them to the DFC."""
    efforts = [script.setting("performance_param", keyword) for keyword in _EFFORT_KEYWORDS]
    caps = {name: number(script.setting("resources_param", word)) for name, word in CAP_KEYWORDS.items()}
    fps = number(script.setting("performance_param", "fps"))
    found = {
        knobs.CAPS: knobs.caps_label({name: round(cap, 6) for name, cap in caps.items() if cap}),
        knobs.EFFORT: efforts[0] or efforts[1] or "1",
        knobs.FPS_TARGET: f"{fps:g}" if fps else "none",
    }
    for knob in (knobs.LEVEL, knobs.COMPRESSION):
        if (level := script.setting(FLAVOR, knob)) is not None:
            found[knob] = level
    if (ratio := _ratio(script)) is not None:
        found[knobs.COMPRESSION] = str(min(5, max(round(ratio * 5), int(ratio > 0))))
    return found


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


def images_wanted(script: Script) -> int:
    sizes = [s.word(keyword) for s in script.statements for keyword in ("dataset_size", "calibset_size")]
    return int(max([1024, *(number(size) or 0 for size in sizes)]))


def with_knobs(script: Script, params: knobs.Params) -> Script:
    """Change only the settings that differ. Both levels are written out, as the DFC lowers defaults."""
    own = knobs_in(script)
    for knob in (knobs.LEVEL, knobs.COMPRESSION):
        script = editing.set_argument(script, FLAVOR, knob, params[knob])
    if _ratio(script) is None or params[knobs.COMPRESSION] != own[knobs.COMPRESSION]:
        ratio = f"{int(params[knobs.COMPRESSION]) / 5:g}"
        script = editing.set_argument(script, CONFIG, "auto_4bit_weights_ratio", ratio, "compression_params")
    if params[knobs.CAPS] != own[knobs.CAPS]:
        script = _with_caps(script, knobs.caps_of(params[knobs.CAPS]))
    if params[knobs.EFFORT] != own[knobs.EFFORT]:
        script = editing.remove_arguments(script, "performance_param", _EFFORT_KEYWORDS[1:])
        script = editing.set_argument(script, "performance_param", _EFFORT_KEYWORDS[0], params[knobs.EFFORT])
        if params[knobs.EFFORT] in knobs.EXHAUSTIVE_EFFORTS:
            script = _with_caps(editing.without(script, script.find("resources_param")), {})
    if params[knobs.FPS_TARGET] == own[knobs.FPS_TARGET]:
        return script
    if params[knobs.FPS_TARGET] == "none":
        return editing.remove_arguments(script, "performance_param", ["fps"])
    return editing.set_argument(script, "performance_param", "fps", params[knobs.FPS_TARGET])


def _with_caps(script: Script, caps: dict[str, float]) -> Script:
    script = editing.remove_arguments(script, "context_switch_param", CAP_KEYWORDS.values())
    for name, cap in caps.items():
        script = editing.set_argument(script, "resources_param", CAP_KEYWORDS[name], str(cap))
    unused = [keyword for name, keyword in CAP_KEYWORDS.items() if name not in caps]
    return editing.remove_arguments(script, "resources_param", unused)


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
