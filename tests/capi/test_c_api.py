"""Real C and C++ programs, built with pkg-config and run with no Python variables in their environment."""

import ctypes
import os
import re
import shlex
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc
from onnx import TensorProto

from tensorgate.cli import main
from tests.support import graphs, ir_models, models
from tests.support.handlers import handler
from tests.support.models import write
from tests.support.ovms import ADD_TWICE, write_config
from tests.support.ports import reserved_port
from tests.support.server import PATIENCE_S

pytestmark = pytest.mark.system

PROGRAMS = Path(__file__).parent / "programs"
EXAMPLE = Path(__file__).parents[2] / "examples/embedded"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]

ONNX_TYPES = {"BF16": "BFLOAT16", "FP16": "FLOAT16", "FP32": "FLOAT", "FP64": "DOUBLE", "BOOL": "BOOL"}
ONNX_TYPES |= {f"I{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)} | {"STRING": "STRING"}
ONNX_TYPES |= {f"U{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)}

HANDLERS = {
    "fails": "def predict(x: Floats) -> Floats: raise ValueError('as asked')",
    "remembers": "seen = []\ndef predict(x: Floats) -> Floats: return seen.append(x) or seen[0]",
    "census": "import gc\ndef predict(x: Floats) -> int: return (gc.collect(), sys.getallocatedblocks())[1]",
}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capi") / "built here"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXXFLAGS", shlex.join([*WARNINGS, "-O0"]))
        assert main(["capi", "build", str(folder)]) == 0
    return folder


def compiled(prefix, source):
    where = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "ovms"], env=where, text=True)
    compiler = ["cc", "-std=c99", "-pedantic"] if source.suffix == ".c" else ["c++", "-std=c++17"]
    program = prefix / source.stem
    subprocess.run([*compiler, *WARNINGS, "-pthread", source, *shlex.split(flags), "-o", program], check=True)
    return program


