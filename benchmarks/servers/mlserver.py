"""MLServer, with its access log off. Unless given workers, it infers in its main process, with no queue."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.install import ONNXRUNTIME, environment
from benchmarks.models import Model
from benchmarks.process import HOST, Launch, Server, free_ports
from benchmarks.servers import PROGRAMS, kserve_ready


def server(
    model_name: str,
    model_settings: Callable[[Path], dict],
    name: str = "mlserver",
    workers: int = 0,
    packages: Sequence[str] = ("mlserver", "httptools", ONNXRUNTIME),
) -> Server:
    """`model_settings` may write a module to the folder that it gets, and returns the model's settings.

    `packages` is the name of the environment, and what it needs beside MLServer.
    """

    def prepare(folder: Path) -> Launch:
        program = environment(packages[0], "mlserver==1.7.1", *packages[1:]) / "bin/mlserver"
        rest, grpc, metrics = free_ports(3)
        addresses = {"host": HOST, "http_port": rest, "grpc_port": grpc, "metrics_port": metrics}
        (folder / "settings.json").write_text(
            json.dumps({"parallel_workers": workers, "debug": False} | addresses)
        )
        (folder / "model-settings.json").write_text(json.dumps({"name": model_name} | model_settings(folder)))
        return Launch([program, "start", folder], rest, grpc, {"PYTHONPATH": str(PROGRAMS)})

    return Server(name, prepare, kserve_ready(model_name))


def serve(model: Model) -> Server:
    def model_settings(_: Path) -> dict:
        parameters = {"uri": str(model.path), "extra": {"threads": model.threads}}
        return {"implementation": "mlserver_model.OnnxModel", "parameters": parameters}

    return server(model.name, model_settings)
