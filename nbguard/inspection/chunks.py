"""Cuts data into chunks of columns: straight from Arrow's buffers, or from rows fetched one by one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nbguard.inspection.columns import KINDS, Chunk

ROWS_AT_ONCE = 8192
BYTES_AT_ONCE = 8 * 2**20
MANY_FLOATS = 4096  # of an image or a sound, only the two extremes are passed on

Piece = tuple[str, Chunk, Any]  # the column, its chunk, and the rows where it is missing


def evenly(number: int) -> Iterator[int]:
    """All of `range(number)`, in an order of which every beginning is spread evenly."""
    bits = max(number - 1, 1).bit_length()
    reversed_bits = (int(f"{position:0{bits}b}"[::-1], 2) for position in range(2**bits))
    return (position for position in reversed_bits if position < number)


def arrow_pieces(table: Any, selected: Any) -> Iterator[tuple[int, list[Piece]]]:
    """The table is read in its stored order, whichever way the data set has shuffled it."""
    import pyarrow as pa

    step = max(1, min(ROWS_AT_ONCE, BYTES_AT_ONCE // max(table.slice(0, 256).nbytes // 256, 1)))
    if selected is not None:
        order = np.argsort(selected, kind="stable")
        selected = selected[order]
    for number in evenly(-(-table.num_rows // step)):
        start = number * step
        part = table.slice(start, step)
        if selected is None:
            rows = np.arange(start, start + part.num_rows)
        else:
            first, last = np.searchsorted(selected, [start, start + step])
            if first == last:
                continue
            rows, wanted = order[first:last], selected[first:last] - start
            if not np.array_equal(wanted, np.arange(part.num_rows)):
                part = part.take(wanted)
        while any(pa.types.is_struct(column.type) for column in part.schema):
            part = part.flatten()
        yield len(rows), [_arrow_piece(name, part[name].combine_chunks(), rows) for name in part.column_names]


def _arrow_piece(name: str, array: Any, rows: Any) -> Piece:
    import pyarrow as pa
    import pyarrow.compute as pc

    missing = rows[:0]
    if array.null_count:
        absent = array.is_null().to_numpy(zero_copy_only=False)
        missing, rows, array = rows[absent], rows[~absent], array.drop_null()
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        return name, Chunk(rows, pc.utf8_length(array).to_numpy(), is_text=True), missing
    chunk, depth = Chunk(rows), 0
    while True:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        if not isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            break
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        ends = np.concatenate([[0], np.cumsum(lengths)])
        chunk.offsets = ends if depth == 0 else ends[chunk.offsets]
        depth += 1
        chunk.lengths = chunk.lengths if depth == 2 else np.diff(chunk.offsets)
        array = array.flatten()
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type):
        chunk.values = (array.cast("float64") if array.null_count else array).to_numpy(zero_copy_only=False)
    return name, chunk, missing


def fields(row: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(row, Mapping):
        items = row.items()
    else:
        items = dict(enumerate(row) if isinstance(row, tuple) else getattr(row, "__dict__", {"row": row})).items()
    for key, value in items:
        if isinstance(value, Mapping):
            yield from fields(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _as_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", torch.float32 if value.dtype == torch.bfloat16 else value.dtype).numpy()
    if not isinstance(value, list | tuple | np.ndarray | np.generic | int | float):
        return None
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and all(item is None or isinstance(item, int | float) for item in array.flat):
            array = array.astype(float)
    except (ValueError, TypeError, RuntimeError):  # ragged, or not numbers
        return None
    return array if array.dtype.kind in KINDS else None


def measure(value: Any) -> tuple[int | None, Any, str]:
    """A value's length, its numbers, and the part of its form that rows are expected to share."""
    if (array := _as_array(value)) is not None:
        length = None if array.ndim == 0 else len(array) if array.ndim < 3 else array.size
        numbers = array.ravel()
        if array.dtype.kind == "f" and array.size > MANY_FLOATS:
            numbers = np.array([numbers.min(), numbers.max()])
        return length, numbers, f"[{len(array)}, …]" if array.ndim >= 3 else f" ({array.ndim}-D)" * (array.ndim == 2)
    if hasattr(value, "mode") and hasattr(value, "width"):
        return value.width * value.height, None, f" ({value.mode})"
    return len(value) if isinstance(value, str | list | tuple) else None, None, ""


def row_pieces(numbers: list[int], rows: list[Any]) -> tuple[list[Piece], list[str]]:
    """Also gives each row's kind: its keys, and the shapes that ought to be constant."""
    measured: dict[str, list[tuple[int, int | None, Any, bool]]] = {}
    missing: dict[str, list[int]] = {}
    kinds = []
    for number, row in zip(numbers, rows):
        forms = []
        for name, value in fields(row):
            measured.setdefault(name, [])
            if value is None:
                missing.setdefault(name, []).append(number)
                continue
            length, values, form = measure(value)
            measured[name].append((number, length, values, isinstance(value, str)))
            forms.append(name + form)
        kinds.append(", ".join(sorted(forms)))
    return [(name, _chunk(cells), np.array(missing.get(name, []), int)) for name, cells in measured.items()], kinds


def _chunk(cells: list[tuple[int, int | None, Any, bool]]) -> Chunk:
    chunk = Chunk(np.array([cell[0] for cell in cells], int), is_text=any(cell[3] for cell in cells))
    if any(length is not None for _, length, _, _ in cells):
        chunk.lengths = np.array([1 if length is None else length for _, length, _, _ in cells])
    arrays = [np.empty(0) if values is None else values for _, _, values, _ in cells]
    if filled := [array for array in arrays if len(array)]:
        chunk.values = np.concatenate(filled)
        if chunk.lengths is not None or len(filled) < len(arrays):
            chunk.lengths = np.ones(len(arrays), int) if chunk.lengths is None else chunk.lengths
            chunk.offsets = np.concatenate([[0], np.cumsum([len(array) for array in arrays])])
    return chunk
