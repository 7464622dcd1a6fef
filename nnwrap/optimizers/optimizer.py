"""The stages that every optimizer shares. A named optimizer adds only its formula."""

import inspect
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cached_property, reduce
from typing import Any, NamedTuple

from nnwrap import ops
from nnwrap.constraints import Constraint
from nnwrap.core import dtypes
from nnwrap.core.fields import Count, NonNegative, Rate, read
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Operation, Tensor, Variable, names, nested
from nnwrap.graph.walk import ordered, sources
from nnwrap.ops import mode
from nnwrap.ops.autodiff import gradient_pairs
from nnwrap.ops.rows import as_rows
from nnwrap.ops.scatter import fits
from nnwrap.optimizers import accumulation, refusal
from nnwrap.optimizers.formula import Formula, Membership, StepFacts
from nnwrap.optimizers.groups import Group, arguments_of, group_numbers, has_own_rate
from nnwrap.optimizers.schedules import Schedule
from nnwrap.optimizers.slots import Slots, constrained, with_master_copy
from nnwrap.pruning import mask_of, with_mask
from nnwrap.regularizers import penalties_on
from nnwrap.session import Session
from nnwrap.storage import select_names

Pairs = Iterable[tuple[Tensor | None, Variable]]


class StepContext(NamedTuple):
    """What a Network tells its own optimizer, in place of what the variables and the graph would say."""

    trained: Container[Variable]
    masks: Mapping[Variable, Variable]  # of the pruned variables
    statistics: Mapping[Variable, Tensor]  # the layers' own new values in this step


class GradientNorms(NamedTuple):
    """The L2 norms of a step's gradients as clipping meets them: after `accumulate`, and with regularizers."""

    total: Tensor
    by_variable: dict[Variable, Tensor]
    applied: Tensor  # a bool, which is false in a call that only accumulates


