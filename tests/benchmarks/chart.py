"""Draws times that span orders of magnitude, as an SVG."""

from __future__ import annotations

from collections.abc import Container, Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

_OURS, _THEIRS = "#d1410c", "#4a5568"


def draw(
    path: Path,
    *,
    title: str,
    footer: str,
    panels: Mapping[str, Mapping[str, tuple[float, float]]],
    ours: Container[str],
) -> None:
    """Each panel maps the same names to a median and a p99, in seconds."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(title)
    figure.supxlabel(footer, fontsize="small")
    format_time = EngFormatter("s", places=0)
    for axes, (heading, times) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        for row, (name, (median, p99)) in enumerate(times.items()):
            colour = _OURS if name in ours else _THEIRS
            axes.plot([median, p99], [row, row], "o-", color=colour, markevery=[0])
            label = format_time(median) if median < 1e-3 else f"{median * 1e3:.1f} ms"
            axes.text(median, row - 0.22, label, color=colour, fontsize="x-small", ha="center")
        axes.set(title=heading, xscale="log", facecolor="#f1f4f8", ylim=(len(times) - 0.5, -0.8))
        axes.set_yticks(range(len(times)), list(times))
        axes.set_xlim(min(map(min, times.values())) / 3, max(map(max, times.values())) * 2)
        axes.xaxis.set(major_formatter=format_time, minor_locator=NullLocator())
        axes.tick_params(length=0, labelsize="small")
        axes.grid(axis="x", color="white")
        axes.spines[:].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorlend"}):
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
