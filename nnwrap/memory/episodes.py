"""A memory with one unfinished episode in each row."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from nnwrap import ops
from nnwrap.core.fields import Count, check_keys, read
from nnwrap.errors import ShapeError
from nnwrap.graph import Operation, Tensor, Variable
from nnwrap.memory.fields import Fields, checked_field, field_tables
from nnwrap.ops.base import with_trailing_axes
from nnwrap.ops.updates import as_selection


class EpisodeMemory:
    """One episode of up to `capacity` steps for each of `n_rows` agents, in variables under the scope `name`.

    `fields` maps each name to the shape of one step and its dtype, as in `{"reward": ((), "float32")}`. The variable
    `length` counts each row's steps. The methods build ops for a session to run.

    Their `rows` is None for all rows, or holds distinct row numbers. Except in `read` it may also be a bool mask,
    such as the agents that are done; values are then given for all rows.
    """

    def __init__(self, n_rows: int, capacity: int, fields: Fields, name: str = "episodes") -> None:
        self.n_rows: int = read(n_rows, Count, "n_rows")
        self.capacity: int = read(capacity, Count, "capacity")
        self.fields = field_tables(name, (self.n_rows, self.capacity), fields)
        self.length = Variable(f"{name}/length", [self.n_rows], "int64")

    def _select_rows(self, rows: Tensor | ArrayLike | None) -> tuple[Tensor, Tensor | None]:
        """The numbers of the rows that values are given for, and the mask of those to write, if not all."""
        if rows is None:
            return ops.arange(self.n_rows), None
        rows = as_selection(rows)
        if rows.dtype == "bool":
            return ops.arange(self.n_rows), checked_field("rows", rows, (self.n_rows,))
        if rows.n_dim != 1:
            raise ShapeError(f"rows must be a list of row numbers or a bool mask, got shape {rows.shape}")
        rows = ops.checks.checked_index(rows, self.n_rows, "the row")
        ordered = ops.sort(rows)
        return ops.check(rows, ordered[1:] > ordered[:-1], "a row of the episode memory is given twice"), None

    def append(self, step: Mapping[str, Tensor | ArrayLike], rows: Tensor | ArrayLike | None = None) -> Operation:
        """An op that adds `step`, with values `(rows, ...)` for every field. A full row raises `CheckError`."""
        check_keys(step, "the step", self.fields, self.fields)
        rows, mask = self._select_rows(rows)
        old = ops.gather(self.length, rows)
        new = old + (1 if mask is None else mask)
        new = ops.check(new, new <= self.capacity, f"an episode is longer than the capacity {self.capacity}")
        indices = ops.stack([rows, ops.minimum(old, self.capacity - 1)], 1)
        writes = [ops.assign_rows(self.length, rows, new)]
        for key, table in self.fields.items():
            x = checked_field(key, ops.base.as_tensor(step[key], table.dtype), (*rows.dims, *table.dims[2:]))
            if mask is not None:
                x = ops.where(with_trailing_axes(mask, x), x, ops.gather_nd(table, indices))
            writes.append(table.assign(ops.scatter_nd_update(table, indices, x)))
        return ops.group(writes)

    def replace(
        self,
        episodes: Mapping[str, Tensor | ArrayLike],
        length: Tensor | ArrayLike,
        rows: Tensor | ArrayLike | None = None,
    ) -> Operation:
        """An op that overwrites rows with whole episodes, each field `(rows, steps, ...)`.

        `steps` is at most `capacity`. `length`, a scalar or `(rows,)`, says how many of the steps count.
        """
        check_keys(episodes, "the episodes", self.fields, self.fields)
        rows, mask = self._select_rows(rows)
        padded = {}
        length = ops.base.as_tensor(length, "int64")
        length = checked_field("length", length, rows.dims) if length.dims else ops.broadcast_to(length, rows.dims)
        for key, table in self.fields.items():
            x = ops.base.as_tensor(episodes[key], table.dtype)
            if x.n_dim != table.n_dim or (x.shape[1] or 0) > self.capacity:
                raise ShapeError(f"{key!r} must fit the shape {(None, *table.shape[1:])}, got {x.shape}")
            x = checked_field(key, x, (*rows.dims, x.dims[1], *table.dims[2:]))
            ok = (length >= 0) & (length <= ops.size(x, 1)) & (length <= self.capacity)
            if mask is not None:
                ok = ok | ~mask
            length = ops.check(length, ok, "a length is negative, or beyond the given steps or the capacity")
            padding = [(0, self.capacity if axis == 1 else 0) for axis in range(x.n_dim)]
            padded[key] = ops.pad(x, padding)[:, : self.capacity]
        return ops.assign_rows([self.fields, self.length], rows if mask is None else mask, [padded, length])

    def clear(self, rows: Tensor | ArrayLike | None = None) -> Operation:
        """An op that sets the length of those rows to 0."""
        return self.length.assign(0) if rows is None else ops.reset_rows(self.length, rows)

    def read(self, rows: Tensor | ArrayLike | None = None) -> tuple[dict[str, Tensor], Tensor]:
        """Each field as `(rows, capacity, ...)`, zero past a row's length, and the bool mask of the steps held."""
        length = self.length if rows is None else ops.gather(self.length, rows)
        mask = ops.arange(self.capacity) < length[..., None]
        fields = {key: table if rows is None else ops.gather(table, rows) for key, table in self.fields.items()}
        return {key: ops.where(with_trailing_axes(mask, x), x, False) for key, x in fields.items()}, mask
