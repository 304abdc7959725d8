"""Drawing, with matplotlib."""

from typing import Any

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
SKY, RED = "#56B4E9", "#D55E00"
PALETTE = BLUE, ORANGE, GREEN, PINK, SKY, RED
MONTE_CARLO = "Monte Carlo"
# A "$" in a name that the user chose must not start a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST = 36


def shortened(name: str) -> str:
    """Both ends of a long name, since names often differ only at their end."""
    return name if len(name) <= _LONGEST else f"{name[: _LONGEST - 15]}…{name[-14:]}"


def points(ax: Any) -> tuple[float, float]:
    """The width and height of some axes."""
    box, scale = ax.get_window_extent(), 72 / ax.figure.dpi
    return box.width * scale, box.height * scale
