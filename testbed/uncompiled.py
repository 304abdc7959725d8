"""Makes Python run the kernel's source, even where it has been compiled."""

import sys
from importlib.util import spec_from_file_location
from pathlib import Path


class SourceFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name.startswith("gym_loop."):
            source = Path(path[0], name.rpartition(".")[2] + ".py")
            return spec_from_file_location(name, source) if source.exists() else None


def use():
    assert "gym_loop" not in sys.modules
    sys.meta_path.insert(0, SourceFinder)
