"""Running each layer's `build` again on values, and leaving the model as it was."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nnwrap import ops
from nnwrap.backends.custom import has_op
from nnwrap.core.dtypes import Array
from nnwrap.graph import Tensor, nested
from nnwrap.graph.walk import ordered
from nnwrap.inspection.values import Values
from nnwrap.models import Model
from nnwrap.node.record import all_calls
from nnwrap.ops.mode import Frozen
from nnwrap.session import Session


@contextmanager
def as_if_first(model: Model) -> Iterator[None]:
    """Calls made inside draw what the model's own do, and are forgotten afterwards."""
    namespace, calls = model.namespace, all_calls(model.calls)
    lengths = {call.node.build_record: len(call.node.build_record.calls) for call in calls}
    tables: list[Any] = [*namespace.stores.values(), namespace.calls, namespace.sites]
    copies, counts = [dict(table) for table in tables], namespace.counts
    namespace.counts = Counter({key: n for key, n in counts.items() if key[0] != "draw"})
    try:
        yield
    finally:
        namespace.counts = counts
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)
        for record, length in lengths.items():
            del record.calls[length:]


def _fast_to_start(model: Model, session: Session) -> Session:
    """A copy of the values on NumPy, where each look costs no compilation, unless a custom op has no kernel there."""
    from_others = has_op(
        ordered(nested.leaves(model.output)), lambda op: op.kernels is not None and "numpy" not in op.kernels
    )
    copy = Session(session.backend.name if from_others else "numpy", session.seed, None if from_others else "cpu")
    variables = model.get_parameters_to_serialize()
    copy.set_values(dict(zip(variables, session.get_values(variables).values(), strict=True)))
    return copy


def trace(model: Model, session: Session, feeds: Mapping[Tensor, Array], training: bool, frozen: Frozen) -> Any:
    """The model's output, built again on tensors that have the values of the session's next run."""
    step = session.step if training else session.store.other_step
    values = Values(_fast_to_start(model, session), training, feeds, step, frozen)
    with session.lock, as_if_first(model), values.shown():
        output = nested.mapped(ops.identity, model(model.input))
        nested.mapped(values, output)  # so that a wrong input fails here
    return output
