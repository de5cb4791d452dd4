"""Field names for the arrays of a file that can hold several."""

from collections.abc import Sequence

from shardloader.sources.formats.item import Refusal
from shardloader.sources.listing import some


def field_names(numeric: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """Field name to name in the file. A lone array is `image`; `a/b` becomes `a_b`."""
    if not numeric:
        only = f", only {_some(others)}" if others else ""
        raise Refusal(f"holds no array of numbers{only}", "Save plain arrays of numbers")
    if len(numeric) == 1:
        return {"image": numeric[0]}
    fields: dict[str, str] = {}
    for name in sorted(numeric):
        field = name.replace("/", "_")
        if fields.setdefault(field, name) != name:
            raise Refusal(
                f"holds {fields[field]!r} and {name!r}, which would both be the field {field!r}",
                "Rename one of them",
            )
    return fields


def left_out(others: Sequence[str]) -> tuple[str, ...]:
    return (f"holds {_some(others)}: not arrays of numbers, so left out",) if others else ()


def _some(names: Sequence[str]) -> str:
    return some(map(repr, names), 5)
