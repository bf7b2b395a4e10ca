"""Lets a pickle find its classes and functions in the Python files beside it."""

import ast
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorgate.core.usercode import UserCode
from tensorgate.errors import ConfigError

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def unpickle(code: UserCode, load: Callable[[], Any]) -> Any:
    """One at a time, since what was saved from a script is looked for in this process's `__main__`."""
    main = vars(sys.modules["__main__"])
    main["__getattr__"] = partial(_from_script, code)
    try:
        return code.call(load)
    finally:
        del main["__getattr__"]


def _from_script(code: UserCode, name: str) -> Any:
    """A script that has no guard is not imported, since it would train again and overwrite the model."""
    found = {
        file: body
        for file, source in ({} if name.startswith("__") else code.scripts()).items()
        if name.encode() in source and (body := _statements(source))
        if any(isinstance(each, _DEFINITIONS) and each.name == name for each in body)
    }
    if not found:
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    needs = f"{code.file.name!r} needs {name!r}"
    if len(found) > 1:
        names = " and ".join(sorted(file.name for file in found))
        raise ConfigError(f"{needs}, which {names} each define; keep only the right one beside it")
    [(file, body)] = found.items()
    if _works_when_imported(body):
        raise ConfigError(
            f"{needs} from {file.name}, which would run again if it were imported; "
            'put its work under `if __name__ == "__main__":`'
        )
    return getattr(code.import_file(file), name)


def _statements(source: bytes) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except (SyntaxError, ValueError):  # it may have nothing to do with the model
        return []


def _works_when_imported(body: list[ast.stmt]) -> bool:
    if any(isinstance(each, ast.If) and "__main__" in ast.unparse(each.test) for each in body):
        return False
    nodes = (node for each in body if not isinstance(each, _DEFINITIONS) for node in ast.walk(each))
    return any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) for node in nodes)
