#!/usr/bin/env python3
"""Run this folder's model, and print one line of JSON for each frame.

In your own program:

    from infer import Model, Source

    with Model() as model, Source(0) as camera:
        answer = model("photo.jpg")
        for answer in model.answers(camera):  # or any frames; the chip never waits
            ...
"""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.runtime.benchmark import ADVICE, benchmark, slowest_step
from autotune.runtime.drawing import Saver, drawn, show
from autotune.runtime.model import ExportedModel
from autotune.runtime.self_test import advice_for, self_test
from autotune.runtime.sources import Source, is_video
from autotune.values import count, size

_HERE = Path(__file__).resolve().parent


class Model(ExportedModel):
    """The model in this file's folder, unless another export is named."""

    def __init__(
        self,
        folder: str | Path = _HERE,
        *,
        cpu: bool = False,
        min_score: float | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(Path(folder), cpu=cpu, min_score=min_score, batch_size=batch_size)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a photo, folder, video, camera number, picamera, URL or .npy",
    )
    add("--min-score", type=float, metavar="S", help="leave out weaker boxes (default: 0.2)")
    add("--save", type=Path, metavar="FILE", help="draw the answers into a photo or a video")
    add("--show", action="store_true", help="draw the answers in a window; Q ends it")
    add("--batch-size", type=count, metavar="N", help="in place of the one that was measured")
    add("--benchmark", action="store_true", help="time each step, and name the slowest")
    add("--frame", type=size, default="1080x1920", metavar="HxW", help="the camera's size, for --benchmark")
    mode("--cpu", action="store_true", help="run the float ONNX model, without a chip")
    mode("--self-test", action="store_true", help="check the chip on stored frames, or on these photos")
    arguments = parser.parse_args()
    if not (arguments.sources or arguments.self_test or arguments.benchmark):
        parser.error("name a photo, a video or a camera, or pass --self-test or --benchmark")
    if arguments.save and arguments.save.resolve() in (Path(each).resolve() for each in arguments.sources):
        parser.error("--save would write over a source. Name another file")
    if (arguments.save or arguments.show) and (arguments.benchmark or arguments.self_test):
        parser.error("--save and --show do not work with --benchmark or --self-test")
    return arguments


def _print_answers(
    model: Model, sources: list[Source], arguments: argparse.Namespace, held: ExitStack
) -> None:
    saver = arguments.save and held.enter_context(closing(Saver(arguments.save, sources[0].fps)))
    only_photos = all(source.photos for source in sources)
    if saver and not (only_photos or is_video(arguments.save)):
        raise AutotuneError("A video or a camera is saved as a video. Give --save a name such as out.mp4.")
    for frames in [[photo for each in sources for photo in each]] if only_photos else sources:
        for sample, answer in model.with_frames(frames):
            print(json.dumps(answer), flush=True)
            if saver:
                saver.add(drawn(sample, answer))
            if arguments.show and not show(drawn(sample, answer), wait=only_photos):
                return


def _run(arguments: argparse.Namespace, held: ExitStack) -> int:
    sources = [held.enter_context(Source(each)) for each in arguments.sources]
    model = Model(cpu=arguments.cpu, min_score=arguments.min_score, batch_size=arguments.batch_size)
    held.enter_context(model)
    if arguments.self_test:
        result = self_test(model, arguments.sources)
        print(json.dumps(result))
        if not result["passed"]:
            print(advice_for(result), file=sys.stderr)
            return 1
    elif arguments.benchmark:
        result = benchmark(model, next(iter(sources), None), arguments.frame)
        print(json.dumps(result), flush=True)
        print(ADVICE[slowest_step(result)], file=sys.stderr)
    else:
        _print_answers(model, sources, arguments, held)
    return 0


def main() -> int:
    try:
        with ExitStack() as held:
            return _run(_arguments(), held)
    except AutotuneError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except (KeyboardInterrupt, BrokenPipeError):  # the usual ends of a camera's run
        return 130


if __name__ == "__main__":
    sys.exit(main())
