"""The user's own model script, read and checked against the model."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path

from autotune.builder.config.schema import SearchFile
from autotune.builder.recipe.remedies import NEEDS_PARSE
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.hailo.alls import nms, syntax
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.settings import has_nms
from autotune.hailo.alls.syntax import HEADER, Script, parse, read_script_text
from autotune.model.heads import Head


@dataclass(frozen=True)
class OwnScript:
    script: Script
    nms_config: nms.NmsConfig | None
    findings: list[Finding]
    add_nms: bool = False


def checked(text: str, source: str, folder: Path | None) -> list[Finding]:
    """The warnings about a script. It raises if there are errors."""
    findings = check_script(text, source, folder)
    if errors := [finding.message for finding in findings if finding.severity == "error"]:
        raise AutotuneError("\n".join(errors))
    return findings


def read_own_script(search: SearchFile) -> OwnScript | None:
    if search.script is None:
        return None
    text, folder = read_script_text(search.script), search.script.parent
    findings = checked(text, str(search.script), folder if search.nms != "off" else None)
    script = parse(re.sub(rf"(?m)^{HEADER}.*\n", "", text))  # it describes the build that was exported
    if NEEDS_PARSE in text:
        why = f"{search.script} is from a preview, so its lines for single layers are only comments."
        findings.append(
            Finding("warning", f"{why} To keep them, also pass --reuse with its export's folder.")
        )
    if search.nms == "off" and has_nms(script):
        findings.append(Finding("note", "Dropped the script's nms_postprocess line, since nms is off."))
        script = syntax.without(script, script.find("nms_postprocess"))
    path = nms.config_path(script, folder)
    return OwnScript(script, nms.read_config(path) if path else None, findings, search.nms == "on")


def fit_to_head(own: OwnScript, head: Head | None, classes: int = 0) -> OwnScript:
    """Give the NMS settings this model's class count and anchors. Training changes both.

    `classes` is the count that the outputs show, for a head that is not recognized.
    """
    script, config, changes = own.script, copy.deepcopy(own.nms_config), []
    if (script.setting("nms_postprocess", "bbox_decoding_only") or "").lower() == "true":
        raise AutotuneError(
            "With bbox_decoding_only=True the HEF gives a table of all boxes, which autotune can neither "
            "score nor export. Remove that argument to get NMS, or set `nms: off` to get the heads."
        )
    if head and config:
        _require_same_strides(head, config)
    facts = (
        {"classes": head.classes, "regression_length": head.regression_length}
        if head
        else {"classes": classes}
    )
    for key, actual in facts.items():
        if actual and (stated := nms.settings_in(script, config).get(key, actual)) != actual:
            changes.append(f"The NMS settings have {key} {stated}, but the model's head has {actual}.")
            script, config = nms.with_setting(script, config, key, actual)
    anchors = {branch.stride: branch.anchors for branch in head.branches} if head else {}
    for decoder in (config or {}).get("bbox_decoders", []):
        trained = anchors.get(decoder.get("stride"), {})
        if any(decoder.get(side, sizes) != sizes for side, sizes in trained.items()):
            changes.append(f"The NMS file's anchors at stride {decoder['stride']} are not the model's.")
            decoder.update(trained)
    warnings = [Finding("warning", f"{change} The model's value is used.") for change in changes]
    if head and head.meta_arch == "yolox" and (lines := _missing_sigmoids(script, config)):
        at = script.find("nms_postprocess")[0].start
        script = syntax.apply(script, [(at, at, lines)])
        why = "A Model Zoo YOLOX ends at its sigmoids, and these end nodes lie before them."
        warnings.append(Finding("note", f"Added a sigmoid to the script for each score layer. {why}"))
    return OwnScript(script, config, own.findings + warnings, own.add_nms)


def _require_same_strides(head: Head, config: nms.NmsConfig) -> None:
    """The DFC builds a HEF that leaves a head out, and that HEF misses every object of that size."""
    stated = [decoder.get("stride") for decoder in config.get("bbox_decoders", [])]
    if not stated or not all(isinstance(stride, int) for stride in stated):
        return
    own = [branch.stride for branch in head.branches]
    problems = [f"no decoder for stride {stride}" for stride in own if stride not in stated]
    for stride in dict.fromkeys(stated):
        if stated.count(stride) > own.count(stride):
            problems.append(f"a decoder too many for stride {stride}")
    if problems:
        raise AutotuneError(
            f"The NMS file has {' and '.join(problems)}. The model's heads have the strides "
            f"{', '.join(map(str, own))}. Give bbox_decoders one entry for each. Or remove the script's "
            "nms_postprocess and change_output_activation lines, and set `nms: on` in a search file."
        )


def _missing_sigmoids(script: Script, config: nms.NmsConfig | None) -> str:
    if not config or not has_nms(script) or script.find("change_output_activation"):
        return ""
    decoders = config.get("bbox_decoders", [])
    names = (str(decoder.get(key, "")) for decoder in decoders for key in ("objectness_layer", "cls_layer"))
    return "".join(
        f"change_output_activation({name}, sigmoid)\n"
        for name in names
        if re.fullmatch(r"[\w/]+", name, re.ASCII)
    )
