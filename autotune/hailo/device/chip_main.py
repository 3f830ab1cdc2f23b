"""What autotune runs on the device, as the __main__ of a zip file that also holds chip.py, a HEF and frames.

It prints the streams and the outputs as one zip file in base64, between two marks.
"""

from __future__ import annotations

import base64
import io
import json
import sys
import zipfile
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING or __package__:
    from autotune.runtime.chip import Chip, ChipError
else:
    from chip import Chip, ChipError

START, END, ERROR = "@@outputs", "@@end", "@@error"


def main() -> None:
    job, results = zipfile.ZipFile(sys.argv[0]), io.BytesIO()
    settings = json.loads(job.read("job.json"))
    frames = (
        {
            name: np.load(io.BytesIO(job.read(f"{number}.{at}.npy")))
            for at, name in enumerate(settings["inputs"])
        }
        for number in range(settings["frames"])
    )
    with Chip() as chip:
        network = chip.load(
            job.extract("network.hef"), pixels=settings["pixels"], batch_size=settings["batch_size"]
        )
        with zipfile.ZipFile(results, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("streams.json", json.dumps([network.inputs, network.outputs]))
            for number, outputs in enumerate(network.run(frames)):
                for at, stream in enumerate(network.outputs):
                    with archive.open(f"{number}.{at}.npy", "w") as member:
                        np.save(member, outputs[stream.name])
        # Before the device is released, which may crash.
        sys.stdout.write(f"{START}\n{base64.b64encode(results.getbuffer()).decode()}\n{END}\n")
        sys.stdout.flush()


if __name__ == "__main__":
    try:
        main()
    except ChipError as error:
        sys.exit(f"{ERROR} {error}")
