"""Figures. This module needs the `plot` extra."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter


def draw_band(axes: Axes, steps: np.ndarray, values: np.ndarray, label: str) -> None:
    """Draw the mean of `[seeds, reports]` values, in a band from the worst seed to the best."""
    known = np.ma.masked_invalid(values)
    (line,) = axes.plot(steps, known.mean(0), label=label, marker="o" if len(steps) == 1 else "")
    axes.fill_between(steps, known.min(0), known.max(0), color=line.get_color(), alpha=0.2, lw=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def learning_curve(steps: np.ndarray, returns: np.ndarray, title: str) -> Figure:
    """Plot training returns of shape `[seeds, reports]`."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    label = "one seed" if len(returns) == 1 else f"mean and range of {len(returns)} seeds"
    draw_band(axes, steps, returns, label)
    axes.set(title=title, xlabel="environment steps", ylabel="episode return in training")
    axes.legend(loc="lower right", frameon=False)
    return figure
