"""Sends a real server what schemathesis makes of its own OpenAPI document: requests that fit it, and not."""

import math
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

import hypothesis
import requests
import schemathesis
from hypothesis import strategies as st
from schemathesis.specs.openapi import checks

from tests.support import models
from tests.support.server import PATIENCE_S, serve

CHECKS = [checks.content_type_conformance, checks.response_schema_conformance]


def fuzz_rest(examples: int, seed: int, folder: Path) -> Counter[int]:
    """How many replies had each status. Raises at the first fault."""
    for name in ("echo", "spare"):
        models.write(folder / name / "1/model.onnx", models.identity(models.FLOAT))
    statuses = Counter[int]()
    with serve(folder) as server, requests.Session() as session:
        session.trust_env = False  # no proxy
        schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())

        def send(case: schemathesis.Case) -> None:
            reply = case.call(f"http://{server.address}", session, timeout=PATIENCE_S)
            statuses[status := reply.status_code] += 1
            # The document's `default` would excuse any status, so it does not count.
            documented = str(status) in case.operation.definition.raw["responses"]
            assert documented or status in (404, 405), f"{status} {reply.text}\n{case.as_curl_command()}"
            case.validate_response(reply, checks=CHECKS)

        for operation in schema.include(tag=["KServe", "MLflow"]).get_all_operations():
            hypothesis.seed(seed or Random().getrandbits(32))(
                hypothesis.settings(
                    max_examples=examples,
                    deadline=None,
                    database=None,
                    derandomize=False,
                    suppress_health_check=list(hypothesis.HealthCheck),
                )(hypothesis.given(cases(operation.ok()))(send))
            )()
        assert "Traceback" not in server.output, server.output
    return statuses


@st.composite
def cases(draw: st.DrawFn, operation: Any) -> schemathesis.Case:
    """Left alone, a random request would name no model, or no input of one. Most are pointed at one."""
    modes = list(schemathesis.GenerationMode) if "requestBody" in operation.definition.raw else []
    case = draw(st.one_of(map(operation.as_strategy, modes)) if modes else operation.as_strategy())
    known = {"name": "spare" if "/repository/" in operation.path else "echo", "version": "1"}
    for key in sorted(known.keys() & (case.path_parameters or {}).keys()):
        if draw(st.integers(0, 7)) < 7:
            case.path_parameters[key] = known[key]
    if isinstance(case.body, dict) and "inputs" in case.body and draw(st.integers(0, 2)) < 2:
        shape = draw(st.lists(st.integers(0, 3), max_size=3))
        data = draw(st.lists(st.floats(width=32), min_size=math.prod(shape), max_size=math.prod(shape)))
        values = [value if math.isfinite(value) else None for value in data]
        case.body = case.body | {
            "inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": values}]
        }
        case.headers = {}
    return case
