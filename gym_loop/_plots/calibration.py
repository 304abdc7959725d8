"""A critic's values against measured ones."""

import reprlib

import numpy as np
from matplotlib.axes import Axes

from gym_loop._critic.calibration import Calibration
from gym_loop._plots import BLUE
from gym_loop._plots.charts import _axes


def plot_calibration(result: Calibration, *, ax: Axes | None = None) -> Axes:
    """Measured against predicted values, by bin. Below the diagonal, the critic overestimates.

    Args:
        result: What `evaluate_critic` returns.
        ax: Where to draw.
    """
    if not isinstance(result, Calibration):
        raise TypeError(f"result must be what evaluate_critic returns, got {reprlib.repr(result)}")
    ax = _axes(ax, None)
    columns = result.columns()
    predicted, measured = columns["predicted"], columns["measured"]
    bars = np.nan_to_num([measured - columns["low"], columns["high"] - measured])
    label = f"measured, with {result.confidence * 100:g}% intervals"
    ax.errorbar(predicted, measured, bars, fmt="o", color=BLUE, markersize=4, label=label)
    if len(predicted):
        middle = float(np.median(predicted))
        ax.axline((middle, middle), slope=1, color="gray", linestyle="--", label="an exact critic")
        ax.update_datalim([(x, x) for x in predicted[[0, -1]]])
        ax.autoscale_view()
    ax.set(xlabel="The critic's value", ylabel="Measured value", title=f"Bias {result.bias}")
    ax.legend()
    return ax
