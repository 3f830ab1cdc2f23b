"""The user's own model script, read and checked against the model."""

from __future__ import annotations

from autotune.alls import editing, nms
from autotune.alls.checks import check_script
from autotune.alls.syntax import Script, parse, read_script_text
from autotune.config.schema import SearchFile
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.model.heads import Head
from autotune.values import Size


def read_own_script(
    search: SearchFile, size: Size | None, findings: list[Finding]
) -> tuple[Script | None, nms.NmsConfig | None]:
    if search.script is None:
        return None, None
    text, folder = read_script_text(search.script), search.script.parent
    found = check_script(text, str(search.script), folder if search.nms == "auto" else None, size)
    if errors := [finding.message for finding in found if finding.severity == "error"]:
        raise AutotuneError("\n".join(errors))
    findings += found
    script = parse(text)
    if search.nms == "off" and script.find("nms_postprocess"):
        findings.append(Finding("note", "Dropped the script's nms_postprocess line, since nms is off."))
        script = editing.without(script, script.find("nms_postprocess"))
    path = nms.config_path(script, folder)
    return script, nms.read_config(path) if path else None


def fit_to_head(config: nms.NmsConfig, head: Head) -> list[Finding]:
    """A Model Zoo file has COCO's 80 classes, whatever the model was fine-tuned to."""
    findings = []
    for key, actual in (("classes", head.classes), ("regression_length", head.regression_length)):
        if actual and config.get(key, actual) != actual:
            mismatch = f"The NMS file has {key} {config[key]}, but the model's head has {actual}."
            findings.append(
                Finding("warning", f"{mismatch} The search uses {actual}; your file is unchanged.")
            )
            config[key] = actual
    return findings
