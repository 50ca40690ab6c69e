"""Write results into the docs: a table for each family, and one chart of all their jobs."""

import re
import statistics
from pathlib import Path

import numpy as np

import oddmul as om
from oddmul.cpu import target

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "speed.svg"
HEADER = "| Job | oddmul | Fastest peer | Its time | Ratio | Target |\n|---|--:|---|--:|--:|--:|"
TITLES = {
    "binary": "Hamming, ±1 and Tanimoto",
    "gf2": "GF(2) products",
    "boolean": "Boolean products",
    "semiring": "Semirings",
    "search": "Search",
    "elimination": "GF(2) elimination",
    "closures": "Closures",
    "layers": "Binary layers",
    "packing": "Packing",
    "reduce": "Reductions",
    "reduce_types": "Reductions of other types",
    "sparse": "Sparse convolution",
}


def pages():
    """The page on which each family's table stands, between `<!-- family -->` and `<!-- /family -->`."""
    ordered = sorted(DOCS.glob("*.md"), key=lambda page: (page.name != "speed.md", page.name))
    return {family: page for page in ordered for family in re.findall(r"<!-- (\w+) -->", page.read_text("utf-8"))}


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def row(result):
    aim = f"{result.target:g}x" if result.target else ""
    ratio = f"{result.ratio:.{2 if result.ratio < 2 else 1 if result.ratio < 20 else 0}f}x"
    cells = result.job, duration(result.seconds), result.peer, duration(result.peer_seconds), ratio, aim
    return f"| {' | '.join(cells)} |"


def _replace(page, marker, text):
    start, end = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    before, rest = page.read_text("utf-8").split(start)
    page.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}", "utf-8")


def publish(family, table):
    """Replace what stands between the family's two markers."""
    kernels, threads = target.current().name, om.get_num_threads()
    machine = f"Measured on {target.processor()} with the `{kernels}` kernels, on {threads} threads."
    if family.startswith("gpu_"):
        import torch

        machine = f"Measured on {torch.cuda.get_device_name()} with torch {torch.__version__}."
    _replace(pages()[family], family, f"{table}\n\n{machine}")


def ratios():
    """Every published ratio of each family in the chart."""
    found = {}
    for family, page in pages().items():
        table = page.read_text("utf-8").split(f"<!-- {family} -->")[1].split(f"<!-- /{family} -->")[0]
        table = re.sub(r".*\| OpenBLAS \|.*", "", table)  # a yardstick, not a peer
        cells = re.findall(r"\| ([\d.]+)x \|[^|\n]*\|$|\*\*([\d.]+)x\*\*", table, re.M)
        if family in TITLES and cells:
            found[TITLES[family]] = np.array([float("".join(cell)) for cell in cells])
    return found


def draw():
    """Also writes the table that sums up each family."""
    import matplotlib.pyplot as plt

    families = ratios()
    means = [statistics.geometric_mean(cells) for cells in families.values()]
    lines = [
        f"| {title} | {len(cells)} | {mean:.1f}x | {cells.min():g}x | {(cells < 1).sum()} |"
        for (title, cells), mean in zip(families.items(), means)
    ]
    header = "| Family | Jobs | Geometric mean | Worst | Losses |\n|---|--:|--:|--:|--:|"
    _replace(DOCS / "speed.md", "all families", "\n".join([header, *lines]))
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "oddmul", "font.size": 10}):
        figure, axes = plt.subplots(figsize=(9, 0.9 + 0.4 * len(families)), layout="constrained")
        for y, (cells, mean) in enumerate(zip(families.values(), means)):
            axes.scatter(
                cells, np.full(len(cells), y), 22, np.where(cells >= 1, "#2a7ab0", "#c0504d"), alpha=0.55, lw=0
            )
            axes.vlines(mean, y - 0.22, y + 0.22, color="black")
            axes.annotate(f"{mean:.1f}x", (mean, y - 0.25), ha="center", size=8)
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(xscale="log", ylim=(len(families) - 0.5, -0.7), yticks=range(len(families)), yticklabels=families)
        axes.set_xlabel("The fastest peer's time over oddmul's: a dot for each job, and a bar at their geometric mean")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.xaxis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(CHART, metadata={"Date": None})
