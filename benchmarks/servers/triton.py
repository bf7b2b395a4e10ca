"""NVIDIA's C++ server, from the PyTriton wheel. The wheel has the Python backend, but no native one."""

import json
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from benchmarks import CORES
from benchmarks.install import ONNXRUNTIME, environment
from benchmarks.models import ADD_ONE, Model
from benchmarks.process import HOST, Launch, Server, free_ports
from benchmarks.servers import PROGRAMS, kserve_ready

PYTHON = sysconfig.get_python_version()
MAX_BATCH = 32


def server(name: str, fill: Callable[[Path], object]) -> Server:
    """`fill` writes models to the repository that it gets, with `add_model` or `add_onnx`."""

    def prepare(folder: Path) -> Launch:
        packages = _site_packages()
        home = packages / "pytriton/tritonserver"
        backend = folder / "backends/python"
        backend.mkdir(parents=True)
        for file in [*home.glob("backends/python/*.*"), *home.glob(f"python_backend_stubs/{PYTHON}/*")]:
            (backend / file.name).symlink_to(file)
        fill(folder / "models")
        rest, grpc, metrics = free_ports(3)
        command = [
            *(
                home / "bin/tritonserver",
                "--model-repository=models",
                f"--backend-directory={backend.parent}",
            ),
            *(f"--http-address={HOST}", f"--grpc-address={HOST}", f"--metrics-address={HOST}"),
            *(f"--http-port={rest}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"),
            *("--allow-gpu-metrics=false", "--disable-auto-complete-config"),
        ]
        libraries = f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}"
        return Launch(command, rest, grpc, {"LD_LIBRARY_PATH": libraries, "PYTHONHOME": sys.base_prefix})

    return Server(name, prepare, kserve_ready())


def add_model(repository: Path, name: str, config: str, python: str | None = None) -> Path:
    """Writes a model's `config.pbtxt`, and its `model.py` if it has one. Returns its version folder."""
    version = repository / name / "1"
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(config)
    if python is not None:
        # The backend's embedded interpreter knows no virtual environment, and ignores PYTHONPATH.
        paths = [str(_site_packages()), str(PROGRAMS)]
        (version / "model.py").write_text(f"import sys; sys.path[:0] = {paths!r}\n{python}")
    return version


def add_onnx(repository: Path, model: Model, *, per_core: bool = False, batched: bool = False) -> None:
    """Runs `model` on the Python backend: in one instance (Triton's default), or in one for each core."""
    instances, threads = (CORES, 1) if per_core else (1, model.threads)
    path = json.dumps(str(model.path), ensure_ascii=False)
    lines = [
        'backend: "python"',
        f"instance_group {{ kind: KIND_CPU count: {instances} }}",
        f'parameters {{ key: "path" value {{ string_value: {path} }} }}',
        f'parameters {{ key: "threads" value {{ string_value: "{threads}" }} }}',
        *_signature(model, batched),
    ]
    if batched:
        lines.append(f"max_batch_size: {MAX_BATCH} dynamic_batching {{}}")
    add_model(repository, model.name, "\n".join(lines), (PROGRAMS / "triton_model.py").read_text())


def serve(model: Model) -> Server:
    return server("triton-python", lambda repository: add_onnx(repository, model))


def serve_per_core(model: Model) -> Server:
    return server("triton-per-core", lambda repository: add_onnx(repository, model, per_core=True))


def serve_batched(model: Model) -> Server:
    return server(
        "triton-batched", lambda repository: add_onnx(repository, model, per_core=True, batched=True)
    )


def ceiling() -> Server:
    """ADD_ONE as a C backend with no runtime at all, which no real native backend can outrun."""

    def fill(repository: Path) -> None:
        lines = [
            'backend: "add_one"',
            "instance_group { kind: KIND_CPU }",
            *_signature(ADD_ONE, batched=False),
        ]
        library = add_model(repository, ADD_ONE.name, "\n".join(lines)) / "libtriton_add_one.so"
        subprocess.run(["cc", "-O3", "-shared", "-fPIC", "-o", library, PROGRAMS / "add_one.c"], check=True)

    return server("triton-ceiling", fill)


def _site_packages() -> Path:
    return environment("triton", "nvidia-pytriton==0.7.0", ONNXRUNTIME) / f"lib/python{PYTHON}/site-packages"


def _signature(model: Model, batched: bool) -> list[str]:
    session = model.session(threads=1)
    lines = []
    for side, tensors in (("input", session.get_inputs()), ("output", session.get_outputs())):
        for tensor in tensors:
            element = tensor.type.removeprefix("tensor(").removesuffix(")")
            datatype = np_to_triton_dtype(np.dtype("float32" if element == "float" else element))
            dims = [size if isinstance(size, int) else -1 for size in tensor.shape[1 if batched else 0 :]]
            lines.append(f'{side} {{ name: "{tensor.name}" data_type: TYPE_{datatype} dims: {dims} }}')
    return lines
