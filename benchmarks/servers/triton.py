"""NVIDIA's C++ server, from the PyTriton wheel. The wheel has the Python backend, and we add two in C."""

import json
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from tritonclient.utils import np_to_triton_dtype

from benchmarks import CORES
from benchmarks.install import ONNXRUNTIME, conda, environment
from benchmarks.models import ADD_ONE, Model
from benchmarks.process import HOST, Launch, Server, free_ports
from benchmarks.servers import PROGRAMS, kserve_ready

PYTHON = sysconfig.get_python_version()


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


def add_onnx(repository: Path, model: Model, *, per_core: bool = False) -> None:
    """Runs `model` on the Python backend: in one instance (Triton's default), or in one for each core."""
    instances, threads = (CORES, 1) if per_core else (1, model.threads)
    path = json.dumps(str(model.path), ensure_ascii=False)
    lines = [
        'backend: "python"',
        f"instance_group {{ kind: KIND_CPU count: {instances} }}",
        f'parameters {{ key: "path" value {{ string_value: {path} }} }}',
        f'parameters {{ key: "threads" value {{ string_value: "{threads}" }} }}',
        *_signature(model, batched=False),
    ]
    add_model(repository, model.name, "\n".join(lines), (PROGRAMS / "triton_model.py").read_text())


def serve(model: Model) -> Server:
    return server("triton-python", lambda repository: add_onnx(repository, model))


def serve_per_core(model: Model) -> Server:
    return server("triton-per-core", lambda repository: add_onnx(repository, model, per_core=True))


def ceiling() -> Server:
    """ADD_ONE as a C backend with no runtime at all, which no real native backend can outrun."""

    def fill(repository: Path) -> None:
        lines = [
            'backend: "add_one"',
            "instance_group { kind: KIND_CPU }",
            *_signature(ADD_ONE, batched=False),
        ]
        _compile("add_one", add_model(repository, ADD_ONE.name, "\n".join(lines)))

    return server("triton-ceiling", fill)


class Settings(NamedTuple):
    """Of a model on the native backend."""

    instances: int
    threads: int
    batch: int = 0
    """The most requests in a dynamic batch. 0 turns batching off."""
    delay_us: int = 0

    def __str__(self) -> str:
        return "-".join(f"{name}{value}" for name, value in self._asdict().items() if value)


def sweep(batches: Sequence[int]) -> list[Settings]:
    """Both ways to divide the cores, with batches of each size, which may also wait to fill."""
    return [
        *(Settings(CORES // threads, threads, batch) for threads in {1, CORES} for batch in batches),
        *(Settings(CORES, 1, batch, delay_us=1000) for batch in batches if batch),
    ]


def native(settings: Settings, *models: Model, name: str = "triton-native") -> Server:
    """Runs the models through ONNX Runtime's C API, with no Python anywhere in a call."""

    def fill(repository: Path) -> None:
        # The API only ever grows, so an older release's header fits the library that every server runs.
        headers = conda("onnxruntime-headers", "--no-deps", "onnxruntime-cpp=*=*cpu") / "include"
        [header] = headers.rglob("onnxruntime_c_api.h")
        [library] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
        (backend := repository.parent / "backends/onnx").mkdir()
        (backend / "libonnxruntime.so.1").symlink_to(library)
        _compile(
            "onnx",
            backend,
            f"-DTHREADS={settings.threads}",
            f"-I{header.parent}",
            library,
            f"-Wl,-rpath,{backend}",
        )

        lines = ['backend: "onnx"', f"instance_group {{ kind: KIND_CPU count: {settings.instances} }}"]
        if settings.batch:
            lines.append(f"max_batch_size: {settings.batch}")
            lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {settings.delay_us} }}")
        for model in models:
            config = "\n".join([*lines, *_signature(model, batched=bool(settings.batch))])
            (add_model(repository, model.name, config) / "model.onnx").symlink_to(model.path)

    return server(name, fill)


def _compile(backend: str, folder: Path, *flags: str | Path) -> None:
    source, library = PROGRAMS / f"{backend}.c", folder / f"libtriton_{backend}.so"
    subprocess.run(["cc", "-O3", "-shared", "-fPIC", "-o", library, source, *flags], check=True)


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
            shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
            lines.append(f'{side} {{ name: "{tensor.name}" data_type: TYPE_{datatype} {shape} }}')
    return lines
