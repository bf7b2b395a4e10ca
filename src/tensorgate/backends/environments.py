"""Gives a Python model whose requirements the server does not meet an environment of its own, built by uv.

An environment holds what the model asks for. Its process finds everything else, this package included, in
the server's. Environments are cached by what they were built from, and shared by models and by servers.
"""

import fcntl
import hashlib
import json
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from tensorgate.config.requirements import Requirements, read_requirements
from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError, Unavailable

log = logging.getLogger(__name__)

BUILD_LIMIT_S = 3600
OLDEST_PYTHON = ">=3.11"
COMPILED_NEEDS = ("ml-dtypes", "msgspec", "numpy", "orjson", "pillow", "protobuf", "uvloop")
"""What a runner imports and cannot borrow from a server with another version of Python."""

_RECEIPT = "complete"
_OPTIONS_AT_THE_END = re.compile(r"\s+--?[a-zA-Z].*")
_POINTS_AT = re.compile(r"(?:-e|--editable|-f|--find-links)[\s=]*|[\w.\[\], -]+@\s*(?=file:|\.|/)")
_MAY_PASS = re.compile(r"Failed to (?:fetch|download)|Request failed|No space left", re.IGNORECASE)


def interpreter(script: Path, spec: ModelSpec) -> Path | None:
    """A `Backend.interpreter` for models that are a Python file. It blocks while an environment is built."""
    wanted = read_requirements(script)
    if wanted is None or (unmet := _first_unmet(wanted)) is None:
        return None
    recipe = _recipe(wanted)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensorgate", "environments")
    folder = cache / hashlib.sha256(recipe.encode()).hexdigest()[:24]
    python = folder / "bin/python"

    def is_built() -> bool:
        return (folder / _RECEIPT).exists() and python.exists()

    if is_built():
        return python
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_built():
                log.info("model %r %s, so it gets an environment of its own in %s", spec.name, unmet, folder)
                shutil.rmtree(folder, ignore_errors=True)  # what an interrupted build left
                _build(wanted, folder, lock.fileno())
                if (now := read_requirements(script)) is None or _recipe(now) != recipe:
                    raise Unavailable(f"{wanted.file.name!r} changed while it was being installed")
                (folder / _RECEIPT).touch()
    except OSError as error:
        raise ConfigError(
            f"model {spec.name!r} {unmet}, and its environment cannot be built in {cache}: {error}; "
            "set XDG_CACHE_HOME to a folder that the server may write to"
        ) from None
    return python


def _first_unmet(wanted: Requirements) -> str | None:
    """The first thing that the server's own environment does not have. It asks no index."""
    if not _python_suits(wanted):
        return f"needs Python {wanted.python}"
    for line in wanted.lines:
        if re.match(r"-[er]|--editable|--requirement|[^-]", line) and not _is_met(line, wanted.file.parent):
            return f"needs {_without_secrets(_OPTIONS_AT_THE_END.sub('', line))}"
    for line in wanted.constraints:
        if not line.startswith("-") and not _is_met(line, wanted.file.parent, if_installed=True):
            return f"is constrained to {_without_secrets(line)}"
    return None


def _python_suits(wanted: Requirements) -> bool:
    try:
        return SpecifierSet(wanted.python).contains(platform.python_version().rstrip("+"), prereleases=True)
    except InvalidSpecifier:
        raise ConfigError(f'requires-python is {wanted.python!r}; expected one such as ">=3.12"') from None


def _is_met(line: str, folder: Path, *, if_installed: bool = False) -> bool:
    line = _OPTIONS_AT_THE_END.sub("", line)
    try:
        if not line.endswith((".whl", ".zip", ".gz")) or "@" in line:
            return _is_installed(Requirement(line), folder, set(), if_installed=if_installed)
    except InvalidRequirement:
        pass  # a path or a URL, or a mistake that uv will explain
    place = re.sub(r"^(?:-e|--editable)[\s=]*|\[.*\]$", "", line)
    return any(_came_from(each, place, folder) for each in metadata.distributions())


