"""The programs of one request. Each call gets one for its exact shapes, one with open sizes, or a padded one."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from nnwrap.backends.base import Backend, Runner
from nnwrap.backends.custom import has_custom_op
from nnwrap.compiler import Program, make_program
from nnwrap.compiler.lowering import HostCheck
from nnwrap.compiler.padding import OpenRequest
from nnwrap.errors import Error
from nnwrap.graph import Dim, Dims
from nnwrap.graph.dims import Binding, Symbol, symbols_in
from nnwrap.graph.walk import ordered
from nnwrap.session.cache import Cache
from nnwrap.session.padding import Shape, on_true_sizes
from nnwrap.session.sizes import Groups, SizeHistory, bucket_of
from nnwrap.session.store import VariableStore
from nnwrap.transforms.padding import Bucket, NotPaddableError, padded_request
from nnwrap.transforms.request import Request
from nnwrap.transforms.shape_rules import ShapeRules

_BYTES_PER_NODE, _BYTES_PER_KERNEL = 1500, 200
_WARNING_COMPILATIONS = 8
_NO_SIZES = Binding({})


class Prepared:
    """What a call on feeds of some shapes needs. It is compiled when `run` is first asked for."""

    def __init__(
        self,
        program: Program,
        compile: Callable[[], Runner],
        host_checks: Sequence[HostCheck] | None = None,
        sizes: Binding = _NO_SIZES,
    ) -> None:
        self.program, self._compile, self.sizes = program, compile, sizes
        self.host_checks = [check.at(sizes) for check in host_checks] if host_checks else program.host_checks

    @cached_property
    def run(self) -> Runner:
        """Runs the program on the variables, the feeds and then the random keys."""
        return self._compile()


class _Padded(NamedTuple):
    """The program of one bucket."""

    prepared: Prepared
    bucket: Bucket
    request: Request
    rules: ShapeRules


class _Open:
    """A program with open sizes, on the store's own backend or on its stand-in."""

    def __init__(self, program: Program, store: VariableStore, backend: Backend[Any]) -> None:
        self.program, self._store, self._backend = program, store, backend

    @cached_property
    def _runner_for(self) -> Callable[[Binding], Runner]:
        self._store.initialize(self.program.written + self.program.read)
        return self._backend.open_runner(self.program)

    def runner(self, sizes: Binding) -> Runner:
        run, store, read = self._runner_for(sizes), self._store, self.program.read
        return run if self._backend is store.backend else lambda state, feeds: run(store.on_host(read), feeds)


class _Call(NamedTuple):
    """A call of a program that other sizes share, whose key in the cache is `uses`.

    If a stand-in runs it, `awaited` is the key of the padded program that is not compiled yet.
    """

    prepared: Prepared
    groups: Groups
    uses: Hashable
    awaited: Hashable = None


def _require(rules: ShapeRules | None, sizes: Binding) -> None:
    if objection := rules and rules.objection(sizes):
        raise NotPaddableError(objection)


