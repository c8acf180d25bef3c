"""Draws the lines of benchmarks/cpu.py, read from standard input, into the file named."""

import json
import sys

from matplotlib.figure import Figure

machine, *lines = map(json.loads, sys.stdin)
rows = [line for line in lines if "work" in line]
works = {row["work"]: [other for other in rows if other["work"] == row["work"]] for row in rows}
figure = Figure(figsize=(8, 0.3 * len(rows) + 1.6), layout="constrained")
panels = figure.subplots(len(works), height_ratios=[len(runs) for runs in works.values()], squeeze=False)
for (panel,), (work, runs) in zip(panels, works.items(), strict=True):
    runs.sort(key=lambda run: -run["ms"])
    colours = ["#2563eb" if run["runner"].startswith("nimble") else "#9ca3af" for run in runs]
    bars = panel.barh([run["runner"] for run in runs], [run["ms"] for run in runs], color=colours)
    panel.bar_label(bars, [f"{run['ms']:,.0f} ms" for run in runs], padding=4)
    panel.set_title(work, loc="left", fontweight="bold", fontsize=10)
    panel.set(xticks=[], xlim=(0, 1.2 * runs[0]["ms"]))
    panel.spines[["top", "right", "bottom"]].set_visible(False)
figure.suptitle(
    f"Median time a job, lower is better: {machine['cpu']}, {machine['threads']} threads", fontsize=10
)
figure.savefig(sys.argv[1], dpi=110)
