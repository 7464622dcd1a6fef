"""Models: nodes that have been built into one graph, with its input and output."""

from collections.abc import Mapping, Sequence
from typing import Any

from nnwrap.core import dtypes, settings
from nnwrap.core.fields import read
from nnwrap.errors import ConfigError, suggest
from nnwrap.graph import Input, Node, Operation, Tensor, Variable, names, nested
from nnwrap.graph.dims import unify
from nnwrap.graph.walk import ordered, rewrite, sources
from nnwrap.layers.blocks import count_layers
from nnwrap.models import table, writer
from nnwrap.models.pure import Applied, applied
from nnwrap.models.weight_forms import WeightForm
from nnwrap.node import Call, ModelNode
from nnwrap.node.node import arrays_as_tensors, standing_in
from nnwrap.node.record import all_calls
from nnwrap.node.wiring import chain
from nnwrap.ops import base, mode
from nnwrap.ops.base import Operand


def _tensors(tree: object) -> list[Tensor]:
    return [x for x in nested.leaves(tree) if isinstance(x, Tensor)]


def _moved(x: Tensor, table: dict[Tensor, Tensor]) -> Tensor:
    """`x` computed from the stand-ins. Only those that it reads are passed on, which keeps a long model linear."""
    return rewrite([x], {each: table[each] for each in sources([x], table) if each in table})[0]