class Programs:
    """Chooses, compiles and keeps the programs of a request. Hold the store's lock to use it."""

    def __init__(self, store: VariableStore, request: Request, history: SizeHistory) -> None:
        self.store, self.request, self.history = store, request, history
        self.places: dict[Symbol, tuple[int, int]] = {}  # the feed and the axis that each unknown size is read from
        for i, feed in enumerate(request.feeds):
            for axis, size in enumerate(feed.dims):
                if isinstance(size, Dim) and size.symbol:
                    self.places.setdefault(size.symbol, (i, axis))
        self.keeps_sizes_open = store.backend.keeps_sizes_open()
        with store.lock:
            self._exact: Cache[Prepared] = Cache(store.program_budget)
            self._shared: Cache[Any] = Cache(store.program_budget)
            self._calls: Cache[_Call] = Cache(store.call_budget)
            self._repeats: Cache[int] = Cache(store.call_budget)
        self._symbols = [Symbol(symbol.owner) for symbol in self.places]  # one for each group of equal sizes
        self._runs_left: dict[Hashable, int] = {}  # for the stand-in, before each padded program is compiled
        self._made: set[Hashable] = set()
        self._n_recompiled = 0

    @cached_property
    def _stand_in(self) -> Backend[Any] | None:
        request = self.request
        if request.writes or request.training or has_custom_op(ordered([*request.outputs, *request.checks])):
            return None
        return self.store.backend.stand_in()

    def decide_by(self, history: SizeHistory) -> None:
        """Have this history, and nothing else, decide how each call is computed."""
        self.history, self._stand_in = history, None

    def for_shapes(self, key: tuple[Any, ...]) -> Prepared:
        """What runs a call. `key` is its number of repeats or None, and then the shape of each feed in one run."""
        if prepared := self._exact.get(key):
            return prepared
        repeats, *shapes = key
        if (call := self._calls.get(key)) is None:
            self.request.sizes(shapes)  # refuses feeds that do not fit
        values = [shapes[i][axis] for i, axis in self.places.values()]
        if self.store.backend.opens_every_size:
            groups: Groups | None = tuple(range(len(values))) or None
        else:
            groups = self.history.add(values, repeats or 1)
        if groups is None:
            return self._exact.put(key, *self.compiled(self.request, shapes, repeats, self.store.debug))
        if call is None or call.groups != groups or (call.awaited and not self._runs_left[call.awaited]):
            call = self._shared_call(shapes, repeats, values, groups)
            self._calls.put(key, call, (len(call.prepared.program.block.steps) + 20) * _BYTES_PER_KERNEL)
        self._shared.get(call.uses)  # which counts as its use
        if call.awaited:
            self._runs_left[call.awaited] -= 1
        return call.prepared

    def useful_repeats(self, shapes: tuple[Shape, ...]) -> int:
        """How many runs on feeds of these shapes are worth making in one call."""
        if self.keeps_sizes_open:
            return 1
        if (count := self._repeats.get(shapes)) is None:
            program = make_program(self.request, shapes, self.store.backend, self.store.debug)
            by_run = any(check.path for check in program.host_checks)  # such a check is made run by run anyway
            count = self._repeats.put(
                shapes, 1 if by_run else self.store.backend.steps_per_call(program), _BYTES_PER_NODE
            )
        return count

    def compiled(
        self, request: Request, shapes: Sequence[Shape], repeats: int | None, debug: bool
    ) -> tuple[Prepared, int]:
        """A request's program for just these shapes, and about how many bytes that holds."""
        store, backend = self.store, self.store.backend
        chained = not backend.eager and (repeats is not None or backend.gpu is not None)
        program = make_program(request, shapes, backend, debug, chained)

        def compile() -> Runner:
            store.initialize(program.written + program.read)
            return backend.runner(program, repeats)

        return Prepared(program, compile), backend.memory(program)

    def _kept[Made](self, key: Hashable, make: Callable[[], tuple[Made, int]]) -> Made:
        """What `make` gives beside its memory, made once. So is the reason why it cannot be made, which is raised."""
        if (item := self._shared.get(key)) is None:
            if key in self._made:
                megabytes = self.store.program_budget.limit // 10**6
                self._recompiled(f"its programs need more memory than NNWRAP_PROGRAM_MEMORY_MB, which is {megabytes}")
            self._made.add(key)
            try:
                item = self._shared.put(key, *make())
            except (NotPaddableError, Error) as error:
                item = self._shared.put(key, str(error), _BYTES_PER_NODE)
        if isinstance(item, str):
            raise NotPaddableError(item)
        return item  # type: ignore[no-any-return]

    def _shared_call(self, shapes: Sequence[Shape], repeats: int | None, values: list[int], groups: Groups) -> _Call:
        sizes = Binding({self._symbols[first]: values[first] for first in groups if first is not None})
        pairs = zip(self.places, values, groups, strict=True)
        known = Binding({old: n if first is None else Dim.of(self._symbols[first]) for old, n, first in pairs})
        open_shapes = tuple(
            tuple(known(size) if symbols_in(size) <= known.values.keys() else n for size, n in zip(*pair, strict=True))
            for pair in zip((x.dims for x in self.request.feeds), shapes, strict=True)
        )
        rows = symbols_in(tuple(dims[:1] for dims in open_shapes))
        ranges = {
            symbol: bucket_of(sizes(n), symbol in rows, len(sizes.values) == 1) for symbol, n in sizes.values.items()
        }
        try:
            if self.keeps_sizes_open:
                return self._open_call(self.store.backend, open_shapes, sizes, groups)
            key = "padded", open_shapes, repeats, *ranges.values()
            if self._stand_in and not repeats and self._runs_left.get(key) != 0:
                call = self._open_call(self._stand_in, open_shapes, sizes, groups)
                if key not in self._runs_left:
                    self._runs_left[key] = self.store.backend.runs_before_compiling(call.prepared.program, sizes)
                if self._runs_left[key]:
                    return call._replace(awaited=key)
            return _Call(self._padded_call(key, open_shapes, sizes, ranges, repeats), groups, key)
        except NotPaddableError as error:
            cause = str(error)
        own = "exact", repeats, *shapes
        return _Call(self._shared.get(own) or self._unshared(own, shapes, repeats, cause), groups, own)

    def _unshared(self, key: Hashable, shapes: Sequence[Shape], repeats: int | None, cause: str) -> Prepared:
        """An exact program for sizes that no shared one is proved right for. If they are wrong, this says why."""
        prepared, memory = self.compiled(self.request, shapes, repeats, self.store.debug)
        self._recompiled(cause)
        self._shared.put(key, prepared, memory)
        return prepared

    def _recompiled(self, cause: str) -> None:
        self._n_recompiled += 1
        if self._n_recompiled == _WARNING_COMPILATIONS:
            warnings.warn(f"this model is compiled again and again as its sizes vary, because {cause}", stacklevel=1)

    def _open_call(self, backend: Backend[Any], shapes: tuple[Dims, ...], sizes: Binding, groups: Groups) -> _Call:
        def make() -> tuple[_Open, int]:
            program = make_program(self.request, shapes, backend, self.store.debug)
            return _Open(program, self.store, backend), backend.memory(program)

        shared = self._kept(key := ("open", shapes), make)
        program = shared.program
        _require(program.rules, sizes)
        return _Call(Prepared(program, partial(shared.runner, sizes), program.host_checks, sizes), groups, key)

    def _padded_call(
        self, key: Hashable, shapes: tuple[Dims, ...], sizes: Binding, ranges: dict[Symbol, range], repeats: int | None
    ) -> Prepared:
        def make_open() -> tuple[OpenRequest, int]:
            made = OpenRequest(self.request, shapes, self.store.debug)
            return made, made.n_nodes * _BYTES_PER_NODE

        def make_padded() -> tuple[_Padded, int]:
            self.store.copies.clear()  # the stand-in may need them no longer
            request = padded_request(opened.request, bucket := Bucket(ranges), rules := ShapeRules())
            prepared, memory = self.compiled(request, [x.shape for x in request.feeds], repeats, debug=False)
            return _Padded(prepared, bucket, request, rules), memory

        opened = self._kept(("request", shapes), make_open)
        _require(opened.rules, sizes)
        if 0 in sizes.values.values():
            raise NotPaddableError("an input is empty")
        shared, bucket, request, rules = self._kept(key, make_padded)
        _require(rules, sizes)
        stacked = (repeats,) if repeats else ()
        feeds = [(*stacked, *x.shape) for x in request.feeds[:-1]]
        outputs = [(*stacked, *sizes(y.dims)) for y in opened.request.outputs]
        true = np.tile(np.array(sizes(tuple(bucket.fed)), np.int64), (*stacked, 1))
        return Prepared(
            shared.program, lambda: on_true_sizes(shared.run, feeds, true, outputs), opened.host_checks, sizes
        )
