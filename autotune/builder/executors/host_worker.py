"""Runs one of the stages that autotune computes itself. Like the DFC's, each runs in a sandboxed child."""

import json
import pkgutil
import sys
import traceback
from pathlib import Path

from autotune.builder.compilers.dfc.worker import exit_code_of
from autotune.builder.stages.stage import REPLY, REQUEST, STAGE_KINDS
from autotune.errors import AutotuneError
from autotune.files import write_text
from autotune.hailo.device.faults import DeviceError


def main() -> None:
    try:
        settings = json.loads(Path(REQUEST).read_text())
        request = pkgutil.resolve_name(str(STAGE_KINDS[settings["stage"]].request)).model_validate(settings)
        try:
            reply = request.run().model_dump()
        except DeviceError as error:
            reply = {"device_fault": [error.fault.name, error.host, error.detail]}
        except AutotuneError as error:
            reply = {"refusal": str(error)}
        write_text(Path(REPLY), json.dumps(reply), durable=False)
    except Exception as error:
        traceback.print_exc()
        sys.exit(exit_code_of(error))
