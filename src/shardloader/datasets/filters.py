"""Which rows of a table `where` and `fold` mean, as boolean arrays."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.schema import INTERNAL_PREFIX, Array

_POSITION = INTERNAL_PREFIX + "position"
_VALUES_LISTED = 10


def matching(table: pa.Table, condition: Any, values: Mapping[str, Any]) -> Array:
    """The rows that meet `condition`, if any, and have one of the values in each column."""
    if condition is None and not values:
        raise TypeError("where needs a condition, or column values as in where(site='002').")
    chosen = np.ones(len(table), bool) if condition is None else _meeting(table, condition)
    for name, wanted in values.items():
        chosen = chosen & _having(table, name, wanted)
    return chosen


def fold_parts(table: pa.Table, fold: int) -> tuple[Array, Array]:
    """The rows of the other folds, and those of this one. A row without a fold is in neither."""
    cells = table["fold"] if "fold" in table.column_names else pa.nulls(0)
    if not pa.types.is_integer(cells.type) or cells.null_count == len(cells):
        raise ValueError(
            "These samples have no folds. Convert with --folds 5 (with --update, no voxels are "
            "rewritten), and open the split that was divided."
        )
    folds = cells.cast(pa.int64()).fill_null(-1).to_numpy()
    if fold < 0 or fold not in folds:
        known = np.unique(folds[folds >= 0]).tolist()
        raise ValueError(f"fold is {fold}, but these samples have the folds {known}.")
    if "dataset" in table.column_names:
        folders = table["dataset"]
        with_folds = folders.filter(folds >= 0).unique().to_pylist()
        if without := [name for name in folders.unique().to_pylist() if name not in with_folds]:
            warnings.warn(
                f"The samples of {without} have no folds, so they are neither trained nor "
                "validated on. Give them some with convert-dataset --update --folds.",
                stacklevel=3,
            )
    return (folds >= 0) & (folds != fold), folds == fold


def column_of(table: pa.Table, name: str) -> pa.ChunkedArray:
    if name not in table.column_names:
        raise ValueError(
            f"The table has no column {name!r}, only {table.column_names}. To keep a column of "
            "your own table, convert with --column NAME --update."
        )
    if pa.types.is_nested(table[name].type):
        raise ValueError(f"The column {name!r} has several numbers for a sample. Name another.")
    return table[name]


def _meeting(table: pa.Table, condition: Any) -> Array:
    if isinstance(condition, pc.Expression):
        numbered = table.append_column(_POSITION, pa.array(np.arange(len(table))))
        try:
            positions = numbered.filter(condition)[_POSITION].to_numpy()
        except pa.ArrowException as error:
            columns = ", ".join(f"{field.name} ({field.type})" for field in table.schema)
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{condition} does not fit the columns {columns}: {reason}") from None
        chosen = np.zeros(len(table), bool)
        chosen[positions] = True
        return chosen
    if isinstance(condition, pa.Array | pa.ChunkedArray) and condition.type == pa.bool_():
        condition = condition.fill_null(False)
    chosen = np.asarray(condition)
    if chosen.dtype != bool and chosen.size:
        raise TypeError(
            f"where takes a boolean array or a pyarrow expression, not a {type(condition).__name__}"
            f" of {chosen.dtype}. For a list of indices, use torch.utils.data.Subset."
        )
    if chosen.shape != (len(table),):
        raise ValueError(
            f"The condition has the shape {chosen.shape}, but there are {len(table)} samples."
        )
    return chosen.astype(bool)


def _having(table: pa.Table, name: str, wanted: Any) -> Array:
    column, values = column_of(table, name), _as_list(wanted)
    if pa.types.is_dictionary(column.type):
        classes = column.combine_chunks().dictionary.to_pylist() if name == "label" else []
        values = [classes[v] if type(v) is int and 0 <= v < len(classes) else v for v in values]
        column = column.cast(column.type.value_type)
    is_text = column.type in (pa.string(), pa.large_string(), pa.large_binary())
    for value in values:
        fits = isinstance(value, str | bytes) if is_text else isinstance(value, int | float)
        if value is not None and not fits:
            raise TypeError(
                f"{name}={value!r} cannot match: that column holds "
                f"{'text' if is_text else 'numbers'}, such as {_some_values(column)}."
            )
    if pa.types.is_floating(column.type):  # So that 0.1 finds a float32's 0.1.
        value_set = pa.array(values, pa.float64()).cast(column.type, safe=False)
    else:
        value_set = pa.array(values, column.type if is_text or not any(values) else None)
    found = pc.is_in(value_set, column.unique()).to_pylist()
    if absent := [value for value, is_there in zip(values, found, strict=True) if not is_there]:
        warnings.warn(
            f"No sample here has {name} in {absent[:_VALUES_LISTED]}. The column has "
            f"{_some_values(column)}.",
            stacklevel=4,
        )
    return np.asarray(pc.is_in(column, value_set))


def _as_list(wanted: Any) -> list[Any]:
    """Plain Python values, from one value or many, of NumPy, torch or Arrow."""

    def plain(value: Any) -> Any:
        for method in ("as_py", "to_pylist", "tolist"):
            if hasattr(value, method):
                return getattr(value, method)()
        return value

    wanted = plain(wanted)
    many = isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes)
    return [plain(value) for value in wanted] if many else [wanted]


def _some_values(column: pa.ChunkedArray) -> str:
    values = column.unique()
    listed = ", ".join(map(repr, values[:_VALUES_LISTED].to_pylist()))
    return listed + (", ..." if len(values) > _VALUES_LISTED else "")