class Model:
    """The base of Sequential, Graph and Container. `input` and `output` are those of its first build."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name and names.store("model", name, self)
        self.input: Any = None
        self.output: Any = None
        self._calls: list[Call] = []
        self.own_settings: dict[str, str] = {}  # the dtype and conv format, if its config set them
        self.weight_forms: dict[str, WeightForm] = {}  # of the weights that are quantized or have an adapter
        self._unfixed: set[Call] = set()  # the calls whose mode was fixed for its first build only
        self._take_surroundings()

    def _take_surroundings(self) -> None:
        self.namespace, self.scope = names.get_namespace(), names.get_variable_scope().name
        self.namespace.models.add(self)
        with settings.using(**self.own_settings):
            self.dtype, self.conv_format = settings.get_dtype(), settings.get_conv_format()

    @property
    def calls(self) -> list[Call]:
        """Each use of a node, in order."""
        return self._calls

    @property
    def nodes(self) -> list[ModelNode]:
        """Its layers, costs and optimizers, each once."""
        return list(dict.fromkeys(call.node for call in self.calls))

    def __getitem__(self, scope: str) -> Any:
        """The layer, cost or optimizer with that scope, in full or within the model's. It may be inside a block."""
        found: dict[str, ModelNode] = {}
        for call in all_calls(self.calls):
            found.setdefault(call.node.full_scope, call.node)
        for name in (name for name in (names.join(self.scope, scope), scope) if name in found):
            return found[name]
        raise KeyError(f"there is no layer with the scope {scope!r}. {suggest(scope, found)}")

    def __call__(self, x: Any, training: bool | None = None) -> Any:
        """Apply the model to other inputs, nested like `input`, with the same parameters."""
        with standing_in(self._paired(x)) as table, mode.fixed_mode(training):

            def moved(tree: object) -> Any:
                return nested.mapped(lambda x: _moved(x, table) if isinstance(x, Tensor) else x, tree)

            for call in self.calls:
                if call.node.kind == "layer":
                    first = nested.leaves(call.node.output)
                    kept = {y: table[y] for y in first if y in table}
                    own = training if call.training is None or call in self._unfixed else call.training
                    output = call.node(*moved(call.args), training=own, **moved(call.kwargs))
                    table.update(kept | dict(zip(nested.leaves(call.output), nested.leaves(output), strict=True)))
            return moved(self.output)

    def apply(
        self,
        inputs: object,
        parameters: Mapping[str, Operand] | None = None,
        state: Mapping[str, Operand] | None = None,
        training: bool = False,
        key: Operand = None,
    ) -> Applied:
        """The model as a pure function: its `outputs`, its new `state` and its added `losses`, as tensors.

        `inputs` are nested like `input`. `parameters` and `state` give tensors to use in place of the variables of
        those names; the others are read as usual. Running the results writes no variable. `key`, an integer scalar,
        decides all random draws; without one they differ from run to run.
        """
        variables = self.get_parameters_to_serialize()
        replaced = self._paired(inputs)
        return applied(self.output, self.get_losses(), variables, replaced, [parameters, state], training, key)

    def _paired(self, inputs: object) -> dict[Tensor, Tensor]:
        """The tensor that stands for each of the model's own inputs."""
        if self.input is None:
            raise ConfigError("this model has no input, so it cannot be called")
        pairs: dict[Tensor, Tensor] = {}
        nested.mapped(lambda old, new: pairs.update({old: base.as_tensor(new, old.dtype)}), self.input, inputs)
        for old, new in pairs.items():
            unify(old.dims, new.dims)
        return pairs

    def get_parameters_to_serialize(self) -> list[Variable]:
        """Every variable that it uses, each once."""
        owned = [variable for node in self.nodes for variable in node.get_parameters_to_serialize()]
        behind = sources(_tensors([self.output, self.get_losses()]), self._borrowed())
        return list(dict.fromkeys(owned + [x for x in behind if isinstance(x, Variable)]))

    def _borrowed(self) -> set[Tensor]:
        """The tensors that it takes from outside. The variables behind them are another model's."""
        return set(_tensors(self.input))

    def get_parameters_to_train(self) -> list[Variable]:
        """Those of its variables that an optimizer may change."""
        return [variable for variable in self.get_parameters_to_serialize() if variable.trainable]

    def get_frozen_variables(self) -> set[Variable]:
        """The parameters and statistics of its layers that were built with `frozen`."""
        own = {variable for node in self.nodes for variable in node.build_record.frozen_variables}
        tied = (v for v in self.get_parameters_to_serialize() if v.role == "parameter" and not v.trainable)
        return own | {variable for variable in tied if variable.dtype in dtypes.FLOATS}

    def get_output_tensors(self) -> list[Tensor]:
        """The output of each of its nodes."""
        return _tensors([call.output for call in self.calls])

    def get_update_operations(self) -> list[Operation]:
        """Its layers' own updates and its optimizers' steps."""
        return [update for call in self.calls for update in call.updates]

    def get_losses(self) -> list[Tensor]:
        """The outputs of the costs among its nodes, and what its layers have added with `add_loss`."""
        return [loss for call in self.calls for loss in call.losses]

    def local_parameters(self) -> dict[str, Variable]:
        """Its variables by their names within its own scope, for matching it with a twin."""
        # Two twins in one scope number their layers differently, so those go by position.
        found: dict[Variable, str] = {}
        for i, node in enumerate(node for node in self.nodes if node.kind == "layer"):
            local = node.full_scope.removeprefix(f"{self.scope}/" if self.scope else "")
            label = f"{type(node).__name__} {i}" if node.numbered else local
            found |= {v: f"{label}/{name}" for name, v in node.local_parameters().items() if v not in found}
        return {name: variable for variable, name in found.items()}

    def _repr_html_(self) -> str:
        return table.as_html(self)

    def to_config(self) -> dict[str, Any]:
        """Its long form as plain data, with every default written out."""
        return writer.model_config(self)

    def to_yaml(self) -> str:
        """A model file that builds it again."""
        return writer.to_yaml(self.to_config())


