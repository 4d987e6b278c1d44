"""Draws docs/speed.png from the table of training steps in docs/performance.md."""

import sys
from itertools import groupby
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))

from manipt.workflows.figures import create_figure
from tools.doc_tables import DOCS, read_first_table


def main() -> None:
    """Write the plot."""
    rows = read_first_table("performance.md")
    names = [f"{row['Trainer']}, batch {row['Batch']}, {row['Classes']} classes" for row in rows]
    with create_figure(DOCS / "speed.png", 7, 1 + 0.26 * len(rows)) as figure:
        axes = figure.subplots()
        for path, group in groupby(range(len(rows)), lambda index: rows[index]["Path"]):
            indices = list(group)
            ratios = [float(rows[index]["Speed-up"].removesuffix("x")) for index in indices]
            axes.bar_label(axes.barh(indices, ratios, label=path), fmt="%.1fx", padding=3)
        axes.set_yticks(range(len(rows)), names)
        axes.invert_yaxis()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.legend(loc="center right", frameon=False)
        figure.suptitle("Speed of a training step against plain fp32 code (ViT-B/16, 2 CPU cores)")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    main()
