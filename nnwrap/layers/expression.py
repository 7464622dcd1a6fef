"""The Anonymous layer: a formula that is parsed and interpreted, never evaluated as Python."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from nnwrap import ops
from nnwrap.errors import ConfigError, Error, suggest
from nnwrap.graph import Dim, Tensor
from nnwrap.graph.tensor import METHODS
from nnwrap.layers.layer import Layer
from nnwrap.ops.random import NormalRandom, UniformRandom

MOST_CHARACTERS = 1000
_MODULES = {"linalg": ops.linalg, "fft": ops.fft}
_METHODS = {name for name in vars(Tensor) if name in METHODS or name in ops.__all__} - {"size"}
_NOT_FORMULAS = {
    *("assertion", "assign_rows", "build_sync_op", "group", "reset_rows", "custom", "compute_gradient"),
    *("by_mode", "cond", "scan", "while_loop", "clip_grads_by_norm", "clip_grads_by_global_norm"),
    *("vmap", "recompute", "linalg", "fft"),
}
_FUNCTIONS = {name: getattr(ops, name) for name in ops.__all__ if name not in _NOT_FORMULAS}
_FUNCTIONS |= {f"{key}.{name}": getattr(part, name) for key, part in _MODULES.items() for name in part.__all__}
_FUNCTIONS |= {"NormalRandom": NormalRandom, "UniformRandom": UniformRandom}
_ATTRIBUTES = {"shape": "dims", "dims": "dims", "dtype": "dtype", "n_dim": "n_dim", "size": "size", "name": "name"}
_ATTRIBUTES |= {name: name for name in ("T", "mT", "ndim")}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.USub: operator.neg, ast.Invert: operator.invert,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: ops.equal, ast.NotEq: ops.not_equal, ast.UAdd: lambda x: x,
}  # fmt: skip


def _arithmetic(op: ast.AST, *values: Any) -> Any:
    function = _OPERATORS.get(type(op))
    joining = function is operator.add and all(isinstance(value, tuple) for value in values)
    if function is None or not (joining or all(not isinstance(v, str | list | tuple | dict) for v in values)):
        raise ConfigError("arithmetic works on tensors and numbers, with + - * / // % ** @ & | ~ and comparisons")
    if function is operator.pow and all(isinstance(value, int) for value in values):
        float(values[0]) ** values[1]  # overflows at once, where whole numbers would grow without end
    if function is operator.truediv and any(isinstance(value, Dim) for value in values):
        function = ops.divide
    return function(*values)


def _value(node: ast.AST, x: object) -> Any:
    match node:
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.Constant(value=value) if value is ...:
            return value
        case ast.Name(id="x"):
            return x
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(_value(item, x) for item in items)
        case ast.UnaryOp(op=op, operand=operand):
            return _arithmetic(op, _value(operand, x))
        case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]):
            return _arithmetic(op, _value(a, x), _value(b, x))
        case ast.Slice(lower=lower, upper=upper, step=step):
            return slice(*(part and _value(part, x) for part in (lower, upper, step)))
        case ast.Subscript(value=container, slice=key):
            return _item(_value(container, x), _value(key, x))
        case ast.Attribute(value=owner, attr=name) if name in _ATTRIBUTES:
            return getattr(_tensor(_value(owner, x)), _ATTRIBUTES[name])
        case ast.Call(func=callee, args=args, keywords=keywords) if all(word.arg for word in keywords):
            options = {str(word.arg): _value(word.value, x) for word in keywords}
            return _function(callee, x)(*(_value(arg, x) for arg in args), **options)
        case ast.Name(id=name):
            raise ConfigError(f"unknown name {name!r}. The input is x; several inputs are x[0] or x['name'].")
    raise ConfigError(f"`{ast.unparse(node)}` is not allowed in an expression. Use a function of nn.ops.")


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict) and key not in container:
        raise ConfigError(f"there is no input {key!r}. {suggest(key, container)}")
    if isinstance(key, str) and not isinstance(container, dict):
        raise ConfigError(f"x[{key!r}] needs named inputs, as in `input: {{{key}: ...}}`")
    return container[key]


def _tensor(value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise ConfigError(f"expected a tensor, got {value!r}")
    return value


def _function(callee: ast.AST, x: object) -> Any:
    if isinstance(callee, ast.Attribute) and callee.attr in _METHODS and ast.unparse(callee.value) not in _MODULES:
        return getattr(_tensor(_value(callee.value, x)), callee.attr)
    if (name := ast.unparse(callee)) not in _FUNCTIONS:
        raise ConfigError(f"unknown function {name!r}. {suggest(name, _FUNCTIONS)}")
    return _FUNCTIONS[name]


class Anonymous(Layer):
    """A formula of the input `x`, such as `x[0] + exp(x[1]) * NormalRandom()`, using the functions of `nn.ops`."""

    exp: str

    def setup(self) -> None:
        """Parse the formula."""
        if len(self.exp) > MOST_CHARACTERS:
            raise ConfigError(f"an expression may have {MOST_CHARACTERS} characters at most")
        try:
            self._tree = ast.parse(f"({self.exp.strip()}\n)", mode="eval").body
        except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
            raise ConfigError(f"cannot read the expression {self.exp!r}: {getattr(error, 'msg', error)}") from None

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """The formula's value. One input is `x`; several are `x[0]`, `x[1]` or `x["name"]`."""
        if args and kwargs:
            raise ConfigError("give its inputs as a list or by name, not both")
        try:
            return _value(self._tree, kwargs or (args[0] if len(args) == 1 else args))
        except Error:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RecursionError) as error:
            raise ConfigError(f"in the expression {self.exp!r}: {type(error).__name__}: {error}") from None
