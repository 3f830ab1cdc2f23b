"""Time autotune against the bare work or a peer, in the same run. Use an idle machine.

Run it from the checkout, beside ../shared: python -m scripts.speed [GROUP ...]
"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

GROUPS = ("targets", "commands", "planning", "cluster", "frames")  # the last needs Ultralytics

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("groups", nargs="*", metavar="GROUP", default=GROUPS, help=", ".join(GROUPS))
parser.add_argument("--models", nargs="+", choices=("small", "large"), default=["small", "large"])
parser.add_argument("--photos", nargs="+", type=int, default=[256, 2560])
parser.add_argument("--only", nargs="+", metavar="COMMAND", help="of the group `commands`")
options = parser.parse_args()
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
for group in options.groups:
    print(f"\n## {group}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        importlib.import_module(f"scripts.speed.{group}").run(Path(scratch), options)
