"""What the runner needs of a library's model, whichever library that is."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from tensorgate.core.tables import FP64, MISSING, Column, Table
from tensorgate.core.tensors import BYTES, DTYPES, Array, from_strings
from tensorgate.errors import InvalidArgument, TooLarge, brief

MAX_KNOWN = 10_000
"""Of one column's categories, those that its description carries."""
MAX_DENSE_ELEMENTS = 2**27

Rows = Array | Mapping[str, Array]
"""A numeric matrix, or vectors by the model's own names and in its order."""


class Predictor(ABC):
    """A fitted model, called as its library would be."""

    table: Table
    platform: str
    methods: tuple[str, ...]
    """Such as `predict`. Each gives an output."""
    classes: Any = None
    """An array, a list of them for a model with several targets, or None."""
    mixes_rows: str | None = None

    @abstractmethod
    def __call__(self, rows: Rows, methods: Collection[str]) -> dict[str, Any]:
        """What each of these methods returns. It may give others too."""


def categorical(name: str, categories: Collection[Any]) -> Column:
    """The column whose values are these."""
    present = [each for each in np.asarray(categories, object).tolist() if each is not None and each == each]
    kinds = {np.asarray(each).dtype.kind for each in present[:MAX_KNOWN]}
    types = {"U": BYTES, "b": DTYPES["BOOL"], "i": DTYPES["INT64"], "f": FP64}
    dtype = types.get(kinds.pop()) if len(kinds) == 1 else None
    return Column(name, dtype, known=() if dtype is None else tuple(present[:MAX_KNOWN]))


def decoded(name: str, values: Array) -> Array:
    """Strings as `str`. Numbers are left as they are."""
    if values.dtype != BYTES:
        return values
    try:
        texts = [np.nan if each == MISSING else each.decode() for each in values.flat]
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"column {name!r} holds {brief(error.object)}, which is not UTF-8") from None
    return np.fromiter(texts, object, len(texts)).reshape(values.shape)


def as_outputs(name: str, result: Any) -> Iterator[tuple[str, Array]]:
    """A method's result as tensors. One with several targets gives a list, whose widths may differ."""
    if not (isinstance(result, list) and result and isinstance(result[0], np.ndarray)):
        yield name, as_tensor(result)
    elif len({each.shape for each in result}) == 1:
        yield name, np.stack(result, axis=1)
    else:
        yield from ((f"{name}_{target}", each) for target, each in enumerate(result))


def as_tensor(result: Any) -> Array:
    if hasattr(result, "toarray"):
        if (count := result.shape[0] * result.shape[1]) > MAX_DENSE_ELEMENTS:
            raise TooLarge(
                f"the answer has {count} values; the limit is {MAX_DENSE_ELEMENTS}, so send fewer rows"
            )
        result = result.toarray()
    array = np.atleast_1d(result)
    if array.dtype.kind in "biuf":
        return array
    items = (array.astype(str) if array.dtype.kind in "mM" else array).ravel().tolist()
    if all(isinstance(item, int | float | np.number | np.bool_) for item in items):
        return np.array(items).reshape(array.shape)
    strings = [item if isinstance(item, bytes) else str(item).encode() for item in items]
    return from_strings(strings, array.shape)
