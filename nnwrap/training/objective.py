"""The graphs that train and evaluate a model: its targets, loss, statistics and optimizer step."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnwrap import ops
from nnwrap.core import dtypes, registry, settings
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import read, where
from nnwrap.costs.classification import PolicyGradient
from nnwrap.costs.cost import Cost
from nnwrap.costs.function import FunctionCost, as_cost
from nnwrap.data.columns import Columns, Key, title
from nnwrap.errors import ConfigError, FeedError, listed, located
from nnwrap.graph import Dim, Input, Operation, Size, Tensor, Variable, names, nested
from nnwrap.metrics.metric import Metric
from nnwrap.node.wiring import make_io_node
from nnwrap.ops.checks import checked_weights
from nnwrap.optimizers.accumulation import count_behind
from nnwrap.optimizers.optimizer import StepContext
from nnwrap.regularizers import penalties_on
from nnwrap.training import gradient_norms
from nnwrap.training.loss_graph import LossGraph, TrainingStep
from nnwrap.training.model_io import ModelIO
from nnwrap.training.optimizer_state import OptimizerState, unbuilt
from nnwrap.training.options import Train
from nnwrap.training.state import TrainState
from nnwrap.transforms.functional import functional


def _read_cost(config: object) -> Cost:
    cost = as_cost(config)
    wired = cost.build_record.input_config
    if isinstance(wired, Mapping) and (others := wired.keys() - {"target", "prediction"}):
        raise ConfigError(
            f"in `train` a cost gets y and the model's output, so its `input` {listed(map(str, others))} would be "
            "ignored. Put the cost among the layers; or for CTC, write `lengths: NAME`."
        )
    return cost


def _read_metrics(config: object) -> list[Metric]:
    return nested.leaves(read(config, list[Metric] | Metric, "metrics"))


def _same_cost(a: Cost, b: Cost) -> bool:
    """Whether two costs compute the same. Two functions may have one name, so their configs cannot tell."""
    same_function = not (isinstance(a, FunctionCost) and isinstance(b, FunctionCost)) or a.function == b.function
    return same_function and unbuilt(a).to_config() == unbuilt(b).to_config()


class Objective:
    """A model's costs, metrics and optimizer. Their variables live in a namespace of their own."""

    def __init__(
        self,
        state: TrainState,
        model_io: ModelIO,
        options: Train,
        optimizer_state: OptimizerState,
        known: Mapping[str, Cost],
    ) -> None:
        """`known` are costs to keep where `options` has their equals, since they may have parameters of their own."""
        self.model, self.model_io = state.model, model_io
        self.optimizer, self.namespace = optimizer_state.optimizer, optimizer_state.namespace
        self.frozen, self.masks = frozenset(state.frozen), dict(state.masks)
        self._trained = state.trained_variables()
        self.units = state.encoding.units if state.encoding else {}
        self.class_weight = list(options.class_weight or ())
        self.log_gradient_norm = options.log_gradient_norm
        self.costs: dict[str, Cost] = {}
        for name, cost in self._by_output("cost", options.cost, _read_cost).items():
            self.costs[name] = known[name] if name in known and _same_cost(known[name], cost) else unbuilt(cost)
        self.metrics = self._by_output("metrics", options.metrics, _read_metrics)
        self.targets = {name: None for name in model_io.outputs if name in self.costs or self.metrics.get(name)}
        self._built: dict[Hashable, LossGraph] = {}
        self._steps: dict[LossGraph, TrainingStep] = {}

    def _by_output[Made](self, what: str, config: object, make: Callable[[object], Made]) -> dict[str, Made]:
        outputs = self.model_io.outputs
        with located(where(config)):
            if config is None or config == []:
                return {}
            if len(outputs) == 1 and not (isinstance(config, Mapping) and config.keys() == outputs.keys()):
                return {next(iter(outputs)): make(config)}
            if not isinstance(config, Mapping) or not config.keys() <= outputs.keys():
                raise ConfigError(f"with several outputs, `{what}` maps their names ({listed(outputs)}) to each one's")
            return {name: make(each) for name, each in config.items()}

    def to_config(self) -> dict[str, Any]:
        """The costs and metrics, checked and in the form that `Train` takes."""
        costs = {name: unbuilt(cost) for name, cost in self.costs.items()}
        return {key: table.get("", table or None) for key, table in (("cost", costs), ("metrics", self.metrics))}

    def labels(self) -> list[str]:
        """The names of the results of an epoch."""
        losses = [f"{name}_loss" for name in self.costs if len(self.model_io.outputs) > 1]
        return ["loss", *losses, *(self._label(name, each) for name, group in self.metrics.items() for each in group)]

    def all_metrics(self) -> list[Metric]:
        """The metrics of all outputs."""
        return [metric for group in self.metrics.values() for metric in group]

    def higher_is_better(self, label: str) -> bool:
        """Whether the result of that name, for training or validation, improves as it rises."""
        metrics = {self._label(name, metric): metric for name, group in self.metrics.items() for metric in group}
        metric = metrics.get(label) or metrics.get(label.removeprefix("val_"))
        return metric is not None and metric.higher_is_better

    def measures_like(self, other: "Objective") -> bool:
        """Whether the statistics of both add up."""
        return (
            registry.plain(self.to_config()) == registry.plain(other.to_config())
            and all(_same_cost(cost, other.costs[name]) for name, cost in self.costs.items())
            and bool(self.penalties()) == bool(other.penalties())
            and self.log_gradient_norm == other.log_gradient_norm
        )

    def penalties(self) -> list[Tensor]:
        """The regularizers' penalties on the variables that it trains."""
        return penalties_on([*self._trained, *self._cost_parameters()])

    def _label(self, output: str, metric: Metric) -> str:
        return f"{output}_{metric.label}" if len(self.model_io.outputs) > 1 else metric.label

    def columns(self, x: object, y: object = None, sample_weight: object = None) -> Columns:
        """The user's data, keyed as columns."""
        found = self.model_io.columns("x", x, self.model_io.inputs) | self.model_io.columns("y", y, self.targets)
        if missing := [title(("y", name)) for name in self.targets if ("y", name) not in found]:
            raise FeedError(f"the targets {listed(missing)} are missing")
        return found | self.model_io.columns("sample_weight", sample_weight, self.costs)

    def _cost_parameters(self) -> list[Variable]:
        return [variable for cost in self.costs.values() for variable in cost.get_parameters_to_train()]

    def _spec(self, key: Key, array: Array) -> tuple[tuple[Size | None, ...], str]:
        prediction, cost = self.model_io.outputs[key[1]], self.costs.get(key[1])
        dims: tuple[Size | None, ...] = tuple(
            own if isinstance(own, Dim) else n
            for own, n in zip((*prediction.dims, *array.shape), array.shape, strict=False)
        )
        if key[0] == "y" and cost and not cost.aligned:
            dims = (*dims[:1], *[None] * (len(dims) - 1))
        fewer = key[0] == "y" and len(dims) < prediction.n_dim and prediction.dims[-1] != 1
        labels = (cost and cost.takes_labels) or array.dtype.kind in "iub"
        return dims, "int64" if fewer and labels else dtypes.accumulator(ops.base.floating(prediction).dtype)

    def loss_graph(self, columns: Columns) -> LossGraph:
        """The graph for data of this form: labels or rows, with or without weights."""
        specs = tuple((key, None if key[0] == "x" else self._spec(key, array)) for key, array in columns.items())
        if specs not in self._built:
            with self.namespace, settings.using(dtype=self.model.dtype):
                feeds = {
                    key: self.model_io.inputs[key[1]] if s is None else Input(s[0], None, s[1]) for key, s in specs
                }
                for key in (key for key in feeds if key[0] != "x"):
                    feeds[key].name = title(key)
                self._built[specs] = self._build_graph(feeds)
        return self._built[specs]

    def _target(self, feeds: Mapping[Key, Tensor], name: str) -> Tensor:
        """An output's target. One for an output of width 1 may lack that axis."""
        target, prediction = feeds["y", name], self.model_io.outputs[name]
        return target[..., None] if prediction.dims[-1:] == (1,) and target.n_dim == prediction.n_dim - 1 else target

    def _standardised(self, x: Tensor, name: str) -> Tensor:
        """A target or an output as its cost sees it. Metrics see a table's numbers in their own units."""
        if (units := self.units.get(name, (0, 1))) == (0, 1):
            return x
        return ops.cast((x - units[0]) / units[1], dtypes.accumulator(self.model.dtype))

    def _weights(self, feeds: Mapping[Key, Tensor], name: str) -> Tensor | None:
        weights = feeds.get(("sample_weight", name))
        if weights is None or not self.costs[name].weighs_samples:
            return weights
        return checked_weights(weights, "a sample weight")

    def _named_inputs(self, cost: Cost) -> dict[str, Any]:
        """The tensors of the model that a cost names as further inputs."""
        known = self.model_io.inputs | self.model_io.outputs
        with self.model.namespace, names.variable_scope(names.VariableScope(False, self.model.scope)):
            return {
                key: known[name] if name in known else make_io_node(name) for key, name in cost.named_inputs().items()
            }

    def _losses(self, feeds: Mapping[Key, Tensor], rows: Size) -> list[tuple[str, Tensor, Tensor]]:
        """The label of each part of the loss, that part, and the number of rows or positions that it is the mean of."""
        if self.class_weight and len(self.costs) != 1:
            raise ConfigError(f"class_weight needs a single cost, but there are {len(self.costs)}")
        parts = []
        for name, cost in self.costs.items():
            cost.weigh_classes(self.class_weight)
            weights, others = self._weights(feeds, name), self._named_inputs(cost)
            pair = self._target(feeds, name), self.model_io.outputs[name]
            loss = cost(*(self._standardised(x, name) for x in pair), sample_weight=weights, **others)
            if loss.dims:
                raise ConfigError("a Network needs a scalar from its cost, so `elementwise` must be false")
            parts.append((name if len(self.model_io.outputs) > 1 else "", loss, cost.count(loss)))
        for added in self.model.get_losses():
            loss, count = ops.identity(added), count_behind(added)
            loss.mean_of = ops.base.as_tensor(rows) if count is None else count
            parts.append(("", loss, loss.mean_of))
        if not parts:
            raise ConfigError("there is no cost. Add `train: {cost: ...}` to the model, or pass cost=...")
        return parts

    def _statistics(self, feeds: Mapping[Key, Tensor], name: str, metric: Metric) -> list[Tensor]:
        target, prediction, cost = self._target(feeds, name), self.model_io.outputs[name], self.costs.get(name)
        if cost and not cost.aligned and metric.module() == registry.BUILT_IN:
            raise ConfigError(
                f"{metric.label} compares position by position, but the labels of {type(cost).__name__} are not "
                "aligned with the output. Decode the predictions to score them."
            )
        prediction = ops.cast(prediction, dtypes.accumulator(prediction.dtype))
        counted = cost.counted(target, prediction) if cost else None
        weights = feeds.get(("sample_weight", name)) if cost and cost.weighs_samples else None
        if weights is None:
            return metric.statistics(target, prediction, counted)
        if "weights" not in inspect.signature(metric.statistics).parameters:
            raise ConfigError(f"there are sample weights, so {type(metric).__name__}.statistics must take `weights`")
        return metric.statistics(target, prediction, counted, weights=weights)

    def _build_graph(self, feeds: dict[Key, Tensor]) -> LossGraph:
        rows = next((x.dims[0] for x in feeds.values() if x.dims), 1)
        parts = self._losses(feeds, rows)
        total = data_loss = sum((loss for _, loss, _ in parts[1:]), parts[0][1])
        if extra := self.penalties():
            parts.append(("", sum(extra[1:], extra[0]), ops.base.as_tensor(rows)))
            total = data_loss + parts[-1][1]
        lead = total
        for name in (name for name in self.targets if name not in self.costs):  # no loss would show their NaN
            lacking = [ops.reduce_any(ops.is_nan(x)) for x in (feeds["y", name], self.model_io.outputs[name])]
            lead = ops.where(lacking[0] | lacking[1], math.nan, lead)
        summed = [lead, *(x for _, loss, count in parts for x in (ops.cast(loss, "float64") * count, count))]
        collected, metrics = list[Tensor](), list[tuple[str, Metric, list[tuple[int, ...]]]]()
        for name, group in self.metrics.items():
            for metric in group:
                statistics = self._statistics(feeds, name, metric)
                (collected if metric.collects else summed).extend(statistics)
                label = self._label(name, metric)
                if label in (other for other, _, _ in metrics):
                    raise ConfigError(f"two metrics are called {label!r}. Give one a `name`.")
                metrics.append((label, metric, [x.shape for x in statistics]))
        vector = ops.concat([ops.reshape(ops.cast(x, "float64"), [-1]) for x in summed], 0)
        return LossGraph(list(feeds.values()), data_loss, total, [vector, *collected], [p[0] for p in parts], metrics)

    def usual_targets(self, shapes: Mapping[str, Sequence[int]]) -> tuple[dict[str, Array], dict[str, Array]]:
        """Stand-ins for y and for any weights that a cost requires, given the shapes of the outputs."""
        targets, weights = {}, {}
        for name in self.targets:
            cost, shape = self.costs.get(name), tuple(shapes[name])
            targets[name] = cost.stand_in_target(shape) if cost else np.broadcast_to(np.float32(0), shape)
            if isinstance(cost, PolicyGradient):
                weights[name] = np.broadcast_to(np.float32(1), shape[:-1])
        return targets, weights

    def rehearse(self) -> None:
        """Build the loss and the step for the usual form of data, to find errors without any data."""
        if any(cost.module() != registry.BUILT_IN or isinstance(cost, FunctionCost) for cost in self.costs.values()):
            return  # only its data shows what a custom cost takes
        y, weights = self.usual_targets({name: [n or 0 for n in y.shape] for name, y in self.model_io.outputs.items()})
        roles: dict[str, Any] = {"x": self.model_io.inputs, "y": y, "sample_weight": weights}
        if self.costs or self.model.get_losses():
            self.step(self.loss_graph({(role, name): x for role, table in roles.items() for name, x in table.items()}))

    def step(self, graph: LossGraph) -> TrainingStep:
        """The optimizer's step for that graph. It is taken on the graph's pure form, with this Network's frozen set."""
        if graph not in self._steps:
            roots = [graph.data_loss, graph.loss, *graph.statistics]
            (data_loss, loss, *statistics), state = functional(roots, training=True, frozen=self.frozen)
            own = self._cost_parameters()
            self.optimizer.use_context(StepContext({*self._trained, *own}, self.masks, state))
            variables = self.model.get_parameters_to_serialize() + own
            detailed = variables if self.log_gradient_norm == "per_variable" else []
            with self.namespace:
                step = self.optimizer.minimize(data_loss, variables)
                update = Operation([step, [variable.assign(value) for variable, value in state.items()]], trains=True)
                if norms := self._norm_statistics(detailed):
                    statistics[0] = ops.concat([statistics[0], *norms], 0)
                labels = gradient_norms.labels(detailed) if norms else []
                trained = replace(graph, data_loss=data_loss, loss=loss, statistics=statistics, norms=labels)
                self._steps[graph] = TrainingStep(
                    trained, update, self.optimizer.flush(), self._norm_statistics(detailed)
                )
        return self._steps[graph]

    def _norm_statistics(self, detailed: Sequence[Variable]) -> list[Tensor]:
        """The statistics of the gradient norms in the optimizer's latest step or flush, if they are logged."""
        return [gradient_norms.statistics(self.optimizer.gradient_norms(), detailed)] if self.log_gradient_norm else []
