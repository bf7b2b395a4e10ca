"""Each kind of model gives its own library's answer, to the last bit wherever the library is repeatable."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import threadpoolctl
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, decomposition, ensemble, linear_model, neighbors, svm
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from tensorgate import Engine
from tensorgate.core.scheduling import probe
from tensorgate.errors import ConfigError, InvalidArgument
from tests.support.tabular import NUMBERS, churn_pipeline, columns, customers, plain

FRAME, RISK = customers()
NEW = customers(60, seed=1)[0]
X, NEW_X = (frame[NUMBERS].fillna(40).to_numpy() for frame in (FRAME, NEW))
BINARY, THREE = (RISK > 2).astype(int), np.digitize(RISK, [1.5, 2.5])
NAMES = np.array(["low", "mittelmäßig", "high"])[THREE]
TREES = {"n_estimators": 8, "n_jobs": 1}
LGBM = TREES | {"verbose": -1}


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "HANDOFF_S", 60)  # merging pays, however the probe's runs are held up
    engines = []

    def serve(model, name="m.joblib", **settings):
        file = tmp_path / name
        if name.endswith((".joblib", ".skops", ".pkl")):
            dump = {".joblib": joblib.dump, ".skops": skops.io.dump}.get(file.suffix)
            dump(model, file) if dump else file.write_bytes(cloudpickle.dumps(model))
        else:
            model.save_model(file)
        entry = {"config": {"name": "m", "base_path": str(file), **settings}}
        (config := tmp_path / "config.json").write_text(json.dumps({"model_config_list": [entry]}))
        engines.append(Engine(config if settings else f"m={file}", poll_seconds=0))
        return engines[-1]

    yield serve
    for engine in engines:
        engine.close()


def ask(engine, inputs):
    inputs = {"input": inputs} if isinstance(inputs, np.ndarray) else inputs
    return {name: plain(array) for name, array in engine.infer("m", inputs).items()}


def batching(engine):
    with engine._core.lease("m") as model:
        return model.servable.notes()["batching"]


def check(answer, model, data, compare=assert_array_equal):
    methods = [name for name in ("predict", "predict_proba") if hasattr(model, name)] or ["transform"]
    assert list(answer) == methods
    for name in methods:
        expected = getattr(model, name)(data)
        expected = np.stack(expected, axis=1) if isinstance(expected, list) else expected
        (compare if expected.dtype.kind == "f" else assert_array_equal)(answer[name], expected)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (ensemble.RandomForestClassifier(8), NAMES),
        (ensemble.RandomForestClassifier(4), np.c_[BINARY, 1 - BINARY]),
        (ensemble.ExtraTreesRegressor(8), RISK),
        (ensemble.RandomForestRegressor(4), np.c_[RISK, -RISK]),
        (ensemble.GradientBoostingClassifier(n_estimators=5), RISK > 2),
        (ensemble.IsolationForest(n_estimators=5), None),
        (make_pipeline(StandardScaler(), linear_model.LogisticRegression()), THREE),
        (GridSearchCV(linear_model.Ridge(), {"alpha": [1, 2]}, cv=2), RISK),
        (svm.SVC(), NAMES),
        (neighbors.KNeighborsClassifier(), NAMES),
        (cluster.KMeans(3, n_init=1), None),
        (decomposition.PCA(2), None),
        (xgboost.XGBClassifier(**TREES), THREE),
        (xgboost.XGBRegressor(**TREES, missing=0), RISK),
        (lightgbm.LGBMClassifier(**LGBM), NAMES),
        (make_pipeline(StandardScaler(), lightgbm.LGBMRegressor(**LGBM)), RISK),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_pickled_estimator_answers_as_it_does_itself(served, model, target):
    np.random.seed(0)  # a model that gave every made-up row one answer would leave its batching undecided
    engine = served(model.fit(X, target))
    for data in (NEW_X, NEW_X.astype(np.float32)):
        check(ask(engine, data), model, data.astype(float) if isinstance(model, cluster.KMeans) else data)
    assert batching(engine).startswith("on")


def test_a_forest_agrees_at_every_threshold_and_on_missing_values(served):
    forest = ensemble.RandomForestClassifier(5, random_state=0).fit(FRAME[NUMBERS].to_numpy(), NAMES)
    splits = np.concatenate([each.tree_.threshold for each in forest.estimators_])
    splits = splits[np.abs(splits) < 1e6]
    narrow = splits.astype(np.float32)
    edges = [splits, np.nextafter(splits, 1e9), narrow, np.nextafter(narrow, 1e9), np.nextafter(narrow, -1e9)]
    data = np.random.default_rng(0).choice(np.concatenate([*edges, [np.nan] * 50]), (3000, 3))
    engine = served(forest, "m.skops")
    check(ask(engine, data), forest, data)
    with pytest.raises(InvalidArgument, match="too large"):
        ask(engine, np.full((1, 3), 1e300))


@pytest.mark.parametrize("name", ["m.joblib", "m.skops", "m.pkl"])
def test_a_pipeline_takes_its_columns_by_name_in_any_order(served, name):
    model = churn_pipeline()
    engine = served(model, name)
    check(ask(engine, columns(NEW.iloc[:, ::-1])), model, NEW)
    check(ask(engine, {"rows": NEW.to_numpy()}), model, NEW)
    assert batching(engine).startswith("on")


def test_a_pipeline_of_texts_takes_strings(served):
    texts = ["good film", "bad film", "très good", "awful and bad"]
    model = make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression()).fit(texts, [1, 0, 1, 0])
    check(ask(served(model), {"text": texts}), model, texts)


def test_targets_with_different_classes_get_an_output_each(served):
    model = ensemble.RandomForestClassifier(3).fit(X, np.c_[BINARY, THREE])
    answer = ask(served(model), NEW_X)
    for target, expected in enumerate(model.predict_proba(NEW_X)):
        assert_array_equal(answer[f"predict_proba_{target}"], expected)


@pytest.mark.parametrize(
    ("model", "target", "name"),
    [
        (xgboost.XGBClassifier(**TREES), BINARY, "m.json"),
        (xgboost.XGBClassifier(**TREES), THREE, "m.ubj"),
        (xgboost.XGBClassifier(**TREES, objective="multi:softmax"), THREE, "m.json"),
        (xgboost.XGBClassifier(**TREES), np.c_[BINARY, 1 - BINARY], "m.json"),
        (xgboost.XGBClassifier(**TREES, booster="gblinear"), BINARY, "m.json"),
        (xgboost.XGBRegressor(**TREES, booster="dart"), RISK, "m.ubj"),
        (xgboost.XGBRegressor(**TREES), np.c_[RISK, -RISK], "m.json"),
    ],
)
def test_an_xgboost_file_answers_as_the_class_that_saved_it(served, model, target, name):
    data = NEW[NUMBERS].to_numpy()
    check(ask(served(model.fit(X, target), name), data), model, data)


def test_only_the_scikit_learn_class_stops_at_the_best_iteration(served):
    model = xgboost.XGBRegressor(n_estimators=50, n_jobs=1, early_stopping_rounds=5, learning_rate=1)
    model.fit(X[:200], RISK[:200], eval_set=[(X[200:], RISK[200:])], verbose=False)
    whole = model.get_booster().predict(xgboost.DMatrix(NEW_X, nthread=1))
    assert not np.array_equal(whole, model.predict(NEW_X))
    check(ask(served(model, "m.json"), NEW_X), model, NEW_X)
    assert_array_equal(ask(served(model.get_booster(), "b.json"), NEW_X)["predict"], whole)


def with_categories(frame, ordered=False):
    frame = frame.astype({"city": "category", "plan": "category"})
    return frame.assign(plan=frame.plan.cat.as_ordered()) if ordered else frame


@pytest.mark.parametrize("name", ["m.ubj", "m.joblib"])
def test_xgboost_takes_categories_by_name(served, name):
    model = xgboost.XGBClassifier(**TREES, enable_categorical=True).fit(with_categories(FRAME), BINARY)
    engine = served(model, name)
    check(ask(engine, columns(NEW)), model, with_categories(NEW))
    with pytest.raises(InvalidArgument, match="column 'city' holds 'Paris', which is not among"):
        ask(engine, columns(NEW.assign(city="Paris")))


def test_the_categories_that_xgboost_loses_can_be_given(served):
    frame = FRAME.assign(city=FRAME.city.map({"Bern": "京都", "NA": "大阪", "Zürich": "東京"}))
    model = xgboost.XGBRegressor(**TREES, enable_categorical=True).fit(with_categories(frame), RISK)
    engine = served(model, "m.json", options={"categories": {"city": ["京都", "大阪", "東京"]}})
    check(ask(engine, columns(frame)), model, with_categories(frame))


@pytest.mark.parametrize("ordered", [False, True])
def test_lightgbm_takes_categories_by_name_and_an_unknown_one_as_missing(served, ordered):
    model = lightgbm.LGBMClassifier(**LGBM, min_data_per_group=5).fit(with_categories(FRAME, ordered), BINARY)
    new = NEW.replace({"Bern": "Paris"})
    answer = ask(served(model.booster_, "m.txt"), columns(new))
    assert_array_equal(answer["predict"], model.booster_.predict(with_categories(new, ordered)))
    assert_array_equal(answer["predict_proba"], model.predict_proba(with_categories(new, ordered)))
    check(ask(served(make_pipeline(model)), columns(new)), model, with_categories(new, ordered))


def test_a_booster_that_an_editor_saved_gives_the_same_answer(tmp_path):
    lgbm, xgb = lightgbm.LGBMRegressor(**LGBM).fit(X, RISK), xgboost.XGBRegressor(**TREES).fit(X, RISK)
    text = json.dumps(json.loads(xgb.get_booster().save_raw("json")), indent=1)
    for model, name, content in ((lgbm, "m.txt", lgbm.booster_.model_to_string()), (xgb, "m.json", text)):
        (tmp_path / name).write_text(content, "utf-8-sig", newline="\r\n")
        with Engine(tmp_path / name, poll_seconds=0) as engine:
            check(ask(engine, NEW_X), model, NEW_X)


class Centred(BaseEstimator):
    def fit(self, rows, target=None):
        return self

    def transform(self, rows):
        return rows - rows.mean(axis=0)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (FunctionTransformer(np.log1p), "on"),
        (FunctionTransformer(np.cumsum, kw_args={"axis": 0}), "off: the function of a FunctionTransformer"),
        (FunctionTransformer(lambda rows: rows / len(rows)), "off: the function of a FunctionTransformer"),
        (Centred(), "off: Centred is not known"),
        (decomposition.NMF(2, tol=1), "off: NMF is not known"),
    ],
)
def test_requests_are_merged_only_where_every_step_keeps_rows_apart(served, step, reason):
    model = make_pipeline(step, linear_model.Ridge()).fit(np.abs(X), RISK)
    engine = served(model, "m.pkl")
    assert batching(engine).startswith(reason)
    check(ask(engine, np.abs(NEW_X)), model, np.abs(NEW_X), assert_allclose)


def test_a_bad_row_fails_only_its_own_request(served):
    model = churn_pipeline()
    engine = served(model, batching={"max_size": 8, "max_wait_s": 60})
    rows = NEW[:8].assign(city=["Paris", *["Bern"] * 7])
    with ThreadPoolExecutor(8) as pool:
        bad, *good = (pool.submit(ask, engine, columns(rows[row : row + 1])) for row in range(8))
    assert "Paris" in str(bad.exception())
    answers = np.concatenate([each.result()["predict_proba"] for each in good])
    assert_array_equal(answers, model.predict_proba(rows[1:]))


class Threads(BaseEstimator):
    def __init__(self, n_jobs=-1):
        self.n_jobs = n_jobs

    def predict(self, rows):
        pools = threadpoolctl.threadpool_info()
        return np.array([[self.n_jobs, max(p["num_threads"] for p in pools if p["user_api"] == "openmp")]])


def test_a_model_runs_on_one_thread_whatever_it_was_trained_with(served):
    assert ask(served(Threads(), "m.pkl"), X[:1])["predict"].tolist() == [[1, 1]]


def test_another_version_of_the_library_is_named(tmp_path, caplog):
    caplog.set_level("WARNING", "tensorgate")
    data, ours = (
        pickle.dumps(linear_model.Ridge().fit(X, RISK), 3),
        __import__("sklearn").__version__.encode(),
    )
    older = b"0" + ours[1:]
    (file := tmp_path / "m.pkl").write_bytes(data.replace(ours, older))
    Engine(file, poll_seconds=0).close()
    assert f"pip install scikit-learn=={older.decode()}" in caplog.text
    file.write_bytes(data.replace(ours, older).replace(b"_ridge", b"_gone_"))
    with pytest.raises(ConfigError, match=f"saved with scikit-learn {older.decode()}"):
        Engine(file, poll_seconds=0)


def test_a_pipeline_of_models_feeds_one_a_matrix(tmp_path):
    scaler = StandardScaler().fit(FRAME[NUMBERS])
    trees = xgboost.XGBRegressor(**TREES).fit(scaler.transform(FRAME[NUMBERS]), RISK)
    joblib.dump(scaler, tmp_path / "scale.joblib")
    trees.save_model(tmp_path / "trees.ubj")

    def node(name, source, item, output):
        link = {"input": {"node_name": source, "data_item": item}}
        outputs = [{"data_item": output, "alias": output}]
        return {"name": name, "model_name": name, "type": "DL model", "inputs": [link], "outputs": outputs}

    pipeline = {
        "name": "m",
        "inputs": ["input"],
        "nodes": [
            node("scale", "request", "input", "transform"),
            node("trees", "scale", "transform", "predict"),
        ],
        "outputs": [{"predict": {"node_name": "trees", "data_item": "predict"}}],
    }
    entries = [{"config": {"name": file[:5], "base_path": file}} for file in ("scale.joblib", "trees.ubj")]
    config = {"model_config_list": entries, "pipeline_config_list": [pipeline]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Engine(tmp_path / "config.json", poll_seconds=0) as engine:
        check(ask(engine, NEW[NUMBERS].to_numpy()), trees, scaler.transform(NEW[NUMBERS]))


def test_a_pipeline_of_models_takes_columns_with_missing_values(tmp_path):
    joblib.dump(model := churn_pipeline(), tmp_path / "churn.joblib")
    links = [{name: {"node_name": "request", "data_item": name}} for name in FRAME]
    outputs = [{"data_item": name, "alias": name} for name in ("predict", "predict_proba")]
    pipeline = {
        "name": "m",
        "inputs": list(FRAME),
        "nodes": [
            {"name": "a", "model_name": "churn", "type": "DL model", "inputs": links, "outputs": outputs}
        ],
        "outputs": [{each["alias"]: {"node_name": "a", "data_item": each["alias"]}} for each in outputs],
    }
    entries = [{"config": {"name": "churn", "base_path": "churn.joblib"}}]
    config = {"model_config_list": entries, "pipeline_config_list": [pipeline]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Engine(tmp_path / "config.json", poll_seconds=0) as engine:
        check(ask(engine, columns(NEW.iloc[:, ::-1])), model, NEW)


def test_each_column_reaches_an_encoder_as_it_did_in_training(served):
    frame = FRAME.assign(
        plan=FRAME.plan.astype(object),
        paperless=FRAME.paperless.astype(object).where(FRAME.calls > 2),
        note=pd.Series(np.where(FRAME.calls > 5, None, "a"), dtype=object),  # and a missing city is NaN
    )[["city", "plan", "paperless", "note"]]
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), linear_model.Ridge()).fit(frame, RISK)
    sent = columns(frame.astype({"plan": int, "paperless": float}))
    check(ask(served(model), sent), model, frame, assert_allclose)


@pytest.mark.parametrize("wrapper", ["voting", "passthrough"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_booster_inside_another_model_gets_its_categories(served, library, wrapper):
    frame = FRAME[["age", "city", "plan"]].assign(city=FRAME.city.str.replace("ü", "u"))
    typed = frame.astype({"city": "category", "plan": "category"})
    is_xgboost = library == "xgboost"
    trees = (
        xgboost.XGBRegressor(enable_categorical=True, **TREES)
        if is_xgboost
        else lightgbm.LGBMRegressor(**LGBM)
    )
    scaler = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    model = (
        ensemble.VotingRegressor([("trees", trees)])
        if wrapper == "voting"
        else make_pipeline(scaler.set_output(transform="pandas"), trees)
    ).fit(typed, RISK)
    engine = served(model)
    for rows in (slice(None), slice(1), frame.city.isna()):
        check(ask(engine, columns(frame[rows])), model, typed[rows], assert_allclose)
    with engine._core.lease("m") as leased:  # so that a CSV's NA is not taken for a missing value
        assert "NA" in leased.description.signature().table.names["city"].known


@pytest.mark.parametrize(
    "first", [DictVectorizer(), FeatureHasher(8), make_union(DictVectorizer(), FeatureHasher(8))]
)
def test_a_key_that_one_record_lacks_is_absent(served, first):
    rows = [{"a": 1.0, "city": "Bern"}, {"b": 2.0}]
    model = make_pipeline(first, linear_model.Ridge()).fit(rows, [1, 2])
    check(ask(served(model), columns(pd.DataFrame(rows))), model, rows, assert_allclose)


def test_numbers_where_a_models_own_step_reads_strings_are_the_callers_mistake(served):
    regions = FunctionTransformer(lambda frame: frame.assign(code=frame.code.str[:1]))
    frame = pd.DataFrame({"code": ["3011", "8001"]})
    model = make_pipeline(regions, OneHotEncoder(), linear_model.Ridge()).fit(frame, [1, 2])
    engine = served(model, "m.pkl")
    check(ask(engine, columns(frame)), model, frame, assert_allclose)
    with pytest.raises(InvalidArgument, match="with string values"):
        ask(engine, {"code": [3011]})
