"""A ring buffer for experience replay. Its contents stay on the device."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from nnwrap import ops
from nnwrap.core.fields import Count, check_keys, read
from nnwrap.graph import Operation, Tensor, Variable
from nnwrap.memory.fields import Fields, checked_field, field_tables


class ReplayBuffer:
    """A ring buffer that keeps the newest `capacity` rows, in variables under the scope `name`.

    `fields` maps each name to the shape of one row and its dtype, as in `{"state": ((4,), "float32")}`. The methods
    build ops for a session to run. `size` is a tensor with the number of rows held.
    """

    def __init__(self, capacity: int, fields: Fields, name: str = "replay") -> None:
        self.capacity: int = read(capacity, Count, "capacity")
        self.fields = field_tables(name, (self.capacity,), fields)
        self.added = Variable(f"{name}/added", (), "int64")
        self.size = ops.minimum(self.added, self.capacity)

    def add(self, batch: Mapping[str, Tensor | ArrayLike]) -> Operation:
        """An op that appends `batch`, with values `(n, ...)` for every field. It overwrites the oldest when full."""
        check_keys(batch, "the batch", self.fields, self.fields)
        rows = {key: ops.base.as_tensor(batch[key], table.dtype) for key, table in self.fields.items()}
        count = next((x.dims[0] for x in rows.values() if x.dims), 1)
        rows = {key: checked_field(key, rows[key], (count, *table.dims[1:])) for key, table in self.fields.items()}
        indices = (self.added + ops.arange(count)) % self.capacity
        return ops.group(ops.assign_rows(self.fields, indices, rows), self.added.assign_add(count))

    def sample(self, count: int) -> dict[str, Tensor]:
        """Each field as `(count, ...)`, drawn uniformly with replacement from the rows held before this run.

        The run raises `CheckError` if the buffer is empty.
        """
        size = ops.check(ops.maximum(self.size, 1), self.size > 0, "the replay buffer is empty")
        indices = ops.random_integers([count], size)
        return {key: ops.gather(table, indices) for key, table in self.fields.items()}

    def clear(self) -> Operation:
        """An op that empties the buffer."""
        return self.added.assign(0)
