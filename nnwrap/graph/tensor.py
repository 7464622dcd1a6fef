"""The graph's parts: an Op applied to Tensors is a Node, which has Tensors as its outputs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike

from nnwrap.core import dtypes, settings
from nnwrap.core.fields import Index, read
from nnwrap.errors import Error, ShapeError
from nnwrap.graph import axes, names
from nnwrap.graph.axes import Mixed, Signature
from nnwrap.graph.dims import Dim, Dims, product
from nnwrap.graph.origin import current_origin, recomputed_region

Spec = tuple[Dims, str]

OPS: dict[str, "Op"] = {}
OPERATORS: dict[str, Callable[..., Any]] = {}  # filled by nnwrap.ops, which this package cannot import
METHODS: dict[str, Callable[..., Any]] = {}  # the methods that differ from the function of their name
# Inside `nn.eager()`: what gives the value of a tensor.
evaluator: ContextVar[Callable[["Tensor"], dtypes.Array] | None] = ContextVar("evaluator", default=None)
serials = itertools.count()


@dataclass(eq=False, repr=False)
class Op:
    """One kind of computation, with all that is true of it on every backend.

    - `infer(*inputs, **attrs)` gives the output's (dims, dtype), or a list of them for several outputs.
    - `gradient(g, y, *inputs, **attrs)` gives one gradient or None per input. With several outputs, `g` and `y` are
      lists. An op that passes no gradient on says so with `no_gradient`.
    - `axes(*inputs, **attrs)` gives its axis Signature. Without one, a primitive is taken to mix every axis.
    - `decompose(*inputs, **attrs)` makes it a composite, written in simpler ops. That is its kernel on a backend
      without a fused one, and gives its gradient and its axes where it states none.
    - `batched(op, *inputs, **attrs)` gives its outputs when each input has one more leading axis. `vmap` needs that
      only where the signature keeps no axis to merge the new one into, or the attrs hold that axis's size.
    """

    name: str
    infer: Callable[..., Spec | list[Spec]]
    gradient: Callable[..., "Sequence[Tensor | None] | None"] | None = None
    decompose: Callable[..., "Tensor | Sequence[Tensor]"] | None = None
    _: KW_ONLY
    axes: Callable[..., Signature] | None = None
    batched: Callable[..., Sequence["Tensor"]] | None = None
    elementwise: bool = False  # its kernels broadcast, and can write into an input. That implies its `axes`.
    view: bool = False  # the output may share the first input's memory
    overwrites: Callable[[int], Sequence[int]] | None = None  # the inputs, of n, that a kernel writes into
    multiplications: Callable[..., int] | None = None  # for a matrix product or convolution: (y, *inputs) -> count
    random: bool = False  # each position is a draw of its own
    kernels: dict[str, Callable[..., Any]] | None = None  # a user's op carries its own, by backend
    internal: bool = False  # only one backend's rewrites make it, so no other needs a kernel

    def __post_init__(self) -> None:
        if self.elementwise:
            self.axes = axes.elementwise
        if self.kernels is None and not self.internal:
            OPS[self.name] = self

    def apply(self, *inputs: "Tensor", **attrs: object) -> tuple["Tensor", ...]:
        """Add a node to the graph, and return all its outputs."""
        return Node(self, inputs, attrs).outputs

    def __call__(self, *inputs: "Tensor", **attrs: Any) -> "Tensor":
        """Add a node to the graph, and return its first output."""
        return Node(self, inputs, attrs).outputs[0]


class Factored(Protocol):
    """A matrix that need not be worked out to be used, such as a quantized one or a sum with a low-rank one."""

    def product(self, x: "Tensor", transposed: bool) -> "Tensor":
        """The matrix `x` times it, or times its transpose."""

    def rows(self, index: "Tensor") -> "Tensor":
        """Its rows at checked indices."""


class Node:
    """One use of an op. It never changes once made."""

    __slots__ = ("attrs", "inputs", "op", "origin", "outputs", "region", "several")

    def __init__(self, op: Op, inputs: tuple["Tensor", ...], attrs: dict[str, Any]) -> None:
        self.op, self.inputs, self.attrs, self.origin = op, inputs, attrs, current_origin()
        self.region = recomputed_region.get()
        try:
            specs = op.infer(*inputs, **attrs)
        except ShapeError as error:
            raise ShapeError(f"{op.name}: {error.args[0]}") from None
        self.several = isinstance(specs, list)
        each = specs if isinstance(specs, list) else [specs]
        self.outputs = tuple([Tensor(dims, dtype, self) for dims, dtype in each])

    def signature(self) -> Signature:
        """How its axes map, as its op states that. For a composite that states nothing, see `transforms.flows`."""
        if self.op.axes:
            return self.op.axes(*self.inputs, **self.attrs)
        inputs, outputs = ([[Mixed()] * x.n_dim for x in side] for side in (self.inputs, self.outputs))
        return Signature(inputs, outputs, sizes=tuple(self.attrs.values()))


_SAME_NAME = "add subtract multiply divide floor_divide remainder power matmul less less_equal greater greater_equal"
_OPERATOR_UFUNCS = {name: name for name in _SAME_NAME.split()}
_OPERATOR_UFUNCS |= {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor")}


def _operator(name: str, swapped: bool = False) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", *others: object) -> Any:
        return OPERATORS[name](*others, self) if swapped else OPERATORS[name](self, *others)

    return method


def _method(name: str) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", *args: object, **kwargs: object) -> Any:
        kwargs = {key: value for key, value in kwargs.items() if value is not None}  # `np.sum(x)` passes out=None
        return (METHODS.get(name) or OPERATORS[name])(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


class Tensor:
    """A value in the graph. It has a shape and a dtype, but no numbers until a Session runs it.

    `dims` is `shape` with a symbol in place of each None; ops accept these wherever they take a size.
    `==` compares identity, so that tensors can be dict keys: use `ops.equal` for values.

    It has these of NumPy's methods: all, any, argmax, argmin, astype, clip, cumprod, cumsum, diagonal, dot, flatten,
    max, mean, min, prod, ravel, repeat, reshape, round, squeeze, std, sum, swapaxes, take, trace, transpose and var.
    """

    name: str | None = None
    mean_of: "Tensor | None" = None  # for a loss: the number of rows or positions that it is the mean of
    factored: "Factored | None" = None  # if it is a weight that is better used in the form that it is stored in

    def __init__(self, dims: Dims, dtype: str, node: Node | None = None) -> None:
        self.dims, self.dtype, self.node, self.serial = dims, dtype, node, next(serials)
        self.evaluator: Callable[[Tensor], dtypes.Array] | None = evaluator.get()
        for x in node.inputs if node and not self.evaluator else ():  # what is computed from a value has one too
            self.evaluator = self.evaluator or (x.evaluator if x.node else None)

    @property
    def spec(self) -> Spec:
        """The dims and the dtype."""
        return self.dims, self.dtype

    @property
    def trainable(self) -> bool:
        """Whether optimizers change it, which only a Variable can be."""
        return False

    @property
    def op(self) -> Op | None:
        """The op that computes this, or None for an input or a variable."""
        return self.node.op if self.node else None

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis, with None for one that is unknown."""
        return tuple([None if isinstance(size, Dim) else size for size in self.dims])

    @property
    def n_dim(self) -> int:
        """The number of axes."""
        return len(self.dims)

    @property
    def ndim(self) -> int:
        """The same as `n_dim`."""
        return len(self.dims)

    @property
    def T(self) -> "Tensor":
        """The axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> "Tensor":
        """The last two axes exchanged."""
        return OPERATORS["matrix_transpose"](self)  # type: ignore[no-any-return]

    @property
    def size(self) -> int | None:
        """The number of elements, if it is known."""
        total = product(self.dims)
        return None if isinstance(total, Dim) else total

    @property
    def n_bytes(self) -> int:
        """How much memory its value takes, or 0 if that is not known."""
        return (self.size or 0) * dtypes.to_numpy(self.dtype).itemsize

    def register(self, name: str) -> Self:
        """Name this tensor in the current scope, for `get_tensor`."""
        full = names.store("tensor", name, self)
        self.name = full if self.node else self.name or full
        return self

    def numpy(self) -> dtypes.Array:
        """Its value, if it is made or looked at inside `nn.eager()` or `net.trace`."""
        if (evaluate := (self.node and self.evaluator) or evaluator.get() or self.evaluator) is None:
            raise ShapeError(
                f"{self} has no value until a Session runs it, so NumPy cannot take it. Compute with nn.ops. To look "
                "at values, print it inside nn.eager() or net.trace."
            )
        return evaluate(self)

    def item(self) -> Any:
        """The one value of `numpy()`, as a Python number."""
        return self.numpy().item()

    def tolist(self) -> Any:
        """The values of `numpy()`, as nested lists."""
        return self.numpy().tolist()

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> Any:
        """`array + tensor` comes here, and is an op. NumPy's other functions need a value."""
        if ufunc.__name__ in _OPERATOR_UFUNCS and method == "__call__":
            if options:
                raise ShapeError(f"an array cannot hold the result of an op on {self}. Write a = a + x, not a += x.")
            return OPERATORS[_OPERATOR_UFUNCS[ufunc.__name__]](*operands)
        if ufunc in (np.equal, np.not_equal):
            return self == np.zeros(())  # which says what to use
        return getattr(ufunc, method)(*(x.numpy() if isinstance(x, Tensor) else x for x in operands), **options)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> dtypes.Array:
        return np.asarray(self.numpy(), dtype)

    all, any, argmax, argmin = _method("all"), _method("any"), _method("argmax"), _method("argmin")
    astype, clip, cumprod, cumsum = _method("astype"), _method("clip"), _method("cumprod"), _method("cumsum")
    diagonal, dot, flatten, max = _method("diagonal"), _method("dot"), _method("flatten"), _method("max")
    mean, min, prod, ravel = _method("mean"), _method("min"), _method("prod"), _method("ravel")
    repeat, reshape, round, std = _method("repeat"), _method("reshape"), _method("round"), _method("std")
    squeeze, sum, swapaxes, take = _method("squeeze"), _method("sum"), _method("swapaxes"), _method("take")
    trace, transpose, var = _method("trace"), _method("transpose"), _method("var")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("modulo"), _operator("modulo", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", True)
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("logical_not")
    __xor__, __rxor__, __pos__ = _operator("logical_xor"), _operator("logical_xor", True), _operator("positive")
    __getitem__ = _operator("index")

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | np.generic | np.ndarray):  # a silent False would pass for a mask
            raise ShapeError(f"== and != do not compare the values of {self}. Use ops.equal or ops.not_equal.")
        return self is other

    def __iter__(self) -> Iterator["Tensor"]:
        if not self.dims or isinstance(self.dims[0], Dim):
            raise ShapeError(f"cannot iterate over {self}: its length is not known. Use ops.scan.")
        return (self[i] for i in range(self.dims[0]))

    def __bool__(self) -> bool:
        reason = "has no value yet" if self.evaluator is None else "would have no value in a compiled run"
        raise ShapeError(f"{self} {reason}, so `if`, `and` and `or` cannot test it. Use ops.where.")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        name = f"{self.name!r}, " if self.name else ""
        return f"{type(self).__name__}({name}shape={self.shape}, dtype={self.dtype}{self._shown_value()})"

    def _shown_value(self) -> str:
        if (evaluator.get() or self.evaluator) is None:
            return ""
        try:
            text = np.array2string(self.numpy(), separator=", ")
        except Error as error:
            return f", no value: {error}" if error.args else ""
        return ", value=" + ("\n" if "\n" in text else "") + text


