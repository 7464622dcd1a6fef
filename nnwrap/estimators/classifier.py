"""NetworkClassifier."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from nnwrap.core.dtypes import Array
from nnwrap.costs import Cost
from nnwrap.data.targets import CategoryTarget
from nnwrap.errors import ConfigError, Error, FeedError, ShapeError
from nnwrap.estimators import frames
from nnwrap.estimators.base import NetworkEstimator, checked_weights, output_of
from nnwrap.models.reader import ModelFile
from nnwrap.storage.contents import FilePath
from nnwrap.training import Network


def _log_shares(logits: Array, cost: Cost) -> Array:
    """Each class's log-probability, up to a constant for each row. A single output is for the second of two."""
    if cost.takes_labels:
        return logits
    logits = np.hstack([-logits, logits]) if logits.shape[1] == 1 else logits
    return np.asarray(-np.logaddexp(0, -logits))


class NetworkClassifier(ClassifierMixin, NetworkEstimator):
    """A network that predicts one of several classes.

    `model` is a YAML file, or None for an MLP that standardises its inputs. `settings` fills its placeholders, and a
    search can address one as `settings__NAME`. The training options override the file's `train` section, unless they
    are None. `class_weight` is a dict by label, or "balanced". After `fit`, `net_` is the Network.
    """

    usual_cost = "SoftmaxCrossEntropy"
    classes_: Array
    """The labels, sorted. The columns of `predict_proba` are in this order."""

    def __init__(
        self,
        model: FilePath | None = None,
        *,
        settings: Mapping[str, object] | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        optimizer: object = None,
        learning_rate: float | None = None,
        validation_split: float | None = None,
        early_stopping: bool | Mapping[str, object] | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        backend: str | None = None,
        device: str | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            model,
            settings=settings,
            epochs=epochs,
            batch_size=batch_size,
            optimizer=optimizer,
            learning_rate=learning_rate,
            validation_split=validation_split,
            early_stopping=early_stopping,
            backend=backend,
            device=device,
            random_state=random_state,
            verbose=verbose,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new network. `X` is an array, or for a model with a `data` section a frame of raw columns."""
        file = self._file()
        if not (cost := self._cost(file)).classifies:
            raise ConfigError(f"{file.path} has the cost {type(cost).__name__}, and a classifier needs one on classes")
        x, labels = self._checked_data(file, X, y)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise FeedError(f"y has only one class, {classes[0]}, so there is nothing to tell apart")
        weights = checked_weights(sample_weight, len(codes))
        row_weights = weights
        if self.class_weight is not None:  # as sample weights, which mean the same under every cost
            by_class = compute_class_weight(self.class_weight, classes=classes, y=labels, sample_weight=weights)
            row_weights = by_class[codes] * (1 if weights is None else weights)

        if file.has_data:
            net, table, places = self._table_network(file, x, classes, codes)
            net.fit(table, sample_weight=row_weights, verbose=self.verbose)
        else:
            places = list(range(len(classes)))
            n_outputs = 1 if len(classes) == 2 and not cost.takes_labels else len(classes)
            net = self._array_network(file, x, n_outputs, weights)
            net.fit(x, _targets(net, cost, codes, len(classes)), sample_weight=row_weights, verbose=self.verbose)
        self.net_, self.classes_, self._places = net, classes, places
        return self

    def _train_options(self, file: ModelFile) -> dict[str, Any]:
        return super()._train_options(file) | ({} if self.class_weight is None else {"class_weight": None})

    def _table_network(
        self, file: ModelFile, x: Any, classes: Array, codes: Array
    ) -> tuple[Network, dict[str, Any], list[int]]:
        """A network for the frame, the table to train it on, and each class's place among its outputs."""
        target, *others = frames.section_of(file).target
        if others:
            raise ConfigError(f"{file.path} has several targets, and a classifier predicts one")

        def with_names(names: list[str]) -> tuple[Network, dict[str, Any], list[int]]:
            table = frames.joined(x, {target: np.array(names, object)[codes]})
            net = self._load(file, {}, table)
            if not isinstance(kind := net.tables.encoding.targets[target], CategoryTarget):
                raise ConfigError(f"{file.path} does not take {target!r} for a Category, as a classifier needs")
            places = [kind.number_of(name) for name in names]
            if len(set(places)) < len(places):
                raise FeedError(f"some of the classes of {target!r} are read as one")
            return net, table, places

        try:
            return with_names([str(label) for label in classes])
        except Error as error:
            # A table's reader takes `NA` for a gap, and `Yes` and `yes` for one class. Numbers always stay apart.
            try:
                return with_names([str(code) for code in range(len(classes))])
            except Error:
                raise error from None

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, for each row."""
        check_is_fitted(self, "net_")
        outputs = self.net_.predict(self._checked_input(X)).astype(np.float64)
        [cost] = self.net_.trainer.objective.costs.values()
        scores = _log_shares(outputs.reshape(len(outputs), -1), cost)[:, self._places]
        shares = np.exp(scores - scores.max(1, keepdims=True))
        return np.asarray(shares / shares.sum(1, keepdims=True))

    def predict(self, X: Any) -> Array:
        """The likeliest of `classes_`, for each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[likeliest])


def _targets(net: Network, cost: Cost, codes: Array, n_classes: int) -> Array:
    """The classes' numbers in the form that the cost and the output take."""
    shape = output_of(net).shape
    if n_classes == 2 and not cost.takes_labels and shape[1:] in ((), (1,)):
        return codes
    if shape[1:] != (n_classes,):
        raise ShapeError(
            f"y has {n_classes} classes, but the model gives {shape}. End it with `Dense: {{n_nodes: {{n_outputs}}}}`."
        )
    return codes if cost.takes_labels else np.eye(n_classes)[codes]
