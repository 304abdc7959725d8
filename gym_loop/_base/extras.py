"""The optional dependencies, which are imported only when they are needed."""


def missing_extra(feature: str, package: str, extra: str) -> ImportError:
    return ImportError(
        f"{feature} needs {package}: run `pip install {package}`, or install "
        f'gym_loop[{extra}] from its checkout with `pip install ".[{extra}]"`'
    )


def is_from_sb3(thing: object) -> bool:
    """Whether this is an SB3 object, without importing SB3."""
    return any(kind.__module__.startswith("stable_baselines3.") for kind in type(thing).__mro__)