class Input(Tensor):
    """A value that each run feeds. None in `shape` is a size that may differ from run to run.

    With `padding_id`, it is (batch, time) token ids, in which that id fills the end of a short row. Every layer that
    takes a `mask`, and is given none, then leaves those positions out. With a `default`, a Network may be given no
    value for it, and fills it with that number in the shape of the model's first input.
    """

    def __init__(
        self,
        shape: Sequence[object],
        name: str | None = None,
        dtype: DTypeLike | None = None,
        padding_id: int | None = None,
        default: int | None = None,
    ) -> None:
        if not isinstance(shape, Iterable):
            raise ShapeError(f"an input's shape must be a tuple such as (None, 4), got {shape!r}")
        self.name = None if name is None else names.scoped(name)
        sizes = read([None if isinstance(n, Dim) else n for n in shape], list[Index | None], "shape")
        owner = self.name or f"Input{tuple(sizes)}"
        dims = [
            given if isinstance(given, Dim) else Dim.unknown(owner) if size is None else size
            for given, size in zip(shape, sizes, strict=True)
        ]
        super().__init__(tuple(dims), dtypes.name_of(dtype or settings.get_dtype()))
        self.padding_id: int | None = read(padding_id, int | None, "padding_id")
        self.default: int | None = read(default, int | None, "default")
        if padding_id is not None and (self.n_dim != 2 or self.dtype not in dtypes.INTEGERS):
            raise ShapeError(f"padding_id is for integer ids of shape (batch, time), got {self.dtype} {self.shape}")
        if name is not None:
            names.store("input", name, self)
        if padding_id is not None:
            names.get_namespace().padded.append(self)


def get_tensor(name: str) -> Tensor:
    """The tensor of that name, in the current scope or else at the root."""
    return names.retrieve("tensor", name)  # type: ignore[no-any-return]


def get_input(name: str) -> Input:
    """The input of that name, in the current scope or else at the root."""
    return names.retrieve("input", name)  # type: ignore[no-any-return]
