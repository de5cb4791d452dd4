"""The README's chart: python -m benchmarks.chart AUGMENTATION.json FIELD.json CHART.png"""

import json
import sys
from pathlib import Path

from benchmarks.augmentation import COMPARISONS
from benchmarks.contenders import DEFAULT, GATHER, STOCK
from benchmarks.harness import median, rounded
from benchmarks.workloads import WORKLOADS

AUGMENTED = ["nnunet", "nnunet4", "affine"]
PLAIN = [DEFAULT, GATHER, "Grain", "SPDL", "LitData", STOCK]


def draw(augmentation, field, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(12, 4.8), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=(2, 3))
    title = {"x": 0.005, "ha": "left", "fontweight": "bold"}
    upper.suptitle("With augmentation: 128³ patches a second, two workers each", **title)
    for panel, part in zip(upper.subplots(1, 3), AUGMENTED, strict=True):
        rates = {name: one.get("rate", 0) for name, one in augmentation[part].items()}
        draw_bars(panel, COMPARISONS[part][0], rates)
    lower.suptitle(f"Without augmentation: samples a second ({field['machine']})", **title)
    panels = lower.subplots(1, len(field["results"]), squeeze=False, sharey=True)[0]
    for panel, (label, runs) in zip(panels, field["results"].items(), strict=True):
        rates = {name: median(runs[name]["touch"]) if name in runs else 0 for name in PLAIN}
        draw_bars(panel, f"{label}: {WORKLOADS[label].dtype} {WORKLOADS[label].shape}", rates)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def draw_bars(panel, title, rates):
    colours = ["#1f6feb" if name.startswith("ShardLoader") else "#aab2bb" for name in rates]
    bars = panel.barh(list(rates), list(rates.values()), color=colours)
    labels = [rounded(rate) if rate else "not run" for rate in rates.values()]
    panel.bar_label(bars, labels, padding=3)
    panel.set_title(title, loc="left", fontsize=10)
    panel.set(xticks=[], xlim=(0, 1.35 * max(rates.values())), ylim=(len(rates) - 0.5, -0.5))
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.tick_params(length=0)


if __name__ == "__main__":
    *inputs, output = sys.argv[1:]
    draw(*(json.loads(Path(name).read_text()) for name in inputs), output)
