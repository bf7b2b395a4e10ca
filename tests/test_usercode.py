import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest

from tensorgate.core.usercode import UserCode
from tensorgate.errors import ConfigError
from tests.support import models


def folder_of(root, **files):
    for name, text in files.items():
        file = root / f"{name.replace('__', '/')}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return root / "model.py"


@pytest.mark.parametrize(
    "body",
    [
        "import helper; return helper.VALUE",
        "from helper import VALUE; return VALUE",
        "from . import helper; return helper.VALUE",
        "import parts.deep; return parts.deep.VALUE",
        "from parts import deep; return deep.VALUE",
        "import importlib; return importlib.import_module('helper').VALUE",
        "import pickle; return pickle.loads(b'chelper\\nVALUE\\n.')",
        "import pickle; return pickle.loads(b'cparts.deep\\nVALUE\\n.')",
    ],
)
def test_two_folders_keep_their_own_modules_of_the_same_name(tmp_path, body):
    files = [
        folder_of(
            tmp_path / name,
            model=f"def value():\n    {body}",
            helper=f"VALUE = {name!r}",
            parts__deep="from helper import VALUE",
        )
        for name in "ab"
    ]
    with UserCode(files[0]) as first, UserCode(files[1]) as second:
        assert [code.module.value() for code in (first, second, first)] == ["a", "b", "a"]


def test_an_edit_that_keeps_size_and_time_is_read(tmp_path):
    for value in (1, 2):
        file = folder_of(tmp_path, model=f"import helper\nOWN = {value}", helper=f"VALUE = {value}")
        for written in tmp_path.iterdir():
            os.utime(written, (1e9, 1e9))
        with UserCode(file) as code:
            assert (value, value) == (code.module.OWN, code.module.helper.VALUE)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["helper.py", "model.py"]


def test_a_neighbour_does_not_shadow_what_is_installed(tmp_path):
    file = folder_of(tmp_path, model="import numpy, json", numpy="1 / 0", json="1 / 0")
    with UserCode(file) as code:
        assert code.module.numpy is sys.modules["numpy"]


def test_closing_frees_what_the_file_made(tmp_path):
    with UserCode(folder_of(tmp_path, model="import helper", helper="class Big: ...\nbig = Big()")) as code:
        big = weakref.ref(code.module.helper.big)
    del code
    gc.collect()
    assert big() is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nimport sys; sys.exit(3)", r"model\.py, line 2: SystemExit: 3"),
        ("\n\ndef f(:", r"model\.py, line 3: SyntaxError"),
        ("import helper", r"helper\.py, line 2: JSONDecodeError"),
        ("import no_such_thing", r"model\.py, line 1: ModuleNotFoundError: No module named 'no_such_thing'"),
    ],
)
def test_a_failed_import_names_the_file_and_line(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        UserCode(folder_of(tmp_path, model=text, helper="import json\njson.loads('')"))


def test_provided_modules_reach_the_file_and_its_neighbours_only(tmp_path):
    extra = ModuleType("extra")
    extra.VALUE = 7
    file = folder_of(tmp_path, model="import extra, helper", helper="from extra import VALUE")
    with UserCode(file, {"extra": extra}) as code:
        assert (code.module.extra, code.module.helper.VALUE) == (extra, 7)
    assert "extra" not in sys.modules


def test_a_file_saved_on_windows_loads(tmp_path):
    (file := tmp_path / "My model.v2.PY").write_bytes("\ufeffNAME = 'é'\r\n".encode())
    with UserCode(file) as code:
        assert code.module.NAME == "é"


PART = """
import contextlib, importlib, threading, tangled
with contextlib.suppress(threading.BrokenBarrierError):
    tangled.both_inside.wait()
importlib.import_module("tangled.{other}")
NAME = __name__
"""
LAZY_LIBRARY = """
import importlib, threading
both_inside = threading.Barrier(2, timeout=0.5)
def __getattr__(name):
    return importlib.import_module(f"tangled.{name}")
"""


def test_two_files_can_each_import_a_part_of_one_library_at_once(tmp_path, monkeypatch):
    models.write(tmp_path / "site/tangled/__init__.py", LAZY_LIBRARY)
    for part, other in ("ab", "ba"):
        models.write(tmp_path / f"site/tangled/{part}.py", PART.format(other=other))
    monkeypatch.syspath_prepend(tmp_path / "site")

    def load(part):
        with UserCode(
            folder_of(tmp_path / part, model=f"import tangled; NAME = tangled.{part}.NAME")
        ) as code:
            return code.module.NAME

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(load, "ab")) == ["tangled.a", "tangled.b"]


def test_a_file_that_is_slow_to_run_holds_up_no_other(tmp_path):
    shared = ModuleType("shared")
    shared.both_inside = threading.Barrier(2, timeout=60)

    def load(name):
        file = folder_of(
            tmp_path / name,
            model="from helper import PLACE",
            helper="import shared; PLACE = shared.both_inside.wait()",
        )
        with UserCode(file, {"shared": shared}) as code:
            return code.module.PLACE

    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(load, "ab")) == [0, 1]
