"""Histograms as inline SVG."""

from collections.abc import Sequence
from html import escape

import numpy as np

_BINS = 30
_WIDTH, _HEIGHT = 300, 90
_LOGARITHMIC_FROM = 50  # The largest value divided by the smallest.


def histogram(title: str, values: Sequence[float]) -> str:
    """A figure, or nothing if no value is finite."""
    known = np.array(values, np.float64)
    known = known[np.abs(known) < 1e150]  # Beyond that, the bins' arithmetic would overflow.
    if not known.size:
        return ""
    low, high = known.min(), known.max()
    positive = known[known > 0]
    if high - low <= 1e-4 * abs(high):
        counts, edges = np.array([len(known)]), np.array([low, high])
    elif low >= 0 and high > _LOGARITHMIC_FROM * positive.min():
        edges = np.geomspace(positive.min(), high, _BINS + 1)
        edges[0] = low  # The first bar takes any zeros.
        counts, edges = np.histogram(known, edges)
        title += ", logarithmic"
    elif high - low < _BINS and (known == known.round()).all():
        counts, edges = np.histogram(known, np.arange(low, high + 2))
    else:
        counts, edges = np.histogram(known, np.linspace(low, high, _BINS + 1))
    step, bars = _WIDTH / (len(counts) if len(counts) > 1 else _BINS), []
    for number in np.flatnonzero(counts):
        height = max(_HEIGHT * counts[number] / counts.max(), 3)  # A lone outlier must show.
        bars.append(
            f'<rect x="{number * step:.1f}" y="{_HEIGHT - height:.1f}" width="{step - 1:.1f}" '
            f'height="{height:.1f}"><title>{counts[number]:,} from {edges[number]:.4g} to '
            f"{edges[number + 1]:.4g}</title></rect>"
        )
    ends = [f"all are {low:.4g}"]
    if len(counts) > 1:
        ends = [f"{low:.4g}", f"median {np.median(known):.4g}", f"{high:.4g}"]
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(bars)}</svg><div>{''.join(f'<span>{end}</span>' for end in ends)}</div></figure>"
    )
