"""What is decided between epochs from the history: a lower learning rate on a plateau, and early stopping."""

import math

import numpy as np

from nnwrap.errors import ConfigError, suggest
from nnwrap.training.callbacks import Logs
from nnwrap.training.gradient_norms import GRADIENT_NORM, is_detail
from nnwrap.training.objective import Objective
from nnwrap.training.options import EarlyStopping, Plateau, Train
from nnwrap.training.state import TrainState


def check_monitors(state: TrainState, objective: Objective, options: Train, validated: bool, resume: bool) -> None:
    """Refuse, before an epoch is spent, to watch a value that this fit will not compute."""
    known = objective.labels()
    known += [f"val_{name}" for name in known if validated]
    known += [GRADIENT_NORM] if options.log_gradient_norm else []
    was_validated = resume and not np.isnan(state.history.get("val_loss", [])[state.position.start :]).all()
    for rule in filter(None, (options.early_stopping, options.plateau)):
        if (name := rule.monitor or ("val_loss" if was_validated else "loss")) not in known:
            lacking = name.startswith("val_") and not validated
            hint = "Give validation data, also when resuming." if lacking else suggest(name, known)
            raise ConfigError(f"cannot monitor {name!r}. {hint}")


def _epochs_since_best(state: TrainState, objective: Objective, rule: EarlyStopping | Plateau, validated: bool) -> int:
    """How many epochs of this fit have passed since the watched value last improved. NaN is no improvement."""
    name = rule.monitor or ("val_loss" if validated else "loss")
    sign = -1 if objective.higher_is_better(name) else 1
    best, since = math.inf, 0
    for value in state.history.get(name, [])[state.position.start :]:
        best, since = (sign * value, 0) if sign * value < best - rule.min_delta else (best, since + 1)
    return since


def end_epoch(state: TrainState, objective: Objective, logs: Logs, options: Train, validated: bool) -> None:
    """Add an epoch to the history, and act on it."""
    position, optimizer = state.position, state.optimizer_state
    for name in dict.fromkeys([*state.history, *(name for name in logs if not is_detail(name))]):
        state.history.setdefault(name, [math.nan] * position.epoch).append(logs.get(name, math.nan))
    position.epoch += 1
    state.rewind_epoch()
    if plateau := options.plateau:
        since = _epochs_since_best(state, objective, plateau, validated)
        if since and not since % plateau.patience:
            rate = optimizer.learning_rate
            optimizer.learning_rate = min(max(rate * plateau.factor, plateau.min_rate), rate)
    if stopping := options.early_stopping:
        since = _epochs_since_best(state, objective, stopping, validated)
        if not since and stopping.restore_best:
            state.best = state.weights_and_averages()
        if since >= stopping.patience:
            position.until = position.epoch
