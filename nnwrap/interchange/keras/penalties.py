"""Keras's regularizers and constraints as nnwrap's."""

from collections.abc import Callable
from typing import Any

from nnwrap import constraints, regularizers
from nnwrap.constraints import Constraint
from nnwrap.core.fields import NonNegative
from nnwrap.interchange.keras.options import Options
from nnwrap.regularizers import Regularizer


def _sums(given: Options) -> list[Regularizer]:
    kinds = {"l1": regularizers.L1, "l2": regularizers.L2}
    return [kind(strength) for name, kind in kinds.items() if (strength := given.option(name, NonNegative, 0))]


def _axis(given: Options) -> Any:
    return given.option("axis", int | list[int])


REGULARIZERS = dict.fromkeys((f"keras.regularizers.{name}" for name in ("L1", "L2", "L1L2")), _sums)
ELEMENTWISE_CONSTRAINTS: dict[str, Callable[[Options], list[Constraint]]] = {
    "keras.constraints.NonNeg": lambda _: [constraints.NonNegative()]
}
CONSTRAINTS: dict[str, Callable[[Options], list[Constraint]]] = {
    **ELEMENTWISE_CONSTRAINTS,
    "keras.constraints.UnitNorm": lambda given: [constraints.UnitNorm(_axis(given))],
    "keras.constraints.MaxNorm": lambda given: [constraints.MaxNorm(given.option("max_value", float), _axis(given))],
}


def rules[Rule](layer: Options, name: str, table: dict[str, Callable[[Options], list[Rule]]]) -> list[Rule]:
    """What stands for the regularizer or constraint in a layer's option. One that the table lacks is refused."""
    if (entry := layer.option(name, dict | None, None)) is None:
        return []
    if isinstance(entry.get("config"), dict) and (given := Options(entry)).kind in table:
        found = table[given.kind](given)
        if not given.faults():
            return found
    layer.refuse(name)
    return []
