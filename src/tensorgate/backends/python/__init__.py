"""Serves a typed Python function, or a class that is called like one."""

import gc
import inspect
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorgate.backends import Context
from tensorgate.backends.python.interface import Interface
from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.settings import Batching
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Traits
from tensorgate.core.tensors import ANY, Tensors
from tensorgate.core.usercode import UserCode
from tensorgate.errors import ConfigError, Error, Internal

log = logging.getLogger(__name__)

USUAL_NAMES = ("predict", "Model")
MAX_SLOTS = 32
"""Half of the engine's threads, so that handlers which all wait leave some for the other models."""


def load(file: Path, context: Context) -> Runner:
    return load_function(file, context.spec)


def load_function(file: Path, spec: ModelSpec, name: str | None = None) -> Runner:
    """`name` is the function or class to serve. None finds it."""
    if spec.sequences is not None:
        raise ConfigError("a Python model cannot be stateful; remove that setting")
    with ExitStack() as resources:
        code = resources.enter_context(UserCode(file))
        name = name or _entry_name(code.module, file)
        with code.loading():
            function = _function(code, name, resources)
            try:
                interface = Interface(function)
                if isinstance(spec.batching, Batching):
                    _check_batchable(interface)
            except ConfigError as error:
                raise ConfigError(f"{name!r} in {file} cannot be served: {error}") from None
        slots = spec.slots or getattr(code.module, "SLOTS", 1)
        if not isinstance(slots, int) or not 1 <= slots <= MAX_SLOTS:
            raise ConfigError(f"{file} is given {slots!r} slots; a Python model takes 1 to {MAX_SLOTS}")
        return PythonRunner(function, interface, slots, code, resources.pop_all())


class PythonRunner(Runner):
    """A user's function, which gets its inputs as the values that its annotations describe.

    Whatever the function raises fails only that call. `close` frees the user's modules.
    """

    traits = Traits("Python code may have state or side effects", fixed_work=False)
    threads = 0  # it may only be waiting, and the interpreter's lock rations it when it is not

    def __init__(
        self,
        function: Callable[..., Any],
        interface: Interface,
        slots: int,
        code: UserCode,
        resources: ExitStack,
    ) -> None:
        self.description = Description(
            {DEFAULT_SIGNATURE: interface.signature}, "python", streams=interface.streams
        )
        self.slots = slots
        self._function = function
        self._interface = interface
        self._code = code
        self._resources = resources

    def run(self, inputs: Tensors, call: Call) -> Any:
        interface = self._interface
        if interface.streams:
            return self._stream(inputs)
        try:
            return interface.outputs_of(self._function(**interface.arguments(inputs)))
        except Error:
            raise
        except BaseException as error:  # sys.exit() too, which would end a thread of the pool
            raise Internal(self._code.explain(error)) from error

    def _stream(self, inputs: Tensors) -> Iterator[Tensors]:
        try:
            with ExitStack() as cleanup:
                items = iter(self._function(**self._interface.arguments(inputs)))
                if hasattr(items, "close"):
                    cleanup.callback(items.close)
                yield from map(self._interface.outputs_of, items)
        except (Error, GeneratorExit):
            raise
        except BaseException as error:
            raise Internal(self._code.explain(error)) from error

    def close(self) -> None:
        """A module and its functions refer to each other, so only the collector can free the weights."""
        code = weakref.ref(self._code)
        del self._function, self._interface, self._code
        self._resources.close()
        gc.collect()
        if code():  # it may be among what a server froze at its start
            gc.unfreeze()
            gc.collect()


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


def _function(code: UserCode, name: str, resources: ExitStack) -> Callable[..., Any]:
    entry: Any = getattr(code.module, name, None)
    if not callable(entry):
        raise ConfigError(f"{code.file} has no function or class named {name!r}")
    if inspect.isroutine(entry):
        return entry
    method = _method_name(entry if inspect.isclass(entry) else type(entry))
    if method is None:
        raise ConfigError(f"class {name!r} in {code.file} needs a `predict` or `__call__` method")
    if inspect.isclass(entry):
        entry = entry()
        if hasattr(entry, "close"):
            resources.callback(_close, entry, code)
    function: Callable[..., Any] = getattr(entry, method)
    return function


def _close(model: Any, code: UserCode) -> None:
    try:
        model.close()
    except (Exception, SystemExit):
        log.exception("close() in %r failed", str(code.file))


def _check_batchable(interface: Interface) -> None:
    if interface.streams:
        raise ConfigError("a generator cannot be batched; remove the batching settings")
    for name, value in (*interface.inputs.items(), *interface.outputs.items()):
        if value.spec.shape is not None and value.spec.shape[:1] != (ANY,):
            raise ConfigError(
                f"batching joins requests along their first dimension, and {name!r} is {value.spec}; "
                "make it an array or a list of any length"
            )
