import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("sb3_contrib") else ["*.py"]
