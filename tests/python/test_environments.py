"""A model's own requirements, installed from wheels that the tests make. No index is ever asked."""

import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorgate
from tensorgate.backends.environments import interpreter
from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError
from tests.support.models import write
from tests.support.server import eventually, serve

# The server has jsonschema too, in a much later version.
MODEL = "import jsonschema\ndef predict() -> str: return jsonschema.VERSION\n"


def make_wheel(folder, version, says=None):
    info = f"jsonschema-{version}.dist-info"
    with zipfile.ZipFile(file := folder / f"jsonschema-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("jsonschema.py", f"VERSION = '{says or version}'")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: jsonschema\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file


@pytest.fixture(autouse=True)
def wheels(tmp_path, monkeypatch):
    (folder := tmp_path / "wheels").mkdir()
    for version in ("0.1", "0.2"):
        make_wheel(folder, version)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_CONFIG_FILE", str(write(tmp_path / "uv.toml", "no-index = true\noffline = true")))
    monkeypatch.setenv("UV_FIND_LINKS", str(folder))
    return folder


def model(folder, requirements=None, header="", encoding="utf-8"):
    file = write(folder / "model.py", header + MODEL)
    if requirements is not None:
        (folder / "requirements.txt").write_bytes(requirements.encode(encoding))
    return file


def python_for(file):
    return interpreter(file, ModelSpec(name="m"))


def version_in(python):
    program = "import jsonschema; print(jsonschema.VERSION)"
    return subprocess.check_output([python, "-I", "-c", program], text=True).strip()


@pytest.mark.parametrize(
    "requirements",
    [
        "",
        f"# pinned\r\nNumPy=={np.__version__} \\\r\n  --hash=sha256:00  # why\r\n\r\n--prefer-binary\r\n",
        "absent; python_version < '3'\ntensorgate[all]==0.0.1\nrich[jupyter]; os_name == 'nt'\nhttpx[http2]",
    ],
)
def test_requirements_that_the_server_meets_build_nothing(tmp_path, requirements):
    assert python_for(model(tmp_path / "m", requirements)) is None
    assert not (tmp_path / "cache").exists()


def test_script_metadata_takes_the_place_of_the_file(tmp_path):
    assert python_for(model(tmp_path / "a", "absent", "# /// script\n# ///\n")) is None
    lines = ["/// script", 'requires-python = ">=3.11"', 'dependencies = ["jsonschema<0.2"]', "///"]
    header = "\ufeff" + "".join(f"# {line}\r\n" for line in lines)
    assert version_in(python_for(model(tmp_path / "b", "absent", header))) == "0.1"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_includes_and_constraints_are_followed_in_files_as_windows_saves_them(tmp_path, encoding):
    file = model(tmp_path / "m", "-r more/base.txt\r\n", encoding=encoding)
    write(tmp_path / "m/more/base.txt", "jsonschema\ntensorgate\n--constraint=pins.txt")
    for version in ("0.1", "0.2"):
        (tmp_path / "m/more/pins.txt").write_text(f"jsonschema=={version}\r\n", encoding)
        assert version_in(python_for(file)) == version


def test_one_build_serves_all_who_ask_and_needs_no_packages_later(tmp_path, wheels, caplog):
    caplog.set_level("INFO")
    files = [model(tmp_path / name, f"jsonschema==0.1  # {name}") for name in "abcd"]
    with ThreadPoolExecutor(4) as threads:
        (python,) = set(threads.map(python_for, files))
    for wheel in wheels.iterdir():
        wheel.unlink()
    assert python_for(files[0]) == python
    assert len(caplog.messages) == 1


def test_an_interrupted_build_is_made_again(tmp_path):
    python = python_for(file := model(tmp_path / "m", "jsonschema==0.1"))
    (python.parents[1] / "complete").unlink()
    next(python.parents[1].glob("lib/*/site-packages/jsonschema.py")).unlink()
    assert version_in(python_for(file)) == "0.1"


def test_a_wheel_that_changes_under_its_name_is_installed_again(tmp_path):
    file = model(tmp_path / "m", "./jsonschema-0.3-py3-none-any.whl")
    for says in ("old", "newer"):
        make_wheel(file.parent, "0.3", says)
        assert version_in(python_for(file)) == says


@pytest.mark.parametrize(
    ("requirements", "header", "complaint"),
    [
        ("jsonschema==0.9", "", "'requirements.txt' requires cannot be installed.*jsonschema==0.9"),
        ("jsonschema=0.1", "", "cannot be installed.*requirements.txt"),
        ("-r gone.txt", "", "gone.txt' cannot be read"),
        ("-r requirements.txt", "", "includes itself"),
        (None, "# /// script\n# dependencies = 'numpy'\n# ///\n", "metadata in 'model.py' is not valid"),
        (None, "# /// script\n# requires-python = '3.12'\n# ///\n", "requires-python is '3.12'"),
    ],
)
def test_requirements_that_cannot_be_met_say_why(tmp_path, requirements, header, complaint):
    with pytest.raises(ConfigError, match=complaint):
        python_for(model(tmp_path / "m", requirements, header))


@pytest.mark.system
@pytest.mark.parametrize("isolation", [(), ("--isolation", "none")])
def test_two_models_have_two_versions_and_follow_their_requirements(tmp_path, isolation):
    def answer(name):
        return server.http.post(f"/v2/models/{name}/predict").json()

    as_file, as_folder = (
        model(tmp_path / "a", "jsonschema==0.1"),
        model(tmp_path / "b", "jsonschema==0.2").parent,
    )
    with serve(f"a={as_file}", as_folder, *isolation) as server:
        assert (answer("a"), answer("b")) == ("0.1", "0.2")
        write(tmp_path / "a/requirements.txt", "jsonschema==0.9")
        server.wait_for("cannot be installed.*jsonschema==0.9")
        assert answer("a") == "0.1"
        write(tmp_path / "a/requirements.txt", "jsonschema==0.2")
        eventually(lambda: answer("a") == "0.2")


def test_the_python_api_uses_the_environment_too(tmp_path):
    with tensorgate.Engine(model(tmp_path / "m", "jsonschema==0.1").parent) as engine:
        assert engine.infer("m", {})["output"].tolist() == [b"0.1"]
