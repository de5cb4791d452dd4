"""The README's chart, from the results of the field suite."""

from benchmarks.contenders import DEFAULT, GATHER, STOCK
from benchmarks.harness import median, rounded
from benchmarks.workloads import WORKLOADS

SHOWN = [DEFAULT, "SPDL", "Grain", GATHER, "LitData", STOCK]


def draw(results, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(
        1, len(results), squeeze=False, figsize=(11, 2.9), sharey=True, layout="constrained"
    )
    for panel, (label, runs) in zip(panels[0], results.items(), strict=True):
        rates = [median(runs[name]["touch"]) if name in runs else 0 for name in SHOWN]
        colours = ["#1f6feb" if name == DEFAULT else "#aab2bb" for name in SHOWN]
        bars = panel.barh(SHOWN, rates, color=colours)
        panel.bar_label(bars, [rounded(rate) if rate else "not run" for rate in rates], padding=3)
        workload = WORKLOADS[label]
        panel.set_title(f"{label}: {workload.dtype} {workload.shape}", loc="left", fontsize=10)
        panel.set(xticks=[], xlim=(0, 1.35 * max(rates)), xlabel="samples per second")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    panels[0, 0].invert_yaxis()
    figure.savefig(path, dpi=110, metadata={"Software": None})
