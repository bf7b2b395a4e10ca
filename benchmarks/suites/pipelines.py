"""What a pipeline adds to its models: in a chain, and for each shard of a split."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.calls import kserve_grpc
from benchmarks.cases import P50, Case, Contender, Target
from benchmarks.direct import best_alone
from benchmarks.load import under_load
from benchmarks.models import ADD_ONE, MINILM, Model, floats, tokens
from benchmarks.process import Server
from benchmarks.servers import tensorgate, triton

LINKS = [replace(ADD_ONE, name=name) for name in ("first", "second", "third")]
SENTENCES = 64


def cases() -> Iterator[Case]:
    row = floats(10)
    call = kserve_grpc("pipeline", row, lambda: {"y": row["x"] + 3})
    servers = [_chain(LINKS, ["x"], "y"), triton.server("triton-ensemble", _fill_ensemble)]
    yield Case(
        "chain",
        "A chain of three models that add one, gRPC, 10 floats, 32 in flight",
        [under_load(server, call, 32) for server in servers],
        [Target("triton-ensemble", at_least=1.5)],
    )

    batch = {name: np.repeat(x, SENTENCES, axis=0) for name, x in tokens(16).items()}
    batch["input_ids"][:, 1] += np.arange(SENTENCES)  # so that shards out of order would be caught
    output = "last_hidden_state"
    shards = {name: x[:, None] for name, x in batch.items()}
    call = kserve_grpc("pipeline", shards, cache(lambda: {output: MINILM.answer(batch)[output][:, None]}))
    yield Case(
        "split",
        f"all-MiniLM-L6-v2, {SENTENCES} shards of 16 tokens against one batch of them, gRPC, 1 in flight",
        [under_load(_chain([MINILM], list(batch), output, split=True), call, 1), best_alone(MINILM, batch)],
        [Target("bare-runtime", at_least=0.8)],
    )

    server = _chain([ADD_ONE], ["x"], "y", split=True)

    def split_into(count: int) -> Contender:
        x = floats(10 * count)["x"].reshape(count, 1, 10)
        return under_load(
            server, kserve_grpc("pipeline", {"x": x}, lambda: {"y": x + 1}), 1, f"{count}-shards"
        )

    yield Case(
        "shards",
        "A model that adds one, split 100 and 1,000 ways, gRPC, 1 in flight",
        [split_into(100), split_into(1000)],
        [Target("100-shards", at_most=11, metric=P50, subject="1000-shards")],  # linear, within a tenth
    )


def _chain(models: Sequence[Model], inputs: list[str], output: str, split: bool = False) -> Server:
    """Tensorgate with one pipeline, in which each model's output feeds the next."""
    sources = [{"node_name": "request", "data_item": name} for name in inputs]
    nodes = []
    for model in models:
        links = [{name: source} for name, source in zip(inputs, sources, strict=True)]
        node = {"name": model.name, "type": "DL model", "model_name": model.name, "inputs": links}
        nodes.append(node | {"outputs": [{"data_item": output, "alias": output}]})
        sources = [{"node_name": model.name, "data_item": output}]
    pipeline = {"name": "pipeline", "inputs": inputs, "nodes": nodes, "outputs": [{output: sources[0]}]}
    if split:
        pipeline["demultiply_count"] = -1

    def arguments(folder: Path) -> list[str | Path]:
        config = folder / "config.json"
        config.write_text(json.dumps({"model_config_list": [], "pipeline_config_list": [pipeline]}))
        return [*(f"{model.name}={model.path}" for model in models), config]

    return tensorgate.server(arguments)


def _fill_ensemble(repository: Path) -> None:
    tensors = ["x", "once", "twice", "y"]
    steps = []
    for model, source, result in zip(LINKS, tensors, tensors[1:], strict=False):
        triton.add_onnx(repository, model)
        steps.append(
            f'step {{ model_name: "{model.name}" model_version: -1 '
            f'input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{result}" }} }}'
        )
    lines = [
        'platform: "ensemble"',
        'input { name: "x" data_type: TYPE_FP32 dims: [-1, -1] }',
        'output { name: "y" data_type: TYPE_FP32 dims: [-1, -1] }',
        f"ensemble_scheduling {{ {' '.join(steps)} }}",
    ]
    triton.add_model(repository, "pipeline", "\n".join(lines))
