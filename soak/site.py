"""The files that the server is started on."""

import json
import math
from pathlib import Path

from soak import models
from soak.store import BUCKET, Store
from tests.support.language import write_llm_graph

PADDING = 256 * 1024
"""Of the versions that are copied in halves or downloaded."""
HEAVY_PRODUCTS = 24


class Site:
    def __init__(self, folder: Path, store: Store, language_model: Path | None) -> None:
        self.folder = folder
        self.store = store
        files = language_model.rglob("*") if language_model else ()
        self.language_model_mib = math.ceil(sum(file.stat().st_size for file in files) / 2**20)
        """The room that the server's copy of it takes."""
        self.config = folder / "config.json"
        for name in ("plain", "swapped", "isolated", "optional"):
            self.publish(name, 1, models.adder(name, 1))
        self.publish("heavy", 1, models.worker("heavy", HEAVY_PRODUCTS))
        self.publish("neighbour", 1, models.worker("neighbour", 1))
        for make in (models.trapping, models.looping, models.swelling):
            self.publish(make.__name__, 1, make())
        _write(folder / "crashing/1/model.py", models.crashing())
        if language_model:  # at a precision at which an answer does not depend on the load
            write_llm_graph(folder / "writer", language_model)
        store.objects[self.key(1)] = models.adder("remote", 1, PADDING)
        _write(folder / "sum/1/model.xml", models.accumulator())
        _write(folder / "graph/graph.pbtxt", models.calling_graph(*models.MEMBERS["graph"]).encode())
        for file, content in models.embedder().items():
            _write(folder / "embedder" / file, content)
        self.configure(optional=False)

    def file(self, model: str, version: int) -> Path:
        return self.folder / model / str(version) / "model.onnx"

    def key(self, version: int) -> str:
        """Of the model in the store."""
        return f"remote/{version}/model.onnx"

    def publish(self, model: str, version: int, content: bytes) -> None:
        """Straight into its place, as `cp` would, so the server may see it half written."""
        _write(self.file(model, version), content)

    def configure(self, optional: bool) -> None:
        """With or without the model of that name."""
        plain = ["plain", "swapped", "heavy", "neighbour", "graph", "embedder", *models.DEADLY]
        plain += ["optional"] * optional + ["writer"] * bool(self.language_model_mib)
        entries = {name: {} for name in plain} | {
            "sum": {"stateful": True},
            "isolated": {"isolation": "process"},
            "remote": {"base_path": f"s3://{BUCKET}/remote"},
        }
        config = {
            "model_config_list": [
                {"config": {"name": name, "base_path": name} | more} for name, more in entries.items()
            ],
            "pipeline_config_list": [models.chain("pipeline", *models.MEMBERS["pipeline"])],
        }
        _write(self.config, json.dumps(config).encode())


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
