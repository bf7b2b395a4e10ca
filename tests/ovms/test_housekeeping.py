"""--list_models, --add_to_config and --remove_from_config."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.cli import main
from tensorgate.config.ovms.document import Document
from tensorgate.config.ovms.editing import with_entry, without_entry
from tests.support.models import write
from tests.support.ovms import write_config

HAND_WRITTEN = (
    '{\r\n\t"note":  "caf\u00e9",\r\n\t"model_config_list": [\r\n'
    '\t\t{"config": {"name": "a",   "base_path": "a", "scale": 1.50}}\r\n\t]\r\n}'
)


def command(*arguments):
    return main(["ovms", *map(str, arguments)])


def entries(file):
    return [item["config"] for item in json.loads(file.read_text())["model_config_list"]]


def test_list_models_finds_models_and_graphs_at_any_depth(tmp_path, capsys, monkeypatch):
    for path in ("a/1/m.onnx", "org/b/2/m.xml", "g/graph.pbtxt", "empty/1/notes.txt", ".hidden/1/m.onnx"):
        write(tmp_path / path, "")
    (tmp_path / "org/up").symlink_to(tmp_path)
    monkeypatch.setenv("OVMS_MODEL_REPOSITORY_PATH", str(tmp_path))
    assert command("--list_models") == 0
    assert capsys.readouterr().out.splitlines()[1:] == ["a", "g", "org/b"]
    assert command("--list_models", "--model_repository_path", tmp_path / "absent") == 1


def test_adding_and_removing_leave_the_rest_of_the_file_as_it_was(tmp_path):
    real = write(tmp_path / "real.json", HAND_WRITTEN)
    real.chmod(0o640)
    (file := tmp_path / "config.json").symlink_to(real)
    model = ("--config_path", file, "--model_name", "b")
    settings = ("--model_path", "/models/b", "--nireq", 2, "--plugin_config", '{"NUM_STREAMS": 1}')

    assert command("--add_to_config", *model, *settings) == 0
    added = {"name": "b", "base_path": "/models/b", "nireq": 2, "plugin_config": {"NUM_STREAMS": 1}}
    assert entries(file)[1] == added
    assert b'}},\r\n\t\t{\r\n\t\t\t"config": {\r\n' in file.read_bytes()

    assert command("--remove_from_config", *model) == 0
    assert file.read_bytes() == HAND_WRITTEN.encode()
    assert file.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert sorted(tmp_path.iterdir()) == [file, real]


def test_the_repository_gives_the_file_and_the_path(tmp_path):
    assert command("--add_to_config", "--model_repository_path", tmp_path, "--model_name", "org/a") == 0
    assert command("--add_to_config", tmp_path, "--model_name", "b") == 0
    assert [entry["base_path"] for entry in entries(tmp_path / "config.json")] == [f"{tmp_path}/org/a", "b"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--add_to_config", "--model_name", "resnet"), "'resnet' is already there"),
        (("--add_to_config", "--model_name", "b", "--layout", "XY"), "--layout: "),
        (("--remove_from_config", "--model_name", "resnt"), "did you mean 'resnet'?"),
    ],
)
def test_a_refused_edit_changes_nothing(tmp_path, capsys, arguments, words):
    file = write_config(tmp_path / "config.json", {"name": "resnet"})
    before = file.read_bytes()
    assert command(*arguments, "--config_path", file) == 1
    assert words in capsys.readouterr().err
    assert file.read_bytes() == before


def test_edits_at_the_same_time_all_take_effect(tmp_path):
    file, names = tmp_path / "config.json", [f"m{number:02}" for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        codes = pool.map(lambda name: command("--add_to_config", file, "--model_name", name), names)
    assert set(codes) == {0}
    assert sorted(entry["name"] for entry in entries(file)) == names


@given(st.lists(st.sampled_from("abc"), max_size=5), st.sampled_from("abc"), st.sampled_from([None, 0, 3]))
def test_an_edit_means_what_it_would_on_the_parsed_file(names, name, indent):
    def config(names):
        return {"model_config_list": [{"config": {"name": each}} for each in names], "after": "],"}

    document = Document(json.dumps(config(names), indent=indent), "")
    if name in names:
        assert json.loads(without_entry(document, name)) == config(each for each in names if each != name)
    else:
        assert json.loads(with_entry(document, {"name": name})) == config([*names, name])
