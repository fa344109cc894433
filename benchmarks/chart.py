"""The README's chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(path: Path, title: str, rates: dict[str, float], floor: float) -> None:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#2563a8" if name.startswith("hf-exq") else "#8a8f98" for name in rates]
    axes.bar_label(axes.barh(list(rates), list(rates.values()), color=colours), fmt="%.0f", padding=4)
    axes.axvline(floor, color="#444444", linestyle=":")
    axes.annotate(f"memory floor at 4 bits: {floor:.0f} ", (floor, len(rates) - 1), ha="right", va="center")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("tokens/s")
    figure.suptitle(title, fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hf-exq"}):
        figure.savefig(path, metadata={"Date": None})
