"""Turns benchmark rows into the tables of docs/performance.md and the README's chart."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import OURS, Cost, Speed

DOCS = Path(__file__).parents[1] / "docs"
MARKER = "<!-- `make bench` writes everything below this line. -->\n"
HEADINGS = {
    Speed: "| Work | shmrt | Peers | Ratio | Target |\n|---|---|---|---|---|",
    Cost: "| Cost | Measured | Target |\n|---|---|---|",
}
PACKAGES = "numpy pandas cykhash tensorflow-cpu torch iceoryx2 faster-fifo dejaq lmdb spdl grain ray"


def rate(value: float) -> str:
    for scale, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * scale:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.3g}"


def line(row: Speed | Cost) -> str:
    verdict = "" if row.met else ", **missed**"
    if isinstance(row, Cost):
        return f"| {row.what} | {row.measured} | {row.target}{verdict} |"
    peers = sorted(((value, name) for name, value in row.rates.items() if name != OURS), reverse=True)
    listed = ", ".join(f"{name} {rate(value)}" for value, name in peers)
    target = f"{row.target:g}x{verdict}" if row.target else ""
    return f"| {row.work} | {rate(row.rates[OURS])} {row.unit}/s | {listed} | {row.ratio:.2f}x | {target} |"


def write_page(sections: dict[str, list[Speed | Cost]]) -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        f"Measured on {len(os.sched_getaffinity(0))} cores ({processor[1] if processor else platform.machine()}), "
        f"Python {platform.python_version()}, with {', '.join(f'{name} {version(name)}' for name in PACKAGES.split())}."
    ]
    for title, rows in sections.items():
        parts.append(f"## {title}")
        for kind, heading in HEADINGS.items():
            if lines := [line(row) for row in rows if isinstance(row, kind)]:
                parts.append("\n".join([heading, *lines]))
    page = DOCS / "performance.md"
    page.write_text(page.read_text().partition(MARKER)[0] + MARKER + "\n" + "\n\n".join(parts) + "\n")


def draw_chart(sections: dict[str, list[Speed | Cost]]) -> None:
    """One bar for each row of the three main parts that has a target."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "shmrt", "font.size": 9})
    titles = ("Tables", "Staging", "Loading")
    groups = {title: [row for row in sections[title] if isinstance(row, Speed) and row.target] for title in titles}
    rows = [row for group in groups.values() for row in group]
    figure = Figure(figsize=(10, 0.25 * len(rows) + 1), layout="constrained")
    axes, place = figure.subplots(), 0
    for title, group in groups.items():
        bars = axes.barh(range(place, place + len(group)), [row.ratio for row in group], label=title)
        axes.bar_label(bars, [f"{row.ratio:.1f}x {row.best_peer}" for row in group], padding=3, fontsize=8)
        place += len(group)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, 6 * max(row.ratio for row in rows)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
    axes.set_yticks(range(len(rows)), [row.work.replace("`", "") for row in rows])
    axes.set_xlabel("speed beside the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(groups), frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
