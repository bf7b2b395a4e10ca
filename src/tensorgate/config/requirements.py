"""What a Python model asks to have installed: its inline script metadata, or a requirements.txt beside it."""

import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tensorgate.config.files import OR_WINDOWS_1252, decode
from tensorgate.errors import ConfigError

FILE_NAME = "requirements.txt"
MAX_FILES = 100

_BLOCK = re.compile(r"^# /// script[ \t]*\n((?:#(?: .*)?\n)*?)# ///[ \t]*$", re.MULTILINE)
_COMMENT = re.compile(r"(?:^|\s)#.*")
_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(?!\w+://)(\S.*)")


class _Metadata(msgspec.Struct, rename="kebab"):
    dependencies: list[str] = []
    requires_python: str = ""
    tool: dict[str, object] = {}


@dataclass(slots=True)
class Requirements:
    """Lines as pip reads them, without comments, and with includes in place."""

    file: Path
    """The script or the requirements.txt."""
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    python: str = ""
    """The versions of Python that will do, as a specifier."""
    settings: object = None
    """A script's `tool.uv` table."""
    files: list[Path] = field(default_factory=list)
    """The requirements files that were read."""


def read_requirements(script: Path) -> Requirements | None:
    """None if it states none. The script's own metadata, even if empty, takes the place of the file."""
    if block := _BLOCK.search(_text(script)):
        try:
            table = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1]))
            metadata = msgspec.convert(table, _Metadata)
        except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
            raise ConfigError(f"the script metadata in {script.name!r} is not valid: {error}") from None
        return Requirements(
            script, metadata.dependencies, [], metadata.requires_python, metadata.tool.get("uv")
        )
    if not (file := script.with_name(FILE_NAME)).is_file():
        return None
    requirements = Requirements(file)
    _include(requirements, file, requirements.lines)
    return requirements


def requirement_files(script: Path) -> list[Path]:
    """Those in the script's folder or below it, whose change is a change of the model."""
    try:
        files = found.files if (found := read_requirements(script)) else []
    except ConfigError:  # the load reports it
        files = [script.with_name(FILE_NAME)]
    return [file for file in files if file.is_relative_to(script.parent)]


def _include(requirements: Requirements, file: Path, into: list[str]) -> None:
    if len(requirements.files) >= MAX_FILES:
        raise ConfigError(f"{FILE_NAME} includes itself, or over {MAX_FILES} files")
    requirements.files.append(file)
    for line in _lines(file):
        if include := _INCLUDE.fullmatch(line):
            other = Path(os.path.normpath(file.parent / include[2].strip("'\"")))
            _include(requirements, other, requirements.constraints if "-c" in include[1] else into)
        else:
            into.append(line)


def _lines(file: Path) -> Iterator[str]:
    text = re.sub(r"\\\n", " ", "\n".join(_COMMENT.sub("", line) for line in _text(file).splitlines()))
    return filter(None, map(str.strip, text.splitlines()))


def _text(file: Path) -> str:
    try:
        return decode(file.read_bytes(), file.name, OR_WINDOWS_1252)
    except OSError as error:
        raise ConfigError(f"{str(file)!r} cannot be read: {error.strerror}") from None
