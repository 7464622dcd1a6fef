"""A model as a `torch.nn.Module`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nnwrap.backends.native.model import KEY_LIMIT, NativeModel, split_key
from nnwrap.backends.torch import native, operators
from nnwrap.backends.torch.backend import from_host, to_host
from nnwrap.core.dtypes import Array
from nnwrap.errors import FeedError, type_name


def initial_seed() -> int:
    """A seed for initial values that follows `torch.manual_seed`."""
    return int(torch.randint(KEY_LIMIT, (), device="cpu"))


class Module(torch.nn.Module):  # type: ignore[misc]
    """What `nn.to_torch` returns. Its parameters and buffers have the names and layouts of the model's variables.

    After a call, `losses` has the model's added losses and its regularizers' penalties, for you to add to your own.
    """

    def __init__(self, model: NativeModel, values: Mapping[str, Array]) -> None:
        super().__init__()
        self._model, self._handle = model, operators.register(model)
        self._keys = {name: name.replace("%", "%25").replace(".", "%2E") for name in model.names}  # a dot means a child
        self.losses: list[torch.Tensor] = []
        for variable in model.variables:
            key, value = self._keys[variable.name], from_host(values[variable.name])
            if variable.role == "parameter" and value.is_floating_point():
                self.register_parameter(key, torch.nn.Parameter(value, variable in model.trained))
            else:
                self.register_buffer(key, value)

    def forward(self, *args: Any, key: int | None = None, **kwargs: Any) -> Any:
        """The model's output. Random draws follow PyTorch's generator, or `key` as in `model.apply`."""
        model, training = self._model, self.training
        values = model.arranged(args, kwargs)
        for x in values:
            if not isinstance(x, torch.Tensor):
                raise FeedError(f"a PyTorch module takes PyTorch tensors, got {type_name(x)}")
        values += [getattr(self, name) for name in self._keys.values()]
        if model.draws[training]:
            where = {"dtype": torch.int32, "device": values[0].device}
            values.append(
                torch.randint(KEY_LIMIT, (2,), **where) if key is None else torch.tensor(split_key(key), **where)
            )
        if torch.compiler.is_compiling():
            outputs = self._as_operator(values)
        else:
            outputs = native.run(lambda backend, given: model.stages(backend, training, given), values)
        y, losses, state = model.results(outputs, training)
        if model.n_losses:
            self.losses = list(losses)
        for name, value in state.items():
            getattr(self, self._keys[name]).copy_(value.detach())
        return y

    def _as_operator(self, values: list[torch.Tensor]) -> Any:
        model = self._model
        for name in model.written[self.training]:  # these are overwritten before the backward pass
            place = len(model.inputs) + model.names.index(name)
            values[place] = values[place].clone()
        wanted = list(native.wanted_among(values))
        return operators.forward(self._handle, self.training, native.precision_on(values[0].device), wanted, values)

    def __getstate__(self) -> object:
        return super().__getstate__() | {"losses": []}  # those belong to a graph, which cannot be copied

    def apply_constraints(self) -> None:
        """Bring each parameter back to its constraints and pruning mask. Call it after each step, if there are any."""
        with torch.no_grad():
            for name, function in self._model.constraints.items():
                parameter = getattr(self, self._keys[name])
                parameter.copy_(native.run(self._model.stages_of(function), [parameter])[0])

    def get_parameters(self) -> dict[str, Array]:
        """Copies of all its variables as arrays, which `net.set_parameters` takes."""
        return {name: np.array(to_host(getattr(self, key).detach())) for name, key in self._keys.items()}

    def to_network(self, backend: str = "torch") -> Any:
        """A new `nn.Network` with its present values, to save as HDF5 or to run on any backend."""
        return self._model.network(self.get_parameters(), backend)
