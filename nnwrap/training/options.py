"""The `train` section of a model file, which is also what `Network` and `fit` take as keywords."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from nnwrap.backends.base import Precision
from nnwrap.core.fields import Count, Index, NonNegative, Rate, remarked, where
from nnwrap.core.sections import Section
from nnwrap.errors import ConfigError, located
from nnwrap.optimizers import Optimizer


class _Watcher(Section):
    monitor: str | None = None
    min_delta: NonNegative = 0.0


class EarlyStopping(_Watcher, abstract=True):
    """Stop when `monitor` (by default val_loss, or else loss) has not improved for `patience` epochs."""

    kind = "early_stopping"
    patience: Count = 5
    restore_best: bool = True


class Plateau(_Watcher, abstract=True):
    """Multiply the learning rate by `factor` whenever `monitor` has not improved for `patience` epochs."""

    kind = "plateau"
    patience: Count = 3
    factor: Rate = 0.1
    min_rate: NonNegative = 0.0


class Lora(Section, abstract=True):
    """Train a change of low `rank` to the `weights` of some patterns, scaled by `alpha / rank` (by default 1).

    The published layers are frozen but for a new head, or without any the whole model. `trained` lists exceptions.
    """

    kind = "lora"
    rank: Count = 8
    alpha: float | None = None
    weights: list[str] | str = ("*/query/weight", "*/value/weight")  # type: ignore[assignment]
    trained: list[str] | str | None = None


class Train(Section, abstract=True):
    """How to train. With several outputs, `cost` and `metrics` map each output's name to its own.

    `shuffle` is on by default, unless a layer carries state. `validation_split` holds out that fraction of the
    rows, chosen by the seed. `freeze` lists scopes or patterns that are not trained. `log_gradient_norm` adds
    `gradient_norm` to the results, and with `per_variable` each variable's own to what callbacks see.
    With `steps_per_epoch`, an epoch is that many batches, and the next goes on where it ended.
    """

    kind = "train"
    cost: Any = None
    optimizer: Optimizer = "Adam"  # type: ignore[assignment]
    metrics: Any = None
    batch_size: Count = 32
    epochs: Index = 1
    shuffle: bool | None = None
    validation_split: Rate = 0.0
    class_weight: dict[Index, NonNegative] | list[NonNegative] | None = None
    early_stopping: EarlyStopping | None = None
    plateau: Plateau | None = None
    freeze: list[str] | str | None = None
    precision: Precision = "float32"
    log_gradient_norm: bool | Literal["per_variable"] = False
    steps_per_epoch: Count | None = None
    lora: Lora | None = None

    def _assign(self, args: Mapping[str, Any]) -> None:
        if isinstance(args, Mapping) and "learning_rate" in args:
            with located(where(args, "learning_rate")):
                raise ConfigError(
                    "learning_rate is the optimizer's argument: write optimizer: {Adam: {learning_rate: 1e-4}}, or "
                    "set net.learning_rate"
                )
        if isinstance(args, Mapping) and isinstance(weights := args.get("class_weight"), np.ndarray):
            args = {**args, "class_weight": weights.tolist()}
        if isinstance(args, Mapping) and isinstance(weights := args.get("class_weight"), Mapping):
            # JSON has only text as keys.
            numbered = {int(k) if isinstance(k, str) and k.strip().isdecimal() else k: w for k, w in weights.items()}
            args = remarked({**args, "class_weight": remarked(numbered, weights)}, args)
        super()._assign(args)

    def setup(self) -> None:
        """Keep class weights as a list, which any file can hold. A class that is left out weighs 1."""
        if isinstance(weights := self.class_weight, dict):
            self.class_weight = [weights.get(i, 1.0) for i in range(min(max(weights, default=-1) + 1, 10**6))]
