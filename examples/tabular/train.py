"""Trains a forest that tells three kinds of wine apart, and saves it beside this file as wine.joblib."""

from pathlib import Path

import joblib
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

wine = load_wine(as_frame=True)  # the UCI Wine data, which comes with scikit-learn
rows = wine.data[["alcohol", "flavanoids", "color_intensity", "proline"]]
kinds = wine.target.map({0: "first", 1: "second", 2: "third"})

model = make_pipeline(SimpleImputer(), RandomForestClassifier(random_state=0)).fit(rows, kinds)
joblib.dump(model, Path(__file__).with_name("wine.joblib"))
