"""Two stores for reinforcement learning, written on the public ops. Their contents stay on the device."""

from collections.abc import Mapping
from typing import Any

from nnwrap import ops
from nnwrap.core.fields import Count, check_keys, read
from nnwrap.graph import Operation, Tensor, Variable
from nnwrap.memory.fields import Fields, checked_field, field_tables


class ReplayBuffer:
    """The newest `capacity` rows of some fields. `fields` maps each name to (shape of one row, dtype)."""

    def __init__(self, capacity: int, fields: Fields, name: str = "replay") -> None:
        self.capacity: int = read(capacity, Count, "capacity")
        self.fields = field_tables(name, (self.capacity,), fields)
        self.added = Variable(f"{name}/added", (), "int64")
        self.size = ops.minimum(self.added, self.capacity)

    def add(self, batch: Mapping[str, Any]) -> Operation:
        """Append a batch, which has rows for every field, over the oldest rows."""
        check_keys(batch, "the batch", self.fields, self.fields)
        rows = {key: ops.base.as_tensor(batch[key], table.dtype) for key, table in self.fields.items()}
        count = next((x.dims[0] for x in rows.values() if x.dims), 1)
        rows = {key: checked_field(key, rows[key], (count, *table.dims[1:])) for key, table in self.fields.items()}
        places = (self.added + ops.arange(count)) % self.capacity
        return ops.group(ops.assign_rows(self.fields, places, rows), self.added.assign_add(count))

    def sample(self, count: int) -> dict[str, Tensor]:
        """`count` rows, drawn with replacement from those held before this run. If there are none, it fails."""
        size = ops.check(ops.maximum(self.size, 1), self.size > 0, "the replay buffer is empty")
        places = ops.random_integers([count], size)
        return {key: ops.gather(table, places) for key, table in self.fields.items()}

    def clear(self) -> Operation:
        """Forget all rows."""
        return self.added.assign(0)
