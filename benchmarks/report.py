"""Turns benchmark rows into Markdown tables."""

from benchmarks.harness import OURS, Cost, Speed

SPEED_HEADING = "| Work | shmrt | Peers | Ratio | Target |\n|---|---|---|---|---|"
COST_HEADING = "| Cost | Measured | Target |\n|---|---|---|"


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
