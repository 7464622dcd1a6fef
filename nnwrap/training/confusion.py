"""Counting which classes are taken for which."""

from collections.abc import Iterator

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.columns import Columns
from nnwrap.data.streams import Stream
from nnwrap.data.tables import read_ahead
from nnwrap.data.targets import CategoryTarget
from nnwrap.errors import ConfigError, listed
from nnwrap.ops.activations import probability_source
from nnwrap.training.passes import Data
from nnwrap.training.predictor import Predictor
from nnwrap.training.trainer import Trainer

_MOST_CLASSES = 10_000
_ROWS = 256


def _classified(trainer: Trainer) -> dict[str, list[str] | None]:
    """The outputs that choose one class, each with the classes' names if those are known."""
    if encoding := trainer.state.encoding:
        kinds = {encoding.output_of(name): kind for name, kind in encoding.targets.items()}
        return {name: kind.classes for name, kind in kinds.items() if isinstance(kind, CategoryTarget)}
    outputs, costs = trainer.model_io.outputs, trainer.objective.costs
    is_single = {name: y.shape[1:] in ((), (1,)) for name, y in outputs.items()}
    return {name: None for name, cost in costs.items() if cost.takes_labels or (cost.classifies and is_single[name])}


def _batches(data: Data) -> Iterator[Columns]:
    if isinstance(data, Stream):
        return (columns for columns, _ in data.batches())
    return read_ahead(data.groups(_ROWS, data.rows))


def confusion(trainer: Trainer, predictor: Predictor, data: Data, output: str | None) -> tuple[Array, list[str]]:
    """The (true, predicted) counts of one output, and the names of its classes."""
    known = _classified(trainer)
    if (output := next(iter(known), None) if output is None else output) not in known:
        raise ConfigError(
            f"a confusion matrix needs an output that picks one class. Those are: {listed(known) or 'none'}."
        )
    prediction = trainer.model_io.outputs[output]
    size = max((prediction.shape[-1] or 1) if prediction.n_dim > 1 else 1, 2)
    if size > _MOST_CLASSES:
        raise ConfigError(f"a confusion matrix may have {_MOST_CLASSES:,} classes at most, and this has {size:,}")
    counts = np.zeros(size * size, np.int64)
    with trainer.state.carried_set_aside():
        for columns in _batches(data):
            scores = predictor.run({key: x for key, x in columns.items() if key[0] == "x"}, prediction, None)
            truth = columns["y", output]
            if scores.ndim == 1 or scores.shape[-1] == 1:
                truth, chosen = truth > 0.5, scores > (0.5 if probability_source(prediction) else 0)
            else:
                truth, chosen = truth.argmax(-1) if truth.shape == scores.shape else truth, scores.argmax(-1)
            truth, chosen = truth.ravel().astype(np.int64), chosen.ravel()
            ignored = getattr(trainer.objective.costs.get(output), "ignore_label", None)
            counted = (truth >= 0) & (truth < size) & (truth != ignored)
            np.add.at(counts, (truth * size + chosen)[counted], 1)
    return counts.reshape(size, size), known[output] or [str(i) for i in range(size)]
