"""Draws the first table of docs/performance.md as docs/speed.svg: `python -m benches.chart`. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
FASTER, SLOWER = "#1f77b4", "#d95f02"


def main() -> None:
    table = next(block for block in (DOCS / "performance.md").read_text().split("\n\n") if block.startswith("| op |"))
    rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    ratios = [float(theirs) / float(ours) for _, _, _, ours, theirs, _ in rows]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 10})
    figure, axes = plt.subplots(figsize=(10, 0.29 * len(rows) + 1), layout="constrained")
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
    bars = axes.barh([f"{op}, {shape}" for op, shape, *_ in rows], ratios, color=colours, height=0.7)
    for bar, ratio, (*_, ours, theirs, peer) in zip(bars, ratios, rows, strict=True):
        label = f"{ratio:.2f}×  {ours} µs against {theirs}, {peer}"
        axes.text(max(ratio, 1) + 0.05, bar.get_y() + bar.get_height() / 2, label, va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0, max(ratios) + 2.8)
    axes.set_xlabel("speed over the best peer's, on an H100 80GB HBM3")
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
