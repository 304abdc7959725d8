"""Results as plain JSON data, with None for NaN and lists for tuples."""

import math
from dataclasses import fields
from typing import Any

from gym_loop._steps.packed import unpack


def as_json(thing: object) -> Any:
    if isinstance(thing, float):
        return thing if math.isfinite(thing) else None
    if isinstance(thing, dict):
        return {key: as_json(part) for key, part in thing.items()}
    if isinstance(thing := unpack(thing), tuple | list):
        return list(map(as_json, thing))
    if hasattr(thing, "to_dict"):
        return thing.to_dict()
    return str(thing) if isinstance(thing, str) else thing  # A note is one too.


def fields_as_json(result: Any, **more: Any) -> dict[str, Any]:
    """A dataclass's public fields, but for those with ``repr=False``; and ``more``, which win."""
    shown = [field.name for field in fields(result) if field.repr and field.name[0] != "_"]
    data = {name: getattr(result, name) for name in shown} | more
    if "notes" in data:
        data["note_codes"] = [note.code for note in result.notes]
    return dict(as_json(data))
