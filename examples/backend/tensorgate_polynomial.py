"""Serves `.poly` files, which list a polynomial's coefficients from the constant upward."""

import numpy as np
from msgspec import Struct

from tensorgate import backends
from tensorgate.errors import ConfigError


class Options(Struct):
    decimals: int = 9


class Equation(Struct, forbid_unknown_fields=True):
    y: float


class Solutions(Struct):
    x: list[float]


SOLVE = backends.Task("solve", Equation, Solutions)
VECTOR = backends.TensorSpec(np.dtype("float64"), (backends.ANY,))


class Polynomial(backends.Runner):
    description = backends.Description(
        {backends.DEFAULT_SIGNATURE: backends.Signature({"x": VECTOR}, {"y": VECTOR})},
        "polynomial",
        tasks=(backends.TENSORS, SOLVE),
    )

    def __init__(self, file, context):
        try:
            self.polynomial = np.polynomial.Polynomial(np.loadtxt(file, encoding="utf-8-sig", ndmin=1))
        except ValueError as error:
            raise ConfigError(f"{file.name!r} must hold one row of numbers: {error}") from None
        self.decimals = context.options.decimals

    def run(self, request, call):
        if call.task == SOLVE:
            roots = (self.polynomial - request.y).roots().round(self.decimals)
            return Solutions(sorted(roots[roots.imag == 0].real.tolist()))
        return {"y": self.polynomial(request["x"])}


BACKEND = backends.Backend("polynomial", backends.by_suffix(".poly"), Polynomial, Options)
