"""Loads a user's Python file, with the modules beside it, apart from every other user's file.

Each load is a private package, and its `import` statements look there for whatever is not installed. So two
folders can both have a `model.py` and a `helpers.py`, and each version of a model keeps its own code.
"""

import builtins
import itertools
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import _bootstrap, import_module, machinery
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from io import StringIO
from pathlib import Path
from types import CodeType, MappingProxyType, ModuleType
from typing import Any, Self

from tensorgate.errors import ConfigError, Error

_PREFIX = "_tensorgate_user_"
_numbers = itertools.count(1)
_loaded: dict[str, "UserCode"] = {}
approved: ContextVar[Mapping[Path, bytes]] = ContextVar("approved", default=MappingProxyType({}))
_importing = threading.RLock()
_find_and_load = vars(_bootstrap)["_find_and_load"]


class UserCode:
    """A user's Python file, run once and kept as `module` until `close`.

    `provide` names more modules that it may import. Several files may be loading at once.
    With `run=False` the file is data, such as a pickle, and only the modules beside it are code.
    """

    def __init__(self, file: Path, provide: Mapping[str, ModuleType] | None = None, run: bool = True) -> None:
        self.file = file.absolute()
        sources = approved.get()
        if self.file not in sources and not self.file.is_file():
            raise ConfigError(f"there is no Python file {str(file)!r}")
        self._sources = sources if self.file in sources or not run else read_sources(self.file)
        self._folder = self.file.parent
        self._provided = dict(provide or {})
        self._is_own: dict[str, bool] = {}
        self._package = f"{_PREFIX}{next(_numbers)}"
        self._builtins = {**vars(builtins), "__import__": self._import}
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
            vars(_bootstrap)["_find_and_load"] = _import_in_turn
        _loaded[self._package] = self
        sys.modules[self._package] = package = ModuleType(self._package)
        package.__path__ = [str(self._folder)]
        try:
            with self.loading():
                self.module = self._run_file() if run else package
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[[], Any]) -> Any:
        """Call it as the user's code would, so that what it imports by name may come from the folder."""
        return eval("function()", {"__builtins__": self._builtins, "function": function})

    def scripts(self) -> dict[Path, bytes]:
        """The text of each Python file in the folder."""
        files = [file for file in self._folder.glob("*.py") if file.is_file() and os.access(file, os.R_OK)]
        known = {file: text for file, text in self._sources.items() if file.parent == self._folder}
        return known or {file: file.read_bytes() for file in files}

    def import_file(self, file: Path) -> ModuleType:
        with self.loading():
            return import_module(f"{self._package}.{file.stem}")

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Whatever the user's code raises in this block becomes a ConfigError with its file and line."""
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if isinstance(error, ConfigError) and not self._lines(error):
                raise
            raise ConfigError(self.explain(error)) from error

    def explain(self, error: BaseException) -> str:
        """An exception in one line, after the last of the user's lines that it passed through."""
        places, text = self._lines(error), str(error)
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            places, text = [(error.filename, error.lineno)], error.msg
        where = "{}, line {}".format(*places[-1]) if places else self.file
        kind = "" if isinstance(error, Error) else type(error).__name__
        return ": ".join(part for part in (str(where), kind, text) if part)

    def close(self) -> None:
        """Forget the modules, so that they are freed with the last object made from them."""
        _loaded.pop(self._package, None)
        for file in self._sources:
            linecache.cache.pop(str(file), None)
        for name in list(sys.modules):
            if name.partition(".")[0] == self._package:
                sys.modules.pop(name, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_file(self) -> ModuleType:
        name = f"{self._package}.{self.file.stem.replace('.', '_')}"
        loader = _Loader(name, str(self.file))
        spec = spec_from_file_location(name, self.file, loader=loader)
        assert spec
        sys.modules[name] = module = module_from_spec(spec)
        loader.exec_module(module)
        return module

    def _lines(self, error: BaseException) -> list[tuple[str, int]]:
        return [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_builtins is self._builtins
        ]

    def _import(
        self,
        name: str,
        globals: Any = None,  # noqa: A002 - the signature of __import__
        locals: Any = None,  # noqa: A002
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if not level and name in self._provided:
            return self._provided[name]
        top = name.partition(".")[0]
        if level or not self._owns(top):
            if not level and top != name:  # waits while another thread is still importing the package
                builtins.__import__(top)
            return builtins.__import__(name, globals, locals, fromlist, level)
        if fromlist == []:  # from C, as pickle does, which then looks in sys.modules for the plain name
            return import_module(name)
        module = builtins.__import__(f"{self._package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]

    def _owns(self, name: str) -> bool:
        """Whether a top-level name means a module in the user's folder. What is installed comes first."""
        if name not in self._is_own:
            self._is_own[name] = bool(self._find(name, self._folder)) and not self._is_installed(name)
        return self._is_own[name]

    def _find(self, name: str, folder: Path) -> machinery.ModuleSpec | None:
        """A module as it was at the load. One that could not be foreseen then comes from the disk."""
        place = folder / name.rpartition(".")[2]
        for file in (place / "__init__.py", place.with_name(f"{place.name}.py")):
            if file in self._sources:
                return spec_from_file_location(name, file, loader=_Loader(name, str(file)))
        extensions = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES)
        # A new finder each time, since a finder remembers its folder's listing.
        return machinery.FileFinder(str(folder), extensions, (_Loader, [".py"])).find_spec(name)

    def _is_installed(self, name: str) -> bool:
        incidental = (self._folder, Path.cwd())
        path = [entry for entry in sys.path if Path(entry).absolute() not in incidental]
        return name in sys.stdlib_module_names or bool(machinery.PathFinder.find_spec(name, path))


@contextmanager
def approving(sources: Mapping[Path, bytes]) -> Iterator[None]:
    """Code that the block loads comes from these, in place of the disk, which may have changed since."""
    token = approved.set(sources)
    try:
        yield
    finally:
        approved.reset(token)


def read_sources(file: Path, *siblings: Path) -> dict[Path, bytes]:
    """Files, and the modules beside them that they may come to import: those whose names their text holds."""
    sources: dict[Path, bytes] = {}
    pending = [file, *siblings]
    while pending:
        if (each := pending.pop()) in sources or not (each.is_file() and os.access(each, os.R_OK)):
            continue
        sources[each] = source = each.read_bytes()
        if each.suffix.lower() == ".py":
            text = source.decode(errors="replace")
            for folder in {file.parent, each.parent}:
                for word in {entry.stem for entry in folder.iterdir()} & set(re.findall(r"\w+", text)):
                    pending.append(folder / f"{word}.py")
                    if re.search(rf"(?:import|from)\b.*\b{word}\b", text):
                        pending += (folder / word).glob("*.py")
    return sources


class _Loader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode would survive an edit that kept the file's size and second.
        source = _loaded[self.name.partition(".")[0]]._sources.get(Path(self.path))
        source = self.get_data(self.path) if source is None else source
        code = self.source_to_code(source, self.path)
        # For `inspect` and tracebacks, which would read the file as it is later.
        linecache.cache[self.path] = (len(source), None, list(StringIO(decode_source(source))), self.path)
        return code

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _loaded[self.name.partition(".")[0]]._builtins
        super().exec_module(module)


class _ByCaller(ModuleType):
    """Stands in sys.modules under a plain name, for pickle and importlib, and is each caller's own module."""

    def __getattr__(self, attribute: str) -> Any:
        if code := _calling_owner(self.__name__):
            return getattr(import_module(f"{code._package}.{self.__name__}"), attribute)
        raise AttributeError(attribute)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> machinery.ModuleSpec | None:
        if name.startswith(_PREFIX):
            owner = _loaded.get(name.partition(".")[0])
            return owner._find(name, Path(path[0])) if owner and path else None
        if (code := _calling_owner(name)) and code._find(name, code._folder.joinpath(*name.split(".")[:-1])):
            return machinery.ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(spec: machinery.ModuleSpec) -> ModuleType:
        return _ByCaller(spec.name)

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        pass


def _import_in_turn(name: str, *arguments: Any) -> Any:
    """Lets one user's code at a time import an installed module, however indirectly it comes to do so.

    Python locks each module by itself, so two threads that enter a library with circular imports at different
    modules each get the other's half-built one. No public hook runs before those locks are taken.
    """
    if name in sys.modules or name.startswith(_PREFIX) or not _calling_code():
        return _find_and_load(name, *arguments)
    with _importing:
        return _find_and_load(name, *arguments)


def _calling_code() -> UserCode | None:
    """The user's code that is nearest on this thread's stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = getattr(frame.f_builtins.get("__import__"), "__self__", None)
        if isinstance(code, UserCode):
            return code
    return None


def _calling_owner(name: str) -> UserCode | None:
    code = _calling_code()
    return code if code and code._owns(name.partition(".")[0]) else None
