"""Turning what earlier releases stored into today's format, in memory."""

import os
from collections.abc import Callable
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from autotune.builder.config.schema import USUAL_COMPILE_LIMIT
from autotune.builder.result import Compiled, ParsedModel
from autotune.builder.stages.cache import StageCache
from autotune.builder.stages.stage import Input
from autotune.files import file_hash
from autotune.runtime.tasks.base import AGREEMENT
from autotune.runtime.tasks.registry import task_name
from autotune.runtime.tasks.similarity import Dense
from autotune.search.study.recipes import plain_recipe, without_needless_work
from autotune.search.study.spec import StudySpec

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


def _from_1(attributes: dict[str, Any], results: dict[int, Any]) -> None:
    plan, ending = attributes.pop("plan"), attributes.pop("ending", None)
    attributes["spec"] = {**plan, "task": plan["judge"]}
    if (limits := attributes["settings"]["limits"])["compile"] == USUAL_COMPILE_LIMIT:
        limits["compile"] = None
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
        # The preview's quantizer has changed since, so `resume` scores these again.
        result["outdated"] = spec.compiler == "preview" and result["status"] == "ok"


def _from_2(attributes: dict[str, Any], results: dict[int, Any], files: Path) -> None:
    spec = StudySpec.model_validate(attributes["spec"])
    is_from_1 = attributes["spec"].get("script_rules", 1) == 1
    record = cache(partial(_stage_record, files))
    for result in results.values():
        if result["role"] != "screen" and result["status"] != "waiting":
            # The rules that it was built under. Before changing one of these two functions, copy it here.
            recipe = plain_recipe(spec, result["params"])
            if is_from_1:
                recipe = recipe.model_copy(update={"calibration_samples": spec.calibration_count})
            result["recipe"] = recipe if is_from_1 else without_needless_work(spec, recipe)
        for run in result.get("stages", ()):
            run["name"] = "data" if run["name"] == "activations" else run["name"].removesuffix("_parts")
        scored = (
            run["folder"] for run in result.get("stages", ()) if run["name"].startswith(("score", "preview"))
        )
        result["score"] = _score(result) | {"folder": next(scored, "")}
        if task_name(spec.task) == Dense.name and result["status"] == "ok":
            result["outdated"] = True  # its agreement was not held against plain interpolation
        parts = result.get("parts") or []
        result["parts"] = [each["part"] for each in parts]
        if result["status"] == "ok":
            hefs = parts or [{**result, "net_name": spec.net_name}]
            parses = [run["folder"] for run in result["stages"] if run["name"] == "parse"][-len(hefs) :]
            pairs = zip_longest(hefs, parses if len(parses) == len(hefs) else ())
            result["compiled"] = [
                _compiled(hef, record(parse).get("reply"), record, files) for hef, parse in pairs
            ]
    for score in attributes.get("float_scores", {}).values():
        agreement = score.get("agreement")
        score["metrics"] = {} if agreement is None else {AGREEMENT: agreement}
    for check in (value for key, value in attributes.items() if key.startswith("chip_check.")):
        check["hef_hashes"] = [each or "" for each in (check["hef_sha256"], *check["later_hefs"])]
        check["score"] = check["score"] and _score(check["score"]) | {"stops": check["stops"]}


def _score(old: dict[str, Any]) -> dict[str, Any]:
    kept = ("stops", "accuracy", "snr_by_output", "snr_source", "activations", "output_axes")
    metrics = old.get("metrics", [])
    return {
        **{key: old[key] for key in kept if key in old},
        "source": metrics[0]["source"] if metrics else "float",
        "metrics": {each["name"]: each["value"] for each in metrics},
    }


def _compiled(
    old: dict[str, Any], parsed: Any, record: Callable[[str], dict[str, Any]], files: Path
) -> Compiled:
    compiled = Compiled.model_validate(
        old | {"network": parsed and ParsedModel.model_validate(parsed).edges()}
    )
    if path := old.get("hef"):
        # Format 1 kept the hash only beside the HEF.
        sha256 = (
            old.get("hef_sha256")
            or record(str(Path(path).parent)).get("files", {}).get("model.hef", [None])[0]
        )
        if sha256 is None:
            sha256 = (
                file_hash(files / path)
                if os.path.isfile(files / path) and os.path.getsize(files / path)
                else ""
            )
        compiled.file = Input(path, sha256)
    return compiled


def _stage_record(files: Path, folder: str | None) -> dict[str, Any]:
    outcome = StageCache(files).record(Path(folder).name) if folder else None
    return outcome.model_dump() if outcome else {}


def upgrade(attributes: dict[str, Any], results: dict[int, Any], files: Path) -> None:
    if attributes["format"] == 1:
        _from_1(attributes, results)
    if attributes["format"] <= 2:
        _from_2(attributes, results, files)
