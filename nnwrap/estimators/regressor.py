"""NetworkRegressor."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from nnwrap.core.dtypes import Array
from nnwrap.costs import Poisson
from nnwrap.data.naming import folded
from nnwrap.data.readers.memory import is_frame, named_columns
from nnwrap.data.targets import NumberTarget
from nnwrap.errors import ConfigError, FeedError, ShapeError, listed
from nnwrap.estimators import frames, mlp
from nnwrap.estimators.base import NetworkEstimator, checked_weights, output_of
from nnwrap.models.reader import ModelFile
from nnwrap.training import Network


def _target_names(file: ModelFile, y: object, n_columns: int) -> list[str]:
    """The target that each column of `y` is: by name if it has the targets' names, or else in the file's order."""
    targets = {folded(name): name for name in frames.section_of(file).target}
    if len(targets) != n_columns:
        raise FeedError(f"y has {n_columns} column(s), but {file.path} predicts {listed(targets.values())}")
    given = [folded(name) for name, _ in named_columns(y)] if is_frame(y) else []
    return [targets[name] for name in (given if sorted(given) == sorted(targets) else targets)]


class NetworkRegressor(MultiOutputMixin, RegressorMixin, NetworkEstimator):
    """A network that predicts a number, or several.

    `model` is a YAML file, or None for an MLP that standardises its inputs and targets. `settings` fills its
    placeholders, and a search can address one as `settings__NAME`. The training options override the file's `train`
    section, unless they are None. After `fit`, `net_` is the Network.
    """

    usual_cost = "MSE"

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new network. `X` is an array, or for a model with a `data` section a frame of raw columns."""
        file = self._file()
        x, values = self._checked_data(file, X, y, multi_output=True)
        values = check_array(values, dtype=np.float64, ensure_2d=False, input_name="y")
        columns, weights = values.reshape(len(values), -1), checked_weights(sample_weight, len(values))
        if file.has_data:
            self._targets = _target_names(file, y, columns.shape[1])
            self.net_ = self._trained_on_frame(file, x, columns, weights)
        else:
            self.net_ = self._trained_on_arrays(file, x, columns, weights)
        self._row_shape = values.shape[1:]
        return self

    def _trained_on_frame(self, file: ModelFile, x: Any, y: Array, weights: Array | None) -> Network:
        table = frames.joined(x, dict(zip(self._targets, y.T, strict=True)))
        net = self._load(file, {}, table)
        for name, kind in net.tables.encoding.targets.items():
            if not isinstance(kind, NumberTarget):
                raise ConfigError(f"{file.path} does not take {name!r} for a Number, as a regressor needs")
        net.fit(table, sample_weight=weights, verbose=self.verbose)
        return net

    def _trained_on_arrays(self, file: ModelFile, x: Any, y: Array, weights: Array | None) -> Network:
        net = self._array_network(file, x, y.shape[1], weights)
        shape = output_of(net).shape
        if (shape[1:] or (1,)) != y.shape[1:]:
            raise ShapeError(
                f"y has {y.shape[1]} column(s), but the model gives {shape}. End it with "
                "`Dense: {n_nodes: {n_outputs}}`."
            )
        if self.model is None:
            mean, std = mlp.moments(y, weights)
            net.fit(x, (y - mean) / std, sample_weight=weights, verbose=self.verbose)
            mlp.rescale_outputs(net, mean, std)
        else:
            net.fit(x, y if shape[1:] else y[:, 0], sample_weight=weights, verbose=self.verbose)
        return net

    def predict(self, X: Any) -> Array:
        """A number for each row, or a row of them if `y` had columns."""
        check_is_fitted(self, "net_")
        x = self._checked_input(X)
        if self.net_.encoding:
            columns = self.net_.predict_table(x)
            outputs = np.column_stack([columns[name] for name in self._targets])
        else:
            outputs = self.net_.predict(x)
            [cost] = self.net_.trainer.objective.costs.values()
            if isinstance(cost, Poisson) and cost.log_rate:
                outputs = np.exp(outputs)
        return outputs.astype(np.float64).reshape(len(outputs), *self._row_shape)
