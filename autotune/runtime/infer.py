#!/usr/bin/env python3
"""Run this folder's model on photos, and print one line of JSON for each.

In your own program:

    from infer import Model

    with Model() as model:
        answer = model("photo.jpg")
        for answer in model.answers(frames):  # faster, because the chip never waits
            ...
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.runtime.model import ExportedModel
from autotune.runtime.self_test import advice_for, self_test

_HERE = Path(__file__).resolve().parent


class Model(ExportedModel):
    """The model in this file's folder, unless another export is named."""

    def __init__(
        self, folder: str | Path = _HERE, *, cpu: bool = False, min_score: float | None = None
    ) -> None:
        super().__init__(Path(folder), cpu=cpu, min_score=min_score)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="*", metavar="PHOTO", help="a photo, or one sample as .npy or .npz")
    parser.add_argument("--min-score", type=float, metavar="S", help="leave out weaker boxes (default: 0.2)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--cpu", action="store_true", help="run the float ONNX model, without a chip")
    mode.add_argument("--self-test", action="store_true", help="check the chip on stored frames, or on PHOTO")
    arguments = parser.parse_args()
    if not (arguments.photos or arguments.self_test):
        parser.error("name a photo, or pass --self-test")
    try:
        with Model(cpu=arguments.cpu, min_score=arguments.min_score) as model:
            if arguments.self_test:
                result = self_test(model, arguments.photos)
                print(json.dumps(result))
                if not result["passed"]:
                    print(advice_for(result), file=sys.stderr)
                return 0 if result["passed"] else 1
            for answer in model.answers(arguments.photos):
                print(json.dumps(answer), flush=True)
    except AutotuneError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
