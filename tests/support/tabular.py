"""A small table of customers with every kind of column, and the ways to ask a server about it."""

import json

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS = ["age", "monthly fee", "calls"]


def customers(count=300, seed=0):
    """The rows, and who left. Ages and cities are missing here and there."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": np.where(random.random(count) < 0.1, np.nan, random.normal(45, 15, count).round(1)),
            "city": random.choice(np.array(["Bern", "München", "NA", "Zürich", np.nan], object), count),
            "monthly fee": random.uniform(5, 90, count).round(2),
            "calls": random.integers(9, size=count),
            "plan": random.choice([10, 20, 30], count),
            "paperless": random.random(count) < 0.5,
        }
    )
    risk = frame["monthly fee"] / 30 + frame.calls / 4 + (frame.city == "Zürich") * 2 - frame.plan / 20
    return frame, (risk + frame.age.isna() + random.normal(0, 0.3, count)).to_numpy()


def churn_pipeline(last=None):
    frame, risk = customers()
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
        (make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder(sparse_output=False)), ["city"]),
        (OneHotEncoder(), ["plan", "paperless"]),
    )
    last = RandomForestClassifier(10, random_state=0) if last is None else last
    return make_pipeline(columns, last).fit(frame, np.where(risk > 2, "leaves", "stays"))


def records(frame):
    return json.loads(frame.to_json(orient="records", double_precision=15))


def columns(frame):
    return {name: frame[name].to_numpy() for name in frame}


def predictions(server, name, body=None, **options):
    reply = server.http.post(f"/v2/models/{name}/invocations", json=body, **options)
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


def plain(array):
    """An output as the library gives it: strings as `str`, and one value a row as a vector."""
    array = np.char.decode(array.astype(bytes)) if array.dtype == object else array
    return array[:, 0] if array.shape[1:] == (1,) else array
