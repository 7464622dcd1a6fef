"""A model's outputs for each row of a table, in order, and those outputs as named columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.columns import Columns
from nnwrap.data.encoded import EncodedRows, EncodedWindows
from nnwrap.data.encoding import Encoding
from nnwrap.data.sources import read_rows
from nnwrap.data.tables import WINDOW_BYTES, read_ahead
from nnwrap.graph import nested

Run = Callable[[Columns], Any]  # from inputs to outputs, nested in any way
# A target's outputs as the model gives them, and whether they are logits.
Outputs = Mapping[str, tuple[Array, bool]]
_MOST_ROWS = 2**14


def joined(*batches: Array) -> Array | list[Array]:
    """One output of several batches: an array, or a list of the rows if these differ in shape."""
    if not batches[0].ndim:
        return np.stack(batches)
    if len({batch.shape[1:] for batch in batches}) > 1:
        return [row for batch in batches for row in batch]
    return np.concatenate(batches)


def _batches(rows: EncodedRows) -> Iterator[tuple[Array, Columns]]:
    """Some rows' places, and their inputs. A text is padded by its own length, so no other row bears on its result."""
    stored = rows.table.stored
    row_bytes = sum(array.nbytes for array in rows(stored[:1]).values())
    size = min(max(WINDOW_BYTES // 2 // row_bytes, 1), _MOST_ROWS)
    for start in range(0, len(stored), size):
        part = read_rows(stored, start, start + size)
        lengths = rows.lengths(part)
        shapes = np.unique(lengths, return_inverse=True, axis=1)[1].ravel() if lengths else np.zeros(len(part))
        order = np.argsort(shapes, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1):
            yield start + places, rows(part[places])


def _in_order(places: Sequence[Array], results: Sequence[Any]) -> Any:
    order = np.argsort(np.concatenate(places))

    def one(*batches: Array) -> Array | list[Array]:
        whole = joined(*batches)
        return [whole[i] for i in order] if isinstance(whole, list) else whole[order]

    return nested.mapped(one, *results)


def row_outputs(rows: EncodedRows, run: Run) -> Iterator[tuple[slice, Any]]:
    """The outputs for runs of consecutive rows, from the first."""
    start, count, places, results = 0, 0, [], []
    for own, inputs in read_ahead(_batches(rows)):
        places.append(own)
        results.append(run(inputs))
        count += len(own)
        if start + count == max(each[-1] for each in places) + 1:  # no row before the last is still to come
            yield slice(start, start + count), _in_order(places, results)
            start, count, places, results = start + count, 0, [], []


def all_row_outputs(rows: EncodedRows, run: Run) -> Any:
    """The outputs for all the rows."""
    places, results = zip(*((own, run(inputs)) for own, inputs in read_ahead(_batches(rows))), strict=True)
    return _in_order(places, results)


def window_outputs(windows: EncodedWindows, run: Run) -> Any:
    """For each row, the outputs for the window that ends with it. They are NaN where too few rows come before."""
    series = windows.series
    lasts = windows.lasts()
    size = max(WINDOW_BYTES // 2 // sum(array.nbytes for array in windows(lasts[:1] + 1).values()), 1)

    def spread(*batches: Array) -> Array:
        whole = np.full((len(series.order), *batches[0].shape[1:]), np.nan, np.result_type(batches[0], np.float32))
        whole[series.order[lasts]] = np.concatenate(batches)
        return whole

    return nested.mapped(spread, *(run(windows(lasts[i : i + size] + 1)) for i in range(0, len(lasts), size)))


def named_columns(encoding: Encoding, outputs: Outputs) -> dict[str, Array]:
    """Each target in its own words or units, with any probabilities."""
    columns: dict[str, Array] = {}
    for name, target in encoding.targets.items():
        columns |= target.decoded(name, *outputs[name])
    return columns


def named_forecasts(windows: EncodedWindows, outputs: Outputs) -> dict[str, Array]:
    """Under a target's name, each row's forecast from the rows before it; under `name+1` and so on, those after it."""
    series, columns = windows.series, {}
    earlier = np.full(len(series.order), -1)
    earlier[series.order[1:]] = np.where(series.before[1:] > 0, series.order[:-1], -1)
    for name, target in windows.rows.encoding.targets.items():
        ahead, are_logits = outputs[name]
        steps = np.split(ahead, series.window.horizon, 1)
        own = np.where(earlier[:, None] >= 0, steps[0][earlier], np.nan)
        for title, values in {name: own, **{f"{name}+{i}": step for i, step in enumerate(steps, 1)}}.items():
            unknown = np.isnan(values[:, 0])
            for key, column in target.decoded(title, np.nan_to_num(values), are_logits).items():
                is_float = column.dtype.kind == "f"
                columns[key] = column.copy() if is_float else column.astype(object)
                columns[key][unknown] = np.nan if is_float else None
    return columns
