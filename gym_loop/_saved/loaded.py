"""An SB3 model that carries its own ``VecNormalize`` statistics."""

from functools import cache
from typing import Any

from gym_loop._base.notes import Note
from gym_loop._policies.sb3 import observation_normalizer


class Loaded:
    """Mixed into the class of an algorithm, so that ``predict`` takes raw observations.

    Attributes:
        _algorithm: That class.
        _normalizers: The statistics, from the outside in.
        _normalizer_notes: What a result must say of them.
    """

    _algorithm: Any
    _normalizers: list[Any]
    _normalizer_notes: tuple[Note, ...]

    def predict(self, observation: Any, *arguments: Any, **options: Any) -> Any:
        if normalize := observation_normalizer(self):
            observation = normalize(observation)
        return self._algorithm.predict(self, observation, *arguments, **options)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        name = self._algorithm.__name__
        raise TypeError(f"load_policy leaves out what training needs: use {name}.load to train")

    def _excluded_save_params(self) -> list[str]:
        return [*self._algorithm._excluded_save_params(self), "_normalizers", "_normalizer_notes"]

    def __reduce__(self) -> Any:
        return _blank, (self._algorithm,), vars(self)  # Pickle cannot find our class by its name.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for normalizer in self._normalizers:
            # Unpickled, it lacks these until it has an env, and could not be pickled again.
            vars(normalizer).update(class_attributes={}, returns=None)


def as_loaded(model: Any, normalizers: list[Any], notes: tuple[Note, ...]) -> Any:
    loaded = _blank(type(model))
    loaded.__setstate__(vars(model) | {"_normalizers": normalizers, "_normalizer_notes": notes})
    return loaded


def _blank(algorithm: type) -> Any:
    return object.__new__(_loaded_class(algorithm))


@cache
def _loaded_class(algorithm: type) -> type:
    members = {"_algorithm": algorithm, "__module__": __name__}
    return type(algorithm.__name__, (Loaded, algorithm), members)
