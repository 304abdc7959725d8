"""Pictures of results. Each function takes an ``ax``, or makes one, and returns it."""

from gym_loop._base import extras as _extras

try:
    import matplotlib as _  # noqa: F401
except ImportError as error:
    raise _extras.missing_extra("Plotting", "matplotlib", "plot") from error

from gym_loop._plots.charts import plot_calibration, plot_comparison, plot_history, plot_values

__all__ = ["plot_calibration", "plot_comparison", "plot_history", "plot_values"]
