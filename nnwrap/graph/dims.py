"""Sizes that are unknown until a call: symbols, and arithmetic on them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nnwrap.errors import ShapeError

_CALLS: dict[str, Callable[[Any, Any], Any]] = {}


class Symbol:
    """One unknown size, such as the batch size of an input."""

    def __init__(self, owner: str) -> None:
        self.owner = owner


# A factor is a Symbol, or (name, a, b) for a quotient, maximum or minimum that does not simplify.
Terms = Mapping[tuple[Any, ...], int]


class Dim:
    """A polynomial in unknown sizes. It does arithmetic like an int, and becomes one when all cancels."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @staticmethod
    def unknown(owner: str) -> "Dim":
        """A new symbol. `owner` names its input in errors."""
        return Dim.of(Symbol(owner))

    @staticmethod
    def of(symbol: Symbol) -> "Dim":
        """A symbol as a size."""
        return Dim({(symbol,): 1})

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if this is nothing more than one."""
        symbols = self.symbols()
        return symbols.pop() if len(symbols) == 1 and self.terms == {(*symbols,): 1} else None

    def symbols(self) -> set[Symbol]:
        """Every symbol that the value depends on."""
        found: set[Symbol] = set()
        for factor in (factor for factors in self.terms for factor in factors):
            found |= {factor} if isinstance(factor, Symbol) else symbols_in(factor)
        return found

    def evaluate(self, value_of: Callable[[Symbol], Any], calls: Mapping[str, Any] = _CALLS) -> Any:
        """The value, given that of each symbol."""
        total: Any = 0
        for factors, term in self.terms.items():
            for factor in factors:
                if isinstance(factor, Symbol):
                    term = value_of(factor) * term
                else:
                    operands = [x.evaluate(value_of, calls) if isinstance(x, Dim) else x for x in factor[1:]]
                    term = calls[factor[0]](*operands) * term
            total = term + total
        return total

    def __add__(self, other: "Size") -> "Size":
        if not isinstance(other, int | Dim):
            return NotImplemented
        return _summed([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: "Size") -> "Size":
        if not isinstance(other, int | Dim):
            return NotImplemented
        return _summed((a + b, m * n) for a, m in self.terms.items() for b, n in _terms(other).items())

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        if not isinstance(other, int | Dim):
            return NotImplemented
        if len(_terms(other)) == 1:
            [(divisor, n)] = _terms(other).items()
            if n and all(m % n == 0 and Counter(divisor) <= Counter(a) for a, m in self.terms.items()):
                rest = [((Counter(a) - Counter(divisor)).elements(), m // n) for a, m in self.terms.items()]
                return _summed(rest)
        return Dim({(("quotient", self, other),): 1})

    def __rfloordiv__(self, other: int) -> "Size":
        return Dim({(("quotient", other, self),): 1}) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other if isinstance(other, int | Dim) else NotImplemented

    def __rmod__(self, other: int) -> "Size":
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return "None"


Size = int | Dim
Dims = tuple[Size, ...]


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Dim) else {(): size}


def _summed(terms: Iterable[tuple[Iterable[Any], int]]) -> Size:
    total: Counter[tuple[Any, ...]] = Counter()
    for factors, n in terms:
        total[tuple(sorted(factors, key=hash))] += n
    kept = {factors: n for factors, n in total.items() if n}
    return Dim(kept) if any(kept) else total[()]


def _plainly_at_least(a: Size, b: Size) -> bool:
    terms = _terms(a - b).items()
    return all(n >= 0 and all(isinstance(factor, Symbol) for factor in factors) for factors, n in terms)


def larger(a: Size, b: Size) -> Size:
    """The maximum of two sizes."""
    return a if _plainly_at_least(a, b) else b if _plainly_at_least(b, a) else Dim({(("larger", a, b),): 1})


def smaller(a: Size, b: Size) -> Size:
    """The minimum of two sizes."""
    return a + b - larger(a, b)


def _quotient(a: Size, b: Size) -> Size:
    return a // b if b != 0 else 0


_CALLS.update(quotient=_quotient, larger=larger)


def product(sizes: Iterable[Size]) -> Size:
    """The number of elements in a shape."""
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def symbols_in(value: object) -> set[Symbol]:
    """The symbols in a size, or in nested tuples of them."""
    if isinstance(value, tuple):
        return {symbol for item in value for symbol in symbols_in(item)}
    return value.symbols() if isinstance(value, Dim) else set()


def bound(value: object, value_of: Callable[[Symbol], Size]) -> Any:
    """A size, or nested tuples of them, with its symbols replaced."""
    if type(value) is tuple:
        return tuple([bound(item, value_of) for item in value])
    return value.evaluate(value_of) if isinstance(value, Dim) else value


class Binding:
    """A value for each of some symbols. Called on a size, or nested tuples of them, it puts those values in."""

    def __init__(self, values: Mapping[Symbol, Size]) -> None:
        self.values = values
        self._known: dict[Dim, Size] = {}

    def __call__(self, value: object) -> Any:
        """`value` with its symbols replaced."""
        if type(value) is tuple:
            return tuple([item if type(item) is int else self(item) for item in value])
        if not isinstance(value, Dim):
            return value
        if (size := self._known.get(value)) is None:
            size = self._known[value] = value.evaluate(self.values.__getitem__)
        return size

    def attrs(self, attrs: Mapping[str, object]) -> dict[str, Any]:
        """A node's attrs with their symbols replaced."""
        return {name: self(value) for name, value in attrs.items()}


def typical(value: object) -> Any:
    """Sizes with a common value for each symbol, for choices that bear on speed alone."""
    return bound(value, lambda symbol: 64)


def is_open(value: object) -> bool:
    """Whether a size, or any in nested tuples of them, is unknown."""
    return any(map(is_open, value)) if type(value) is tuple else isinstance(value, Dim)


def unify(first: Dims, *others: Dims) -> Dims:
    """The one shape that all must have. An unknown size fits any here, and is checked at the call."""
    for other in others:
        if other == first:
            continue
        pairs = list(zip(first, other, strict=False))
        if len(first) != len(other) or any(type(a) is type(b) is int and a != b for a, b in pairs):
            raise ShapeError(f"shapes {first} and {other} do not match")
        first = tuple(b if isinstance(b, int) else a for a, b in pairs)
    return first
