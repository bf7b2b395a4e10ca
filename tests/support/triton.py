"""NVIDIA's Triton server, from the PyTriton wheel, which has only its Python backend."""

import os
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress

import httpx
import tritonclient.grpc
import tritonclient.http

from tests.support.environments import python_with
from tests.support.ports import reserved_port
from tests.support.server import Server, eventually

PYTHON = sysconfig.get_python_version()
ON_LOOPBACK = [
    f"--{kind}-{flag}" for kind in ("http", "grpc", "metrics") for flag in ("address=127.0.0.1", "port=0")
]
ECHO = """
import triton_python_backend_utils as utils


class TritonPythonModel:
    def execute(self, requests):
        return [
            utils.InferenceResponse([utils.Tensor("y" + x.name()[1:], x.as_numpy()) for x in each.inputs()])
            for each in requests
        ]
"""


def stand_in(repository, *flags, **options):
    """`tensorgate triton` on free ports of loopback."""
    return Server("triton", f"--model-repository={repository}", *ON_LOOPBACK, *flags, **options)


def metrics_url(server):
    return server.wait_for("Metrics: ").split()[-1]


def _installed():
    """Its folder of packages, and the environment that it runs in."""
    packages = (
        python_with("triton", ["nvidia-pytriton==0.7.0"]).parents[1] / f"lib/python{PYTHON}/site-packages"
    )
    libraries = f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}"
    return packages, {**os.environ, "LD_LIBRARY_PATH": libraries, "PYTHONHOME": sys.base_prefix}


def triton_help():
    packages, variables = _installed()
    command = [packages / "pytriton/tritonserver/bin/tritonserver", "--help"]
    return subprocess.run(command, env=variables, capture_output=True, text=True).stderr


@contextmanager
def triton(folder, flags=("--allow-metrics=false", "--disable-auto-complete-config")):
    """Serves `folder/models`. One with no model.py gets one that gives every input xNAME back as yNAME.

    Yields a client for each of "http" and "grpc".
    """
    packages, variables = _installed()
    home, backend = packages / "pytriton/tritonserver", folder / "backends/python"
    backend.mkdir(parents=True)
    for file in [*home.glob("backends/python/*.*"), *home.glob(f"python_backend_stubs/{PYTHON}/*")]:
        (backend / file.name).symlink_to(file)
    for model in (folder / "models").iterdir():
        (model / "1").mkdir(exist_ok=True)
        code = file.read_text() if (file := model / "1/model.py").exists() else ECHO
        # The backend's embedded interpreter knows no virtual environment.
        file.write_text(f"import sys; sys.path.insert(0, {str(packages)!r})\n{code}")
    ports = {"http": reserved_port(), "grpc": reserved_port()}
    command = [
        *(home / "bin/tritonserver", "--model-repository=models", f"--backend-directory={backend.parent}"),
        *(
            f"--{kind}-{flag}"
            for kind, port in ports.items()
            for flag in ("address=127.0.0.1", f"port={port}")
        ),
        *(*flags, "--exit-timeout-secs=0"),
    ]

    def is_ready():
        assert process.poll() is None, "Triton has exited"
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{ports['http']}/v2/health/ready", trust_env=False).is_success

    with subprocess.Popen(command, cwd=folder, env=variables) as process:
        try:
            eventually(is_ready)
            clients = {}
            for kind, port in ports.items():
                clients[kind] = getattr(tritonclient, kind).InferenceServerClient(f"127.0.0.1:{port}")
                clients[kind].address = f"127.0.0.1:{port}"
            yield clients
        finally:
            process.terminate()
