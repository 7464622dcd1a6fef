"""A model's inputs and outputs by name, and how the user's x and y map onto them."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from nnwrap.data.columns import Columns
from nnwrap.errors import ConfigError, FeedError, listed, suggest
from nnwrap.graph import Input, Tensor, nested
from nnwrap.graph.walk import sources
from nnwrap.models import Model
from nnwrap.ops.mode import Frozen
from nnwrap.transforms.batching import rows_are_independent, rows_refer_to_rows


class ModelIO:
    """`inputs` and `outputs` are flat dicts of tensors. A single unnamed one has the key ""."""

    def __init__(self, model: Model) -> None:
        if model.output is None:
            raise ConfigError("the model is not built: give it an input (`input: {shape: [null, ...]}`) and an output")
        self.outputs: dict[str, Tensor] = nested.paths(model.output)
        self.inputs: dict[str, Tensor] = nested.paths(model.input)
        if not all(isinstance(x, Tensor) for x in (*self.inputs.values(), *self.outputs.values())):
            raise ConfigError("a model's inputs and outputs must be tensors")
        declared = set(self.inputs.values())
        for x in sources([*self.outputs.values(), *model.get_losses()], declared):
            if isinstance(x, Input) and x not in declared:
                self.inputs[x.name or f"input_{len(self.inputs)}"] = x

    @cached_property
    def needed(self) -> dict[str, Tensor]:
        """The inputs that the outputs are computed from, which leaves out those that only costs read."""
        used = set(sources(list(self.outputs.values()), set(self.inputs.values())))
        return {name: x for name, x in self.inputs.items() if x in used and name not in self.defaults} or self.inputs

    @cached_property
    def defaults(self) -> dict[str, int]:
        """What fills the inputs that may be left out."""
        return {name: x.default for name, x in self.inputs.items() if isinstance(x, Input) and x.default is not None}

    @cached_property
    def rank(self) -> int | None:
        """The number of axes of its input, if it needs just one."""
        return next(iter(self.needed.values())).n_dim if len(self.needed) == 1 else None

    @cached_property
    def is_graph(self) -> bool:
        """Whether some of its inputs hold the row numbers of others, as edges do, so that rows cannot be moved."""
        return rows_refer_to_rows(list(self.inputs.values()), list(self.outputs.values()))

    def mixes_rows(self, training: bool, frozen: Frozen = None) -> bool:
        """Whether, in that mode, one row's outputs may depend on other rows."""
        inputs = [x for x in self.inputs.values() if x.dims]
        return not rows_are_independent(inputs, list(self.outputs.values()), training, frozen)

    def columns(self, role: str, value: object, known: Mapping[str, object]) -> Columns:
        """One array, a list or a dict, keyed as columns."""
        given = self._given_columns(role, value, known)
        if role != "x" or not given or not self.defaults:
            return given
        shape = np.shape(next(iter(given.values())))
        filled = {("x", name): np.broadcast_to(default, shape) for name, default in self.defaults.items()} | given
        return {(role, key): filled[role, key] for key in known if (role, key) in filled}

    def _given_columns(self, role: str, value: object, known: Mapping[str, object]) -> Columns:
        if value is None:
            return {}
        if not known:
            raise FeedError(f"{role} was given, but the model has no {'input' if role == 'x' else 'cost'} to take it")
        if isinstance(value, Mapping):
            aliases = {each.name: key for key, each in known.items() if isinstance(each, Input)} | {k: k for k in known}
            given: dict[str, object] = {}
            for name, each in value.items():
                given |= {name: each} if name in aliases else nested.paths({name: each})
            for name in (name for name in given if name not in aliases):
                raise FeedError(
                    f"{role} has the key {name!r}, which the model lacks. {suggest(name, filter(None, aliases))}"
                )
            return {(role, key): given[name] for key in known for name in given if aliases[name] == key}
        is_one_input = role == "x" and self.defaults and len(self.needed) == 1
        if len(known) > 1 and not is_one_input and isinstance(value, list | tuple) and len(value) == len(known):
            return {(role, key): each for key, each in zip(known, value, strict=True)}
        if len(known) > 1 and role == "sample_weight":
            return {(role, key): value for key in known}
        if len(only := self.needed if role == "x" else known) > 1:
            raise FeedError(f"{role} must be a dict with the keys {listed(known)}")
        return {(role, next(iter(only))): value}