def output_of(*command):
    done = subprocess.run(command, env={}, capture_output=True, text=True, timeout=150, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has everything.json and small.json."""
    folder = tmp_path_factory.mktemp("żółw")

    def entry(name, content=None, **settings):
        if content:
            write(folder / name / "1/model.onnx", content)
        return {"name": name, "base_path": name, **settings}

    write(folder / "m/2/model.onnx", models.add(10, (1, 2)))
    small = [
        entry("m", models.add(1, (1, 2)), model_version_policy={"all": {}}),
        entry("add_onnx", models.add(), runtime="onnxruntime"),
    ]
    write_config(folder / "small.json", *small)
    write(folder / "cut-short.json", "{")

    write(folder / "mapped/1/mapping_config.json", '{"outputs": {"twice": "doubled"}}')
    ir_models.save(folder / "mapped/1", ir_models.two_ways())
    graphs.python_graph(folder / "graph", "return []")
    for name, body in HANDLERS.items():
        handler(folder / name / "model.py", body)
    miswired = ADD_TWICE | {"name": "miswired", "inputs": ["other"]}
    write_config(
        folder / "everything.json",
        *small,
        *map(entry, ["mapped", "graph", *HANDLERS]),
        entry("broken", b"not a model"),
        entry("scalar", models.add(1, ())),
        entry("ranged", models.add(1, ("a", "b", "c")), shape="(-1,2:5,3)"),
        entry("isolated", models.add(), runtime="onnxruntime", isolation="process"),
        *(
            entry(f"same_{ours}", models.identity(getattr(TensorProto, kind), ["n"]), runtime="onnxruntime")
            for ours, kind in ONNX_TYPES.items()
        ),
        pipeline_config_list=[ADD_TWICE, miswired],
    )
    return folder


@pytest.fixture(scope="module")
def launch(prefix, folder):
    """Runs promises.cpp, which must then exit cleanly and leave no child."""
    program = compiled(prefix, PROGRAMS / "promises.cpp")

    @contextmanager
    def launch(config, **environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen([program, config], cwd=folder, env=environment, **pipes) as process:

            def check(*promises):
                for promise in promises:
                    print(promise, file=process.stdin)
                    assert process.stdout.readline() == "kept\n", promise

            check.process = psutil.Process(process.pid)
            try:
                yield check
                children = check.process.children()
                process.stdin.close()
                assert process.wait(PATIENCE_S) == 0
                assert not [child for child in children if child.is_running()]
            finally:
                process.kill()

    return launch


@pytest.fixture(scope="module")
def check(launch):
    exact_heap = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}  # cached blocks would count as in use
    with launch("everything.json", LANG="C.UTF-8", PYTHONHOME="/nowhere", **exact_heap) as check:
        check("started")
        yield check


@pytest.mark.parametrize(
    "promise",
    [
        "models_versions_and_pipelines_answer",
        "outputs_have_mapped_names_in_order",
        "every_type_passes_through",
        "strings_are_std_strings",
        "the_callers_buffer_is_written_once",
        "nothing_keeps_the_callers_memory",
        "bad_requests_are_explained",
        "calls_in_the_wrong_order_are_explained",
        "callbacks_are_called_once",
        "a_failed_run_reaches_the_caller",
        "a_callback_may_infer",
        "servables_describe_themselves",
        "the_server_describes_itself",
        "signals_and_the_locale_are_left_alone",
        "every_allocation_is_freed",
    ],
)
def test_a_running_server(check, promise):
    check(promise)


def test_with_no_port_set_nothing_listens(check):
    assert check.process.connections() == []


def test_the_server_stops_and_starts_again(launch):
    with launch("small.json") as check:
        check("stopped", "bad_settings_are_explained", "stopped")
        check("started", "a_stop_finishes_accepted_calls")
        check("started", "a_callback_may_stop_the_server")
        check("started", "busy", "a_forked_child_gets_a_status", "stopped")
        check("started")  # and then it exits in the middle of calls


def test_ports_serve_until_the_stop(launch, folder):
    with socket.create_server(("127.0.0.1", reserved_port())) as squatter:
        grpc_port, rest_port = squatter.getsockname()[1], reserved_port()
        with launch("small.json", GRPC_PORT=str(grpc_port), REST_PORT=str(rest_port)) as check:
            check("the_port_is_taken")
            squatter.close()
            check("listening", "stopped")
            assert check.process.connections() == []
            check("listening", "signals_and_the_locale_are_left_alone")
            x = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
            url = f"http://127.0.0.1:{rest_port}/v2/models/m/infer"
            reply = httpx.post(url, json={"inputs": [x]}, timeout=PATIENCE_S, trust_env=False)
            assert reply.json()["outputs"][0]["data"] == [11, 12]
            with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client:
                x = tritonclient.grpc.InferInput("x", [1, 2], "FP32")
                x.set_data_from_numpy(np.float32([[1, 2]]))
                assert client.infer("m", [x]).as_numpy("y").tolist() == [[11, 12]]
    assert "no effect here: --grpc_workers" in (folder / "server.log").read_text()


def test_eight_threads_get_their_own_answers(prefix, folder):
    assert (
        output_of(compiled(prefix, PROGRAMS / "threads.c"), folder / "small.json") == "100000 right answers\n"
    )


def test_the_example_reads_its_digit(prefix):
    said = output_of(compiled(prefix, EXAMPLE / "classify.c"), EXAMPLE / "config.json")
    assert said.startswith("This is a 3, with probability ")


def test_a_null_in_any_place_of_any_function_gives_a_status(prefix):
    optional = {"data of InputSetData", "data of OutputSetData", "context of SetCompletionCallback"}
    optional |= {"display of ServerSetGlobalVADisplay"}
    library = ctypes.CDLL(prefix / "lib/libovms_shared.so")
    declared = re.findall(
        r"^(\S+) (OVMS_\w+)\((.*?)\);", (prefix / "include/ovms.h").read_text(), re.M | re.S
    )
    assert len(declared) == 67
    anything = ctypes.create_string_buffer(8)  # never used, since every pointer is checked first
    for result, name, listed in declared:
        function, parameters = getattr(library, name), listed.split(",")
        function.restype = None if result == "void" else ctypes.c_void_p
        is_pointer = ["*" in parameter or "Callback_t" in parameter for parameter in parameters]
        for place in np.flatnonzero(is_pointer):
            argument = parameters[place].split()[-1]
            if f"{argument} of {re.sub('OVMS_(InferenceRequest)?', '', name)}" in optional:
                continue
            arguments = [anything if pointer else ctypes.c_size_t(1) for pointer in is_pointer]
            arguments[place] = None
            status, code = ctypes.c_void_p(function(*arguments)), ctypes.c_uint32()
            if result != "void":
                library.OVMS_StatusCode(status, ctypes.byref(code))
                assert code.value == 255, (name, argument)
                library.OVMS_StatusDelete(status)


@pytest.mark.parametrize(
    ("compiler", "words"), [("no-such-compiler", "install g++"), ("false", "compiler failed")]
)
def test_a_failed_build_says_why_and_keeps_the_old_library(prefix, monkeypatch, capsys, compiler, words):
    monkeypatch.setenv("CXX", compiler)
    assert main(["capi", "build", str(prefix)]) == 1
    assert words in capsys.readouterr().err
    assert sorted(file.name for file in (prefix / "lib").iterdir()) == ["libovms_shared.so", "pkgconfig"]
