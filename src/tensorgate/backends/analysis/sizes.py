"""Symbolic sizes: products such as 12 x batch x length, and the arithmetic that graphs do on shapes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

MAX_SYMBOLS = 16
_symbols = count(1)  # 0 is the batch size


@dataclass(frozen=True, slots=True)
class Size:
    """A positive factor times one or more unknown sizes."""

    factor: int
    symbols: tuple[int, ...]

    def __mul__(self, other: "Dim") -> "Dim":
        factor, symbols = _parts(other)
        return _product(self.factor * factor, self.symbols + symbols)

    __rmul__ = __mul__


Dim: TypeAlias = int | Size
# One element of a small tensor. None is a value that is unknown, but the same at any batch size.
Item: TypeAlias = int | float | Size | None

BATCH = Size(1, (0,))
# Any other function of the batch size. It may pass through a shape tensor, but no rule accepts it.
LEAKED = Size(1, (0, 0))


def unknown() -> Size:
    """A new size that does not depend on the batch size."""
    return Size(1, (next(_symbols),))


def batched(item: Item) -> bool:
    return isinstance(item, Size) and item.symbols[0] == 0


def as_dim(item: Item) -> Dim:
    return item if isinstance(item, Size) or (isinstance(item, int) and item >= 0) else unknown()


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """`whole / part`, if that is a whole number for every value of the unknowns."""
    (factor, symbols), (divisor, removed) = _parts(whole), _parts(part)
    left = Counter(symbols)
    left.subtract(removed)
    if LEAKED in (whole, part) or divisor <= 0 or factor % divisor or min(left.values(), default=0) < 0:
        return None
    return _product(factor // divisor, tuple(left.elements()))


def _parts(dim: Dim) -> tuple[int, tuple[int, ...]]:
    return (dim.factor, dim.symbols) if isinstance(dim, Size) else (dim, ())


def _product(factor: int, symbols: tuple[int, ...]) -> Dim:
    if not symbols or not factor:
        return factor
    if symbols.count(0) > 1 or len(symbols) > MAX_SYMBOLS or factor >= 2**63:
        return LEAKED if 0 in symbols else unknown()
    return Size(factor, tuple(sorted(symbols)))


def opaque(*items: Item) -> Item:
    """The result of any calculation that is not followed exactly."""
    return LEAKED if any(map(batched, items)) else None


def _arithmetic(
    on_integers: Callable[[int, int], int | None], on_sizes: Callable[[Dim, Dim], Dim | None]
) -> Callable[[Item, Item], Item]:
    def calculate(a: Item, b: Item) -> Item:
        if isinstance(a, int) and isinstance(b, int):
            exact = on_integers(a, b)
            return None if exact is None or abs(exact) >= 2**31 else int(exact)  # it may have wrapped
        if isinstance(a, int | Size) and isinstance(b, int | Size) and LEAKED not in (a, b):
            result = on_sizes(a, b)
            if result is not None:
                return result
        return opaque(a, b)

    return calculate


def _least(dim: Dim) -> int:
    """Requests without rows are never merged, so the batch size is at least 1."""
    return dim if isinstance(dim, int) else int(dim == BATCH)


def _at_least(a: Dim, b: Dim, margin: int = 0) -> bool:
    return isinstance(b, int) and _least(a) >= b + margin


add = _arithmetic(lambda a, b: a + b, lambda a, b: a if b == 0 else b if a == 0 else None)
subtract = _arithmetic(lambda a, b: a - b, lambda a, b: a if b == 0 else 0 if a == b else None)
multiply = _arithmetic(lambda a, b: a * b, lambda a, b: a * b if min(_least(a), _least(b)) >= 0 else None)
divide = _arithmetic(lambda a, b: a // b if a >= 0 and b > 0 else None, quotient)
remainder = _arithmetic(lambda a, b: a % b if a >= 0 and b > 0 else None, lambda a, b: None)
maximum = _arithmetic(max, lambda a, b: a if _at_least(a, b) else b if _at_least(b, a) else None)
equal = _arithmetic(
    lambda a, b: a == b, lambda a, b: 1 if a == b else 0 if _at_least(a, b, 1) or _at_least(b, a, 1) else None
)


def absolute(item: Item) -> Item:
    return abs(item) if isinstance(item, int | float) else item


def rounded(item: Item) -> Item:
    return None if isinstance(item, float) else item


def choose(condition: Item, a: Item, b: Item) -> Item:
    return (a if condition else b) if isinstance(condition, int) else opaque(condition, a, b)


def convert(item: Item, to: str) -> Item:
    """`item` after a cast. Only 32- and 64-bit integers are sure to hold a size."""
    if isinstance(item, Size):
        return item if to in ("i32", "i64") else opaque(item)
    if item is None or not abs(item) < 2**24:
        return item if to == "i64" and isinstance(item, int) else None
    if to == "boolean":
        return int(bool(item))
    return int(item) if to in ("i32", "i64") else float(item) if to == "f32" else None