class Optimizer(Formula, abstract=True):
    """Turns gradients into an update. Subclass it and write `delta`, or `apply` to see all variables at once.

    The stages run in this order: the mean of `accumulate` calls' gradients; `clip_value`, `clip_norm` (each
    gradient's) and `global_clip_norm`; `weight_decay` (but not on the patterns in `no_decay`); the formula, at
    `learning_rate` times `schedule`; each variable's constraints; a moving average with `average_decay`.
    Each of `groups` gives the variables that it matches a rate, a decay, a schedule or a formula of their own.
    A step whose loss, or gradients' squared norm, is not finite is refused with a CheckError, and changes nothing.
    """

    kind = "optimizer"
    _: KW_ONLY
    accumulate: Count = 1
    clip_value: NonNegative | None = None
    clip_norm: NonNegative | None = None
    global_clip_norm: NonNegative | None = None
    no_decay: list[str] | None = None
    average_decay: Rate | None = None
    groups: list[Group] | None = None
    _context: StepContext | None = None

    def _assign(self, args: Mapping[str, Any]) -> None:
        super()._assign(args)  # this is not in `setup`, which subclasses replace
        if not self.learning_rate and any(map(has_own_rate, self.groups or ())):
            raise ConfigError(
                "the groups' rates keep their proportion to the optimizer's learning_rate, so that cannot be 0. To "
                "train only the groups, freeze the other variables."
            )

    @cached_property
    def _members(self) -> list["Optimizer"]:
        """The optimizer that moves each group's variables. It runs no stage but its formula."""
        members = []
        for number, group in enumerate(self.groups or ()):
            member: Optimizer = type(group.optimizer or self)(**arguments_of(group, self))  # type: ignore[assignment]
            member._membership = Membership(self, f"group_{number}", has_own_rate(group))
            members.append(member)
        return members

    def _mover_of(self, variable: Variable) -> "Optimizer":
        number = self._group_numbers.get(variable.name)
        return self if number is None else self._members[number]

    def schedules(self) -> list[Schedule | None]:
        """Its own schedule, and that of each group."""
        return [each.schedule for each in (self, *self._members)]

    def use_context(self, context: StepContext) -> None:
        """Build later steps for a Network, which has its own choice of frozen variables and its own masks."""
        self._context = context

    @property
    def trained_variables(self) -> frozenset[Variable]:
        """The variables that a step has been built for."""
        return getattr(self, "_trained", frozenset())

    def _trains(self, variable: Variable) -> bool:
        return variable in self._context.trained if self._context else variable.trainable

    def _mask_of(self, variable: Variable) -> Variable | None:
        return (self._context.masks if self._context else {}).get(variable, mask_of(variable))

    def _constraints_of(self, variable: Variable) -> Sequence[Constraint]:
        mask = self._mask_of(variable)
        return (
            variable.constraints if mask is mask_of(variable) or mask is None else with_mask(variable.constraints, mask)
        )

    @property
    def rate_variable(self) -> Variable:
        """The variable that holds the learning rate, before any schedule."""
        with self._entered():
            return self._rate_variable()

    def set_learning_rate(self, session: Session, value: float) -> None:
        """Change the rate in a session, and the groups' rates in proportion. Nothing is recompiled."""
        session.set_values({self.rate_variable: read(value, NonNegative, "the learning rate")})

    def averages(self) -> dict[Variable, Variable]:
        """The moving average of each trained variable and each layer's statistics, if `average_decay` is set."""
        return dict(getattr(self, "_averages", {}))

    def gradient_norms(self) -> GradientNorms:
        """The norms for the step, or the `flush`, that was built last. They cost nothing unless they are fetched."""
        if not hasattr(self, "_unclipped"):
            raise ConfigError("there are no gradients before minimize or apply_gradients has been called")
        gradients, due = self._unclipped
        norms = {variable: ops.global_norm(gradient) for variable, gradient in gradients.items()}
        total = ops.global_norm(ops.stack([ops.cast(norm, "float64") for norm in norms.values()]))
        return GradientNorms(total, norms, ops.constant(True) if due is None else due)

    @classmethod
    def signature(cls) -> inspect.Signature:
        """(loss, wrt)."""
        return inspect.signature(lambda loss, wrt=None: None)

    def minimize(self, loss: Tensor, wrt: object = None) -> Operation:
        """One step against the gradient of `loss` plus the regularizers of `wrt` (by default, all it uses)."""
        return self(loss, wrt)  # type: ignore[no-any-return]

    def _run(self, *args: Any, **kwargs: Any) -> Operation:
        given = self.signature().bind(*self._bound(args, kwargs), **kwargs).arguments
        loss, wrt = ops.base.as_tensor(given["loss"]), given.get("wrt")
        wrt = [x for x in sources([loss]) if isinstance(x, Variable)] if wrt is None else nested.leaves(wrt)
        trained = [x for x in dict.fromkeys(wrt) if isinstance(x, Variable) and self._trains(x)]
        others = [x for x in wrt if not isinstance(x, Variable)]  # `_usable` says what is wrong with those
        pairs = gradient_pairs(sum(penalties_on(trained), loss), list(dict.fromkeys(wrt)), {*trained, *others})
        with names.variable_scope(self.build_record.outer):  # so that get_grad finds them beside the optimizer
            for gradient, variable in pairs:
                if gradient is not None:
                    gradient.register(f"{variable.name}_grad")
        return self._step(pairs, loss)

    def _published(self, output: Any) -> Any:
        self._current().updates.append(output)
        return output

    def apply_gradients(self, grads_and_vars: Pairs) -> Operation:
        """One step from (gradient, variable) pairs, which may come from another network. None is passed over."""
        with self._entered():
            return self._step(list(grads_and_vars), None)

    def flush(self) -> Operation:
        """An Operation that applies what `accumulate` has left pending, if anything. Build the step first."""
        if self.accumulate == 1:
            return Operation([])
        if not hasattr(self, "_accumulating"):
            raise ConfigError("there is nothing to flush before minimize or apply_gradients has been called")
        gradients, parts, statistics = self._accumulating
        with self._entered():
            pending = accumulation.pending(self, self._sparse(gradients), parts)
            return self._update(pending.gradients, {variable: variable for variable in statistics}, pending)

    def _sparse(self, gradients: dict[Variable, Tensor]) -> dict[Variable, Tensor]:
        """The gradients that update just their rows."""
        return {v: g for v, g in gradients.items() if self._mover_of(v).is_sparse(v) and as_rows(g)}

    def _step(self, pairs: list[tuple[Tensor | None, Variable]], loss: Tensor | None) -> Operation:
        gradients, losses = _usable(pairs, self._trains), [] if loss is None else [loss]
        known = dict.fromkeys(variable.name for _, variable in pairs)
        self._group_numbers = group_numbers(self.groups or (), known)
        self._own_facts = StepFacts(loss, gradients, known, set(select_names(known, self.no_decay or [])))
        highest_rate = reduce(ops.maximum, [member.rate for member in self._members], self.rate)
        self._trained = self.trained_variables.union(gradients)
        statistics = {} if self.average_decay is None else self._statistics([*losses, *gradients.values()])
        checks = [
            *map(refusal.finite_loss, losses),
            refusal.finite_gradients(gradients.values(), highest_rate, self.clip_value is not None),
        ]
        if self.accumulate == 1:
            update = self._update(gradients, statistics, None)
        else:
            parts = [accumulation.Share(gradients, None)] if loss is None else accumulation.shares(loss, gradients)
            self._accumulating = gradients, parts, list(statistics)
            pending = accumulation.accumulated(self, self._sparse(gradients), parts)
            update = self._update(pending.gradients, statistics, pending)
        return Operation(update, "minimize", trains=True, needs=[*losses, *checks])

    def _applied(self, gradients: dict[Variable, Tensor]) -> Operation:
        """The writes of each group's formula, and of its own for the other variables."""
        shares: dict[Optimizer, dict[Variable, Tensor]] = {}
        for variable, gradient in gradients.items():
            shares.setdefault(self._mover_of(variable), {})[variable] = gradient
        return Operation([mover.apply(share) for mover, share in shares.items()])

    def _needs_check(self, variable: Variable) -> bool:
        mover: Optimizer = self._mover_of(variable)
        return not mover._stays_finite(variable)

    def _update(
        self,
        gradients: dict[Variable, Tensor],
        statistics: Mapping[Variable, Tensor],
        pending: accumulation.Accumulated | None,
    ) -> Operation:
        """All the stages after accumulation. `statistics` has the layers' own new values, to be averaged."""
        self._facts.touched = touched = pending.touched if pending else {}
        self._unclipped = gradients, pending.due if pending else None
        applied = self._applied(self._clipped(gradients))
        values: dict[Variable, Tensor] = {}
        for write in applied.writes:
            if write.variable in values:
                raise ConfigError(f"its step writes to {write.variable.name!r} twice. Combine the two assignments.")
            values[write.variable] = write.value
        for variable in gradients:
            if variable in values:
                values |= with_master_copy(self, variable, values[variable])
            if variable in values and (constraints := self._constraints_of(variable)):
                values[variable] = constrained(variable, constraints, values[variable], touched.get(variable))
        if self.average_decay is not None:
            for variable, new in ({v: values.get(v, v) for v in gradients} | dict(statistics)).items():
                values |= self._averaged(variable, new)
        values[self.state("step", (), 0, "int64")] = self.step
        if pending:
            values = {variable: ops.where(pending.due, value, variable) for variable, value in values.items()}
        unsure = [values[variable] for variable in gradients if variable in values and self._needs_check(variable)]
        writes = [variable.assign(value) for variable, value in values.items()] + (pending.writes if pending else [])
        return Operation(writes, needs=[*applied.needs, *([refusal.finite_weights(unsure)] if unsure else [])])

    def _averaged(self, variable: Variable, new: Tensor) -> dict[Variable, Tensor]:
        slots = Slots(self, variable)
        average, started = slots.slot("average"), slots.slot("averaged", False, (), "bool")
        self._averages = self.averages() | {variable: average}
        value = ops.where(started, new + (average - new) * self.average_decay, new)
        mask = self._mask_of(variable)  # or a pruned weight would linger in its average
        return {average: value if mask is None else ops.where(mask, value, 0), started: ops.constant(True)}

    def _clipped(self, gradients: dict[Variable, Tensor]) -> dict[Variable, Tensor]:
        pairs: ops.clipping.Pairs = [(gradient, variable) for variable, gradient in gradients.items()]
        if (bound := self.clip_value) is not None:
            pairs = [(ops.clip_by_value(g, min_value=-bound, max_value=bound), v) for g, v in pairs]
        if self.clip_norm is not None:
            pairs = ops.clip_grads_by_norm(pairs, self.clip_norm)
        if self.global_clip_norm is not None:
            pairs = ops.clip_grads_by_global_norm(pairs, self.global_clip_norm)
        return {variable: gradient for gradient, variable in pairs if gradient is not None}

    def _statistics(self, roots: list[Tensor]) -> dict[Variable, Tensor]:
        """The new values of the floats that layers update themselves in a training run of these tensors."""
        attached = mode.new_values(mode.attached_writes(ordered(roots, follow=mode.follow(True)), True))
        new = attached | dict(self._context.statistics if self._context else {})
        return {v: value for v, value in new.items() if v.dtype in dtypes.FLOATS and v.role == "state"}


def _usable(pairs: Pairs, trains: Callable[[Variable], bool]) -> dict[Variable, Tensor]:
    """The first gradient of each trainable variable that has one."""
    gradients: dict[Variable, Tensor] = {}
    for gradient, variable in pairs:
        if not isinstance(variable, Variable):
            raise ConfigError(f"an optimizer takes (gradient, variable) pairs, but {variable!r} is not a variable")
        if gradient is not None and trains(variable):
            gradient = ops.base.as_tensor(gradient, variable.dtype)
            if not fits(gradient.dims, variable.dims):
                raise ShapeError(f"a gradient of shape {gradient.shape} does not fit {variable}")
            gradients.setdefault(variable, gradient)
    if not gradients:
        raise ConfigError("there is nothing to train: the loss depends on no trainable variable")
    return gradients
