"""A table in each form that a client sends, through the real command. MLflow's server is the oracle."""

import json
import os
import shutil

import joblib
import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.linear_model import LogisticRegression, Ridge

from tests.support import models
from tests.support.server import eventually, infer, serve
from tests.support.tabular import NUMBERS, churn_pipeline, customers, plain, predictions, records

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
pytestmark = pytest.mark.system

FRAME, RISK = customers()
NEW = customers(30, seed=1)[0]
FLOATS = FRAME[NUMBERS].fillna(40).astype(float)
CHURN = churn_pipeline(LogisticRegression())
RIDGE = Ridge().fit(FLOATS.to_numpy(), RISK)
CSV = NEW.to_csv(index=False)


def save_mlflow_models(root):
    import mlflow
    from mlflow.models import infer_signature

    class Greeter(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return pd.DataFrame({"text": params["word"] + " " + model_input.name, "n": model_input.n * 2})

    class Nested(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input):
            return [{"tags": sorted(tags)} for tags in model_input.tags]

    narrow, people = FLOATS.astype("float32"), pd.DataFrame({"name": ["Ada"], "n": [1]})
    greeting = infer_signature(people, pd.DataFrame({"text": ["a"], "n": [1]}), {"word": "Hello"})
    lgbm = lightgbm.LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1).fit(narrow, RISK)
    network = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        g (float[n, 3] x) => (float[n, 1] y) <float[3, 1] w = {1, 10, 100}> { y = MatMul(x, w) }
    """)
    pickled = {"serialization_format": "cloudpickle"}
    for name, flavor, model, signature, more in [
        ("sk", mlflow.sklearn, CHURN, infer_signature(FRAME.dropna()), pickled),
        ("proba", mlflow.sklearn, CHURN, None, pickled | {"pyfunc_predict_fn": "predict_proba"}),
        ("unnamed", mlflow.sklearn, RIDGE, infer_signature(FLOATS), {"serialization_format": "skops"}),
        ("xgb", mlflow.xgboost, xgboost.XGBClassifier(n_jobs=1).fit(FLOATS, RISK > 2), None, {}),
        ("lgb", mlflow.lightgbm, lgbm.booster_, infer_signature(narrow), {}),
        ("onnx", mlflow.onnx, network, infer_signature(narrow), {}),
    ]:
        flavor.save_model(model, root / name, signature=signature, pip_requirements=["pandas==1.5.3"], **more)
    mlflow.pyfunc.save_model(
        root / "greeter", python_model=Greeter(), signature=greeting, pip_requirements=[]
    )
    mlflow.pyfunc.save_model(root / "nested", python_model=Nested(), pip_requirements=[])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, model in (("churn", CHURN), ("ridge", RIDGE)):
        (root / name / "1").mkdir(parents=True)
        joblib.dump(model, root / name / "1/model.joblib")
    (root / "add.onnx").write_bytes(models.add(1))
    save_mlflow_models(root)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root, "--poll-seconds", 0.2) as server:
        yield server


def scored_by_mlflow(folder, body, content_type="application/json"):
    from mlflow.pyfunc import load_model, scoring_server

    model = load_model(str(folder))
    reply = scoring_server.invocations(body, content_type, model, model.metadata.get_input_schema())
    return json.loads(reply.response)["predictions"]


def bodies(frame):
    rows = records(frame)
    yield {"dataframe_records": rows}
    yield {"dataframe_split": json.loads(frame.to_json(orient="split", double_precision=15))}
    yield {"instances": rows}
    yield {"inputs": {name: [row[name] for row in rows] for name in frame}}


def test_every_body_gives_the_models_answer_with_columns_in_any_order(server):
    expected, frame = CHURN.predict_proba(NEW).tolist(), NEW.iloc[:, ::-1].assign(note="ignored")
    in_order = {"inputs": [list(row.values()) for row in records(NEW)]}
    for body in (*bodies(frame), in_order):
        assert predictions(server, "proba", body) == expected
        assert predictions(server, "churn", body) == CHURN.predict(NEW).tolist()


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        NEW.to_csv().replace("ü", "u\u0308").encode(),
        NEW.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n").encode("utf-8-sig"),
        NEW.to_csv(index=False, sep="\t").encode("utf-16"),
        NEW.to_csv(index=False, decimal=",", na_rep="#N/A").replace("True", "TRUE").encode("cp1252"),
        ("Customers,,,,,\n\n" + CSV.replace("\n", "\n,,,,,\n \n", 3).replace("age", "Age")).encode(),
        ("sep=|\n" + CSV.replace(",", "|")).encode(),
        CSV.replace(",", ", ").replace("\n", ",,\r").encode(),
    ],
    ids=range(8),
)
def test_a_csv_gives_the_same_answer_however_it_was_saved(server, content):
    assert predictions(server, "proba", content=content) == CHURN.predict_proba(NEW).tolist()


def test_a_model_without_names_takes_columns_in_order(server):
    expected = RIDGE.predict([[1, 2.5, 3]]).tolist()
    for csv in ("1,2.5,3", "a,b,c\n1,2.5,3", ",0,1,2\n0,1,2.5,3", "a;b;c\n1;2,5;3"):
        assert predictions(server, "ridge", content=csv) == expected
    assert predictions(server, "ridge", {"dataframe_records": [{"2": 3, "0": 1, "1": 2.5}]}) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        *((body, "column 'city' is missing") for body in bodies(NEW.drop(columns="city"))),
        (NEW.drop(columns="age").to_csv(), "column 'age' is missing"),
        (
            {"dataframe_records": records(NEW.assign(age="old"))},
            "column 'age' holds 'old'; expected a number",
        ),
        ({"dataframe_records": records(NEW.assign(city=7))}, "column 'city' holds 7; expected a string"),
        ({"dataframe_records": records(NEW.assign(city="Paris"))}, "unknown categories ['Paris']"),
        ({"dataframe_records": []}, "no rows"),
        ({"dataframe_split": {"columns": ["a", "a"], "data": [[1, 2]]}}, "column 'a' is given twice"),
        ({"inputs": [[1, 2]]}, "the model takes rows of 6 columns"),
        ({"inputs": [[1]], "instances": [[1]]}, "exactly one of"),
        ({"inputs": records(NEW), "params": {"k": 1}}, "takes no params"),
        (CSV + "1,2\n", "line 32 of the CSV has 2 values"),
        (NEW.assign(calls="1,234").to_csv(), "may separate thousands or decimals"),
    ],
)
def test_a_bad_table_gets_a_400_that_names_the_cause(server, body, message):
    reply = server.http.post(
        "/v2/models/churn/invocations", **{"json" if type(body) is dict else "content": body}
    )
    assert (reply.status_code, reply.json()["error_code"]) == (400, "BAD_REQUEST")
    assert message in reply.json()["message"]


def test_kserve_takes_an_input_for_each_column_or_one_matrix(server, client):
    known = NEW.dropna(subset="city")
    inputs = {name: known[[name]].to_numpy() for name in known}
    answer = infer(
        client, "churn", inputs | {"city": np.char.encode(inputs["city"].astype(str)).astype(object)}
    )
    assert_array_equal(answer.as_numpy("predict_proba"), CHURN.predict_proba(known))
    assert answer.as_numpy("predict").shape == (len(known), 1)
    for dtype in (np.float32, np.int64):
        matrix = FLOATS.to_numpy(dtype)[:1]
        assert_array_equal(
            plain(infer(client, "ridge", {"any": matrix}).as_numpy("predict")), RIDGE.predict(matrix)
        )


def test_null_is_a_missing_value_over_kserve_and_tensorflow_serving(server):
    frame = NEW.assign(calls=NEW.calls.where(NEW.calls > 2).astype("Int64"))
    rows, expected = records(frame), CHURN.predict_proba(frame.astype({"calls": float})).tolist()
    types = {"city": "BYTES", "calls": "INT32", "paperless": "BOOL"}
    inputs = [
        {"name": key, "datatype": types.get(key, "FP64"), "shape": [30], "data": [row[key] for row in rows]}
        for key in frame
    ]
    reply = server.http.post("/v2/models/churn/infer", json={"inputs": inputs}).json()
    assert np.reshape(reply["outputs"][1]["data"], (-1, 2)).tolist() == expected
    reply = server.http.post("/v1/models/churn:predict", json={"instances": rows}).json()
    assert [row["predict_proba"] for row in reply["predictions"]] == expected


def test_the_metadata_has_the_columns_the_classes_and_other_versions(server):
    metadata = server.http.get("/v2/models/sk").json()
    assert json.loads(metadata["properties"]["predict_proba.classes"]) == ["leaves", "stays"]
    assert json.loads(metadata["properties"]["columns"]) == list(FRAME)
    assert {"name": "city", "datatype": "BYTES", "shape": [-1]} in metadata["inputs"]
    assert metadata["rt_info"]["model_info"] == {"saved_with": "pandas 1.5.3"}
    assert "it was saved with pandas 1.5.3" in server.output


@pytest.mark.parametrize("name", ["sk", "unnamed", "xgb", "lgb", "onnx"])
def test_a_flavour_that_we_run_answers_as_mlflow_does(server, root, name):
    frame = NEW.dropna(subset="city").replace("NA", "Bern") if name == "sk" else FLOATS[:30] / 3
    sent = frame if name == "xgb" else frame.iloc[:, ::-1]  # MLflow sorts columns only by a signature
    for body in list(bodies(sent))[:2]:
        expected = scored_by_mlflow(root / name, json.dumps(body))
        assert_frame_equal(pd.DataFrame(predictions(server, name, body)), pd.DataFrame(expected), rtol=1e-12)
    expected = scored_by_mlflow(root / name, csv := sent.round(6).to_csv(index=False), "text/csv")
    assert_frame_equal(
        pd.DataFrame(predictions(server, name, content=csv)), pd.DataFrame(expected), rtol=1e-12
    )


def test_a_python_function_gets_params_and_nested_values(server, root):
    body = {"dataframe_records": [{"n": 2, "name": "Grace"}], "params": {"word": "Hi"}}
    assert predictions(server, "greeter", body) == [{"text": "Hi Grace", "n": 4}]
    assert predictions(server, "greeter", content="n;name\r\n3;Ada\r\n") == [{"text": "Hello Ada", "n": 6}]
    nested = {"dataframe_records": [{"tags": ["b", "a"]}]}
    assert predictions(server, "nested", nested) == scored_by_mlflow(root / "nested", json.dumps(nested))
    for bad, message in (
        (body | {"params": {"wort": "Hi"}}, "no param 'wort'"),
        (nested, "missing inputs ['name'"),
    ):
        reply = server.http.post("/v2/models/greeter/invocations", json=bad)
        assert (reply.status_code, message in reply.json()["error"]) == (400, True), reply.text
    inputs = {"name": np.array([b"Ada"], object), "n": np.array([4], np.int32)}
    answer = infer(server.client(), "greeter", inputs, parameters={"word": "Bye"})
    assert [answer.as_numpy(name).tolist() for name in ("text", "n")] == [[[b"Bye Ada"]], [[8]]]


def test_any_tensor_model_takes_invocations(server):
    assert predictions(server, "add", {"inputs": [[1, 2]]}) == [[2, 3]]
    assert predictions(server, "add", {"instances": [{"x": [1, 2]}]}) == [[2, 3]]
    assert predictions(server, "add", content="a,b\n1,2\n") == [[2, 3]]


def test_a_new_version_that_fails_on_real_rows_is_held_back(server, root, tmp_path):
    body = {"dataframe_records": records(NEW)}
    predictions(server, "churn", body)
    strict = churn_pipeline(LogisticRegression())
    strict[0].named_transformers_["pipeline-1"].steps.pop(0)  # no imputer, so a missing age fails
    for version, model in ((2, strict), (3, churn_pipeline(LogisticRegression(C=1e-6)))):
        (tmp_path / "new").mkdir()
        joblib.dump(model, tmp_path / "new/model.joblib")
        shutil.move(tmp_path / "new", root / f"churn/{version}")
        if version == 2:
            server.wait_for("churn.* 2 .*fails with INVALID_ARGUMENT")
    eventually(lambda: predictions(server, "churn", body) == model.predict(NEW).tolist())
    shutil.rmtree(root / "churn/3")


def test_a_lone_model_answers_at_the_root(server, root):
    assert "several models" in server.http.post("/invocations", json={}).json()["error"]
    with serve(root / "xgb") as alone:
        assert alone.http.get("/ping").status_code == 200
        reply = alone.http.post("/invocations", json={"dataframe_records": records(FLOATS)})
        assert reply.json() == {
            "predictions": predictions(server, "xgb", {"inputs": FLOATS.to_numpy().tolist()})
        }
