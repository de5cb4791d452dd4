"""The README's chart, drawn from two tables of the page."""

from benchmarks import page
from benchmarks.workloads import WORKLOADS

PATH = page.PATH.with_name("throughput.png")
SOURCES = ("augmentation", "loading")


def draw(text, path):
    from matplotlib.figure import Figure

    augmented, plain = (page.rows_of(text, name) for name in SOURCES)
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=(2, 3))
    style = {"x": 0.005, "ha": "left", "fontweight": "bold"}

    upper.suptitle("With augmentation: 128³ patches a second, two workers each", **style)
    recipes = list(dict.fromkeys(row["steps"] for row in augmented))[:3]
    for panel, steps in zip(upper.subplots(1, len(recipes)), recipes, strict=True):
        cells = {row["loader"]: row["patches/s"] for row in augmented if row["steps"] == steps}
        _draw_bars(panel, steps, cells)

    lower.suptitle("Without augmentation: samples a second", **style)
    loaders = [row for row in plain if all(row.values())]  # The bare copy is none, and has a gap.
    for panel, workload in zip(lower.subplots(1, 3, sharey=True), WORKLOADS, strict=True):
        cells = {row["samples/s"]: row[workload.name] for row in loaders}
        _draw_bars(panel, f"{workload.name}: {workload.dtype} {workload.shape}", cells)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def _draw_bars(panel, title, cells):
    labels = [text.removesuffix(page.UNSTEADY) for text in cells.values()]
    rates = [float(label.replace(",", "")) for label in labels]
    colours = ["#1f6feb" if name == "ShardLoader" else "#aab2bb" for name in cells]
    panel.bar_label(panel.barh(list(cells), rates, color=colours), labels, padding=3)
    panel.set_title(title, loc="left", fontsize=10)
    panel.set(xticks=[], xlim=(0, 1.35 * max(rates)), ylim=(len(rates) - 0.5, -0.5))
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.tick_params(length=0)
