"""Turning what a study of format 1 stored into format 2, in memory."""

from __future__ import annotations

from typing import Any

from autotune.study.spec import StudySpec

# Format 1 stored sentences where format 2 stores codes.
_CODES = {
    "see that the graph builds before paying for the baseline": "before_baseline",
    "the first build of its graph": "new_graph",
    "bring the best up to full accuracy": "best_level",
    "compare with the compiler's own exhaustive search": "exhaustive_effort",
    "drop the placement lines": "no_placements",
    "try the next cut": "next_end_nodes",
    "do without the noise analysis": "no_noise_analysis",
    "use a smaller batch": "small_batch",
    "reduce the pool in steps": "pool_reduction",
    "force several contexts": "forced_contexts",
    "lower the compiler's effort": "lower_effort",
    "raise the caps": "higher_utilization",
    "give the weakest output 16 bits": "16_bits",
    "the HEF is for a Hailo-8L and runs below a Hailo-8's speed": "smaller_chip",
    "the chip was throttling": "throttling",
    "the chip lowered its clock": "lowered_clock",
}


def upgrade(attributes: dict[str, Any], results: dict[int, Any]) -> None:
    plan, ending = attributes.pop("plan"), attributes.pop("ending", None)
    attributes["spec"] = {**plan, "task": plan["judge"]}
    attributes["float_scores"] = attributes.pop("screens", {})
    attributes["stop_reason"] = ending and {**ending, "code": ending["reason"]}
    for measurement in (value for key, value in attributes.items() if key.startswith("measurement.")):
        measurement["disturbances"] = [_CODES[text] for text in measurement["spoilers"]]
        measurement["invalidates"] = measurement["spoils"]
    spec = StudySpec.model_validate(attributes["spec"])
    for result in results.values():
        role, source = result["role"], "preview" if spec.compiler == "preview" else "emulator"
        result["metrics"] = [
            {"name": name, "value": result[name], "source": "float" if role == "screen" else source}
            for name in ("agreement", "map_50_95")
            if result[name] is not None
        ]
        result["reason"] = "raised_limit" if role == "retry" else _CODES.get(result["why"], "")
        result["skip_compile_if_inaccurate"] = result.get("last_chance", False)
        # The role used to decide which of the script's tuning lines were kept.
        if role == "baseline" or result.get("keeps_tuning"):
            result["params"] = spec.with_own_tuning(result["params"])
        elif role == "probe":
            result["params"] = spec.without_tuning(result["params"])
