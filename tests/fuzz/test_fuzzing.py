"""A short, seeded pass of each fuzzer, and the inputs that once broke a parser."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from fuzz import targets
from fuzz.rest import fuzz_rest
from tensorgate.backends.text_generation.parsing import Parser
from tensorgate.backends.text_generation.tools import FORMATS
from tensorgate.core.tasks.generation import Text, ToolCall

RUNS = 1500
PAST_FAULTS = {
    "a second entry for an input, with a field too many": (
        "tfserving_grpc",
        bytes.fromhex("120d 0a0178 1208 0801 22040000803f  1207 0a0178 1200 1801"),
    ),
    "a graph's input nested past the stack": ("tfserving_json", b'\x0e{"inputs":<999:[>1<999:]>}'),
    "another key nested past the stack": (
        "tfserving_json",
        b'\x0b{"inputs":[<130:1,>1],"z":<999:[>1<999:]>}',
    ),
}


@pytest.mark.skipif(not find_spec("atheris"), reason="atheris has no build for this platform")
@pytest.mark.system
def test_a_short_run_finds_no_fault_in_any_parser(tmp_path):
    command = [
        sys.executable,
        "-m",
        "fuzz",
        *targets.NAMES,
        f"--runs={RUNS}",
        "--seed=1",
        "--folder",
        tmp_path,
    ]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert done.stdout.count(f": {RUNS} inputs") == len(targets.NAMES)


@pytest.mark.system
def test_the_rest_api_keeps_to_its_own_document(tmp_path):
    statuses = fuzz_rest(examples=5, seed=1, folder=tmp_path)
    assert statuses.keys() >= {200, 400}


@pytest.mark.parametrize(("target", "data"), PAST_FAULTS.values(), ids=PAST_FAULTS)
def test_an_input_that_once_broke_a_parser_passes(target, data):
    import_module(f"fuzz.targets.{target}").check(data)


def test_a_long_text_given_at_once_is_read_to_its_end():
    parts = Parser("never", FORMATS["phi4"]).feed('functools[{"name":"f"}] ' * 999 + "func", last=True)
    assert parts == [ToolCall("f", "{}")] * 999 + [Text("content", "func")]


def test_a_tools_schema_may_nest_deeper_than_the_stack():
    schema = {"type": "string"}
    for _ in range(900):
        schema = {"anyOf": [schema]}
    parser = Parser("never", FORMATS["qwen3coder"], {"f": {"properties": {"a": schema}}})
    assert parser.feed("<function=f><parameter=a>1</function>", last=True) == [ToolCall("f", '{"a":"1"}')]