class Sequential(Model):
    """Layers in turn. It is built at once if it has an `input` (an Input, or a shape), and else when called."""

    def __init__(self, layers: Sequence[Any] = (), input: Any = None, name: str | None = None) -> None:
        super().__init__(name)
        self.layers: list[ModelNode] = read(layers, list[ModelNode], "layers")
        count_layers(self.layers)
        if input is not None:
            is_shape = isinstance(input, tuple | list) and not _tensors(input)
            self.build(Input(input, "input") if is_shape else input)

    def add_layer(self, layer: object) -> "Sequential":
        """Append a layer; if the model is built, build that too."""
        layer = ModelNode.from_config(layer)
        if self.input is not None:
            self._extend([layer], self.output, None)
        self.layers.append(layer)
        return self

    def _extend(self, layers: list[ModelNode], x: object, training: bool | None) -> None:
        scope = names.VariableScope(names.get_variable_scope().reuse, self.scope)
        with (
            self.namespace,
            names.variable_scope(scope),
            settings.using(dtype=self.dtype, conv_format=self.conv_format),
        ):
            calls, self.output = chain(layers, x, training)
        self._calls += calls
        self._unfixed |= {call for call in calls if call.training is training}

    def build(self, x: Any, training: bool | None = None) -> Any:
        """The output for `x`. Later calls share the parameters of the first."""
        if self.input is not None:
            return super().__call__(x, training)
        if not self.scope:
            self._take_surroundings()
        x = arrays_as_tensors(x)
        self._extend(self.layers, x, training)
        self.input = x
        return self.output

    __call__ = build


class Graph(Model):
    """Nodes wired in any way. Given an `output`, it finds the nodes that lead to it."""

    def __init__(self, input: object = None, output: object = None, name: str | None = None) -> None:
        super().__init__(name)
        self.input, self.output = input, output
        self._complete = False

    def _borrowed(self) -> set[Tensor]:
        if self._is_listed():
            return set(_tensors([self.output, [(c.args, c.kwargs) for c in self._calls]])) - {
                *self.get_output_tensors()
            }
        return super()._borrowed()

    def _is_listed(self) -> bool:
        return self._complete or (self.input is None and self.output is None)

    def set_calls(self, calls: list[Call], output: object) -> None:
        """Make these its only calls, as a model file does. Any others behind `output` belong to other models."""
        self._calls, self.output, self._complete = calls, output, True

    def add_node(self, node: ModelNode) -> "Graph":
        """Add a built node, such as a cost or an optimizer, that the output does not lead to."""
        if not node.build_record.calls:
            raise ConfigError(f"call this {type(node).__name__} on its input before adding it")
        self._calls.append(node.build_record.calls[-1])
        return self

    @property
    def calls(self) -> list[Call]:
        """Each use of a node, in order."""
        if self._is_listed():
            return self._calls
        known = self.namespace.calls

        def follow(node: Node) -> Sequence[Tensor]:
            call = known.get(node.outputs[0])
            return _tensors([call.args, call.kwargs]) if call else node.inputs

        roots = _tensors([self.output, [(call.args, call.kwargs) for call in self._calls]])
        nodes = ordered(roots, set(_tensors(self.input)), follow)
        found = [known[node.outputs[0]] for node in nodes if node.outputs[0] in known]
        return sorted({*self._calls, *found}, key=lambda call: call.serial)


class Container(Model):
    """Several models under names of their own: `container["critic"]`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.models: dict[str, Model] = {}

    def add_model(self, name: str, model: Model) -> "Container":
        """Add a model under a name of its own, and return the Container."""
        if self.models.setdefault(name, model) is not model:
            raise ConfigError(f"this Container already has a model named {name!r}")
        return self

    def __getitem__(self, name: str) -> Model:
        if name not in self.models:
            raise KeyError(f"there is no model named {name!r}. {suggest(name, self.models)}")
        return self.models[name]

    @property
    def calls(self) -> list[Call]:
        """Those of all its members."""
        calls = {call for model in self.models.values() for call in model.calls}
        return sorted(calls, key=lambda call: call.serial)


def fetch_model(name: str) -> type[Model]:
    """The class Sequential, Graph or Container, by name."""
    classes = {cls.__name__: cls for cls in (Sequential, Graph, Container)}
    if str(name).capitalize() not in classes:
        raise ConfigError(f"unknown model type {name!r}. {suggest(name, classes)}")
    return classes[str(name).capitalize()]


def get_model(name: str) -> Model:
    """The model of that name, in the current scope or else at the root. A miss is a KeyError."""
    try:
        return names.retrieve("model", name)  # type: ignore[no-any-return]
    except ConfigError as error:
        raise KeyError(str(error)) from None
