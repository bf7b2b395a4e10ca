"""Each module here is a suite. Its `cases()` only declares: nothing starts or downloads until measured."""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks.cases import Case


def names() -> list[str]:
    return [module.name for module in iter_modules(__path__)]


def cases(suite: str) -> list[Case]:
    return list(import_module(f"{__name__}.{suite}").cases())
