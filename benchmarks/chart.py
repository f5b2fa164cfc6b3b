"""Draws the manual's chart: `python -m benchmarks.chart FIGURES.json OUT.png`, from what $BENCH_JSON was given."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {"stall s": "Training stalls for", "durable s": "Durable after", "CPU s": "CPU time of a save"}


def colour(name: str) -> str:
    return "#1f6feb" if name.startswith("restpoint") else "#c9ced6" if name.startswith("bare") else "#7d8590"


def main(source: str, target: str) -> None:
    rows = json.loads(Path(source).read_text())
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 3, sharey=True), PANELS.items(), strict=True):
        values = [row.get(column, 0) for row in rows.values()]
        bars = axes.barh(list(rows), values, color=[colour(name) for name in rows])
        axes.bar_label(bars, [f"{1000 * value:,.0f} ms" if value else "" for value in values], padding=3, fontsize=9)
        axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(values)), ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    figure.suptitle("Saving GPT-2 124M with AdamW (1.49 GB); shorter is better")
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
