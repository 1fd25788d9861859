"""Measures tensorlend against floors taken in the same run, and prints a Markdown table.

A missed target is reported in the table, and is not an error.
"""

from __future__ import annotations

import argparse
import re
import sys

import daemon_rows
import get_rows
import gpu_rows
import model_rows
import put_rows
import report

# A group is a module with METHOD, which says how it measures, and MEASUREMENTS, which maps each
# name to a function that takes `quick` and yields report.Row.
_GROUPS = {
    "`get`": get_rows,
    "`put`": put_rows,
    "Models": model_rows,
    "The daemon": daemon_rows,
    "GPU": gpu_rows,
}

_METHOD = (
    "Times are real times, and medians of samples taken after a warm-up. Our samples and the "
    "floor's take turns, so that drift hits both."
)


def _parse_arguments() -> argparse.Namespace:
    names = [name for group in _GROUPS.values() for name in group.MEASUREMENTS]
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "--only",
        metavar="PATTERN",
        default="",
        help=f"run those that this regular expression finds among: {', '.join(names)}",
    )
    parser.add_argument("--quick", action="store_true", help="take fewer samples: rough figures")
    arguments = parser.parse_args()
    try:
        arguments.names = [name for name in names if re.search(arguments.only, name)]
    except re.error as error:
        parser.error(f"{arguments.only!r} is not a regular expression: {error}")
    if not arguments.names:
        parser.error(f"{arguments.only!r} matches none of: {', '.join(names)}")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    rows: list[report.Row] = []
    notes = [_METHOD]
    if arguments.quick:
        notes.append("This was a quick run, with few samples.")
    for title, group in _GROUPS.items():
        names = [name for name in group.MEASUREMENTS if name in arguments.names]
        if names:
            notes.append(f"{title}: {group.METHOD}")
        for name in names:
            print(f"bench: measuring {name}", file=sys.stderr)
            measured = list(group.MEASUREMENTS[name](arguments.quick))
            rows += measured
            notes += [row.note for row in measured if row.note]
    print(f"Hardware: {report.hardware()}", report.table(rows), sep="\n\n", end="\n\n")
    for note in notes:
        print(f"- {note}")


if __name__ == "__main__":
    main()
