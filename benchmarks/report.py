"""Write results into the docs: a table for each family, and one chart of the jobs that have a target."""

import re
from pathlib import Path

import oddmul as om
from oddmul.cpu import target

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "speed.svg"
HEADER = "| Job | oddmul | Fastest peer | Its time | Ratio | Target |\n|---|--:|---|--:|--:|--:|"


def pages():
    """The page on which each family's table stands, between `<!-- family -->` and `<!-- /family -->`."""
    ordered = sorted(DOCS.glob("*.md"), key=lambda page: (page.name != "speed.md", page.name))
    return {family: page for page in ordered for family in re.findall(r"<!-- (\w+) -->", page.read_text("utf-8"))}


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def row(result):
    aim = f"{result.target:g}x" if result.target else ""
    ratio = f"{result.ratio:.{2 if result.ratio < 2 else 1 if result.ratio < 20 else 0}f}x"
    cells = result.job, duration(result.seconds), result.peer, duration(result.peer_seconds), ratio, aim
    return f"| {' | '.join(cells)} |"


def publish(family, table):
    """Replace what stands between the family's two markers."""
    kernels, threads = target.current().name, om.get_num_threads()
    machine = f"Measured on {target.processor()} with the `{kernels}` kernels, on {threads} threads."
    start, end = f"<!-- {family} -->", f"<!-- /{family} -->"
    page = pages()[family]
    before, rest = page.read_text("utf-8").split(start)
    page.write_text(f"{before}{start}\n{table}\n\n{machine}\n{end}{rest.split(end)[1]}", "utf-8")


def draw():
    import matplotlib.pyplot as plt

    text = "".join(page.read_text("utf-8") for page in dict.fromkeys(pages().values()))
    rows = re.findall(r"^\| (.+?) \| .+? \| (.+?) \| .+? \| ([\d.]+)x \| ([\d.]+)x \|$", text, re.M)
    labels, ratios = [f"{job}  ({peer})" for job, peer, *_ in rows], [float(row[2]) for row in rows]
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "oddmul", "font.size": 9}):
        figure, axes = plt.subplots(figsize=(9, 0.8 + 0.22 * len(rows)), layout="constrained")
        colours = ["#2a7ab0" if ratio >= 1 else "#c0504d" for ratio in ratios]
        bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:g}x" for ratio in ratios], padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(0.7 * min(1, *ratios), 1.8 * max(ratios)), ylim=(len(rows) - 0.4, -0.6))
        axes.set_xlabel("the fastest peer's time over oddmul's")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.xaxis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(CHART, metadata={"Date": None})
