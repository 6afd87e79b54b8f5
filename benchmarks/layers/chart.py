"""Draws docs/layers.svg from the table of f32 layers on two cores in docs/benchmarks.md."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[2] / "docs"


def _first_table_of_layers() -> dict[str, list[float]]:
    """For each layer, the times of ours, stock JAX and PyTorch."""
    section = (DOCS / "benchmarks.md").read_text().split("## Layers in f32")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    rows = (line.strip("| ").split(" | ") for line in table.splitlines()[2:-1])
    return {name: list(map(float, cells[:3])) for name, *cells in rows}


def main() -> None:
    rows = _first_table_of_layers()
    ours, *peers = np.array(list(rows.values())).T
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "layers", "font.size": 9})
    figure, axis = plt.subplots(figsize=(7.5, 6), layout="constrained")
    styles = (("stock JAX", "tab:gray", -0.2), ("PyTorch", "tab:blue", 0.2))
    for times, (name, colour, shift) in zip(peers, styles, strict=True):
        ratios = times / ours
        places = np.arange(len(rows)) + shift
        bars = axis.barh(places, ratios - 1, 0.4, left=1, color=colour, label=f"over {name}")
        axis.bar_label(bars, [f"{x:.{x < 10:d}f}" for x in ratios], padding=2, fontsize=7)
    axis.set_xscale("log")
    axis.xaxis.set_major_formatter("{x:g}x")
    axis.set_yticks(range(len(rows)), rows)
    axis.set_ylim(len(rows) - 0.4, -0.6)
    axis.margins(x=0.08)
    axis.set_title("Our speed-up: forward plus both gradients, f32, 2 cores with AVX2")
    axis.legend(frameon=False)
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "layers.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
