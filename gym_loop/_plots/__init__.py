"""Drawing, with matplotlib."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
SKY, RED = "#56B4E9", "#D55E00"
PALETTE = BLUE, ORANGE, GREEN, PINK, SKY, RED
MONTE_CARLO = "Monte Carlo"
# A "$" in a name that the user chose must not start a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST = 36
_OURS = "gym_loop label "  # With its text, this is the id of each label that we set.


def shortened(name: str) -> str:
    """Both ends of a long name, since names often differ only at their end."""
    return name if len(name) <= _LONGEST else f"{name[: _LONGEST - 15]}…{name[-14:]}"


def label_axes(ax: Axes, **labels: str) -> None:
    """Give some axes an ``xlabel``, a ``ylabel`` or a ``title``, unless the user has."""
    texts = {"xlabel": ax.xaxis.label, "ylabel": ax.yaxis.label, "title": ax.title}
    for kind, label in labels.items():
        text = texts[kind]
        if not text.get_text() or text.get_gid() == _OURS + text.get_text():
            text.set(text=label, gid=_OURS + label, **PLAIN)


def to_the_edge(ax: Axes, x: Any, low: Any, high: Any) -> Any:
    """The ends of upright bars at ``x``. An infinite one would not be drawn, and gets the edge."""
    if not np.isinf([low, high]).any():
        return low, high
    ax.update_datalim([*zip(x, low, strict=True), *zip(x, high, strict=True)])
    ax.autoscale_view()
    return np.clip([low, high], *ax.set_ylim(ax.get_ylim()))


def points(ax: Axes) -> tuple[float, float]:
    """The width and height of some axes."""
    box, scale = ax.get_window_extent(), 72 / ax.figure.dpi
    return box.width * scale, box.height * scale
