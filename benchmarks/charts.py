"""Draw the README's charts from the tables in the docs: python benchmarks/charts.py"""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
PHH_COLOR, PEER_COLOR = "#1f5fd0", "#8a8f98"


def read_table_rows(page: str, heading: str) -> list[list[str]]:
    """Return the cells of the Markdown table under `heading` in `page`, without its header and separator rows."""
    section = (DOCS_DIRECTORY / page).read_text(encoding="utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def plot_quality() -> Figure:
    scores = np.array(
        [row[1:11] for row in read_table_rows("quality.md", "Against faiss") if "no tags" not in row[0]], float
    )
    figure, bit_counts = Figure((5, 3.2), layout="constrained"), [16, 32, 64, 128, 256]
    axes = figure.add_subplot(title=f"Precision, mean of {len(scores)} cases", xlabel="bits", ylabel="P@50")
    for label, color, means in zip(
        ("milvus-phh", "faiss ITQ"), (PHH_COLOR, PEER_COLOR), scores.mean(0).reshape(2, -1), strict=True
    ):
        axes.plot(bit_counts, means, "o-", color=color, label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(bit_counts, map(str, bit_counts))
    axes.legend(frameon=False)
    return figure


def plot_recall() -> Figure:
    rows, figure = read_table_rows("quality.md", "Recall"), Figure((5, 3.2), layout="constrained")
    axes = figure.add_subplot(title="Recall of exact search, 100,000 rows", xlabel="bytes a row", ylabel="recall@10")
    for label, style in [
        ("milvus-phh, exact", {"color": PHH_COLOR, "marker": "*", "markersize": 11, "linestyle": ""}),
        ("milvus-phh", {"color": PHH_COLOR, "marker": "o", "linestyle": ""}),
        ("OPQ", {"color": PEER_COLOR, "marker": "s", "linestyle": "--"}),
        ("RaBitQ", {"color": PEER_COLOR, "marker": "o"}),
    ]:
        axes.plot(*np.array([row[1:3] for row in rows if row[0] == label], float).T, label=label, **style)
    axes.legend(frameon=False)
    return figure


def plot_speed() -> Figure:
    rows = read_table_rows("speed.md", "Beside a peer")
    bars = [(row[0], float(re.sub(r"[^\d.]", "", row[4]))) for row in rows if not re.search("paper|ADMM|bare", row[1])]
    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.add_subplot(title="Times as fast as the peer")
    labels, ratios = zip(*bars[::-1], strict=True)
    axes.bar_label(
        axes.barh(labels, ratios, color=[PHH_COLOR if ratio >= 1 else PEER_COLOR for ratio in ratios]), fmt=" %.1f×"
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.15)
    axes.tick_params(labelsize=8)
    return figure


if __name__ == "__main__":
    for chart_name, plot_chart in {"quality": plot_quality, "recall": plot_recall, "speed": plot_speed}.items():
        plot_chart().savefig(DOCS_DIRECTORY / "images" / f"{chart_name}.png", dpi=110)
