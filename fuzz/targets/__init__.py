"""Each module is a target: `check(data)` raises if a promise is broken, and `SEEDS` are its first inputs.

It may also list `WORDS` for the fuzzer to insert. None needs atheris, so tests can replay an input anywhere.
"""

from pkgutil import iter_modules

NAMES = [module.name for module in iter_modules(__path__)]