def _is_installed(
    wanted: Requirement, folder: Path, seen: set[str], extra: str = "", *, if_installed: bool = False
) -> bool:
    if (wanted.marker and not wanted.marker.evaluate({"extra": extra})) or str(wanted) in seen:
        return True
    seen.add(str(wanted))
    if canonicalize_name(wanted.name) == "tensorgate":  # a runner always has the server's own
        return True
    try:
        found = metadata.distribution(wanted.name)
    except metadata.PackageNotFoundError:
        return if_installed
    if wanted.url and not _came_from(found, wanted.url, folder):
        return False
    extras = (each for each in map(Requirement, found.requires or ()) if "extra" in str(each.marker))
    return wanted.specifier.contains(found.version, prereleases=True) and all(
        _is_installed(each, folder, seen, extra)
        for each in (extras if wanted.extras else ())
        for extra in wanted.extras
    )


def _came_from(installed: metadata.Distribution, place: str, folder: Path) -> bool:
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    url = origin.get("url", "")
    if path := _local(place, folder):
        return path == _local(url, folder) if url else False
    if vcs := origin.get("vcs_info"):
        revisions = ["", *(f"@{vcs.get(key)}" for key in ("requested_revision", "commit_id"))]
        return any(place.partition("#")[0] == f"{vcs['vcs']}+{url}{each}" for each in revisions)
    return bool(url) and place.partition("#")[0] == url


def _local(place: str, folder: Path) -> Path | None:
    if place.startswith("file:"):
        place = unquote(urlsplit(place).path)
    path = None if "://" in place else os.path.realpath(folder / place)
    return Path(path) if path and os.path.exists(path) else None  # noqa: PTH110 - it takes any text


def _recipe(wanted: Requirements) -> str:
    """All that decides what an environment holds, short of what the indexes offer."""
    python = sys.implementation.cache_tag if _python_suits(wanted) else wanted.python
    lines = [*wanted.lines, "and constraints:", *wanted.constraints]
    return json.dumps(
        [python, sys.platform, platform.machine(), lines, wanted.settings, [*_contents(wanted)]], default=str
    )


def _contents(wanted: Requirements) -> Iterator[tuple[str, str]]:
    """Of the wheels and projects that are named by path, since those can change under one name."""
    folder = wanted.file.parent
    for line in wanted.lines:
        place = line[found.end() :] if (found := _POINTS_AT.match(line)) else line
        if not (found or re.match(r"[./]|file:|.*\.(?:whl|zip|gz)$", line)):
            continue
        if path := _local(re.sub(r"\[.*\]$", "", _OPTIONS_AT_THE_END.sub("", place)), folder):
            if line.startswith(("-e", "--editable")):  # it is used where it lies
                yield line, str(path)
            elif line.startswith("-") and path.is_dir():
                yield line, " ".join(sorted(each.name for each in path.iterdir()))
            else:
                yield from ((each.name, _digest(each)) for each in _source_files(path))


def _source_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and not path.is_symlink():
        for each in sorted(path.iterdir()):
            if not re.fullmatch(r"\..*|build|__pycache__|.*\.egg-info", each.name):  # what a build leaves
                yield from _source_files(each)


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _build(wanted: Requirements, folder: Path, lock: int) -> None:
    from uv import find_uv_bin

    def uv(*arguments: str | Path) -> None:
        try:
            # uv holds the lock too, in case it outlives a server that is killed.
            done = subprocess.run(
                [find_uv_bin(), "--quiet", "--color", "never", *arguments],
                cwd=wanted.file.parent,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=BUILD_LIMIT_S,
                pass_fds=[lock],
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Unavailable(f"installing {wanted.file.name!r} took over {BUILD_LIMIT_S} s") from None
        if done.returncode:
            shutil.rmtree(folder, ignore_errors=True)
            said = _without_secrets(" ".join(re.sub("[\u00d7\u2500-\u25ff]", " ", done.stderr).split()))[
                :2000
            ]
            kind = Unavailable if _MAY_PASS.search(said) else ConfigError
            raise kind(f"what {wanted.file.name!r} requires cannot be installed: {said}")

    suits = _python_suits(wanted)
    uv(
        "venv",
        "--no-project",
        "--python",
        sys.executable if suits else f"{wanted.python},{OLDEST_PYTHON}",
        folder,
    )
    python, overrides = folder / "bin/python", folder / "overrides.txt"
    overrides.write_text("tensorgate ; sys_platform == 'never'\n")
    needs = () if suits else COMPILED_NEEDS
    uv("pip", "install", "--python", python, "--overrides", overrides, "-r", wanted.file.absolute(), *needs)


def _without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)
