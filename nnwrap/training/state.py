"""The training state: all that changes as a Network is used, and that its file holds."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from nnwrap import pruning
from nnwrap.core.dtypes import Array
from nnwrap.data.encoding import Encoding
from nnwrap.data.frames import ColumnNames
from nnwrap.errors import ConfigError, FeedError
from nnwrap.graph import Variable, names
from nnwrap.models import Model
from nnwrap.parameters.listing import Patterns, list_variables
from nnwrap.session import Session
from nnwrap.session.sizes import SizeHistory
from nnwrap.training.drafting import Draft
from nnwrap.training.optimizer_state import OptimizerState
from nnwrap.training.options import Train
from nnwrap.training.position import Position

_AVERAGES = "_nnwrap averages/"  # no variable's name starts so


class TrainState:
    """One model's values in one session. The model itself never changes, so several states can share it."""

    def __init__(self, model: Model, session: Session) -> None:
        self.model, self.session = model, session
        self.variables = model.get_parameters_to_serialize()
        if len({variable.name for variable in self.variables}) < len(self.variables):
            raise ConfigError("two of the model's variables have one name. Give their layers scopes of their own.")
        self.carried = [variable for variable in self.variables if variable.carried]
        self.frozen = model.get_frozen_variables()
        self.masks: dict[Variable, Variable] = {}  # of the pruned variables
        self.options = Train()
        self.optimizer_state = OptimizerState(session, self.options.optimizer)
        self.column_names = ColumnNames()
        self.history: dict[str, list[float]] = {}  # of every epoch so far
        self.position = Position()
        self.size_histories: dict[str, SizeHistory] = {}  # of each kind of step
        self.collected: list[Sequence[Array]] = []  # what metrics such as AUC have kept of an unfinished epoch
        self.best: dict[str, Array] = {}  # what early stopping would restore
        self.resumable = True  # false if it comes from a file without the optimizer's state of its run
        self.stopping = False  # a callback has asked the fit to end
        self.encoding: Encoding | None = None  # how it reads tables, if its model has a `data` section
        self.draft: Draft | None = None  # what that encoding was learned from, until it has trained
        self.settings: dict[str, object] = {}  # of its model file
        self.model_json: str | None = None  # the model's definition, once that is known to build it again

    def take_over(self, old: "TrainState", frozen: Container[str]) -> None:
        """Go on from the state of a model whose weights have other forms. Its values and optimizer are not taken."""
        if old.masks:
            raise ConfigError("a pruned network's masks would be lost. Load its parameters into a new network first.")
        self.encoding, self.draft, self.settings, self.history = old.encoding, old.draft, old.settings, old.history
        self.column_names.names, self.resumable = old.column_names.names, not old.session.step
        self.position = Position(epoch=old.position.epoch)
        self.session.store.step, self.session.store.other_step = old.session.step, old.session.store.other_step
        self.frozen |= {variable for variable in self.variables if variable.name in frozen}

    def select(self, patterns: Patterns) -> list[Variable]:
        """The variables under some scopes or patterns, or all."""
        return list_variables(patterns, within=self.variables)

    def trained_variables(self) -> list[Variable]:
        """The parameters that are not frozen here, however they were built."""
        built_frozen = self.model.get_frozen_variables()
        learnable = (v for v in self.variables if v.trainable or (v.role == "parameter" and v in built_frozen))
        return [variable for variable in learnable if variable not in self.frozen]

    def rewind_epoch(self) -> None:
        """Stand before the first batch of the current epoch."""
        self.position.batch, self.position.sums, self.collected = 0, [], []

    def get_carried(self) -> dict[str, Array]:
        """Copies of the state that layers carry between batches."""
        return self.session.get_values(self.carried)

    def set_carried(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Set all of the carried state."""
        self.session.load_dataset(arrays, variables=self.carried)

    def reset_carried(self, rows: ArrayLike | None = None) -> None:
        """Zero the carried state: all of it, or the rows given by index or by a bool mask."""
        arrays = self.get_carried()
        for array in arrays.values():
            chosen = np.asarray(np.arange(len(array)) if rows is None else rows)
            is_mask = chosen.dtype == bool
            if not (chosen.shape == array.shape[:1] if is_mask else np.isin(chosen, np.arange(len(array))).all()):
                raise FeedError(f"rows must be indices below {len(array)}, or a mask of that length; got {rows!r:.80}")
            array[chosen if is_mask else chosen.astype(int)] = 0
        self.set_carried(arrays)

    @contextmanager
    def carried_set_aside(self) -> Iterator[None]:
        """Start the carried state at zero, and put it back afterwards."""
        kept = self.get_carried()
        self.reset_carried()
        try:
            yield
        finally:
            self.set_carried(kept)

    def weights_and_averages(self) -> dict[str, Array]:
        """Copies of the model's variables, with their moving averages."""
        averages = self.optimizer_state.averages(self.variables)
        return self.session.get_values(self.variables) | {_AVERAGES + name: x for name, x in averages.items()}

    def set_weights_and_averages(self, arrays: Mapping[str, Array]) -> None:
        """Go back to what `weights_and_averages` gave."""
        rest = dict(arrays)
        self.session.set_values({variable: rest.pop(variable.name) for variable in self.variables})
        if self.optimizer_state.optimizer.average_decay is not None:
            self.optimizer_state.set_slots({name.removeprefix(_AVERAGES): array for name, array in rest.items()})

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the moving averages in the variables' place for a while."""
        if not (slots := self.optimizer_state.averages(self.variables)):
            raise ConfigError("there is no average yet. Give the optimizer an average_decay, and train.")
        started = [variable for variable in self.variables if slots.get(f"{variable.name}/averaged", False)]
        kept, step = self.session.get_values(started), self.session.step
        self.session.set_values({variable: slots[f"{variable.name}/average"] for variable in started})
        try:
            yield
        finally:
            self.session.set_values({variable: kept[variable.name] for variable in started})
        if self.session.step != step:
            raise ConfigError("it trained inside `with net.averaged()`, and leaving that block has undone those steps")

    def all_masks(self) -> dict[Variable, Variable]:
        """Its own masks, and any that `pruning.prune` has attached to the model's variables."""
        return {v: mask for v in self.variables if (mask := pruning.mask_of(v)) is not None} | self.masks

    def mask_for(self, variable: Variable) -> Variable:
        """The variable that holds a variable's mask, which this makes if need be."""
        if (mask := self.masks.get(variable, pruning.mask_of(variable))) is None:
            with names.Namespace():
                mask = self.masks[variable] = pruning.new_mask(variable)
        return mask

    def prune(
        self, patterns: Patterns, fraction: float | None, count: int | None, scores: Mapping[str, ArrayLike] | None
    ) -> dict[str, Array]:
        """Zero the weights with the lowest scores, in their averages too. Returns the masks."""
        masks = pruning.zero_lowest(self.session, self.select(patterns), self.mask_for, fraction, count, scores)
        averages = self.optimizer_state.get_slots(f"{name}/average" for name in masks)
        self.optimizer_state.set_slots({slot: x * masks[slot.removesuffix("/average")] for slot, x in averages.items()})
        return masks
