"""Compiles the library for the Python that is running."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorgate import __version__
from tensorgate.capi.status import NOT_RUNNING, Status
from tensorgate.config.files import prefixed
from tensorgate.core.tensors import MAX_RANK, MAX_STRINGS
from tensorgate.errors import ConfigError

LIBRARY = "libovms_shared.so"

_INCLUDE = Path(__file__).parent / "include"
_SOURCES = Path(__file__).parent / "library"


def build(prefix: Path) -> list[Path]:
    """Write the header, the library and a pkg-config file under `prefix`, and return their paths."""
    prefix = prefix.resolve()
    header, library, package = (
        prefix / name for name in ("include/ovms.h", f"lib/{LIBRARY}", "lib/pkgconfig/ovms.pc")
    )
    with prefixed(f"cannot write to {str(prefix)!r}", OSError):
        header.parent.mkdir(parents=True, exist_ok=True)
        package.parent.mkdir(parents=True, exist_ok=True)
        # Beside the old library, so that one step replaces it and running programs keep theirs.
        with TemporaryDirectory(dir=library.parent) as scratch:
            _compile(Path(scratch)).replace(library)
        shutil.copyfile(_INCLUDE / header.name, header)
        package.write_bytes(os.fsencode(_pkg_config(prefix)))
    return [header, library, package]


def _compile(scratch: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise ConfigError(
            f"there is no compiler {compiler[0]!r}; install g++, or set CXX to a C++17 compiler"
        )
    headers, libpython = _python_files()
    (scratch / "generated.hpp").write_text(_generated(), encoding="ascii")
    # As one unit, which reads the standard headers once.
    unit = scratch / "unit.cpp"
    unit.write_text("".join(f'#include "{file.name}"\n' for file in sorted(_SOURCES.glob("*.cpp"))), "ascii")
    command = [
        *compiler,
        *("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        *(f"-I{folder}" for folder in (scratch, _SOURCES, _INCLUDE, headers)),
        *(str(unit), str(libpython), "-ldl", "-o", str(scratch / LIBRARY)),
        *("-Xlinker", f"-rpath={libpython.parent}"),
        f"-Wl,-soname,{LIBRARY},-z,nodelete",  # our threads outlive a `dlclose`
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise ConfigError(f"the compiler failed:\n{shlex.join(command)}\n{result.stderr.strip()}")
    return scratch / LIBRARY


def _python_files() -> tuple[Path, Path]:
    """The folder of Python's headers, and its shared library."""
    if sys.platform != "linux":
        raise ConfigError("the C API can be built only on Linux")
    headers = Path(sysconfig.get_path("include"))
    folder, version = sysconfig.get_config_vars("LIBDIR", "LDVERSION")
    libpython = Path(folder, f"libpython{version}.so")
    for file in (headers / "Python.h", libpython):
        if not file.exists():
            raise ConfigError(
                f"{str(file)!r} is missing; install Python's development files (python3-dev on Debian), "
                "or use a Python that was built with --enable-shared"
            )
    return headers, libpython


def _generated() -> str:
    texts = {
        "PYTHON_EXECUTABLE": sys.executable,
        "TENSORGATE_VERSION": __version__,
        "NOT_RUNNING": NOT_RUNNING,
    }
    lines = [
        f"enum class Code : uint32_t {{ {', '.join(f'{code.name} = {code.value}' for code in Status)} }};",
        f"constexpr size_t MAX_RANK = {MAX_RANK}, MAX_STRINGS = {MAX_STRINGS};",
        *(f'constexpr char {name}[] = "{_escaped(text)}";' for name, text in texts.items()),
    ]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(text))


def _pkg_config(prefix: Path) -> str:
    escaped = "".join(f"\\{letter}" if letter in " \t#'\"\\" else letter for letter in str(prefix))
    return (
        f"prefix={escaped}\n\n"
        "Name: ovms\n"
        "Description: Tensorgate's C API, compatible with OpenVINO Model Server's\n"
        f"Version: {__version__}\n"
        "Cflags: -I${prefix}/include\n"
        "Libs: -L${prefix}/lib -Wl,-rpath,${prefix}/lib -lovms_shared\n"
    )
