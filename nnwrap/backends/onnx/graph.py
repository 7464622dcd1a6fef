"""An ONNX graph under construction: nodes, constants, and sizes that are known only at run time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nnwrap.core.dtypes import Array, to_numpy
from nnwrap.core.extras import optional
from nnwrap.graph import Dim, Size, Tensor
from nnwrap.graph.dims import Symbol

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

OPSET, IR_VERSION = 20, 9


def _operator(op_type: str, swapped: bool = False) -> Callable[["Value", "Value | float"], "Value"]:
    def method(self: "Value", other: "Value | float") -> "Value":
        operands = (other, self) if swapped else (self, other)
        return self.graph.op(op_type, *operands)

    return method


@dataclass(eq=False)
class Value:
    """A named value in the graph. Arithmetic on it adds nodes."""

    graph: "Graph"
    name: str
    dtype: str

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)

    def cast(self, dtype: str) -> "Value":
        """The value in another dtype."""
        return self if dtype == self.dtype else self.graph.op("Cast", self, dtype=dtype, to=self.graph.code(dtype))


class Graph:
    """The nodes so far, in order. Constants and sizes live in the outermost graph, where a loop's body sees them."""

    def __init__(self) -> None:
        self.onnx = optional("onnx")
        self.outermost: list[NodeProto] = []
        self.nodes = self.outermost
        self.arrays: dict[str, Array] = {}
        self.read: set[str] = set()  # the names that some node takes
        self.used: set[Tensor] = set()  # the lowered tensors that something needs
        self.symbols: dict[Symbol, tuple[Value, int]] = {}  # the input and the axis that each is read from
        self.scope = ""  # the layer being written, for the names
        self._counts: dict[str, int] = {}
        self._cache: dict[Hashable, Value] = {}

    def code(self, dtype: str) -> int:
        """A dtype as a member of `TensorProto.DataType`."""
        return int(self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype) if dtype == "uint64" else to_numpy(dtype)))

    def value(self, name: str, dtype: str) -> Value:
        """A new value, named as asked if that name is free."""
        unique = name
        while unique in self._counts:
            self._counts[name] += 1
            unique = f"{name}_{self._counts[name]}"
        self._counts[unique] = 0
        return Value(self, unique, dtype)

    def declared(self, value: Value, shape: Sequence[int | str | None]) -> "ValueInfoProto":
        """The entry of a value among a graph's inputs or outputs. A size may be a name, or None if unknown."""
        info: ValueInfoProto = self.onnx.helper.make_tensor_value_info(value.name, self.code(value.dtype), shape)
        return info

    def model(self, graph: "GraphProto", **facts: str) -> "ModelProto":
        """A finished graph as a model, in the version of ONNX that the kernels are written for."""
        opsets = [self.onnx.helper.make_opsetid("", OPSET)]
        model: ModelProto = self.onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, **facts)
        return model

    def constant(self, array: Array, name: str | None = None) -> Value:
        """A fixed value. Those with one name are stored once, and so are equal small ones without."""
        key: Hashable
        if name:
            key = name
        elif array.size <= 64:
            key = array.dtype, array.shape, array.tobytes()
        else:
            key = object()  # equal to no other
        if key not in self._cache:
            self._cache[key] = self.value(name or "constant", array.dtype.name)
            self.arrays[self._cache[key].name] = array
        return self._cache[key]

    def node(self, op_type: str, inputs: Sequence[Value], outputs: Sequence[Value], **attrs: object) -> list[Value]:
        """Add a node, and return its outputs."""
        input_names = [x.name for x in inputs]
        output_names = [y.name for y in outputs]
        self.read.update(input_names)
        self.nodes.append(self.onnx.helper.make_node(op_type, input_names, output_names, output_names[0], **attrs))
        return list(outputs)

    def op(
        self, op_type: str, *inputs: Value | float | Sequence[Size], dtype: str | None = None, **attrs: object
    ) -> Value:
        """Add a node with one output, and return that.

        A list or tuple among the inputs becomes an int64 vector of sizes. A number takes the dtype of the values
        beside it, and so does the output unless `dtype` is given.
        """
        dtypes = [x.dtype for x in inputs if isinstance(x, Value)]
        numeric = [each for each in dtypes if each != "bool"]  # a Where takes the dtype of its choices
        common = (numeric or dtypes or ["int64"])[0]
        values = [self.sizes(x) if isinstance(x, list | tuple) else self._operand(x, common) for x in inputs]
        return self.node(op_type, values, [self.result(op_type, dtype or common)], **attrs)[0]

    def result(self, op_type: str, dtype: str) -> Value:
        """A new value for the output of a node."""
        return self.value(f"{self.scope}/{op_type}".lstrip("/"), dtype)

    def _operand(self, x: Value | float | Sequence[Size], dtype: str) -> Value:
        return x if isinstance(x, Value) else self.constant(np.array(x, dtype))

    @contextmanager
    def into(self, nodes: list["NodeProto"]) -> Iterator[None]:
        """Append the nodes that the block adds to `nodes` instead, such as those of a loop's body."""
        outer, self.nodes = self.nodes, nodes
        yield
        self.nodes = outer

    def pad(self, x: Value, padding: Sequence[tuple[Size, Size]], value: float = 0) -> Value:
        """`x` with a margin before and after each axis."""
        return self.op("Pad", x, [pair[side] for side in range(2) for pair in padding], value)

    def floor_divide(self, a: Value | int, b: Value | int) -> Value:
        """`a // b` for sizes. ONNX's Div rounds towards zero."""
        return self.op("Div", a - self.op("Mod", a, b), b)

    def size(self, size: Size) -> Value:
        """A size as an int64 scalar."""
        if not isinstance(size, Dim):
            return self._operand(size, "int64")
        if size not in self._cache:
            calls = {"quotient": self._quotient, "larger": lambda a, b: self.op("Max", a, b)}
            with self.into(self.outermost):
                self._cache[size] = self._symbol(size.symbol) if size.symbol else size.evaluate(self._symbol, calls)
        return self._cache[size]

    def _quotient(self, a: Value | int, b: Value | int) -> Value:
        if isinstance(b, Value):  # a quotient of sizes is 0 when the divisor is
            zero = self.op("Equal", b, 0, dtype="bool")
            return self.op("Where", zero, self.size(0), self.floor_divide(a, self.op("Where", zero, 1, b)))
        return self.floor_divide(a, b)

    def _symbol(self, symbol: Symbol) -> Value:
        if symbol not in self._cache:
            source, axis = self.symbols[symbol]
            self._cache[symbol] = self.op("Gather", self.op("Shape", source, dtype="int64"), axis)
        return self._cache[symbol]

    def sizes(self, sizes: Sequence[Size]) -> Value:
        """Sizes as an int64 vector."""
        key = tuple(sizes)
        if not any(isinstance(size, Dim) for size in key):
            return self._operand(key, "int64")
        if key not in self._cache:
            with self.into(self.outermost):
                if len(key) == 1:
                    self._cache[key] = self.op("Unsqueeze", self.size(key[0]), [0])
                else:
                    self._cache[key] = self.op("Concat", *([size] for size in key), axis=0)
        return self._cache[key]
