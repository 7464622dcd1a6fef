"""The state of one import, which all its layers share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nnwrap.core.dtypes import Array
from nnwrap.graph import Tensor
from nnwrap.layers import Layer
from nnwrap.layers.layouts import Layout
from nnwrap.node.record import numbered


class Behaviour(NamedTuple):
    """What the versions of Keras 3 do differently with one config. An import follows the one that wrote the file."""

    merges_unite_masks: bool
    resizing_keeps_integers: bool
    attention_takes_masks: bool  # MultiHeadAttention removes them from its inputs, for whatever reads those later
    softmax_zeroes_masked: bool  # even where all of an axis is masked
    given_masks_pass_on: bool  # a `mask` argument becomes that of the output
    recurrence_drops_masks: bool  # the recurrent layers, Bidirectional and TimeDistributed pass none on
    calls_keep_their_mode: bool  # before, the run's mode overrode a call's `training` argument

    @classmethod
    def of(cls, version: tuple[int, int]) -> "Behaviour":
        """That of the given major and minor version."""
        return cls(
            merges_unite_masks=version >= (3, 4),
            resizing_keeps_integers=version >= (3, 6),
            attention_takes_masks=version >= (3, 8),
            softmax_zeroes_masked=version >= (3, 10),
            given_masks_pass_on=version >= (3, 11),
            recurrence_drops_masks=version >= (3, 16),
            calls_keep_their_mode=version >= (3, 16),
        )


class Masks:
    """Keras hangs a mask on a tensor, and layers pass it on unseen. Here each mask is a tensor of the graph."""

    def __init__(self) -> None:
        self._masks: dict[Tensor, Tensor | None] = {}
        self._originals: dict[Tensor, Tensor] = {}

    def __getitem__(self, x: Tensor) -> Tensor | None:
        return self._masks.get(self._originals.get(x, x))

    def __setitem__(self, x: Tensor, mask: Tensor | None) -> None:
        self._masks[self._originals.get(x, x)] = mask

    def share(self, y: Tensor, x: Tensor) -> Tensor:
        """`y`, which in Keras is the very tensor `x` outside training. If either loses its mask, both do."""
        self._originals[y] = self._originals.get(x, x)
        return y


class Placed(NamedTuple):
    """A layer of the new model, the group of the file that has its weights, and any layout in place of its own."""

    layer: Layer
    group: str
    layout: Layout | None
    label: str


@dataclass
class Translation:
    """What an import has made so far, and what it has to tell."""

    arrays: Mapping[str, Array]
    behaviour: Behaviour
    problems: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    placed: list[Placed] = field(default_factory=list)
    masks: Masks = field(default_factory=Masks)
    dtype: str | None = None
    frozen: bool = False  # the whole model
    training: bool | None = None  # the mode that the calls around the current one have fixed
    n_calls: int = 0
    weighted: dict[tuple[str, str], list[Any]] = field(default_factory=dict)  # Keras layers, by class and name
    _scopes: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.groups: set[str] = set()  # those with an array anywhere below
        for path in self.arrays:
            while (path := path.rpartition("/")[0]) and path not in self.groups:
                self.groups.add(path)

    def mask_after(self, x: Tensor, given: Tensor | None) -> Tensor | None:
        """The mask that a layer passes on from its input `x`, if its call had that `mask` argument."""
        return given if given is not None and self.behaviour.given_masks_pass_on else self.masks[x]

    def claim(self, scope: str) -> str:
        """That scope if it is free. Else one inside it, since a numbered sibling may be another Keras layer's name."""
        uses = self._scopes[scope] = self._scopes.get(scope, 0) + 1
        return scope if uses == 1 else self.claim(f"{scope}/{numbered('again', uses - 2)}")
