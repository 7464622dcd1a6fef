"""Namespaces and scopes: where named things live, and how a name is looked up."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self
from weakref import WeakSet

from nnwrap.errors import ConfigError, suggest


class VariableScope:
    """An absolute prefix for names. With `reuse`, `get_variable` only retrieves."""

    def __init__(self, reuse: bool = False, name: str = "") -> None:
        self.reuse, self.name = reuse, name

    def reuse_variables(self) -> None:
        """Turn `reuse` on for the rest of this scope."""
        self.reuse = True


class Site(NamedTuple):
    """What tells one random draw from another: its scope, its number there, and any seed of its own."""

    scope: str
    number: int
    seed: int | None


class Namespace:
    """A separate set of names. `with Namespace():` makes it current in this thread, at its root scope."""

    def __init__(self) -> None:
        kinds = ("variable", "tensor", "input", "operation", "model", "layer")
        self.stores: dict[str, dict[str, Any]] = {kind: {} for kind in kinds}
        self.counts: Counter[tuple[str, str]] = Counter()
        self.calls: dict[Any, Any] = {}  # the call of a layer that made each tensor
        self.sites: dict[Any, Site] = {}  # of each constant that keys a random draw
        self.padded: list[Any] = []  # the inputs that have a padding_id
        self.weight_makers: dict[str, Any] = {}  # by name, for the weights that are made in another form
        self.models: WeakSet[Any] = WeakSet()
        self.layouts: set[str] = set()  # the conv formats in which an image has been flattened
        self._groups: dict[str, str] = {}  # each prefix of a variable's name, and one variable under it

    def __enter__(self) -> Self:
        _place.set(_Place(self, VariableScope(), _place.get()))
        return self

    def __exit__(self, *_: object) -> None:
        _place.set(_here().outer)

    def add_variable(self, name: str, variable: object) -> None:
        """Store a new variable, unless its name is taken or could not be saved beside the others."""
        variables, parts = self.stores["variable"], name.split("/")
        if name in variables:
            raise ConfigError(
                f"the variable {name!r} already exists. Retrieve it with get_variable({name!r}), choose "
                "another name, or start afresh inside `with nn.Namespace():`"
            )
        groups = ["/".join(parts[:i]) for i in range(1, len(parts))]
        for other in (self._groups.get(name), *groups):
            if other in variables:
                raise ConfigError(
                    f"the variables {other!r} and {name!r} cannot both exist: in a file, one name would be "
                    "both an array and a group. Rename one."
                )
        variables[name] = variable
        for group in groups:
            self._groups[group] = self._groups[group] if self._groups.get(group) in variables else name

    def forget_after(self, counts: dict[str, int]) -> None:
        """Free the names added since the stores had these lengths, so that a failed build can be tried again."""
        for kind, store in self.stores.items():
            while len(store) > counts[kind]:
                store.popitem()

    def find(self, kind: str, name: str, scopes: tuple[str, ...]) -> Any:
        """The first `kind` called `name` in one of `scopes`, or an error with the nearest names."""
        store = self.stores[kind]
        for scope in scopes:
            if join(scope, name) in store:
                return store[join(scope, name)]
        raise ConfigError(f"there is no {kind} named {name!r}. {suggest(name, store)}")


class _Place(NamedTuple):
    namespace: Namespace
    scope: VariableScope
    outer: Any


_default = Namespace()
_place: ContextVar[_Place | None] = ContextVar("place", default=None)


def _here() -> _Place:
    place = _place.get()
    if place is None:
        _place.set(place := _Place(_default, VariableScope(), None))
    return place


def get_namespace() -> Namespace:
    """This thread's current namespace."""
    return _here().namespace


def get_variable_scope() -> VariableScope:
    """This thread's current scope."""
    return _here().scope


def join(scope: str, name: str) -> str:
    """`name` inside `scope`; either may be empty."""
    return f"{scope}/{name}" if scope and name else scope or name


def scoped(name: str) -> str:
    """The full form of a new name in the current scope. Names that a file could not hold are refused."""
    full = join(get_variable_scope().name, str(name))
    if len(full) > 1000:
        raise ConfigError(f"the name {full[:40]!r}... is longer than 1000 characters")
    if {"", ".", ".."} & set(str(name).split("/")) or full.startswith("_nnwrap") or not full.isprintable():
        raise ConfigError(
            f"{name!r} cannot be a name: no part between slashes may be empty, '.' or '..', it may not hold "
            "control characters, and '_nnwrap' is reserved"
        )
    return full


@contextmanager
def variable_scope(name_or_scope: str | VariableScope, reuse: bool | None = None) -> Iterator[VariableScope]:
    """Prefix the names made inside. Text nests in the current scope; a scope object is absolute."""
    here = _here()
    if isinstance(name_or_scope, VariableScope):
        name, inherited = name_or_scope.name, name_or_scope.reuse
    else:
        name, inherited = scoped(name_or_scope) if name_or_scope else here.scope.name, here.scope.reuse
    token = _place.set(here._replace(scope=VariableScope(inherited if reuse is None else reuse, name)))
    try:
        yield get_variable_scope()
    finally:
        _place.reset(token)


name_scope = variable_scope


def store(kind: str, name: str, item: object) -> str:
    """Keep `item` under `name` in the current scope, in place of an earlier one. Returns the full name."""
    full = scoped(name)
    get_namespace().stores[kind][full] = item
    return full


def retrieve(kind: str, name: str) -> Any:
    """Look `name` up in the current scope, and then at the root."""
    return get_namespace().find(kind, name, (get_variable_scope().name, ""))
