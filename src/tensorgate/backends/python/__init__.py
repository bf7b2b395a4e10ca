"""Serves a typed Python function, or a class that is called like one."""

import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorgate.backends import Context
from tensorgate.backends.mapping import MAPPING_FILE
from tensorgate.backends.python.interface import Interface, is_async
from tensorgate.backends.python.serving import AsyncModel, PythonRunner
from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.loop import BackgroundLoop
from tensorgate.core.scheduling.settings import Batching
from tensorgate.core.servable import Description, Runner, Servable
from tensorgate.core.tensors import ANY
from tensorgate.core.usercode import UserCode
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

USUAL_NAMES = ("predict", "Model")
MAX_SLOTS = 32
"""Half of the engine's threads, so that handlers which all wait leave some for the other models."""
ASYNC_SLOTS, MAX_ASYNC_SLOTS = 1024, 2**16
CLOSE_S = 5.0
"""How long an event loop's cancelled tasks get to end."""


def load(file: Path, context: Context) -> Runner | Servable:
    """Batching and renaming wrap a runner. Without them, an `async` function needs no thread for a call."""
    spec = context.spec
    wrapped = isinstance(spec.batching, Batching) or file.with_name(MAPPING_FILE).exists()
    runner = load_function(file, spec, on_threads=wrapped)
    return AsyncModel(runner, context) if runner.is_async and not wrapped else runner


def load_function(
    file: Path, spec: ModelSpec, name: str | None = None, on_threads: bool = True
) -> PythonRunner:
    """`name` is the function or class to serve. None finds it."""
    if spec.sequences is not None:
        raise ConfigError("a Python model cannot be stateful; remove that setting")
    with ExitStack() as resources:
        code = resources.enter_context(UserCode(file))
        loop = BackgroundLoop()
        resources.callback(loop.close, CLOSE_S)
        name = name or _entry_name(code.module, file)
        with code.loading():
            function = _function(code, name, loop, resources)
            try:
                interface = Interface(function)
                if isinstance(spec.batching, Batching):
                    _check_batchable(interface.description)
            except ConfigError as error:
                raise ConfigError(f"{name!r} in {file} cannot be served: {error}") from None
        most = MAX_ASYNC_SLOTS if interface.is_async else MAX_SLOTS
        slots = spec.slots or getattr(code.module, "SLOTS", ASYNC_SLOTS if interface.is_async else 1)
        if not isinstance(slots, int) or not 1 <= slots <= most:
            raise ConfigError(f"{file} is given {slots!r} slots; it takes 1 to {most}")
        runner = PythonRunner(function, interface, code, loop, resources.pop_all())
        runner.slots = min(slots, MAX_SLOTS) if on_threads else slots
        return runner


def _entry_name(module: ModuleType, file: Path) -> str:
    own = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
        if (_method_name(value) if inspect.isclass(value) else inspect.isroutine(value))
    ]
    usual = [name for name in USUAL_NAMES if name in own]
    imported = [name for name in USUAL_NAMES[:1] if callable(getattr(module, name, None))]
    if found := imported or usual or (own if len(own) == 1 else []):
        return found[0]
    problem = f"defines {own}" if own else "defines no function"
    raise ConfigError(f"{file} {problem}; name the one to serve `predict`, or `Model` if it is a class")


def _method_name(kind: type) -> str | None:
    defined = {name for base in kind.__mro__ for name in vars(base)}
    return next((name for name in ("predict", "__call__") if name in defined), None)


def _function(code: UserCode, name: str, loop: BackgroundLoop, resources: ExitStack) -> Callable[..., Any]:
    entry: Any = getattr(code.module, name, None)
    if not callable(entry):
        raise ConfigError(f"{code.file} has no function or class named {name!r}")
    if inspect.isroutine(entry):
        return entry
    method = _method_name(entry if inspect.isclass(entry) else type(entry))
    if method is None:
        raise ConfigError(f"class {name!r} in {code.file} needs a `predict` or `__call__` method")
    if inspect.isclass(entry):
        method_is_async = is_async(getattr(entry, method))
        entry = _on_loop(loop, entry) if method_is_async else entry()  # clients look for their loop
        if hasattr(entry, "close"):
            resources.callback(
                _close, entry, code, loop if method_is_async or is_async(entry.close) else None
            )
    function: Callable[..., Any] = getattr(entry, method)
    return function


def _on_loop(loop: BackgroundLoop, function: Callable[[], Any]) -> Any:
    async def call() -> tuple[Any, BaseException | None]:
        try:
            result = function()
            return await result if inspect.iscoroutine(result) else result, None
        except BaseException as error:  # sys.exit() would end the loop
            return None, error

    result, error = loop.run(call())
    if error:
        raise error
    return result


def _close(model: Any, code: UserCode, loop: BackgroundLoop | None) -> None:
    try:
        _on_loop(loop, model.close) if loop else model.close()
    except (Exception, SystemExit):
        log.exception("close() in %r failed", str(code.file))


def _check_batchable(description: Description) -> None:
    signature = description.signature()
    if description.streams:
        raise ConfigError("a generator cannot be batched; remove the batching settings")
    for name, spec in (*signature.inputs.items(), *signature.outputs.items()):
        if spec.shape is not None and spec.shape[:1] != (ANY,):
            raise ConfigError(
                f"batching joins requests along their first dimension, and {name!r} is {spec}; "
                "make it an array or a list of any length"
            )
