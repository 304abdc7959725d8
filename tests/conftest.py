import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, Phase, settings

from testbed import uncompiled

# The tests run in parallel, and tiny networks gain nothing from threads.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
os.environ["MPLBACKEND"] = "Agg"
# A shell starts background jobs deaf to Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking a whole run takes many minutes.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--uncompiled", action="store_true", help="run the kernel as Python")
    parser.addoption("--write-docs", action="store_true", help="write the manual's outputs anew")


def pytest_configure(config):
    if config.getoption("--uncompiled"):
        uncompiled.use()


@pytest.fixture(autouse=True)
def close_figures():
    """Matplotlib warns once twenty are open, whichever tests opened them."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
