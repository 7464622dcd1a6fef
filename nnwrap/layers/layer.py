"""The base class of layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

from numpy.typing import DTypeLike

from nnwrap.constraints import Constraint
from nnwrap.core import dtypes
from nnwrap.errors import ConfigError, ShapeError, suggest
from nnwrap.graph import Tensor, names
from nnwrap.graph.walk import sources
from nnwrap.initializers import Initializer
from nnwrap.layers.layouts import Layout
from nnwrap.layers.masking import padding_mask
from nnwrap.node import ModelNode
from nnwrap.ops.checks import CHECK_INDEX
from nnwrap.ops.logic import not_equal
from nnwrap.regularizers import Regularizer

MOST_LAYERS = 20_000


class Layer(ModelNode, abstract=True):
    """A function of tensors that may have parameters. Subclass it, declare its arguments, and write `build`.

    `initializers`, `regularizers` and `constraints` are keyed by slot, such as "weight". A `frozen` layer and
    its children are not trained.
    """

    kind = "layer"
    _: KW_ONLY
    initializers: dict[str, Initializer] | None = None
    regularizers: dict[str, list[Regularizer] | Regularizer] | None = None
    constraints: dict[str, list[Constraint] | Constraint] | None = None
    frozen: bool = False

    def __setattr__(self, name: str, value: object) -> None:
        if name == "frozen" and self.build_record.calls and value != self.frozen:
            raise ConfigError(f"{self.full_scope} is already built. Use net.freeze or net.unfreeze with that scope.")
        super().__setattr__(name, value)

    def parameter(
        self,
        slot: str,
        shape: Sequence[Any],
        initializer: Any = "Xavier",
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Any:
        """The variable in `slot`, made in the first call. `initializer` may also be a name or a number."""
        for option, table in (("regularizer", self.regularizers), ("constraint", self.constraints)):
            if table and slot in table:
                if slot in self.build_record.given:
                    raise ConfigError(f"its {slot} is shared, so put the {option} where that variable is made")
                options[option] = table[slot]
        return super().parameter(slot, shape, (self.initializers or {}).get(slot, initializer), dtype, **options)

    def _masked_input(self, inputs: Mapping[str, object]) -> tuple[object, int]:
        """Of a call's inputs by name, the one whose positions `mask` describes, and its time axis."""
        return next(iter(inputs.values()), None), 1

    def _with_padding_mask(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """A call's inputs, with the mask of a padded input if it was given none."""
        signature = self.signature()
        bound = signature.bind(*self._bound(args, kwargs), **kwargs)
        x, axis = self._masked_input(bound.arguments)
        if bound.arguments.get("mask") is None and isinstance(x, Tensor):
            calls = [signature.bind(*call.args, **call.kwargs).arguments for call in self.build_record.calls]
            earlier = [y for y, _ in map(self._masked_input, calls) if isinstance(y, Tensor) and y.n_dim == x.n_dim]
            if (mask := padding_mask(x, axis, earlier)) is not None:
                bound.arguments["mask"] = mask
        return bound.args, bound.kwargs

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if names.get_namespace().padded and (mask := self.signature().parameters.get("mask")) and mask.default is None:
            args, kwargs = self._with_padding_mask(args, kwargs)
        output = super()._run(*args, **kwargs)
        known = [*self.build_record.slots, *(self.slots or ())]
        for table in (self.initializers, self.regularizers, self.constraints):
            for slot in (slot for slot in table or () if slot not in known):
                raise ConfigError(f"it has no parameter {slot!r}. {suggest(slot, dict.fromkeys(known))}")
        return output

    def torch_layout(self) -> Layout | None:
        """Where a PyTorch state dict keeps its parameters. Without a Layout, they are copied by name, as they are."""
        return None

    def keras_layout(self) -> Layout | None:
        """Where a Keras file keeps its parameters. Without a Layout, a layer that has any cannot be imported."""
        return None

    def count_layers(self) -> int:
        """How many layers building it makes, as far as its arguments show."""
        return 1


def as_mask(mask: Tensor, *masked: Tensor) -> Tensor:
    """A layer's `mask` as bools. Numbers must be 0 or 1, unless they are the ids that its input was looked up from."""
    if mask.dtype == "bool":
        return mask
    own_ids = mask.dtype in dtypes.INTEGERS and mask in sources(masked, {mask})
    message = (
        "a mask must be bool, or hold only 1 (keep) and 0 (leave out), got {value}. An additive mask of 0 and -inf "
        "means the opposite: pass mask == 0."
    )
    allowed = CHECK_INDEX(mask, size=math.inf if own_ids else 2, ignore=None, message=message, whole=True)
    return not_equal(allowed, 0)


def known_size(x: Tensor, axis: int = -1, least_axes: int = 1) -> int:
    """The size of the axis that a layer's parameters depend on."""
    if x.n_dim < least_axes:
        raise ShapeError(f"expected an input of at least {least_axes} axes, with the batch first; got {x.shape}")
    size = x.dims[axis]
    if not isinstance(size, int):
        raise ShapeError(f"the size of axis {axis} must be known, but the input's shape is {x.shape}")
    return size
