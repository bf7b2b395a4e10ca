"""Single rows for a random forest and for XGBoost, beside MLServer's own runtimes for them."""

import json
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import xgboost
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

from benchmarks import CACHE
from benchmarks.calls import Call, kserve_rest
from benchmarks.cases import Case, Target
from benchmarks.load import under_load
from benchmarks.process import Server
from benchmarks.servers import mlserver, tensorgate

IN_FLIGHT = 32
FILES = {"forest": "forest.joblib", "xgboost": "xgboost.json"}
RUNTIMES = {"forest": "mlserver_sklearn.SKLearnModel", "xgboost": "mlserver_xgboost.XGBoostModel"}
BATCHING = {"max_batch_size": IN_FLIGHT, "max_batch_time": 0.005}
ROWS, CLASSES = make_classification(5000, 20, n_informative=10, random_state=0)


@cache
def trained(name: str) -> tuple[Any, Path]:
    file = CACHE / "models" / FILES[name]
    file.parent.mkdir(parents=True, exist_ok=True)
    if name == "forest":
        joblib.dump(model := RandomForestClassifier(100, random_state=0).fit(ROWS, CLASSES), file)
    else:
        (model := xgboost.XGBClassifier(n_estimators=200).fit(ROWS, CLASSES)).save_model(file)
    return model, file


def one_row(name: str) -> Call:
    """It asks for the probabilities, so that each server does the same work and a wrong tree would show."""
    row = ROWS[:1].astype(np.float32) + 0.5
    call = kserve_rest(name, {"input": row}, lambda: {"predict_proba": trained(name)[0].predict_proba(row)})
    body = json.loads(call.body) | {"outputs": [{"name": "predict_proba"}]}
    return Call(call.protocol, call.path, json.dumps(body).encode(), call.check)


def peer(model: str, name: str, workers: int, **settings: float) -> Server:
    def model_settings(_: Path) -> dict:
        return {"implementation": RUNTIMES[model], "parameters": {"uri": str(trained(model)[1])}, **settings}

    libraries = [f"scikit-learn=={version('scikit-learn')}", f"xgboost=={xgboost.__version__}"]
    runtimes = ["mlserver-sklearn==1.7.1", "mlserver-xgboost==1.7.1", "httptools", *libraries]
    runtimes.append("uvloop==0.21.0")  # its worker does not start on a later one
    return mlserver.server(model, model_settings, name, workers, ("mlserver-tabular", *runtimes))


def cases() -> Iterator[Case]:
    for model, title, at_defaults, when_batched in [
        ("forest", "Random forest, 100 trees", 15, 1.5),
        ("xgboost", "XGBoost, 200 trees", 8, None),
    ]:
        servers = [
            tensorgate.server(lambda _, model=model: [trained(model)[1]]),
            peer(model, "mlserver-defaults", workers=1),
            peer(model, "mlserver", workers=0),
            peer(model, "mlserver-batched", workers=0, **BATCHING),
        ]
        yield Case(
            model,
            f"{title}, REST, one row of 20 floats, {IN_FLIGHT} in flight",
            [under_load(server, one_row(model), IN_FLIGHT) for server in servers],
            [
                Target("mlserver-defaults", at_least=at_defaults),
                Target("mlserver"),
                Target("mlserver-batched", at_least=when_batched),
            ],
        )
