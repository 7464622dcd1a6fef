"""What the classifier and the regressor share: their parameters, and loading and training a network."""

from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import validate_data

from nnwrap.core.dtypes import Array
from nnwrap.costs import Cost
from nnwrap.costs.function import as_cost
from nnwrap.errors import ConfigError, FeedError, ShapeError, located
from nnwrap.estimators import frames, mlp
from nnwrap.graph import Tensor
from nnwrap.models.reader import ModelFile
from nnwrap.storage.contents import FilePath
from nnwrap.training import Network
from nnwrap.training.loading import is_saved, load

_SETTING = "settings__"


def checked_weights(sample_weight: ArrayLike | None, n_rows: int) -> Array | None:
    """A float for each row, if any weights are given."""
    if sample_weight is None:
        return None
    given = np.full(n_rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights: Array = check_array(
        given, dtype=np.float64, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != (n_rows,):
        raise FeedError(f"sample_weight must have the shape {(n_rows,)}, got {weights.shape}")
    if not weights.any():
        raise FeedError("the sample weights are all zero")
    return weights


def output_of(net: Network) -> Tensor:
    """The network's one output."""
    if not isinstance(output := net.model.output, Tensor):
        raise ShapeError("the model must have one output. End it with `Dense: {n_nodes: {n_outputs}}`.")
    return output


def _sizes_used(file: ModelFile, sizes: Mapping[str, int]) -> dict[str, int]:
    """Those of `sizes` that the file has placeholders for, since a setting that nothing uses is an error."""

    def is_needed(name: str) -> bool:
        try:
            file.config({other: size for other, size in sizes.items() if other != name})
        except ConfigError:
            return True
        return False

    file.config(sizes)  # any other fault in the file is raised here
    return {name: size for name, size in sizes.items() if name in file.settings or is_needed(name)}


class NetworkEstimator(BaseEstimator):
    """The parameters of both estimators. A training option that is None is left to the model file."""

    usual_cost: ClassVar[str]
    """For a model file that names no cost."""
    net_: Network
    """The fitted network."""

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
        backend: str | None = None,
        device: str | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.settings = settings
        self.epochs = epochs
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.validation_split = validation_split
        self.early_stopping = early_stopping
        self.backend = backend
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters. With `deep`, each setting that was given is also there, as `settings__NAME`."""
        params: dict[str, Any] = super().get_params(deep)
        if deep and isinstance(self.settings, Mapping):
            params |= {f"{_SETTING}{name}": value for name, value in self.settings.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. `settings__NAME` sets one placeholder, and keeps the other settings."""
        changes = {key.removeprefix(_SETTING): params.pop(key) for key in list(params) if key.startswith(_SETTING)}
        super().set_params(**params)
        if changes:
            self.settings = {**(self.settings or {}), **changes}  # a new dict, as the old one is the caller's
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _file(self) -> ModelFile:
        if not isinstance(self.settings, Mapping | None):
            raise ConfigError(f"settings must be a dict from placeholders' names to values, got {self.settings!r:.80}")
        if self.model is not None and (not isinstance(self.model, str | PathLike) or is_saved(self.model)):
            raise ConfigError(f"model must be None or the path of a YAML model file, got {self.model!r:.80}")
        return ModelFile(mlp.PATH if self.model is None else self.model, self.settings or {})

    def _cost(self, file: ModelFile) -> Cost:
        with located(file.path):
            return as_cost(file.part("train", "cost") or self.usual_cost)

    def _array_rules(self) -> dict[str, Any]:
        """For `validate_data`. A model of the user's own may take images or sequences."""
        return {"accept_sparse": "csr", "allow_nd": self.model is not None}

    def _checked_data(self, file: ModelFile, x: Any, y: Any, **y_rules: bool) -> tuple[Any, Array]:
        """`x` and `y` for `fit`. A frame for a `data` section stays as it is."""
        if not file.has_data:
            x, y = validate_data(self, x, y, **self._array_rules(), **y_rules)
            return x, y
        frames.check_frame(x)
        y = validate_data(self, y=y, **y_rules)
        validate_data(self, x, y, skip_check_array=True)  # which records the columns' names
        check_consistent_length(x, y)
        return x, y

    def _checked_input(self, x: Any) -> Any:
        """`x` for the fitted network, which finds a frame's columns by name if it has a `data` section."""
        if self.net_.encoding is None:
            return validate_data(self, x, reset=False, **self._array_rules())
        frames.check_frame(x)
        return x

    def _train_options(self, file: ModelFile) -> dict[str, Any]:
        """The keys of the `train` section that the parameters override."""
        names = ("epochs", "batch_size", "optimizer", "validation_split", "early_stopping")
        options = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if isinstance(self.early_stopping, bool | np.bool_):
            options["early_stopping"] = (file.part("train", "early_stopping") or {}) if self.early_stopping else None
        if file.part("train", "cost") is None:
            options["cost"] = self.usual_cost
        return options

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)  # as it is, so that nn.load(seed=...) repeats the run
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _load(self, file: ModelFile, sizes: Mapping[str, int], data: object = None) -> Network:
        net = load(
            file.path,
            backend=self.backend,
            seed=self._seed(),
            settings={**sizes, **(self.settings or {})},
            device=self.device,
            data=data,
            verbose=self.verbose,
            **self._train_options(file),
        )
        if self.learning_rate is not None:
            net.learning_rate = self.learning_rate
        return net

    def _array_network(self, file: ModelFile, x: Any, n_outputs: int, weights: Array | None) -> Network:
        net = self._load(file, _sizes_used(file, {"n_features": x.shape[-1], "n_outputs": n_outputs}))
        if self.model is None:
            mlp.standardise_inputs(net, x, weights)
        return net
