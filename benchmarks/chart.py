"""The README's chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = ("#2563a8", "#8a8f98", "#c9ccd1")


def draw(path: Path, title: str, series: tuple[str, ...], rates: dict[str, tuple[float, ...]]) -> None:
    """Each model has a rate for each of the series."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for index, (name, own, colour) in enumerate(zip(series, zip(*rates.values(), strict=True), COLOURS, strict=True)):
        places = [at + (index - 1) * width for at in range(len(rates))]
        axes.bar_label(axes.bar(places, own, width, label=name, color=colour), fmt="%.0f", padding=2, fontsize=9)
    axes.set_xticks(range(len(rates)), list(rates), fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_ylabel("tokens/s")
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    figure.suptitle(title, fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hf-exq"}):
        figure.savefig(path, metadata={"Date": None})
