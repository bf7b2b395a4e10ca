"""Which files are models, which count as code, and what is said of those that cannot be served."""

import pickle
import zipfile

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from sklearn.cluster import DBSCAN
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from tensorgate import Engine
from tensorgate.errors import ConfigError
from tensorgate.repository.pulling import PullOptions, pull
from tests.support import buckets, models
from tests.support.hub import stand_in_hub
from tests.support.server import serve

X = np.arange(80.0).reshape(40, 2)
Y = X.sum(axis=1)
ONNX = models.add(1)
SCRIPT = b"def predict(x: float) -> float:\n    return x\n"
PICKLE, SCALER = pickle.dumps(Ridge().fit(X, Y)), pickle.dumps(StandardScaler().fit(X))
XGBOOST = bytes(xgboost.XGBRegressor(n_estimators=1, n_jobs=1).fit(X, Y).get_booster().save_raw("json"))
LIGHTGBM = (
    lightgbm.LGBMRegressor(n_estimators=1, n_jobs=1, verbose=-1).fit(X, Y).booster_.model_to_string().encode()
)
FOREST = skops.io.dumps(RandomForestRegressor(2).fit(X, Y))
WITH_CODE = skops.io.dumps(make_pipeline(FunctionTransformer(np.fliplr), Ridge()).fit(X, Y))
CLUTTER = {
    "config.json": b"{}",
    "labels.txt": b"tree\nbush\n",
    "requirements.txt": b"xgboost",
    "a.json": b"[]",
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def platforms(engine):
    entries = engine._core.catalog.entries.items()
    return {name: entry.latest.servable.description.platform for name, entry in entries if entry.latest}


@pytest.mark.parametrize(
    ("files", "served"),
    [
        ({"net.onnx": ONNX, "model.pkl": PICKLE, "trees.json": XGBOOST} | CLUTTER, {"m": "onnxruntime_onnx"}),
        ({"net.onnx": ONNX, "extras/scaler.pkl": SCALER}, {"m": "onnxruntime_onnx"}),
        ({"net.onnx": ONNX, "2023/scaler.pkl": SCALER}, {"m": "onnxruntime_onnx"}),
        ({"model.py": SCRIPT, "model.pkl": PICKLE, "trees.json": XGBOOST}, {"m": "python"}),
        ({"model.py": SCRIPT, "weights/model.json": XGBOOST}, {"m": "python"}),
        ({"a/1/model.onnx": ONNX, "model.pkl": PICKLE}, {"a": "onnxruntime_onnx"}),
        ({"model.json": XGBOOST, "scaler.pkl": SCALER} | CLUTTER, {"m": "xgboost"}),
        ({"1/churn.pkl": PICKLE, "1/rows.pkl": pickle.dumps(X)} | CLUTTER, {"m": "sklearn"}),
        ({"1/xgboost.model": XGBOOST}, {"m": "xgboost"}),
        (
            {"a.pkl": PICKLE, "b.json": XGBOOST, "c.txt": LIGHTGBM, "d.skops": FOREST},
            {"a": "sklearn", "b": "xgboost", "c": "lightgbm", "d": "sklearn"},
        ),
        (
            {"a.onnx": ONNX, "b.json": XGBOOST, "c/1/model.pkl": PICKLE, "scaler.pkl": SCALER},
            {"a": "onnxruntime_onnx", "b": "xgboost", "c": "sklearn"},
        ),
    ],
)
def test_a_tabular_file_is_a_model_unless_it_is_a_part_of_another(tmp_path, files, served):
    with Engine(write(tmp_path / "m", files), poll_seconds=0) as engine:
        assert platforms(engine) == served


def zipped(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr(name, b"")
    return (tmp_path / "zip").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.h5", b"\x89HDF\r\n", "Keras model; export it"),
        ("m.keras", "config.json", "Keras model; export it"),
        ("m.ckpt", "archive/data.pkl", "PyTorch checkpoint.*torch.export"),
        ("pytorch_model.bin", "archive/data.pkl", "PyTorch checkpoint"),
        ("m.safetensors", b"\x02\0\0\0\0\0\0\0{}", "safetensors weights.*tensorgate pull"),
        ("m.cbm", b"CBM1", "CatBoost"),
        ("model.plan", b"ftrt", "TensorRT plan; serve the ONNX"),
        ("m", b"GGUF\3", "GGUF"),
        ("m.tar.gz", b"\x1f\x8b", "archive; unpack it"),
        ("rows.csv", b"a,b\n1,2\n", "table of data.*/invocations"),
        ("dump.txt", b"booster[0]:\n", "dump of trees.*save_model"),
        ("m.h5", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("labels.txt", b"tree\nbush\n", "is not a model file"),
        ("m.pkl", pickle.dumps({"scaler": 1, "clf": Ridge()}), "holds a dict.*its item 'clf'"),
        ("m.pkl", pickle.dumps(pd.DataFrame(X)), "holds a DataFrame, which has no predict"),
        ("m.pkl", pickle.dumps(DBSCAN().fit(X)), "holds a DBSCAN, which has no predict"),
        ("m.pkl", pickle.dumps(Ridge()), "not fitted"),
        ("m.pkl", b"cno_such_module\nThing\n.", "needs the module 'no_such_module'"),
        ("m.pkl", b"c__main__\nThing\n.", "needs 'Thing' from the script.*cloudpickle"),
        ("m.pkl", PICKLE[:200], "cut short"),
        ("m.skops", FOREST[:200], "cut short"),
        ("m.json", XGBOOST[:400], "cut short"),
        ("m.txt", LIGHTGBM[:300], "cut short"),
        ("xgboost.model", b"binf\0\0\0?", "old binary one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_served_is_explained(tmp_path, name, content, message):
    write(tmp_path, {name: zipped(tmp_path, content) if isinstance(content, str) else content})
    with pytest.raises(ConfigError, match=message):
        Engine(tmp_path / name, poll_seconds=0)


def test_so_is_a_folder_that_holds_one(tmp_path, caplog):
    with pytest.raises(ConfigError, match="Keras model"):
        Engine(write(tmp_path / "a", {"1/model.keras": b"PK"}), poll_seconds=0)
    Engine(write(tmp_path / "b", {"model.keras": b"PK"}), poll_seconds=0).close()
    assert "has no model to serve: 'model.keras' seems to be a Keras model" in caplog.text


def test_a_compressed_pickle_is_found_in_a_folder(tmp_path):
    joblib.dump(Ridge().fit(X, Y), tmp_path / "churn.joblib", compress=3)
    with Engine(f"m={tmp_path}", poll_seconds=0) as engine:
        assert platforms(engine) == {"m": "sklearn"}


@pytest.mark.parametrize(
    ("file", "content", "is_code"),
    [
        ("model.pkl", PICKLE, True),
        ("model.py", SCRIPT, True),
        ("model.skops", WITH_CODE, True),
        ("model.skops", FOREST, False),
        ("model.skops", skops.io.dumps(HistGradientBoostingClassifier(max_iter=1).fit(X, Y > 50)), False),
        ("model.json", XGBOOST, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_code_from_the_hub_must_be_allowed(monkeypatch, tmp_path, file, content, is_code):
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.files = {file: content, "README.md": b""}
        url = "hf://org/repo" if file.endswith((".pkl", ".skops")) else f"hf://org/repo/{file}"
        if is_code:
            with pytest.raises(ConfigError, match="add --allow-remote-code"):
                Engine(url, poll_seconds=0)
            with pytest.raises(ConfigError, match="add --allow-remote-code"):
                pull(url, PullOptions(), tmp_path / "pulled")
        with Engine(url, poll_seconds=0, allow_remote_code=is_code) as engine:
            assert list(platforms(engine)) == ["org/repo"]
        pulled = pull(url, PullOptions(allow_remote_code=is_code), tmp_path / "pulled").path
        assert (pulled / file).read_bytes() == content


@pytest.mark.system
def test_code_from_a_bucket_must_be_allowed():
    with buckets.moto() as port:
        bucket = buckets.S3(port, "models")
        files = {"pickle/1/model.pkl": PICKLE, "code/1/model.skops": WITH_CODE, "script/1/model.py": SCRIPT}
        for name, content in (
            files | {"data/1/model.skops": FOREST, "trees.json": XGBOOST + b" " * 2**24}
        ).items():
            bucket.put(f"all/{name}", content)
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_REGION": "us-east-1"}
        env = buckets.environment(S3_ENDPOINT=f"127.0.0.1:{port}", AWS_EC2_METADATA_DISABLED="true", **keys)
        with serve("s3://models/all", "--isolation", "none", env=env) as server:
            names = ("pickle", "code", "script", "data", "trees")
            ready = [name for name in names if server.http.get(f"/v2/models/{name}/ready").is_success]
            assert ready == ["data", "trees"]
            assert server.output.count("add --allow-remote-code") >= 3
        sources = ("s3://models/all/script", "s3://models/all/trees.json")
        with serve(*sources, "--allow-remote-code", "--isolation", "none", env=env) as server:
            assert all(server.http.get(f"/v2/models/{name}/ready").is_success for name in ("script", "trees"))
