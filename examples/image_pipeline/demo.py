"""Runs images through decoder -> ONNX Runtime -> consumer, each in a process of its own.

The pipeline runs over tensorlend channels and then over multiprocessing queues. Both must give the
results of a single process, bit for bit.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import images
import pipeline
import processes
import samples
from errors import DemoError
from model import Model
from pipeline import Job, Outcome, Result
from transports import QueueHop, TensorlendHop

import tensorlend as tl

_RESULTS_SHOWN = 8

_NOTES = """\
Hand-off: from ready to send until the receiver has a usable array. It is the median of the
  {timed} frames that went one at a time, so none waited behind another.
Bytes copied, for all {total} frames:
  tensorlend  the clients' copied_bytes. Frames are written straight into shared memory; the
              model's outputs are private, so sending copies them once.
  queue       each array's size twice, into the pipe and out of it. Pickling's own copies
              are not counted."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="demo", description=__doc__)
    parser.add_argument(
        "images", nargs="*", type=Path, help="image files or folders (default: generated images)"
    )
    parser.add_argument(
        "--model",
        type=Path,
        help="an ONNX model with one image input, which gets 0 to 1 if it is floating-point and "
        "0 to 255 if it is uint8 (default: a small untrained classifier)",
    )
    parser.add_argument(
        "--size",
        type=positive_int,
        default=640,
        help="the height and width, where the model leaves them open (default: %(default)s)",
    )
    parser.add_argument(
        "--timed-frames",
        type=positive_int,
        default=15,
        metavar="N",
        help="how many frames to time, after every image has gone through (default: %(default)s)",
    )
    return parser.parse_intermixed_args()


def check(job: Job, expected: dict[Path, Result], transport: str, outcome: Outcome) -> None:
    for path, result in zip(job.frames, outcome.results, strict=True):
        if result != expected[path]:
            raise DemoError(f"{path}: the outputs over {transport} differ from a single process's")


def print_results(job: Job, outcome: Outcome) -> None:
    for path, result in zip(job.images[:_RESULTS_SHOWN], outcome.results, strict=False):
        print(f"  {path.name}: {result.summary}")
    if len(job.images) > _RESULTS_SHOWN:
        print(f"  and {len(job.images) - _RESULTS_SHOWN} more")
    print(f"\nAll {len(job.frames)} results match a single process's, over both transports.\n")


def print_costs(job: Job, outcomes: dict[str, Outcome]) -> None:
    print(f"{'':31}{'bytes copied':>15}{'median hand-off':>18}")
    for hop in outcomes["tensorlend"].costs:
        for transport, outcome in outcomes.items():
            cost = outcome.costs[hop]
            milliseconds = cost.median_seconds * 1000
            print(f"{hop:19}{transport:12}{cost.copied_bytes:15,}{milliseconds:15.3f} ms")
    print()
    print(_NOTES.format(timed=job.timed_frames, total=len(job.frames)))


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    paths = images.find(arguments.images) or samples.write_images(scratch)
    model_path = arguments.model or samples.write_model(scratch)
    model = Model(model_path)
    job = Job(paths, model_path, model.image_input(arguments.size), arguments.timed_frames)
    expected = pipeline.run_in_this_process(job, model)
    print(
        f"{len(paths)} image{'s' * (len(paths) != 1)} -> {job.input.dtype} "
        f"{list(job.input.shape)} -> {model_path.name}",
        flush=True,
    )

    outcomes = {}
    with tl.serve():
        outcomes["tensorlend"] = pipeline.run(
            job, TensorlendHop("frames"), TensorlendHop("outputs")
        )
    outcomes["queue"] = pipeline.run(job, QueueHop(processes.CONTEXT), QueueHop(processes.CONTEXT))

    for transport, outcome in outcomes.items():
        check(job, expected, transport, outcome)
    print_results(job, outcomes["tensorlend"])
    print_costs(job, outcomes)


def main() -> None:
    arguments = parse_arguments()
    try:
        with tempfile.TemporaryDirectory(prefix="tensorlend-demo-") as scratch:
            run(arguments, Path(scratch))
    except (DemoError, tl.Error, MemoryError, OSError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
