"""Trains small scikit-learn and LightGBM models, and exports each with its converter's defaults.

Run it with a folder. Each model becomes NAME.onnx, beside a NAME.json with some inputs and its own answers.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxmltools
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType as LightGbmFloats
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline

folder = Path(sys.argv[1])
iris = load_iris()
X, names = iris.data.astype(np.float32), iris.target_names[iris.target]


def save(name, exported, model, rows):
    answers = {
        "x": rows if isinstance(rows, list) else rows.tolist(),
        "predict": model.predict(rows).tolist(),
    }
    if hasattr(model, "predict_proba"):
        answers["predict_proba"] = model.predict_proba(rows)
        answers["classes"] = model.classes_
    (folder / f"{name}.onnx").write_bytes(exported.SerializeToString())
    (folder / f"{name}.json").write_text(json.dumps(answers, default=np.ndarray.tolist))


for name, model in {
    "logistic": LogisticRegression(max_iter=500).fit(X, names),
    "forest": RandomForestClassifier(5, random_state=0).fit(X, 30 - iris.target * 10),
}.items():
    save(name, to_onnx(model, X[:1]), model, X)

model = MultiOutputClassifier(LogisticRegression(max_iter=500)).fit(X, np.c_[iris.target, iris.target == 0])
save("multioutput", to_onnx(model, X[:1], options={"zipmap": False}), model, X)

for name, model in {
    "lightgbm": LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(X, iris.target),
    "lightgbm_binary": LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(X, iris.target // 2),
    "lightgbm_regressor": LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1).fit(X, iris.target),
}.items():
    save(
        name, onnxmltools.convert_lightgbm(model, initial_types=[("X", LightGbmFloats([None, 4]))]), model, X
    )

texts = ["The film was GOOD", "a good and warm story", "The film was BAD", "a bad and cold story"]
model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, ["like", "like", "no", "no"])
exported = to_onnx(model, initial_types=[("X", StringTensorType([None]))])
save("tfidf", exported, model, ["GOOD Story", "", "cold " * 5000, "nothing known", "Bad bad FILM"])

records = [{"a": 1.0, "b": 2.0}, {"a": 3.0}, {"b": 5.0}]
model = make_pipeline(DictVectorizer(sparse=False), LinearRegression()).fit(records, [1, 2, 4])
exported = to_onnx(model, initial_types=[("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))])
save("records", exported, model, [{"a": 2.0, "b": 0.5}])
