import gc
import os
import sys
import weakref
from types import ModuleType

import pytest

from tensorgate.core.usercode import UserCode
from tensorgate.errors import ConfigError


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
