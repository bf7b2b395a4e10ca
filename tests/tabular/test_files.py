"""Which files are models, which count as code, and what is said of those that cannot be served."""

import pickle
import zipfile

import joblib
import lightgbm
import numpy as np
import pandas as pd
import psutil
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
from tests.support.server import eventually, serve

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
        ({"net.onnx": ONNX, "traced.pt2": b""}, {"m": "onnxruntime_onnx"}),
        ({"1/net.onnx": ONNX, "1/model.pt2": b""}, {"m": "onnxruntime_onnx"}),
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
    caplog.set_level("WARNING", "tensorgate")
    with pytest.raises(ConfigError, match="Keras model"):
        Engine(write(tmp_path / "a", {"1/model.keras": b"PK"}), poll_seconds=0)
    Engine(write(tmp_path / "b", {"model.keras": b"PK"}), poll_seconds=0).close()
    assert "has no model to serve: 'model.keras' seems to be a Keras model" in caplog.text


def test_a_compressed_pickle_is_found_in_a_folder(tmp_path):
    joblib.dump(Ridge().fit(X, Y), tmp_path / "churn.joblib", compress=3)
    with Engine(f"m={tmp_path}", poll_seconds=0) as engine:
        assert platforms(engine) == {"m": "sklearn"}


SCALE = "class Scale:\n    def predict(self, rows):\n        return rows[:, 0] * {}\n"
GUARD = "if __name__ == '__main__':\n    raise SystemExit('trained again')\n"


def pickle_of(module):
    return f"c{module}\nScale\n)R.".encode()


def test_each_pickle_finds_its_own_code_beside_it(tmp_path):
    places = [
        ("features", "features.py", ""),
        ("features", "features.py", ""),
        ("shop.features", "shop/features.py", ""),
        ("__main__", "train.py", GUARD),
        ("__main__", "from-the-notebook.py", ""),
    ]
    for factor, (module, file, rest) in enumerate(places):
        files = {"model.pkl": pickle_of(module), file: (SCALE.format(factor) + rest).encode()}
        write(tmp_path / f"m{factor}/1", files | {"unfinished.py": b"Scale ("})
    with Engine(tmp_path, poll_seconds=0) as engine:
        for factor in range(len(places)):
            assert engine.infer(f"m{factor}", {"input": X[3:4]})["predict"].tolist() == [[6 * factor]]


@pytest.mark.parametrize(
    ("scripts", "message"),
    [
        ({"train.py": "train()"}, "from train.py, which would run again"),
        ({"a.py": "", "b.py": ""}, "a.py and b.py each"),
    ],
)
def test_a_script_is_not_run_again_or_guessed_at(tmp_path, scripts, message):
    files = {name: (SCALE.format(1) + rest).encode() for name, rest in scripts.items()}
    with pytest.raises(ConfigError, match=message):
        Engine(write(tmp_path, files | {"m.pkl": pickle_of("__main__")}) / "m.pkl", poll_seconds=0)


@pytest.mark.system
def test_a_runner_restarts_with_the_code_that_was_beside_the_pickle(tmp_path):
    write(tmp_path, {"m.pkl": pickle_of("__main__"), "train.py": (SCALE.format(2) + GUARD).encode()})
    with serve(tmp_path / "m.pkl") as server:
        (tmp_path / "train.py").write_text(SCALE.format(3))
        for child in psutil.Process(server.process.pid).children(recursive=True):
            child.kill()

        def answer():
            return server.http.post("/invocations", json={"inputs": [[1, 0]]}).json().get("predictions")

        assert eventually(answer) == [2]


@pytest.mark.parametrize("other", [None, "net.pt2", "1/model.py", "config.pbtxt", "more/MLmodel"])
def test_an_mlflow_folder_from_the_hub_brings_no_code_along(monkeypatch, tmp_path, other):
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.files = {"MLmodel": b"flavors: {xgboost: {data: model.json}}", "model.json": XGBOOST}
        if other:
            hub.files[other] = b""
            with pytest.raises(ConfigError, match=f"{other}.*add --allow-remote-code"):
                Engine("hf://org/repo/MLmodel", poll_seconds=0)
        else:
            assert (pull("hf://org/repo", PullOptions(), tmp_path / "pulled").path / "MLmodel").exists()


def test_pytorchs_files_are_pulled_by_name_and_count_as_code(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.files = {"net.pt2": b"PK"}
        with pytest.raises(ConfigError, match="add --allow-remote-code"):
            pull("hf://org/repo/net.pt2", PullOptions())
        assert pull("hf://org/repo/net.pt2", PullOptions(allow_remote_code=True)).path.read_bytes() == b"PK"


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
